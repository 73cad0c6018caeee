"""Wherever a result might depend on padding, batches run whole, and one warning says why."""

import copy
import warnings

import peft
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import iwfit_hf
from iwfit_hf.padding import skipping_padding

from tests.padding.support import VOCAB, Work, build, make_batch

WIDE = {"width": 96}  # so that there is enough padding for a warning


def assert_whole(model, batch, reason, **options):
    """Two calls give stock's outputs to the last bit, at padding too, and warn once."""
    torch.manual_seed(0)
    with Work() as stock_work:
        expected = model(**batch)
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        for _ in range(2):
            torch.manual_seed(0)
            with skipping_padding(model, **options), Work() as work:
                outputs = model(**batch)
    tensors = [name for name, value in expected.items() if isinstance(value, torch.Tensor | tuple)]
    torch.testing.assert_close([outputs[n] for n in tensors], [expected[n] for n in tensors], atol=0, rtol=0)
    assert work.multiply_adds == stock_work.multiply_adds
    messages = [str(one.message) for one in heard if "Padding is not skipped" in str(one.message)]
    assert len(messages) == (0 if reason is None else 1)
    assert all(reason in message for message in messages)


class MeanOverEverything(nn.Module):
    def __init__(self):
        super().__init__()
        self.bert = build("bert", "backbone")
        self.out = nn.Linear(16, 3)

    def forward(self, input_ids, attention_mask, labels):
        logits = self.out(self.bert(input_ids, attention_mask)[0].mean(1))
        return {"loss": F.cross_entropy(logits, labels), "logits": logits}


class MeanPooler(nn.Module):
    def forward(self, states):
        return states.mean(1)


class Smoothing(nn.Module):
    def forward(self, states):
        return F.gelu(states + states.roll(-1, dims=1))


def test_a_users_module():
    assert_whole(MeanOverEverything(), make_batch("rows", **WIDE), "ignores_padded_states")


def test_a_stock_model_with_a_part_of_the_users():
    model = build("bert", "rows")
    model.bert.pooler = MeanPooler()
    assert_whole(model, make_batch("rows", **WIDE), "MeanPooler")


def test_a_users_module_among_the_layers_whatever_the_head_declares():
    model = build("bert", "rows")
    model.bert.encoder.layer[0].intermediate.intermediate_act_fn = Smoothing()
    model.ignores_padded_states = True
    assert_whole(model, make_batch("rows", **WIDE), "Smoothing, among the layers")


def test_question_answering_whose_softmax_spans_the_padding():
    batch = make_batch("rows", **WIDE)
    positions = batch.pop("labels")
    model = build("bert", "spans", num_labels=2)
    assert_whole(model, batch | {"start_positions": positions, "end_positions": positions}, "head")


@pytest.mark.parametrize(
    ("model_type", "task", "settings", "reason"),
    [
        ("convbert", "rows", {}, '"convbert" is not among'),
        ("opt", "causal", {"layerdrop": 0.5}, "layerdrop"),
        ("bert", "rows", {"chunk_size_feed_forward": 8}, "chunk_size_feed_forward"),
        ("bert", "rows", {"output_hidden_states": True}, "output_hidden_states"),
        ("mpnet", "rows", {"output_hidden_states": True}, "output_hidden_states"),
        ("electra", "choices", {"summary_type": "mean"}, "head"),
    ],
)
def test_configs(model_type, task, settings, reason):
    assert_whole(build(model_type, task, **settings), make_batch(task, **WIDE), reason)


def test_gpt2s_own_upcast_attention_is_kept():
    model = build("gpt2", "causal", attention="eager", reorder_and_upcast_attn=True).to(torch.bfloat16)
    assert_whole(model, make_batch("causal", **WIDE), "reorder_and_upcast_attn")


@pytest.mark.parametrize("name", ["output_hidden_states", "output_attentions"])
@pytest.mark.parametrize(("model_type", "task"), [("bert", "rows"), ("llama", "causal")])
def test_a_call_that_asks_for_inner_states(model_type, task, name):
    assert_whole(build(model_type, task, attention="eager"), make_batch(task, **WIDE) | {name: True}, name)


@pytest.mark.parametrize(("model_type", "task"), [("bert", "tokens"), ("bert", "masked"), ("gpt2", "causal")])
def test_labels_on_padding(model_type, task):
    batch = make_batch(task, **WIDE)
    batch["labels"][3, 70] = 1
    assert_whole(build(model_type, task), batch, "a label stands on padding")


@pytest.mark.parametrize("name", ["labels", "shift_labels"])
def test_a_label_that_is_predicted_from_padding(name):
    batch = make_batch("causal", side="left", **WIDE)
    labels = batch["input_ids"].where(batch["attention_mask"] == 1, -100)
    batch[name] = labels if name == "labels" else F.pad(labels[:, 1:], (0, 1), value=-100)
    assert_whole(build("llama", "causal"), batch, "predicted from it")


def test_an_encoders_classifier_with_padding_on_the_left():
    assert_whole(build("roberta", "rows"), make_batch("rows", side="left", **WIDE), "first position")


def test_a_decoders_classifier_that_looks_for_another_pad_token():
    assert_whole(build("llama", "rows", pad_token_id=1), make_batch("rows", **WIDE), "pad_token_id")


def test_a_row_that_is_all_padding():
    assert_whole(build("bert", "tokens"), make_batch("tokens", lengths=[5, 0, 9] * 3, **WIDE), "all padding")


def test_a_token_head_whose_loss_is_computed_elsewhere():
    batch = make_batch("causal", **WIDE)
    assert_whole(build("llama", "causal"), batch, "outside the model", custom_loss=True)

    model = build("llama", "causal")
    model.loss_function = lambda logits, **_: logits.square().mean()
    assert_whole(model, batch, "outside the model")

    del batch["labels"]
    assert_whole(build("llama", "causal"), batch, "outside the model")


def test_groups_where_the_number_of_passes_is_fixed():
    assert_whole(build("deberta-v2", "rows"), make_batch("rows", **WIDE), "several passes", fixed_passes=True)


@pytest.mark.parametrize(
    ("task", "config", "reason"),
    [
        ("rows", peft.PromptTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=3), "PROMPT_TUNING"),
        ("causal", peft.LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=[5]), "aLoRA"),
    ],
)
def test_adapters_that_go_by_position(task, config, reason):
    assert_whole(peft.get_peft_model(build("llama", task), config), make_batch(task, **WIDE), reason)


def test_nothing_is_said_where_there_is_nothing_to_gain():
    assert_whole(MeanOverEverything(), make_batch("rows", lengths=[96] * 8, **WIDE), None)
    assert_whole(build("bert", "rows"), make_batch("rows", lengths=[96] * 8, **WIDE), None)
    assert_whole(build("gemma2", "causal"), make_batch("causal", lengths=[96] * 7 + [90], **WIDE), None)
    word_model = iwfit_hf.LSTMForSequenceClassification(iwfit_hf.LSTMConfig(vocab_size=VOCAB, num_labels=3))
    assert_whole(word_model, make_batch("rows", **WIDE), None)


@pytest.mark.parametrize("use_cache", [True, False])
def test_generation_is_left_alone(use_cache):
    model = build("llama", "causal").eval()
    batch = make_batch("causal")
    del batch["labels"]
    options = {"max_new_tokens": 3, "use_cache": use_cache, "output_logits": True, "return_dict_in_generate": True}
    expected = copy.deepcopy(model).generate(**batch, **options)
    with skipping_padding(model):
        torch.testing.assert_close(model.generate(**batch, **options).logits, expected.logits, atol=0, rtol=0)
