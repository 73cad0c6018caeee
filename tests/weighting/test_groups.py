"""`group_column` and `weights_from`, against weights that are worked out here with plain Python."""

import math
from collections import Counter
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from iwfit_hf import FineTuningConfig, InputError, LossHistory, WeightingConfig
from iwfit_hf.evaluation.scores import worst_group_metrics
from iwfit_hf.history.columns import group_names
from iwfit_hf.history.table import Visits
from iwfit_hf.step.tasks import LabelMargins
from iwfit_hf.weighting import fixed

from tests.history.test_rows import Stream
from tests.tiny import assert_same_parameters, assert_same_run, bert, fit, reference, rows


def grouped_rows(count=48):
    return [row | {"site": "rare" if n % 6 == 0 else "usual"} for n, row in enumerate(rows(count, extra=True))]


def raised(data, history):
    """The weights that `weights_from` should give after that run."""
    losses = list(history.to_dataset()["early_loss"])
    weights = []
    for row, loss in zip(data, losses):
        of_class = sorted(other_loss for other, other_loss in zip(data, losses) if other["labels"] == row["labels"])
        num_hard = math.floor(0.07 * len(of_class))
        weight = 15 if loss in of_class[len(of_class) - num_hard :] else 1
        weights.append(weight * len(of_class) / (len(of_class) + 14 * num_hard))
    return weights


def history_with(labels, losses, **notes):
    history = LossHistory(len(labels))
    ones, labels = torch.ones(len(labels)), torch.tensor(labels)
    margins = LabelMargins(labels, ones, ones, labels, ones)
    history.table.record(Visits(torch.arange(len(labels)), torch.tensor(losses), ones, margins))
    vars(history.notes).update(notes)
    return history


@given(st.lists(st.tuples(st.integers(0, 4), st.floats(0.01, 100)), min_size=1))
def test_balancing_gives_all_subgroups_one_total_and_keeps_the_sum(pairs):
    subgroups, weights = map(np.array, zip(*pairs))
    new = fixed.balancing_weights(subgroups, weights)
    present = set(subgroups)
    assert [new[subgroups == one].sum() for one in present] == pytest.approx(
        [weights.sum() / len(present)] * len(present)
    )


def test_spellings_of_a_group_are_one_group_and_empty_cells_are_another():
    names = group_names(["Yelp", " yelp", None, "", 1, "1.0", float("nan")])
    assert list(names) == ["Yelp", "Yelp", "(empty)", "(empty)", "1", "1", "(empty)"]


@pytest.mark.parametrize("step", [{"batch": 8}, {"batch": 2, "accumulate": 4}])
def test_groups_count_alike_and_their_class_frequencies_are_added_to_the_logits(step, tmp_path):
    data = grouped_rows()
    counts = Counter((row["site"], row["labels"]) for row in data)
    assert len(counts) == 6

    def adjusted(model, batch):
        logits = model(torch.tensor([row["input_ids"] for row in batch])).logits
        offsets = torch.tensor([[counts[row["site"], label] for label in range(3)] for row in batch]).log()
        labels = torch.tensor([row["labels"] for row in batch])
        return F.cross_entropy(logits + offsets, labels, reduction="none", label_smoothing=0.1), [1] * len(batch)

    config = WeightingConfig("uniform", group_column="site")
    trainer = fit(tmp_path, data=data, weighting=config, label_smoothing_factor=0.1, **step)
    weights = [1 / 8 if row["site"] == "rare" else 1 / 40 for row in data]
    assert_same_parameters(trainer, reference(bert(), data, "uniform", fixed=weights, row_losses=adjusted)[0])


def probabilities_after_the_heads_fit(folder, data):
    options = {"finetuning": FineTuningConfig(fit_head_first=True), "learning_rate": 0.0, "max_steps": 1}
    config = WeightingConfig("uniform", group_column="site")
    model = fit(folder, bert(num_labels=2), data, weighting=config, **options).model
    return model(torch.tensor([[1], [2]])).logits.softmax(1)[:, 1].tolist()


def test_a_token_that_only_tells_the_group_tells_the_model_nothing(tmp_path):
    data = [{"input_ids": [1 + n % 2], "site": n % 2, "labels": (n + (n < 4)) % 2} for n in range(40)]
    assert probabilities_after_the_heads_fit(tmp_path, data) == pytest.approx([0.5, 0.5], abs=0.01)


def test_groups_without_a_class_in_common_are_still_told_apart(tmp_path):
    data = [{"input_ids": [1 + n % 2], "site": n % 2, "labels": n % 2} for n in range(40)]
    assert probabilities_after_the_heads_fit(tmp_path, data) == pytest.approx([0, 1], abs=0.05)


@given(st.lists(st.tuples(st.integers(0, 3), st.floats(0, 1, width=32)), min_size=1, max_size=90))
def test_hard_rows_leave_each_class_its_share(pairs):
    labels, losses = zip(*pairs)
    config = WeightingConfig(weights_from=history_with(labels, losses))
    weights = fixed.fixed_weights([{"labels": label} for label in labels], torch.nn.Module(), config)
    assert np.bincount(labels, weights) == pytest.approx(np.bincount(labels))


@pytest.mark.parametrize(
    ("num_hard", "accuracies", "refusal"),
    [(10, [0.6, 0.93], None), (10, [0.6, 0.81], "19% of its validation rows"), (40, [], "20% of its training rows")],
)
def test_a_run_that_shows_many_wrong_labels_is_refused(num_hard, accuracies, refusal):
    log = [{"eval_accuracy": accuracy} for accuracy in accuracies]
    history = history_with([0, 1] * 100, [2.0] * num_hard + [0.3] * (200 - num_hard), log_history=log)
    with pytest.raises(InputError, match=refusal) if refusal else nullcontext():
        assert fixed.open_history(history) is history


def test_without_validation_rows_the_folds_show_the_wrong_labels():
    history = history_with([0, 1] * 100, [0.3] * 200)
    history.table.start_trust(np.repeat([-1.0, 1.0, np.nan], [30, 70, 100]), np.zeros(200, bool))
    with pytest.raises(InputError, match="30% of its rows wrong out of fold"):
        fixed.open_history(history)


def test_other_rows_under_the_same_ids_are_refused(tmp_path):
    data = [row | {"id": n} for n, row in enumerate(rows(48))]
    config = WeightingConfig(weights_from=fit(tmp_path, data=data).loss_history)
    with pytest.raises(InputError, match="other labels under these ids"):
        fit(tmp_path, data=[row | {"labels": row["id"] % 3} for row in data], weighting=config)


@pytest.mark.parametrize("as_folder", [False, True])
def test_the_hard_rows_of_an_earlier_run_count_more(as_folder, tmp_path):
    data = grouped_rows()
    first = fit(tmp_path / "first", data=data, weighting="uniform")
    config = WeightingConfig("uniform", weights_from=tmp_path / "first" if as_folder else first.loss_history)
    second = fit(tmp_path / "second", data=data, weighting=config, batch=4, accumulate=2)
    assert max(raised(data, first.loss_history)) > 5
    assert_same_parameters(second, reference(bert(), data, "uniform", fixed=raised(data, first.loss_history))[0])


def test_hard_rows_are_found_by_id_in_another_order(tmp_path):
    data = grouped_rows()
    first = fit(tmp_path / "first", data=data, weighting=WeightingConfig("uniform", id_column="key"))
    config = WeightingConfig("uniform", id_column="key", weights_from=first.loss_history)
    second = fit(tmp_path / "second", data=data[::-1], weighting=config)
    assert_same_parameters(
        second, reference(bert(), data[::-1], "uniform", fixed=raised(data, first.loss_history)[::-1])[0]
    )


@pytest.mark.parametrize(("other", "reason"), [(slice(40), "has 48 rows"), (slice(None, None, -1), "other labels")])
def test_a_history_of_other_rows_is_refused(other, reason, tmp_path):
    first = fit(tmp_path / "first", data=grouped_rows())
    with pytest.raises(InputError, match=reason):
        fit(
            tmp_path / "second", data=grouped_rows()[other], weighting=WeightingConfig(weights_from=first.loss_history)
        )


@pytest.mark.parametrize("setting", ["group_column", "weights_from"])
def test_a_resumed_run_equals_an_unbroken_one(setting, tmp_path):
    value = "site" if setting == "group_column" else fit(tmp_path / "first", data=grouped_rows()).loss_history
    options = {"data": grouped_rows(), "weighting": WeightingConfig(**{setting: value}), "save_steps": 8}
    options |= {"save_strategy": "steps", "train_sampling_strategy": "random"}
    unbroken = fit(tmp_path / "unbroken", **options)
    assert_same_run(fit(tmp_path / "resumed", resume=str(tmp_path / "unbroken/checkpoint-8"), **options), unbroken)


@pytest.mark.parametrize(("column", "reason"), [("key", "names no groups"), ("sight", 'Did you mean "site"')])
def test_a_column_without_groups_is_refused(column, reason, tmp_path):
    with pytest.raises(InputError, match=reason):
        fit(tmp_path, data=grouped_rows(), weighting=WeightingConfig(group_column=column))


def test_a_stream_is_refused(tmp_path):
    with pytest.raises(InputError, match="stream"):
        fit(tmp_path, data=Stream(grouped_rows()), weighting=WeightingConfig(group_column="site"), max_steps=2)


def scored(*subgroups):
    """Each subgroup is its numbers of right and of wrong rows."""
    correct = np.concatenate([[True] * right + [False] * wrong for right, wrong in subgroups])
    return worst_group_metrics(np.repeat(2 * np.arange(len(subgroups)), list(map(sum, subgroups))), None, correct)


def test_one_lucky_row_of_a_small_group_does_not_outweigh_all_the_others():
    early, late = scored((700, 275), (12, 13)), scored((880, 95), (11, 14))
    assert (early["worst_group_accuracy"], late["worst_group_accuracy"]) == (0.48, 0.44)
    assert early["smoothed_worst_group_accuracy"] < late["smoothed_worst_group_accuracy"]


def test_a_large_group_is_judged_by_its_own_accuracy():
    assert scored((9000, 0), (400, 600))["smoothed_worst_group_accuracy"] == pytest.approx(0.4, abs=0.02)


def test_the_worst_group_chooses_the_best_epoch(tmp_path):
    validation = [row | {"site": "ab"[n % 2]} for n, row in enumerate(rows(150))]
    validation = [row | {"input_ids": row["input_ids"][:2]} for row in validation]
    trainer = fit(
        tmp_path,
        data=validation[:90],
        eval_dataset=validation,
        weighting=WeightingConfig(group_column="site"),
        epochs=6,
        optim="adamw_torch",
        learning_rate=0.02,
        eval_strategy="epoch",
        save_strategy="epoch",
        load_best_model_at_end=True,
    )
    logits = trainer.model.eval()(torch.tensor([row["input_ids"] for row in validation])).logits
    correct = {}
    for row, predicted in zip(validation, logits.argmax(1).tolist()):
        correct.setdefault((row["site"], row["labels"]), []).append(predicted == row["labels"])
    overall = np.mean(np.concatenate(list(correct.values())))
    smoothed = min(np.mean(subgroup + [overall] * 25) for subgroup in correct.values())
    log = [entry for entry in trainer.state.log_history if "eval_loss" in entry]
    best = max(log, key=lambda entry: entry["eval_smoothed_worst_group_accuracy"])
    assert len({entry["eval_worst_group_accuracy"] for entry in log}) > 1
    assert best["eval_worst_group_accuracy"] == pytest.approx(min(map(np.mean, correct.values())))
    assert trainer.state.best_metric == best["eval_smoothed_worst_group_accuracy"] == pytest.approx(smoothed)
