"""The trainer skips padding in training, evaluation and prediction, and gets the results of whole batches."""

from functools import partial

import numpy as np
import peft
import pytest
import torch
import transformers as tf
from torch.nn import functional as F

from iwfit_hf import FineTuningConfig, InstanceWeightedTrainer, WeightingConfig, write_report

from tests import tiny
from tests.step.test_tasks import gpt2, llama, t5
from tests.tiny import assert_same_run, fit, make, pad, ragged

WHOLE = FineTuningConfig(skip_padding=False)
bert = partial(tiny.bert, max_position_embeddings=80)


@pytest.fixture(autouse=True)
def wide():
    with tiny.skipping_as_for_a_wide_model():
        yield


def count_tokens(model):
    """A list that gets the number of tokens in each call of the first layer's feed-forward part."""
    counts = []
    layer = next(module for name, module in model.named_modules() if name.endswith(("intermediate", "mlp")))
    layer.register_forward_pre_hook(lambda _, inputs: counts.append(inputs[0][..., 0].numel()))
    return counts


def labelled(label, count=20):
    return [row | {"labels": label(row["input_ids"])} for row in ragged(count, 48)]


def choices(batch):
    inputs = pad(batch)
    both = {name: torch.stack([inputs[name], inputs[name].roll(1, 0)], 1) for name in ("input_ids", "attention_mask")}
    return both | {"labels": inputs["labels"] % 2}


def with_decoder_inputs(batch):
    inputs = pad(batch)
    return inputs | {"decoder_input_ids": F.pad(inputs["labels"][:, :-1], (1, 0)).clamp(min=0)}


def lora(model, task):
    return peft.get_peft_model(model, peft.LoraConfig(task_type=task, r=2, target_modules="all-linear"))


def prompted():
    return peft.get_peft_model(llama(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))


CASES = {
    "single_label": (bert, lambda ids: ids[0] % 3, pad),
    "padded_beforehand": (bert, lambda ids: ids[0] % 3, partial(pad, width=64)),
    "regression": (lambda: bert(num_labels=1), lambda ids: ids[0] / 30, pad),
    "multi_label": (bert, lambda ids: (float(ids[0] % 2), 1.0, 0.0), pad),
    "multiple_choice": (lambda: bert(tf.BertForMultipleChoice), lambda ids: ids[0], choices),
    "tokens": (lambda: bert(tf.BertForTokenClassification), lambda ids: [token % 3 for token in ids], pad),
    "masked": (lambda: bert(tf.BertForMaskedLM), lambda ids: [one if one % 4 == 0 else -100 for one in ids], pad),
    "causal": (gpt2, list, partial(pad, width=64)),
    "causal_left": (llama, lambda ids: [-100, *ids[1:]], partial(pad, side="left")),
    "seq2seq": (t5, lambda ids: (ids * 9)[: ids[0]], pad),
    "decoder_inputs": (t5, lambda ids: (ids * 9)[: ids[0]], with_decoder_inputs),
    "lora": (lambda: lora(bert(), "SEQ_CLS"), lambda ids: ids[0] % 3, pad),
    "prompt": (prompted, list, pad),
}


SKIPPED = ["single_label", "multiple_choice", "tokens", "masked", "causal", "lora"]


@pytest.mark.parametrize("case", SKIPPED)
@pytest.mark.parametrize("rule", ["uniform", "soft_mixing"])
def test_training_equals_whole_batches(rule, case, tmp_path):
    build, label, collator = CASES[case]
    options = {"data_collator": collator, "weighting": rule, "learning_rate": 0.02, "epochs": 3, "logging_steps": 1}
    options |= {"data": labelled(label), "batch": 5, "accumulate": 2}
    skipping = build()
    whole = build()
    skipping_counts = count_tokens(skipping)
    whole_counts = count_tokens(whole)
    ours = fit(tmp_path, skipping, **options)
    expected = fit(tmp_path, whole, finetuning=WHOLE, **options)
    assert_same_run(ours, expected)
    torch.testing.assert_close(ours.state.log_history[:-1], expected.state.log_history[:-1], atol=1e-4, rtol=1e-4)
    assert sum(skipping_counts) < 0.7 * sum(whole_counts)


@pytest.mark.parametrize("case", SKIPPED)
def test_evaluation_and_prediction_equal_stocks(case, tmp_path):
    build, label, collator = CASES[case]
    data = labelled(label)
    options = {"data_collator": collator, "per_device_eval_batch_size": 10}
    ours = make(tmp_path, build(), **options)
    stock = make(tmp_path, build(), cls=tf.Trainer, **options)
    stock.model_accepts_loss_kwargs = False  # or it counts GPT-2's first labels among the targets
    our_counts = count_tokens(ours.model)
    stock_counts = count_tokens(stock.model)
    actual = ours.predict(data)
    expected = stock.predict(data)
    assert ours.evaluate(data)["eval_loss"] == pytest.approx(stock.evaluate(data)["eval_loss"], abs=1e-5)
    assert actual.predictions.shape == expected.predictions.shape
    real = actual.label_ids != -100 if actual.predictions.ndim == 3 else slice(None)
    np.testing.assert_allclose(actual.predictions[real], expected.predictions[real], atol=1e-5)
    assert all(ours < 0.7 * stock for ours, stock in zip(our_counts, stock_counts, strict=True))


def test_the_head_fitting_and_the_report_skip_it_too(tmp_path):
    data = ragged(16, 48)
    model = bert()
    counts = count_tokens(model)
    write_report(fit(tmp_path, model, data, data_collator=pad, finetuning=FineTuningConfig(fit_head_first=True)))
    assert max(counts) <= sum(sorted(len(row["input_ids"]) for row in data)[-8:]) < 8 * 40


def test_a_language_models_logits_are_never_padded_in_training(tmp_path):
    data = labelled(list, 8)
    model = gpt2()
    shapes = []
    model.register_forward_hook(lambda module, inputs, outputs: shapes.append(outputs.logits.shape[:2]))

    def rule(rows):
        assert len(rows.labels) == len(rows.losses) == 8
        return rows.losses

    fit(tmp_path, model, data, data_collator=pad, weighting=WeightingConfig(rule))
    assert set(shapes) == {(1, sum(len(row["input_ids"]) for row in data))}


def test_a_subclass_that_reads_logits_at_padding_gets_whole_batches(tmp_path):
    class Reading(InstanceWeightedTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            loss, outputs = super().compute_loss(model, inputs, True)
            return loss + outputs.logits.square().mean()

    options = {"data": labelled(list), "data_collator": partial(pad, width=96), "cls": Reading, "learning_rate": 0.02}
    ours = fit(tmp_path, gpt2(), warns="computed outside the model", **options)
    assert_same_run(ours, fit(tmp_path, gpt2(), finetuning=WHOLE, **options))


@pytest.mark.parametrize("reentrant", [False, True])
def test_it_lasts_through_the_backward_pass_of_checkpointing(reentrant, tmp_path):
    options = {"data": ragged(20, 48), "data_collator": pad, "epochs": 3, "learning_rate": 0.1}
    checkpointing = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": reentrant}}
    ours = fit(tmp_path, bert(), **checkpointing, **options)
    assert_same_run(ours, fit(tmp_path, bert(), finetuning=WHOLE, **options))


def test_a_resume_is_exact_with_dropout(tmp_path):
    options = {"data": ragged(20, 48), "data_collator": pad, "save_strategy": "steps", "save_steps": 4}
    whole = fit(tmp_path, bert(dropout=0.2), **options)
    assert_same_run(fit(tmp_path, bert(dropout=0.2), resume=str(tmp_path / "checkpoint-4"), **options), whole)
