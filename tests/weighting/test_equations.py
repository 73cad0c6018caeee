"""The trainer against the equations, against stock Trainer, and against itself with the batch cut another way."""

import math

import datasets
import numpy as np
import pytest
import torch
from sklearn.utils.class_weight import compute_class_weight
from transformers import AutoModelForSequenceClassification, Trainer, TrainerCallback

from iwfit_hf import LossHistory, LossHistoryCallback, LSTMConfig, TextCNNConfig, WeightingConfig
from iwfit_hf.weighting.rules import RULES, RuleSpec

from tests.launching import python
from tests.tiny import (
    assert_same_history,
    assert_same_parameters,
    assert_same_run,
    bert,
    fit,
    make,
    multi_label_rows,
    reference,
    rows,
    std,
)


@pytest.mark.parametrize("rule", ["uniform", "loss", "variance", "hard_mixing", "soft_mixing", "focal"])
def test_each_rule_equals_a_plain_loop(rule, tmp_path):
    trainer = fit(
        tmp_path,
        weighting=rule,
        callbacks=[LossHistoryCallback(keep_traces=True)],
        warns=rule == "variance" and "uniform for the first 2",
    )
    model, losses = reference(bert(), rows(), rule)
    assert_same_parameters(trainer, model)
    for row in trainer.loss_history.to_dataset():
        row_losses = losses[row["id"]]
        actual = [row["visits"], row["mean_loss"], row["loss_std"], row["last_loss"], *row["losses"]]
        assert actual == pytest.approx(
            [4, np.mean(row_losses), std(row_losses), row_losses[-1], *row_losses], abs=1e-5
        )
    assert_same_history(LossHistory.load(tmp_path), trainer.loss_history)


def test_an_entry_in_the_table_is_all_that_a_new_rule_needs(tmp_path, monkeypatch):
    """The steps in the docstring of `weighting/rules.py`, with focal weighting under another name."""

    def misfit(rows, gamma):
        return (1 - rows.label_probs) ** gamma

    monkeypatch.setitem(RULES, "misfit", RuleSpec(misfit, settings=("focal_gamma",), needs_classes=True))
    expected, _ = reference(bert(), rows(), "focal")
    assert_same_parameters(fit(tmp_path, weighting="misfit"), expected)


@pytest.mark.parametrize("config", [LSTMConfig, TextCNNConfig])
def test_our_models_equal_the_plain_loop_under_accumulation(config, tmp_path):
    sizes = config(vocab_size=30, embedding_size=4, hidden_size=4, classifier_size=8, dropout=0.0, num_labels=3)
    model = AutoModelForSequenceClassification.from_config(sizes)
    expected, _ = reference(model, rows())
    assert_same_parameters(fit(tmp_path, model, batch=4, accumulate=2), expected)


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_uniform_equals_stock_with_dropout_adam_clipping_and_shuffling(smoothing, tmp_path):
    usual = {"optim": "adamw_torch", "learning_rate": 1e-3, "max_grad_norm": 1.0, "train_sampling_strategy": "random"}
    usual |= {
        "eval_dataset": rows(9),
        "eval_strategy": "epoch",
        "label_smoothing_factor": smoothing,
        "adam_epsilon": 1e-4,
    }
    stock = fit(tmp_path, bert(dropout=0.1), cls=Trainer, **usual)
    ours = fit(tmp_path, bert(dropout=0.1), weighting="uniform", **usual)
    assert_same_parameters(ours, stock, 1e-6)
    assert ours.state.log_history[-1]["train_loss"] == pytest.approx(stock.state.log_history[-1]["train_loss"])


@pytest.mark.parametrize(("batch", "accumulate"), [(8, 4), (1, 32)])
def test_accumulation_equals_one_batch_with_clipping_and_a_short_last_step(batch, accumulate, tmp_path):
    shared = {
        "data": rows(77),
        "max_grad_norm": 0.5,
        "train_sampling_strategy": "random",
        "logging_steps": 1,
        "epochs": 3,
    }
    whole = fit(tmp_path, batch=32, **shared)
    cut = fit(tmp_path, batch=batch, accumulate=accumulate, **shared)
    assert_same_run(cut, whole)
    logs = [[entry | {"epoch": 0} for entry in run.state.log_history[:-1]] for run in (cut, whole)]
    torch.testing.assert_close(*logs, atol=1e-4, rtol=1e-5)  # Trainer counts its "epoch" in micro-batches


def test_settings_combine_as_a_product(tmp_path):
    data = rows(extra=True)
    config = WeightingConfig(
        "hard_mixing",
        epsilon=0.1,
        burn_in_epochs=3,
        metric_bounds=(0.3, 1.2),
        weight_column="w",
        class_weights={"LABEL_1": 3, 2: 0.5},
    )
    fixed = [row["w"] * [1, 3, 0.5][row["labels"]] for row in data]
    expected, _ = reference(bert(), data, "hard_mixing", epsilon=0.1, burn_in=3, bounds=(0.3, 1.2), fixed=fixed)
    assert_same_parameters(fit(tmp_path, data=data, weighting=config, batch=4, accumulate=2), expected)


@pytest.mark.parametrize("form", ["balanced", "tensor"])
def test_class_weights_equal_torchs_weighted_cross_entropy(form, tmp_path):  # transformers 35061, 7024
    weights = compute_class_weight("balanced", classes=np.arange(3), y=[row["labels"] for row in rows()])
    weights = torch.tensor(weights).float()

    def weighted(outputs, labels, num_items_in_batch):
        return torch.nn.functional.cross_entropy(outputs.logits, labels, weight=weights)

    config = WeightingConfig("uniform", class_weights=weights if form == "tensor" else form)
    ours = fit(tmp_path, data=datasets.Dataset.from_list(rows()), weighting=config)
    assert_same_parameters(ours, fit(tmp_path, cls=Trainer, compute_loss_func=weighted))


@pytest.mark.parametrize("form", ["balanced", "mapping"])
@pytest.mark.parametrize("cut", [{}, {"batch": 2, "accumulate": 4}])
def test_multi_label_class_weights_equal_torchs_pos_weight(form, cut, tmp_path):
    data = multi_label_rows()
    positives = torch.tensor([row["labels"] for row in data]).sum(0)
    weights = (len(data) - positives) / positives if form == "balanced" else torch.tensor([1, 5, 0.5])
    loss = torch.nn.BCEWithLogitsLoss(pos_weight=weights)
    config = WeightingConfig(class_weights=form if form == "balanced" else {"LABEL_1": 5, 2: 0.5})
    ours = fit(tmp_path, data=datasets.Dataset.from_list(data), weighting=config, **cut)
    stock = fit(tmp_path, data=data, cls=Trainer, compute_loss_func=lambda out, labels, **_: loss(out.logits, labels))
    assert_same_parameters(ours, stock)


def test_a_custom_rule_sees_the_inputs_of_the_built_in_ones(tmp_path):
    def blend(seen):
        assert (seen.visits == seen.epoch - 1).all()
        return seen.losses + (seen.loss_std - seen.losses) * (seen.epoch - 1) / (seen.num_epochs - 1)

    assert_same_parameters(
        fit(tmp_path, weighting=WeightingConfig(blend, epsilon=0.2)), reference(bert(), rows(), epsilon=0.2)[0]
    )


def test_max_steps_counts_the_epochs_that_it_begins(tmp_path):
    seen = set()
    fit(tmp_path, weighting=lambda x: seen.add((x.epoch, x.num_epochs)) or x.losses, max_steps=7)
    assert seen == {(1, 3), (2, 3), (3, 3)}


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_step_of_zero_weights_does_no_harm(accumulate, tmp_path):
    data = [row | {"w": float(n >= 12)} for n, row in enumerate(rows())]
    trainer = fit(
        tmp_path, data=data, weighting=WeightingConfig(weight_column="w"), batch=8 // accumulate, accumulate=accumulate
    )
    assert_same_parameters(trainer, reference(bert(), data, fixed=[row["w"] for row in data])[0])


def test_a_non_finite_loss_stays_out_of_the_history(tmp_path):
    data = [row | {"labels": math.nan if n == 2 else 1.0} for n, row in enumerate(rows(8))]
    history = fit(tmp_path, bert(num_labels=1), data, epochs=2, weighting="loss").loss_history.to_dataset()
    assert list(history["visits"]) == [1, 1, 0, 1, 1, 1, 1, 1]  # the NaN then spreads, as it does in Trainer
    assert np.isfinite(np.delete(history["mean_loss"], 2)).all()


def test_the_plain_loss_and_the_weights_spread_reach_every_reporter(tmp_path):  # transformers 12379
    logs = []

    class Reporter(TrainerCallback):
        def on_log(self, *args, **kwargs):
            logs.append(kwargs["logs"])

    trainer = fit(tmp_path, data=rows(8), weighting="loss", epochs=1, logging_steps=1, callbacks=[Reporter()])
    losses = np.array(trainer.loss_history.to_dataset()["last_loss"])
    weights = (losses + 1) / (losses + 1).mean()
    assert list(trainer.loss_history.to_dataset()["last_weight"]) == pytest.approx(weights)
    actual = [logs[0][key] for key in ("loss", "plain_loss", "weight_std", "effective_sample_size")]
    assert actual == pytest.approx([(weights * losses).mean(), losses.mean(), weights.std(), 64 / (weights @ weights)])
    assert trainer.loss_history.weight_quantiles([0, 1])[1] == pytest.approx([weights.min(), weights.max()], rel=0.011)


def test_eval_loss_is_never_weighted(tmp_path):
    trainer = fit(tmp_path, eval_dataset=rows(9), eval_strategy="epoch")
    stock = make(tmp_path, trainer.model, cls=Trainer).evaluate(rows(9))
    assert trainer.state.log_history[-2]["eval_loss"] == pytest.approx(stock["eval_loss"])


def test_importing_loads_neither_evaluate_nor_a_plotting_library():
    code = "import sys, iwfit_hf; print({'evaluate', 'matplotlib', 'openpyxl'} & set(sys.modules))"
    assert python("-c", code).strip() == "set()"
