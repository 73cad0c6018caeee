"""A loss is declared: a stock task's, plus `aux_loss`, plus a subclass's term; or it has one entry a row."""

import copy
import itertools
import re

import pytest
import torch
import transformers as tf
from torch import nn
from torch.nn import functional as F

from iwfit_hf import InstanceWeightedTrainer, WeightingConfig, write_report

from tests.launching import ROOT
from tests.step.test_tasks import gpt2, one_row_at_a_time, task_rows
from tests.tiny import (
    VOCAB,
    assert_same_parameters,
    assert_same_run,
    bert,
    cross_entropy,
    fit,
    make,
    penalty,
    reference,
    rows,
)

ACCUMULATED = {"batch": 3, "accumulate": 3}  # the last step of 20 rows has one micro-batch
BY_COLUMN = WeightingConfig("uniform", weight_column="w")


class Declaring(tf.BertForSequenceClassification):
    def forward(self, input_ids, labels=None):
        output = super().forward(input_ids, labels=labels)
        term = penalty(self)
        return output if labels is None else {"loss": output.loss + term, "logits": output.logits, "aux_loss": term}


class Penalising(InstanceWeightedTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        assert inputs.keys() == {"input_ids", "labels"}
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        loss = loss + penalty(self.model)
        return (loss, outputs) if return_outputs else loss


# Unweighted terms


@pytest.mark.parametrize("rule", ["uniform", "loss", "variance", "soft_mixing"])
@pytest.mark.parametrize("source", ["aux_loss", "subclass"])
def test_accumulation_is_exact_with_an_unweighted_term(source, rule, tmp_path):
    data = rows(extra=True)
    options = {"data": data, "weighting": WeightingConfig(rule, weight_column="w"), "logging_steps": 1}
    options |= {"warns": rule == "variance" and "uniform for"}

    def run(**cut):
        source_options = {"model": bert(Declaring)} if source == "aux_loss" else {"cls": Penalising}
        return fit(tmp_path, **source_options, **options, **cut)

    cut = run(**ACCUMULATED)
    whole = run(batch=9)
    expected, _ = reference(bert(), data, rule, batch=9, penalty=penalty, fixed=[row["w"] for row in data])
    assert_same_parameters(cut, expected)
    logged = [[entry["loss"] for entry in trainer.state.log_history[:-1]] for trainer in (cut, whole)]
    assert logged[0] == pytest.approx(logged[1], abs=1e-4)


@pytest.mark.parametrize(
    ("cls", "rule", "previews"),
    [(tf.BertForSequenceClassification, "loss", 1), (Declaring, "loss", 16), (Declaring, "uniform", 2)],
)
def test_a_pass_without_gradients_is_made_only_where_it_is_needed(cls, rule, previews, tmp_path):
    model = bert(cls)
    modes = []
    model.register_forward_pre_hook(lambda *_: modes.append(torch.is_grad_enabled()))
    fit(tmp_path, model, rows(16), weighting=rule, batch=4, accumulate=2)
    assert (modes.count(True), modes.count(False)) == (16, previews)


def test_that_pass_leaves_dropout_batch_norm_and_the_inputs_as_they_were(tmp_path):
    class Normalising(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.layers = nn.Sequential(nn.EmbeddingBag(VOCAB, 6), nn.Dropout(0.3), nn.BatchNorm1d(6), nn.Linear(6, 3))

        def forward(self, input_ids, labels):
            logits = self.layers(input_ids)
            return F.cross_entropy(logits, labels), logits

    class Renumbering(InstanceWeightedTrainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            inputs["labels"] -= 1
            return super().compute_loss(model, inputs, *args, **kwargs)

    from_one = [row | {"labels": row["labels"] + 1} for row in rows()]
    ours = fit(tmp_path, Normalising(), from_one, cls=Renumbering, batch=4, accumulate=2)
    assert_same_run(ours, fit(tmp_path, Normalising(), batch=4, accumulate=2))


def mixtral():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    router = {"output_router_logits": True, "router_aux_loss_coef": 0.5, "num_local_experts": 4}
    router["experts_implementation"] = "eager"  # which runs on any device
    return tf.MixtralForCausalLM(tf.MixtralConfig(vocab_size=VOCAB, intermediate_size=8, **sizes, **router))


@pytest.mark.parametrize("rule", ["uniform", lambda seen: torch.ones_like(seen.losses)])
def test_a_mixture_of_experts_keeps_its_router_loss_and_has_a_report(rule, tmp_path):
    ours = fit(tmp_path, mixtral(), task_rows("causal"), weighting=rule, epochs=1)
    assert_same_parameters(ours, fit(tmp_path, mixtral(), task_rows("causal"), cls=tf.Trainer, epochs=1))
    write_report(ours)
    assert "marked_text" in (tmp_path / "_iwfit/report.csv").read_text()


def test_counting_targets_from_the_labels_equals_a_forward_pass(tmp_path):
    options = {"data": [row | {"w": 1 + n % 3} for n, row in enumerate(task_rows("causal"))], **ACCUMULATED}
    by_function = WeightingConfig(lambda seen: torch.ones_like(seen.losses), weight_column="w")
    counted, previewed = (fit(tmp_path, mixtral(), weighting=one, **options) for one in (BY_COLUMN, by_function))
    assert_same_run(counted, previewed)


# Another parent class


def with_parent(compute):
    class Other(tf.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            loss, outputs = compute(model, inputs, lambda: super(Other, self).compute_loss(model, inputs, True))
            return (loss, outputs) if return_outputs else loss

    return Other


def test_a_later_parents_preparation_runs(tmp_path):
    def relabelling(model, inputs, stock):
        inputs["labels"] = (inputs["labels"] + 1) % 3
        return stock()

    cls = type("Both", (InstanceWeightedTrainer, with_parent(relabelling)), {})
    expected, _ = reference(bert(), [row | {"labels": (row["labels"] + 1) % 3} for row in rows()])
    assert_same_parameters(fit(tmp_path, cls=cls, batch=4, accumulate=2), expected)


def test_a_parent_that_adds_a_term_must_come_first(tmp_path):
    def adding(model, inputs, stock):
        loss, outputs = stock()
        return loss + penalty(model), outputs

    parent = with_parent(adding)
    with pytest.raises(ValueError, match="cannot be split by row"):
        fit(tmp_path, cls=type("Both", (InstanceWeightedTrainer, parent), {}))
    ours = fit(tmp_path, cls=type("Both", (parent, InstanceWeightedTrainer), {}), batch=4, accumulate=2)
    assert_same_parameters(ours, reference(bert(), rows(), penalty=penalty)[0])


# A loss of the model's own


def class_weighted(model, logits, labels):
    return F.cross_entropy(logits, labels, weight=torch.tensor([0.4, 2.2, 6.7]))


def ordinal(model, logits, labels):
    return 3 * F.binary_cross_entropy_with_logits(logits, (labels[:, None] > torch.arange(3).to(labels)).float())


def penalised(model, logits, labels):
    return F.cross_entropy(logits, labels) + model.weight.square().mean()


def penalised_late(model, logits, labels):
    model.calls += torch.is_grad_enabled()
    return F.cross_entropy(logits, labels) + model.weight.square().mean() * (model.calls > 5)


class OwnLoss(nn.Embedding):
    calls = 0

    def __init__(self, loss, seed=0):
        torch.manual_seed(seed)
        super().__init__(VOCAB, 3)
        self.loss = loss

    def forward(self, input_ids, labels):
        logits = super().forward(input_ids).mean(1)
        return {"loss": self.loss(self, logits, labels), "logits": logits}


OWN_LOSSES = [class_weighted, ordinal, penalised, penalised_late]


@pytest.mark.parametrize("loss", OWN_LOSSES)
def test_it_is_refused_on_every_seed_before_anything_is_saved(loss, tmp_path):
    for seed, weighting in zip(range(6), itertools.cycle(["soft_mixing", BY_COLUMN])):
        with pytest.raises(ValueError, match='(?s)class_weights=.*"aux_loss".*one loss a row'):
            fit(tmp_path, OwnLoss(loss, seed), rows(extra=True), weighting=weighting, seed=seed)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("loss", OWN_LOSSES)
def test_where_every_weight_is_one_it_trains_as_in_stock(loss, tmp_path):
    ours = fit(tmp_path, OwnLoss(loss), weighting="uniform", warns="trained on as it is")
    assert_same_parameters(ours, fit(tmp_path, OwnLoss(loss), cls=tf.Trainer))


def test_an_aux_loss_does_not_hide_another_difference(tmp_path):
    class Scaling(Declaring):
        def forward(self, input_ids, labels):
            output = super().forward(input_ids, labels)
            return output | {"aux_loss": 4 * output["aux_loss"]}

    with pytest.raises(ValueError, match="with its coefficient applied"):
        fit(tmp_path, bert(Scaling))


# One loss a row

[CRF_CODE] = re.findall(
    r"```python\n((?:(?!```).)*class CRFTagger.*?)```", (ROOT / "docs/trainer.md").read_text(), re.S
)
documented = {"__name__": __name__}
exec(CRF_CODE, documented)


def CRF():
    return documented["CRFTagger"](bert(tf.BertForTokenClassification))


def tagged_rows(count=20):
    data = []
    for row in rows(count, extra=True):
        mask = [int(n < 2 + row["labels"]) for n in range(4)]
        tags = [token % 3 if real else -100 for token, real in zip(row["input_ids"], mask)]
        data.append(row | {"input_ids": row["input_ids"][:4], "attention_mask": mask, "labels": tags})
    return data


def enumerated_crf_losses(model, batch):
    """The negative log-likelihood of each row alone, by listing all its tag sequences."""
    losses = []
    for row in batch:
        length = sum(row["attention_mask"])
        emissions = model.tagger(torch.tensor([row["input_ids"][:length]])).logits[0]
        paths = torch.tensor([*itertools.product(range(3), repeat=length), row["labels"][:length]])
        scores = emissions[torch.arange(length), paths].sum(1) + model.transitions[paths[:, :-1], paths[:, 1:]].sum(1)
        losses.append(scores[:-1].logsumexp(0) - scores[-1])
    return torch.stack(losses), [1] * len(batch)


def test_the_documented_crf_is_weighted_and_recorded_as_it_is(tmp_path, monkeypatch):
    monkeypatch.setattr("tests.tiny.RATE", 0.05)
    model = CRF()
    data = tagged_rows()
    expected, losses = reference(model, data, row_losses=enumerated_crf_losses, fixed=[row["w"] for row in data])
    trainer = fit(tmp_path, model, data, weighting=WeightingConfig(weight_column="w"), batch=4, accumulate=2)
    assert_same_parameters(trainer, expected)
    history = trainer.loss_history.to_dataset()
    assert list(history["last_loss"]) == pytest.approx([losses[row][-1] for row in range(20)], abs=1e-4)
    final = enumerated_crf_losses(expected, data[:8])[0].mean().item()
    assert trainer.evaluate(data[:8])["eval_loss"] == pytest.approx(final, abs=1e-4)
    assert write_report(trainer).exists()


@pytest.mark.parametrize("cut", [{}, {"batch": 1, "accumulate": 8}])
def test_compute_loss_func_may_give_one_loss_a_row(cut, tmp_path):
    def squared(outputs, labels, num_items_in_batch):
        return F.cross_entropy(outputs.logits, labels, reduction="none").square() / 4

    def row_losses(model, batch):
        losses, targets = cross_entropy(model, batch)
        return losses.square() / 4, targets

    expected, _ = reference(bert(), rows(), row_losses=row_losses)
    assert_same_parameters(fit(tmp_path, compute_loss_func=squared, **cut), expected)


def test_a_compute_loss_func_that_gives_one_number_is_refused(tmp_path):
    def summed(outputs, labels, num_items_in_batch):
        return F.cross_entropy(outputs.logits, labels, reduction="sum") / num_items_in_batch

    with pytest.raises(ValueError, match=r"compute_loss_func returned a loss of shape \(\) for 8 rows"):
        fit(tmp_path, compute_loss_func=summed)


# Telling two tasks apart


def test_while_two_tasks_fit_the_models_own_loss_is_descended(tmp_path):
    """With a head of zeros, shifted and unshifted labels have the same loss."""

    class Causal(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = gpt2().transformer
            self.head = nn.Linear(8, VOCAB, bias=False)
            nn.init.zeros_(self.head.weight)

        def forward(self, input_ids, labels):
            logits = self.head(self.inner(input_ids).last_hidden_state)
            loss = F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
            return tf.modeling_outputs.CausalLMOutput(loss=loss, logits=logits)

    model = Causal()
    data = [row | {"labels": [-100, *row["input_ids"][1:]]} for row in rows()]
    expected, _ = reference(model, data, "loss", row_losses=one_row_at_a_time)
    trainer = make(tmp_path, copy.deepcopy(model), data, weighting="loss")
    trainer.train()
    assert trainer.loss_history.notes.task == "next_token"
    assert_same_parameters(trainer, expected)
