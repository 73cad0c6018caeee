"""Skipping padding gives the parameters, the history and the predictions of whole batches, for less work."""

import copy
import itertools
from functools import partial

import numpy as np
import peft
import pytest
import torch
import transformers as tf
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from iwfit_hf import (
    FineTuningConfig,
    InstanceWeightedSeq2SeqTrainer,
    InstanceWeightedTrainer,
    LossHistory,
    WeightingConfig,
)
from iwfit_hf.step.padding import planning

from tests import tiny
from tests.tiny import arguments, assert_same_parameters, assert_same_run, fit, make, pad, penalty, ragged, reference
from tests.weighting.test_rows import Stream
from tests.weighting.test_tasks import gpt2, llama, one_row_at_a_time, t5

pytestmark = pytest.mark.usefixtures("keen")
WHOLE = FineTuningConfig(skip_padding=False)
bert = partial(tiny.bert, max_position_embeddings=80)


class Cells:
    """Counts the tokens, with their padding, that this very model runs."""

    def __init__(self, model):
        self.passes = passes = []
        model.register_forward_pre_hook(
            lambda module, _, inputs: passes.append(inputs["input_ids"].numel()) if module is model else None,
            with_kwargs=True,
        )

    @property
    def count(self):
        return sum(self.passes)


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


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("case", CASES)
def test_training_equals_whole_batches(case, accumulate, tmp_path):
    build, label, collator = CASES[case]
    options = {"data_collator": collator, "learning_rate": 0.02, "epochs": 3, "logging_steps": 1, "max_grad_norm": 2}
    options |= {"batch": 8 // accumulate, "accumulate": accumulate}
    cut, whole = Cells(first := build()), Cells(second := build())
    ours = fit(tmp_path, first, labelled(label), **options)
    expected = fit(tmp_path, second, labelled(label), finetuning=WHOLE, **options)
    assert_same_run(ours, expected)
    torch.testing.assert_close(ours.state.log_history[:-1], expected.state.log_history[:-1], atol=1e-4, rtol=1e-4)
    assert cut.count < 0.95 * whole.count
    assert max(cut.passes) <= max(whole.passes)


@pytest.mark.parametrize("case", CASES)
def test_predictions_come_back_in_their_order_and_shape(case, tmp_path):
    build, label, collator = CASES[case]
    data, options = labelled(label), {"data_collator": collator, "per_device_eval_batch_size": 10}
    cut, stock = Cells(first := build()), make(tmp_path, build(), cls=tf.Trainer, **options)
    stock.model_accepts_loss_kwargs = False  # or it counts GPT-2's first labels among the targets
    found, expected = make(tmp_path, first, **options).predict(data), stock.predict(data)
    assert cut.count < 0.85 * sum(collator(data[start : start + 10])["input_ids"].numel() for start in (0, 10))
    assert found.metrics["test_loss"] == pytest.approx(expected.metrics["test_loss"], abs=1e-5)
    np.testing.assert_array_equal(found.label_ids, expected.label_ids)
    logits, wanted = (one[0] if isinstance(one, tuple) else one for one in (found.predictions, expected.predictions))
    assert logits.shape == wanted.shape
    real = found.label_ids != -100 if logits.ndim == 3 else slice(None)
    np.testing.assert_allclose(
        logits[:, case.count("prompt") * 3 :][real], wanted[:, case.count("prompt") * 3 :][real], atol=1e-5
    )


def test_rows_without_labels_are_predicted_with_their_attentions(tmp_path):
    def collate(batch):
        return {name: value for name, value in pad(batch).items() if name != "labels"} | {"output_attentions": True}

    data, cells = ragged(8, 48), Cells(model := bert(attn_implementation="eager"))
    logits, (attentions,) = make(tmp_path, model, data_collator=collate).predict(data).predictions
    assert len(cells.passes) > 1
    for row, own, found in zip(data, logits, attentions):
        alone, length = (
            model(input_ids=torch.tensor([row["input_ids"]]), output_attentions=True),
            len(row["input_ids"]),
        )
        np.testing.assert_allclose(own, alone.logits[0].detach(), atol=1e-5)
        np.testing.assert_allclose(found[:, :length, :length], alone.attentions[0][0].detach(), atol=1e-5)


def test_it_equals_a_plain_loop_that_never_pads(tmp_path):
    data = [row | {"key": n, "w": n % 3} for n, row in enumerate(ragged(20, 48))]
    expected, _ = reference(
        bert(),
        data,
        row_losses=lambda model, batch: one_row_at_a_time(
            model, [{name: row[name] for name in ("input_ids", "labels")} for row in batch]
        ),
        fixed=[row["w"] for row in data],
    )
    config = WeightingConfig(weight_column="w", id_column="key")
    assert_same_parameters(fit(tmp_path, bert(), data, data_collator=pad, weighting=config), expected)


@pytest.mark.parametrize(
    "options",
    [
        {"weighting": WeightingConfig("noise_robust", prediction_pull=1.0, class_weights="balanced")},
        {"weighting": lambda rows: rows.losses + rows.labels},
        {"weighting": "loss", "data": Stream(ragged(20, 48)), "max_steps": 5},
        {"gradient_checkpointing": True, "label_smoothing_factor": 0.1},
        {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}},
        {"dataloader_num_workers": 1},
    ],
)
def test_other_settings_equal_whole_batches(options, tmp_path):
    options = {"data": ragged(20, 48), "data_collator": pad, "epochs": 3, "learning_rate": 0.1} | options
    cells = Cells(model := bert())
    trainer = fit(tmp_path, model, **options)
    assert_same_run(trainer, fit(tmp_path, bert(), finetuning=WHOLE, **options))
    assert len(cells.passes) > trainer.state.global_step


@pytest.mark.parametrize("half", ["autocast", "weights"])
def test_bf16_is_cut_too(half, tmp_path):
    cells = Cells(model := bert().to(torch.bfloat16 if half == "weights" else torch.float32))
    fit(tmp_path, model, ragged(8, 48), data_collator=pad, bf16=half == "autocast")
    assert len(cells.passes) > 4


def test_a_resume_is_exact_with_dropout(tmp_path):
    options = {"data": ragged(20, 48), "data_collator": pad, "save_strategy": "steps", "save_steps": 4}
    whole = fit(tmp_path, bert(dropout=0.2), **options)
    assert_same_run(fit(tmp_path, bert(dropout=0.2), resume=str(tmp_path / "checkpoint-4"), **options), whole)


def test_a_checkpoint_of_the_first_release_goes_on_with_whole_batches(tmp_path):
    options = {"data": ragged(20, 48), "data_collator": pad, "save_strategy": "steps", "save_steps": 4}
    whole = fit(tmp_path, bert(dropout=0.2), finetuning=WHOLE, **options)
    history = LossHistory.load(tmp_path / "checkpoint-4")
    del history.notes["may_cut"]
    history.save(tmp_path / "checkpoint-4")
    for step in (4, 8):  # the second is written by the first resume
        checkpoint = str(tmp_path / f"checkpoint-{step}")
        assert_same_run(
            fit(tmp_path, bert(dropout=0.2), resume=checkpoint, warns="had whole batches", **options), whole
        )


def test_the_trial_leaves_no_gradient_in_a_model_with_a_patched_forward(tmp_path):
    own = (model := bert()).forward
    model.forward = lambda input_ids, attention_mask, labels: own(input_ids, attention_mask, labels=labels)
    options = {"data": ragged(20, 48), "data_collator": pad, "learning_rate": 0.05}
    assert_same_run(fit(tmp_path, model, **options), fit(tmp_path, bert(), finetuning=WHOLE, **options))


def test_the_optimizer_and_a_users_hook_see_dense_gradients(tmp_path):
    class Watch(tf.TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            layouts.update(one.grad.layout for one in model.parameters())

    layouts, model = set(), bert()
    model.bert.embeddings.position_embeddings.weight.register_hook(lambda grad: layouts.add(grad.layout))
    trainer = fit(tmp_path, model, ragged(20, 48), data_collator=pad, callbacks=[Watch()])
    assert layouts == {torch.strided}
    assert not trainer.model.get_input_embeddings().sparse


def test_generation_is_left_to_trainer(tmp_path):
    args = arguments(tmp_path, tf.Seq2SeqTrainingArguments, predict_with_generate=True, generation_max_length=5)
    found, expected = (
        cls(t5(), args, data_collator=pad).predict(labelled(list), num_beams=2).predictions
        for cls in (InstanceWeightedSeq2SeqTrainer, tf.Seq2SeqTrainer)
    )
    np.testing.assert_array_equal(found, expected)


class Custom(tf.BertForSequenceClassification):
    """`pool` makes the logits of the hidden states, and `term` adds to the loss."""

    def forward(self, input_ids, attention_mask, labels, pictures=None):
        states = self.bert(input_ids, attention_mask).last_hidden_state
        logits = self.classifier(self.pool(self, states) if hasattr(self, "pool") else states[:, 0])
        loss = F.cross_entropy(logits, labels)
        return {"loss": loss + self.term(self) if hasattr(self, "term") else loss, "logits": logits}


def custom(**parts):
    model = bert(Custom, dropout=0.2)
    model.gate = torch.nn.Parameter(torch.zeros(()))
    vars(model).update(parts)
    return model


class InBatch(InstanceWeightedTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss, outputs = super().compute_loss(model, inputs, True)
        return loss + outputs["logits"].var(0).mean()


INEXACT = {
    "unmasked mean": ({"pool": lambda _, states: states.mean(1)}, {}, "depends on its padding"),
    "hidden at first": ({"pool": lambda own, states: states[:, 0] + own.gate * states.mean(1)}, {}, "its padding"),
    "batch norm": ({"pool": lambda _, states: F.batch_norm(states[:, 0], None, None, training=True)}, {}, "failed"),
    "centring": ({"pool": lambda _, states: states[:, 0] - states[:, 0].mean(0)}, {}, "on the other rows"),
    "a term of the model": ({"term": lambda own: penalty(own) * 0}, {}, "a term of its own"),
    "a term of a subclass": ({}, {"cls": InBatch}, "InBatch has its own compute_loss"),
    "positions from columns": ({}, {"data_collator": partial(pad, side="left")}, "on the left"),
    "NEFTune": ({}, {"neftune_noise_alpha": 5}, "NEFTune"),
    "loose inputs": ({}, {"data_collator": lambda rows: pad(rows) | {"pictures": torch.ones(3)}}, '"pictures" cannot'),
}


@pytest.mark.parametrize("case", INEXACT)
def test_where_it_would_be_inexact_batches_stay_whole_and_it_says_why_once(case, tmp_path):
    """Equal to the bit with dropout on, so the trial left the random numbers alone."""
    parts, options, reason = INEXACT[case]
    options = {"data": ragged(20, 48), "data_collator": pad} | options
    trainer = make(tmp_path, custom(**parts), **options)
    with pytest.warns(UserWarning, match=f"Padding is not skipped, since .*{reason}") as said:
        trainer.train()
    assert sum("Padding" in str(one.message) for one in said) == 1
    assert_same_parameters(trainer, fit(tmp_path, custom(**parts), finetuning=WHOLE, **options), 0)


def test_a_model_that_changes_its_ways_on_wider_batches_is_tried_again(tmp_path):
    def build():
        return copy.deepcopy(start)

    start = bert(Custom)
    start.pool = lambda _, states: states[:, 0] * (2 if states.shape[1] > 48 else 1)
    options = {
        "data": [*ragged(39, 48), {"input_ids": [5] * 75, "labels": 0}],
        "data_collator": pad,
        "learning_rate": 0.05,
    }
    cells = Cells(model := build())
    trainer = fit(tmp_path, model, warns="depends on its padding", **options)
    assert len(cells.passes) > trainer.state.global_step
    assert_same_run(trainer, fit(tmp_path, build(), finetuning=WHOLE, **options))


def test_targets_on_padding_are_kept(tmp_path):
    def collate(batch):
        inputs = pad(batch, width=64)
        return inputs | {"labels": inputs["input_ids"].masked_fill(torch.arange(64) >= 30, -100)}

    options = {"data": ragged(20, 24), "data_collator": collate, "learning_rate": 0.02}
    cells = Cells(model := gpt2())
    assert_same_run(fit(tmp_path, model, **options), fit(tmp_path, gpt2(), finetuning=WHOLE, **options))
    assert max(cells.passes) == 8 * 32


def test_rows_of_one_length_reach_the_model_untouched(tmp_path):
    cells = Cells(model := bert())
    fit(tmp_path, model, tiny.rows(16), data_collator=pad, batch=4, accumulate=2, epochs=3)
    assert cells.passes == [4 * tiny.LENGTH] * 12


@given(st.lists(st.integers(1, 64), min_size=2, max_size=8), st.floats(0, 200), st.floats(0, 0.1), st.booleans())
def test_the_plan_is_the_cheapest_that_fits_the_memory(lengths, fixed, pair, accumulating):
    needed, costs = np.array(lengths), planning.Costs(fixed, 1.0, pair)
    batches = np.array_split(needed, 1 + accumulating)
    sizes, widths = (
        np.array([len(one) for one in batches]),
        np.concatenate([[one.max()] * len(one) for one in batches]),
    )
    most = max(len(one) * one.max() for one in batches)

    def cost(groups):
        fitting = all(len(one) * max(one) <= most for one in groups)
        return sum(fixed + len(one) * max(one) * (1 + max(one) * pair) for one in groups) if fitting else np.inf

    places = [cuts for count in range(len(needed)) for cuts in itertools.combinations(range(1, len(needed)), count)]
    cheapest = min(cost(np.split(np.sort(needed), cuts)) for cuts in places)
    if groups := planning.plan(needed, widths, sizes, costs):
        assert sorted(np.concatenate(groups)) == list(range(len(needed)))
        assert cost([needed[rows] for rows in groups]) == pytest.approx(cheapest)
    else:
        assert cheapest > 0.899 * cost(batches) or (needed == widths).all()
