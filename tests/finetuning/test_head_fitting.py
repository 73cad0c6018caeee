"""`fit_head_first`, against the optimum of the penalised loss as torch finds it."""

import copy
from dataclasses import replace

import datasets
import numpy as np
import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from sklearn.linear_model import LogisticRegression
from torch.nn import functional as F
from torch.utils.data import IterableDataset

from iwfit_hf import (
    FineTuningConfig,
    InputError,
    LSTMConfig,
    LSTMForSequenceClassification,
    TextCNNConfig,
    TextCNNForSequenceClassification,
    WeightingConfig,
)
from iwfit_hf.finetuning import head_fitting, head_solvers
from iwfit_hf.finetuning.head_solvers import Head, HeadData
from iwfit_hf.weighting.fixed import REVIEWED

from tests.history.test_rows import Stream
from tests.tiny import RATE, VOCAB, assert_same_parameters, assert_same_run, bert, fit, pad, ragged, rows

HEAD_FIRST = FineTuningConfig(fit_head_first=True)


def fitted(folder, model, data, **options):
    """A rate of 0 leaves the model as it was after the fit."""
    options = {"weighting": "uniform", "finetuning": HEAD_FIRST, "data_collator": pad} | options
    return fit(folder, model, data, learning_rate=0.0, max_steps=1, **options).model.eval()


def logits(model, data):
    batch = pad([row | {"labels": 0} for row in data])
    with torch.no_grad():
        return model.eval()(batch["input_ids"], attention_mask=batch["attention_mask"]).logits


def optimum(features, row_loss, width, weights=None, penalty=0.5 / head_solvers.INVERSE_PENALTY):
    """The logits that minimise the weighted loss plus the penalty, on centred features of mean squared norm 1."""
    features = features.double()
    weights = torch.ones(len(features)) if weights is None else weights / weights[weights > 0].mean()
    features = features - weights.double() @ features / weights.sum()
    features = features / (weights.double() @ features.square().sum(1) / weights.sum()).sqrt()
    layer = torch.nn.Linear(features.shape[1], width).double()
    optimizer = torch.optim.LBFGS(layer.parameters(), max_iter=500, line_search_fn="strong_wolfe")

    def loss():
        optimizer.zero_grad()
        total = (weights * row_loss(layer(features))).sum() + penalty * layer.weight.square().sum()
        total.backward()
        return total

    optimizer.step(loss)
    return layer(features).detach().float()


def pooled(model, data):
    with torch.no_grad():
        return model.eval().bert(torch.tensor([row["input_ids"] for row in data])).pooler_output


@pytest.mark.parametrize("classes", [2, 3])
def test_single_labels_with_fixed_and_class_weights(tmp_path, classes):
    data = [row | {"labels": row["labels"] % classes} for row in rows(40, extra=True)]
    model = bert(num_labels=classes, dropout=0.3, classifier_dropout=0.0)
    before = copy.deepcopy(model)
    weighting = WeightingConfig("uniform", weight_column="w", id_column="key", class_weights={1: 3.0})
    fitted(tmp_path, model, data, weighting=weighting)

    labels = torch.tensor([row["labels"] for row in data])
    weights = torch.tensor([row["w"] for row in data]) * torch.where(labels == 1, 3, 1)
    penalty = 0.5 / 10 * 30 / (20 * classes)  # 30 rows have a weight, which is under 20 a class
    expected = optimum(
        pooled(before, data), lambda out: F.cross_entropy(out, labels, reduction="none"), classes, weights, penalty
    )
    torch.testing.assert_close(logits(model, data).softmax(1), expected.softmax(1), atol=0.01, rtol=0)
    assert_same_parameters(model.bert, before.bert, 0)


def as_floats(batch):
    inputs = pad([row | {"labels": 0} for row in batch])
    return inputs | {"labels": torch.tensor([row["labels"] for row in batch], dtype=torch.float32)}


def test_multiple_labels_with_class_weights(tmp_path):
    data = [row | {"labels": [row["input_ids"][0] % 2, row["input_ids"][1] > 20, 0]} for row in rows(40)]
    model = bert(problem_type="multi_label_classification")
    fitted(tmp_path, model, data, data_collator=as_floats, weighting=WeightingConfig(class_weights=[1, 3, 1]))
    labels = as_floats(data)["labels"][:, :2].double()
    loss = torch.nn.BCEWithLogitsLoss(reduction="none", pos_weight=torch.tensor([1, 3]))
    expected = optimum(pooled(model, data), lambda out: loss(out, labels).sum(1), 2)
    actual = logits(model, data).sigmoid()
    torch.testing.assert_close(actual[:, :2], expected.sigmoid(), atol=0.01, rtol=0)
    assert actual[:, 2].mean() < 0.015  # a label that no row has


def test_scores(tmp_path):
    data = [row | {"labels": row["input_ids"][0] / 10} for row in rows(40)]
    model = fitted(tmp_path, bert(num_labels=1), data, data_collator=as_floats)
    scores = as_floats(data)["labels"]
    expected = optimum(pooled(model, data), lambda out: (out[:, 0] - scores).square(), 1, penalty=1)
    torch.testing.assert_close(logits(model, data), expected, atol=5e-3, rtol=0)


def small(kind, **fields):
    config = transformers.AutoConfig.for_model(kind, vocab_size=VOCAB, num_labels=3, pad_token_id=0, **fields)
    return transformers.AutoModelForSequenceClassification.from_config(config)


MODELS = {
    "lstm": lambda: LSTMForSequenceClassification(LSTMConfig(vocab_size=VOCAB, num_labels=3)),
    "cnn": lambda: TextCNNForSequenceClassification(TextCNNConfig(vocab_size=VOCAB, num_labels=3)),
    "gpt2": lambda: small("gpt2", n_embd=64, n_layer=1, n_head=2, bos_token_id=1, eos_token_id=2),
    "distilbert": lambda: small("distilbert", dim=64, n_layers=1, n_heads=2, hidden_dim=8, seq_classif_dropout=0.0),
    "roberta": lambda: small("roberta", hidden_size=64, num_hidden_layers=1, num_attention_heads=2),
}


@pytest.mark.parametrize("name", MODELS)
def test_any_backbone_tells_a_few_distinct_rows_apart(tmp_path, name):
    data = [{"input_ids": [3, *[4 + n] * (1 + n % 3)], "labels": n % 3} for n in range(9)]
    model = fitted(tmp_path, MODELS[name](), data)
    assert logits(model, data).argmax(1).tolist() == [row["labels"] for row in data]


def test_with_lora_the_saved_adapter_holds_the_fitted_layer(tmp_path):
    data = ragged()
    lora = get_peft_model(bert(), LoraConfig(task_type="SEQ_CLS"))
    fitted(tmp_path, lora, data).save_pretrained(tmp_path / "adapter")
    reloaded = PeftModel.from_pretrained(bert(), tmp_path / "adapter")
    torch.testing.assert_close(logits(reloaded, data), logits(fitted(tmp_path, bert(), data), data), atol=1e-3, rtol=0)


def test_a_class_without_rows_is_never_predicted(tmp_path):
    data = [row | {"labels": 2 * (row["labels"] % 2)} for row in rows(40)]
    assert logits(fitted(tmp_path, bert(), data), data).softmax(1)[:, 1].max() < 0.05


def clusters(labels, seed=0, spread=0.5):
    """Features around one centre a class."""
    centres = torch.randn(12, 16, generator=torch.Generator().manual_seed(99))
    return centres[labels] + spread * torch.randn(len(labels), 16, generator=torch.Generator().manual_seed(seed))


def head_data(labels, **options):
    return HeadData(clusters(labels), labels, torch.ones(len(labels)), **options)


def test_a_new_class_is_learnt_and_one_without_rows_is_kept():
    old = head_solvers.fit_single_label(head_data(torch.arange(200) % 5), Head(torch.zeros(5, 16), torch.zeros(5)))
    widened = Head(F.pad(old.weight, (0, 0, 0, 1)), F.pad(old.bias, (0, 1)))
    new = head_solvers.fit_single_label(head_data(1 + torch.arange(200) % 5), widened)
    labels = torch.arange(600) % 6
    is_right = new.logits(clusters(labels, seed=1)).argmax(1) == labels
    assert (labels.bincount(is_right.float()) > 90).all()


@pytest.mark.parametrize("seed", range(3))
def test_the_loss_under_dropout_is_below_that_of_a_guess(seed):
    """The features have a large common part, so a layer that ignored the dropout would amplify its noise."""
    labels = torch.arange(300) % 3
    features = 1 + 0.1 * clusters(labels, seed)
    data = HeadData(features, labels, torch.ones(300), dropout=0.3)
    zero = Head(torch.zeros(3, 16), torch.zeros(3))
    torch.manual_seed(seed)
    dropped = F.dropout(features.repeat(20, 1), 0.3)
    aware, unaware = (
        F.cross_entropy(head_solvers.fit_single_label(one, zero).logits(dropped), labels.repeat(20))
        for one in (data, replace(data, dropout=0.0))
    )
    assert aware < np.log(3) < unaware


def test_a_layer_stays_if_dropout_drowns_all_that_the_features_tell():
    labels = torch.arange(300) % 3
    features = torch.linspace(0, 1, 16) + 1e-3 * clusters(labels)
    current = Head(torch.ones(3, 16), torch.zeros(3))
    assert head_solvers.fit_single_label(HeadData(features, labels, torch.ones(300), dropout=0.1), current) is current


def test_the_rate_of_the_dropout_before_the_layer_is_found():
    batch = {"input_ids": pad(rows(2))["input_ids"]}
    for model, rate in [(bert(dropout=0.1, classifier_dropout=0.3), 0.3), (MODELS["gpt2"](), 0.0)]:
        assert head_fitting._find_output_layer(model.eval(), batch, 2)[1] == rate


def test_out_of_fold_margins_equal_scikit_learns_with_balanced_classes():
    labels = torch.tensor([0] * 40 + [1] * 15 + [2] * 5)
    data = replace(head_data(labels), features=clusters(labels, spread=2.0))
    margins = head_solvers.out_of_fold_margins(data, 4)
    for fold in range(5):
        is_held_out = np.arange(60) % 5 == fold
        features, seen = data.features.numpy(), labels.numpy()[~is_held_out]
        weights = 1 / np.bincount(seen)[seen]
        features = features - np.average(features[~is_held_out], 0, weights)
        features /= np.average(np.square(features[~is_held_out]).sum(1), 0, weights) ** 0.5
        model = LogisticRegression(C=10, class_weight="balanced", tol=1e-6).fit(features[~is_held_out], seen)
        for scores, row in zip(model.decision_function(features[is_held_out]), np.flatnonzero(is_held_out)):
            expected = scores[labels[row]] - np.delete(scores, labels[row]).max()
            assert margins[row].item() == pytest.approx(expected, abs=0.05)


def slipped_rows():
    """The one token gives the class, but every tenth label is wrong. Class 3 has two rows, and class 4 has one."""
    labels = [n % 3 for n in range(60)] + [3, 3, 4]
    data = [{"input_ids": [1 + label], "labels": label, "key": n} for n, label in enumerate(labels)]
    return [row | {"labels": (row["labels"] + 1) % 3} if row["key"] in SLIPS else row for row in data]


SLIPS = list(range(0, 60, 10))
TRUSTING = {"weighting": "noise_robust", "finetuning": HEAD_FIRST}


def test_slips_lose_their_trust_but_not_rare_classes_or_confirmed_rows(tmp_path):
    data = [row | {REVIEWED: "kept" if row["key"] == 10 else None} for row in slipped_rows()]
    trainer = fit(tmp_path, bert(num_labels=5), datasets.Dataset.from_list(data), learning_rate=1e-4, **TRUSTING)
    history = trainer.loss_history.to_pandas()
    assert history.index[history.out_of_fold_margin < 0].tolist() == SLIPS
    assert np.isnan(history.out_of_fold_margin[62])
    assert history.index[history.trust < 0.5].tolist() == [row for row in SLIPS if row != 10]
    assert history.trust[10] == 1
    assert history.last_weight[[10, 60, 61, 62]].min() > 0.8
    assert logits(trainer.model, data[57:62]).argmax(1).tolist() == [0, 1, 2, 3, 3]


@pytest.mark.parametrize("cut", [{}, {"batch": 2, "accumulate": 4}])
def test_the_trust_and_its_weights_equal_a_plain_loop(tmp_path, cut):
    data = rows(24)
    options = TRUSTING | {"weighting": WeightingConfig("noise_robust", keep_class_shares=False)}
    start = fit(tmp_path, bert(), data, learning_rate=0.0, **options, **cut)
    trust = torch.tensor(start.loss_history.to_pandas().out_of_fold_margin.tolist()).clamp(max=0).exp()
    model = start.model
    optimizer = torch.optim.SGD(model.parameters(), RATE / 100)
    for first in [0, 8, 16] * 4:
        batch = pad(data[first : first + 8])
        probs = model(batch["input_ids"]).logits.softmax(1)
        label_probs = probs[range(8), batch["labels"]]
        trust[first : first + 8] = (trust[first : first + 8] + (label_probs / probs.amax(1)).detach()) / 2
        weights = trust[first : first + 8].sqrt()
        optimizer.zero_grad()
        (-(weights * label_probs.log()).sum() / weights.sum()).backward()
        optimizer.step()
    trainer = fit(tmp_path, bert(), data, learning_rate=RATE / 100, **options, **cut)
    assert_same_parameters(trainer, model, 1e-4)
    assert trainer.loss_history.to_pandas().trust.tolist() == pytest.approx(trust.tolist(), abs=1e-3)


@pytest.mark.parametrize("stream", [False, True])
def test_a_resume_carries_the_trust_on(tmp_path, stream):
    options = TRUSTING | {"weighting": WeightingConfig("noise_robust", id_column="key"), "learning_rate": 0.01}
    options |= {"data": Stream(slipped_rows()) if stream else slipped_rows(), "max_steps": 12}
    unbroken = fit(tmp_path, bert(num_labels=5), save_strategy="steps", save_steps=5, **options)
    assert_same_run(fit(tmp_path, bert(num_labels=5), resume=str(tmp_path / "checkpoint-5"), **options), unbroken)
    assert unbroken.loss_history[0]["trust"] < 0.5


def test_a_resume_does_not_fit_again(tmp_path):
    options = {"finetuning": HEAD_FIRST, "save_strategy": "epoch", "epochs": 3}
    unbroken = fit(tmp_path, bert(), **options)
    assert_same_parameters(fit(tmp_path, bert(), resume=str(tmp_path / "checkpoint-3"), **options), unbroken)


def test_only_a_bounded_number_of_rows_is_read(tmp_path, monkeypatch):
    class Endless(IterableDataset):
        def __iter__(self):
            while True:
                yield from rows(30)

    monkeypatch.setattr(head_fitting, "MAX_ROWS", 16)
    from_stream = fitted(tmp_path, bert(), Endless())
    assert_same_parameters(from_stream, fitted(tmp_path, bert(), rows(30)[:16]), 1e-3)

    model = bert()
    seen = []
    model.classifier.register_forward_hook(lambda layer, inputs, _: seen.append(len(inputs[0]) * (not layer.training)))
    fitted(tmp_path, model, rows(200))
    assert sum(seen) == 16 + 8  # one batch runs twice, to find the layer


def test_logits_that_are_not_a_trainable_layers_output_are_refused(tmp_path):
    class Squashed(transformers.BertForSequenceClassification):
        def forward(self, input_ids, attention_mask=None, labels=None):
            return {"logits": super().forward(input_ids, attention_mask).logits.tanh()}

    frozen = bert()
    frozen.classifier.requires_grad_(False)
    for model in (bert(Squashed), frozen):
        with pytest.raises(InputError, match="straight from a trainable nn.Linear"):
            fitted(tmp_path, model, rows())


def test_a_score_that_is_not_a_number_is_named(tmp_path):
    data = [row | {"labels": np.nan if n == 7 else 1.0} for n, row in enumerate(rows())]
    with pytest.raises(InputError, match="NaN or infinity .* row 7"):
        fitted(tmp_path, bert(num_labels=1), data, data_collator=as_floats)


def test_labels_that_do_not_fit_the_outputs_are_refused(tmp_path):
    data = [row | {"labels": [0.0, 1.0]} for row in rows()]
    with pytest.raises(InputError, match="cannot fit 3 outputs to 2 labels a row"):
        fitted(tmp_path, bert(num_labels=3), data, data_collator=as_floats)


def test_tagging_is_refused(tmp_path):
    data = [row | {"labels": [0] * len(row["input_ids"])} for row in rows()]
    with pytest.raises(InputError, match="whole texts"):
        fitted(tmp_path, bert(transformers.BertForTokenClassification), data)
