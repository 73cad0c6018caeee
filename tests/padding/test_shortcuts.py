"""The last layer's first token, oneDNN and the kept gradient give stock's results, and yield where they might not."""

import os

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from iwfit_hf import FineTuningConfig
from iwfit_hf.padding import cpu, planning, skipping_padding

from tests.padding.support import build, make_batch, planning_for_an_accelerator, share_of_work
from tests.tiny import assert_same_parameters, bert, fit, pad, ragged

FULL = {"lengths": [48] * 8}


@pytest.fixture(autouse=True)
def as_for_a_wide_model(monkeypatch):
    monkeypatch.setattr(planning, "MIN_DENSE_WORK_ON_CPU", 0)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("model_type", ["bert", "distilbert", "electra", "roberta"])
def test_a_batch_without_padding_saves_most_of_the_last_layer(model_type, attention):
    assert share_of_work(build(model_type, "rows", attention), make_batch("rows", **FULL)) < 0.55


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_the_first_token_with_biases_and_under_autocast(attention):
    model = build("bert", "rows", attention)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.3)
    batch = make_batch("rows")
    assert share_of_work(model, batch) < 0.2
    expected = model(**batch).logits
    with torch.autocast("cpu", torch.bfloat16), skipping_padding(model):
        torch.testing.assert_close(model(**batch).logits.float(), expected, atol=0.03, rtol=0)


def test_dropped_attention_drops_the_values_bias_too():
    model = build("bert", "rows", "eager")
    model.bert.encoder.layer[-1].attention.self.dropout.p = 1.0
    torch.nn.init.normal_(model.bert.encoder.layer[-1].attention.self.value.bias)
    share_of_work(model, make_batch("rows"))


@pytest.mark.parametrize("accelerator", [False, True])
@given(lengths=st.lists(st.integers(1, 12), min_size=1, max_size=6), layers=st.integers(1, 2))
def test_the_first_token_of_any_rows(accelerator, lengths, layers):
    torch.manual_seed(0)
    with planning_for_an_accelerator(accelerator):
        share_of_work(build("bert", "rows", num_hidden_layers=layers), make_batch("rows", lengths=lengths, width=12))


@pytest.mark.parametrize("name", ["roberta", "roberta.encoder", "roberta.encoder.layer.1.output", "classifier"])
def test_a_hook_that_could_see_the_other_tokens_gets_them(name):
    model = build("roberta", "rows")
    model.get_submodule(name).register_forward_hook(lambda *_: None)
    assert share_of_work(model, make_batch("rows", **FULL)) == 1


def test_a_model_that_may_read_the_mean_gets_all_tokens():
    model = build("bert", "rows")
    model.ignores_padded_states = True
    assert share_of_work(model, make_batch("rows", **FULL)) == 1


def test_dropout_keeps_its_rate_at_real_tokens():
    model = build("bert", "rows")
    model.bert.embeddings.dropout.p = 0.25
    batch = make_batch("rows")
    seen = []
    model.bert.embeddings.register_forward_hook(lambda *call: seen.append(call[2][batch["attention_mask"].bool()]))
    torch.manual_seed(0)
    with skipping_padding(model):
        model(**batch)
        model.eval()(**batch)
    dropped, whole = seen
    assert (dropped == 0).float().mean() == pytest.approx(0.25, abs=0.03)
    torch.testing.assert_close(dropped, whole.where(dropped != 0, 0) / 0.75)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch was built without oneDNN")
@pytest.mark.parametrize(("model_type", "task"), [("bert", "rows"), ("llama", "causal"), ("mpnet", "tokens")])
@pytest.mark.parametrize("trained", ["", "bias"])
def test_onednn_on_a_round_number_of_tokens(model_type, task, trained, monkeypatch):
    """Llama's layers have no bias. With `trained`, the weights are frozen."""
    monkeypatch.setattr(cpu, "is_onednn_faster", lambda: True)
    monkeypatch.setattr(cpu, "MIN_ONEDNN_TOKENS", 32)
    monkeypatch.setattr(cpu, "MIN_ONEDNN_WIDTH", 16)
    monkeypatch.setattr(planning, "group_rows", lambda lengths, *_: [(-lengths).argsort()])
    converted = []
    to_mkldnn = torch.Tensor.to_mkldnn
    monkeypatch.setattr(torch.Tensor, "to_mkldnn", lambda x: converted.append(x.numel() // 16) or to_mkldnn(x))
    model = build(model_type, task)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(trained in name or "input_layernorm" in name)
    share_of_work(model, make_batch(task))
    assert converted[0] == (8 * 48 if model_type == "mpnet" else 128)  # the rows have 115 real tokens


@pytest.mark.parametrize("settings", [{}, {"adversarial": 0.1}, {"gradual_unfreezing": True}])
def test_a_kept_gradient_trains_as_a_new_one(settings, tmp_path, monkeypatch):
    monkeypatch.setattr(cpu, "MIN_KEPT_GRADIENT_SIZE", 1)
    gradients = []

    def run(skip_padding):
        model = bert()
        embedding = model.get_input_embeddings().weight
        embedding.register_post_accumulate_grad_hook(lambda weight: gradients.append(weight.grad))
        finetuning = FineTuningConfig(skip_padding=skip_padding, **settings)
        options = {"batch": 4, "accumulate": 2, "max_grad_norm": 0.5, "weight_decay": 0.1}
        return fit(tmp_path, model, ragged(), data_collator=pad, finetuning=finetuning, **options)

    kept = run(skip_padding=True)
    assert len({gradient.data_ptr() for gradient in gradients}) == 1
    assert_same_parameters(kept, run(skip_padding=False))


def test_onednn_keeps_fewer_kernels_unless_the_user_has_chosen(monkeypatch):
    monkeypatch.delenv("ONEDNN_PRIMITIVE_CACHE_CAPACITY", raising=False)
    monkeypatch.setenv("LRU_CACHE_CAPACITY", "7")
    with skipping_padding(bert()):
        assert (os.environ["ONEDNN_PRIMITIVE_CACHE_CAPACITY"], os.environ["LRU_CACHE_CAPACITY"]) == ("128", "7")
