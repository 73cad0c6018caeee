"""What the word models owe to `Trainer`: a loss in evaluation, NEFTune's noise, and no work on padding."""

from functools import partial

import pytest
import torch
from datasets import Dataset
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode
from transformers import Trainer, TrainingArguments
from transformers.integrations.neftune import activate_neftune

import iwfit_hf as iw
from iwfit_hf.models import awd_lstm, convolution, lstm, recurrence, textcnn

SIZES = {"vocab_size": 20, "embedding_size": 8, "hidden_size": 6}
CLASSIFIERS = ["LSTMForSequenceClassification", "TextCNNForSequenceClassification", "AWDLSTMForSequenceClassification"]


def build(name, **fields):
    cls = getattr(iw, name)
    fields |= {"dropout_multiplier": 0.0} if name.startswith("AWD") else {}
    return cls(cls.config_class(**SIZES | fields))


def arguments(folder, **changes):
    return TrainingArguments(str(folder), use_cpu=True, disable_tqdm=True, save_strategy="no", **changes)


@pytest.mark.parametrize("cls", [Trainer, iw.InstanceWeightedTrainer])
@pytest.mark.parametrize(
    ("columns", "options"),
    [
        (["labels"], {}),
        (["labels"], {"bf16": True}),  # accelerate then wraps `forward`
        (["labels", "shift_labels"], {}),
        (["shift_labels"], {"label_names": ["shift_labels"]}),
    ],
)
def test_the_language_model_has_an_eval_loss(cls, columns, options, tmp_path):
    model, ids, other = build("AWDLSTMForCausalLM").eval(), *torch.randint(1, 20, (2, 8, 7))
    model.lm_head.bias.data.normal_()
    logits = model(ids).logits.transpose(1, 2)
    scored = (logits, other) if "shift_labels" in columns else (logits[..., :-1], ids[:, 1:])
    targets = {"labels": ids, "shift_labels": other}
    data = Dataset.from_dict({"input_ids": ids} | {name: targets[name] for name in columns})
    actual = cls(model, arguments(tmp_path, **options), train_dataset=data).evaluate(data)["eval_loss"]
    assert actual == pytest.approx(F.cross_entropy(*scored).item(), abs=0.02 if "bf16" in options else 1e-5)


@pytest.mark.parametrize("cls", [Trainer, partial(iw.InstanceWeightedTrainer, weighting="uniform")])
def test_a_column_of_shift_labels_is_trained_on(cls, tmp_path):
    model = build("AWDLSTMForCausalLM", activation_penalty=0.0, temporal_penalty=0.0)
    ids, targets = torch.randint(1, 20, (2, 1, 7))
    (gradient,) = torch.autograd.grad(F.cross_entropy(model(ids).logits[0], targets[0]), model.lm_head.bias)
    args = arguments(tmp_path, max_steps=1, optim="sgd", learning_rate=1.0, max_grad_norm=0.0)
    cls(model, args, train_dataset=Dataset.from_dict({"input_ids": ids, "shift_labels": targets})).train()
    torch.testing.assert_close(model.lm_head.bias, -gradient)


def test_shift_labels_by_keyword_by_position_and_through_the_class():
    model, ids, targets = build("AWDLSTMForCausalLM").eval(), *torch.randint(1, 20, (2, 3, 7))
    expected = F.cross_entropy(model(ids).logits.transpose(1, 2), targets)
    torch.testing.assert_close(model(ids, shift_labels=targets).loss, expected)
    torch.testing.assert_close(model(ids, None, None, targets).loss, expected)
    torch.testing.assert_close(iw.AWDLSTMForCausalLM.forward(model, ids, None, None, targets).loss, expected)
    torch.testing.assert_close(torch.compile(model, backend="eager")(ids, shift_labels=targets).loss, expected)


@pytest.fixture
def token_vectors(monkeypatch):
    """Collects what each first layer is given: one vector for each real token."""
    seen = []

    def run_lstm(layer, inputs, packing, index=None, **options):
        if layer.input_size == SIZES["embedding_size"]:
            seen.append((inputs if index is None else inputs[index]).detach())
        return recurrence.run_lstm(layer, inputs, packing, index=index, **options)

    def best_window(vectors, weight, windows, lengths, apply=convolution._ConvMaxPool.apply):
        seen.append(vectors.detach()[windows[:, 0]])
        return apply(vectors, weight, windows, lengths)

    monkeypatch.setattr(lstm, "run_lstm", run_lstm)
    monkeypatch.setattr(awd_lstm, "run_lstm", run_lstm)
    monkeypatch.setattr(convolution._ConvMaxPool, "apply", best_window)
    return seen


def assert_noise_follows_neftunes_formula(model, seen, folder, embeddings=1):
    """With an embedding of zeros, the layers see the noise alone. Two words make up the whole text."""
    for module in model.modules():
        if isinstance(module, torch.nn.Embedding):
            module.weight.data.zero_()
    ids = torch.randint(1, 3, (32, 18)) * (torch.arange(18) < torch.randint(9, 19, (32, 1)))
    labels = ids if isinstance(model, iw.AWDLSTMForCausalLM) else ids[:, 0] - 1
    args = arguments(folder, neftune_noise_alpha=6.0, max_steps=1, learning_rate=0.0, per_device_train_batch_size=32)
    Trainer(model, args, train_dataset=Dataset.from_dict({"input_ids": ids, "labels": labels})).train()
    bound = 0.5  # 6 / sqrt(18 × 8)
    assert len(seen) == embeddings
    for noise in seen:
        assert len(noise.unique(dim=0)) == ids.count_nonzero()
        assert 0.99 * bound < noise.abs().max() <= bound
        assert noise.std().item() == pytest.approx(bound / 3**0.5, rel=0.03)
    seen.clear()
    model.train()(ids)  # Trainer has taken its hook off
    assert not torch.cat(seen).any()


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("LSTMForSequenceClassification", {}),
        ("TextCNNForSequenceClassification", {"kernel_sizes": [3]}),
        ("AWDLSTMForSequenceClassification", {}),
        ("AWDLSTMForSequenceClassification", {"direction": "both"}),
        ("AWDLSTMForCausalLM", {}),
    ],
)
def test_neftune_gives_each_token_its_own_noise_of_the_right_size(name, fields, token_vectors, tmp_path):
    assert_noise_follows_neftunes_formula(build(name, **fields), token_vectors, tmp_path, 1 + ("direction" in fields))


def test_neftune_on_the_accelerators_convolution(monkeypatch, tmp_path):
    monkeypatch.setattr(textcnn, "can_bypass", lambda *_: False)
    model = build("TextCNNForSequenceClassification")
    seen = []

    def keep_real_tokens(_, inputs):
        vectors = inputs[0].detach().transpose(1, 2)
        seen.append(vectors[vectors.any(2)])

    model.model.convs[0].register_forward_pre_hook(keep_real_tokens)
    assert_noise_follows_neftunes_formula(model, seen, tmp_path)


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_neftune_leaves_a_batch_of_empty_texts_as_it_is(name):
    model = build(name).eval()
    ids = torch.zeros(2, 0, dtype=torch.long)
    expected = model(ids).logits
    activate_neftune(model, 5.0)
    model.get_input_embeddings().train()
    torch.testing.assert_close(model(ids).logits, expected)


@pytest.mark.parametrize("name", [*CLASSIFIERS, "AWDLSTMModel"])
def test_padding_adds_no_multiplication(name):
    model = build(name).eval()
    counts = []
    for padding in (0, 30):
        with FlopCounterMode(display=False) as counter, torch.no_grad():
            model(F.pad(torch.tensor([[1, 2, 3, 4], [5, 6, 0, 0]]), (0, padding)))
        counts.append(counter.get_total_flops())
    assert counts[0] > 0
    assert counts[0] == counts[1]
