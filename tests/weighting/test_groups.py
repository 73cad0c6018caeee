"""`group_column` and `weights_from`, against weights that are worked out here with plain Python."""

from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from iwfit_hf import InputError, WeightingConfig
from iwfit_hf.evaluation.groups import worst_group_metrics
from iwfit_hf.weighting import fixed as hard_rows
from iwfit_hf.weighting import groups

from tests.history.test_rows import Stream
from tests.tiny import assert_same_parameters, assert_same_run, bert, fit, reference, rows


def grouped_rows(count=48):
    return [row | {"site": "rare" if n % 6 == 0 else "usual"} for n, row in enumerate(rows(count, extra=True))]


def balanced(data):
    sizes = Counter((row["site"], row["labels"]) for row in data)
    return [1 / sizes[row["site"], row["labels"]] for row in data]


def raised(data, trainer):
    """The weights that `weights_from` should give after that run."""
    losses = list(trainer.loss_history.to_dataset()["early_loss"])
    weights = []
    for row, loss in zip(data, losses):
        of_class = [other_loss for other, other_loss in zip(data, losses) if other["labels"] == row["labels"]]
        is_hard = sum(other > loss for other in of_class) < hard_rows.HARD_SHARE * len(of_class)
        weights.append(hard_rows.HARD_WEIGHT if is_hard else 1)
    return weights


@given(st.lists(st.tuples(st.integers(0, 4), st.floats(0.01, 100)), min_size=1))
def test_balancing_gives_all_subgroups_one_total_and_keeps_the_sum(pairs):
    subgroups, weights = map(np.array, zip(*pairs))
    new = groups.balancing_weights(subgroups, weights)
    present = set(subgroups)
    assert [new[subgroups == one].sum() for one in present] == pytest.approx(
        [weights.sum() / len(present)] * len(present)
    )


def test_spellings_of_a_group_are_one_group_and_empty_cells_are_another():
    names = groups.group_names(["Yelp", " yelp", None, "", 1, "1.0", float("nan")])
    assert list(names) == ["Yelp", "Yelp", "(empty)", "(empty)", "1", "1", "(empty)"]


@pytest.mark.parametrize("rule", ["uniform", "soft_mixing"])
@pytest.mark.parametrize("step", [{"batch": 8}, {"batch": 2, "accumulate": 4}])
def test_each_pair_of_group_and_class_counts_alike(rule, step, tmp_path):
    data = grouped_rows()
    trainer = fit(tmp_path, data=data, weighting=WeightingConfig(rule, group_column="site"), **step)
    assert_same_parameters(trainer, reference(bert(), data, rule, fixed=balanced(data))[0])


@pytest.mark.parametrize("as_folder", [False, True])
def test_the_hard_rows_of_an_earlier_run_count_more(as_folder, tmp_path):
    data = grouped_rows()
    first = fit(tmp_path / "first", data=data, weighting="uniform")
    config = WeightingConfig("uniform", weights_from=tmp_path / "first" if as_folder else first.loss_history)
    second = fit(tmp_path / "second", data=data, weighting=config, batch=4, accumulate=2)
    assert set(raised(data, first)) == {1, hard_rows.HARD_WEIGHT}
    assert_same_parameters(second, reference(bert(), data, "uniform", fixed=raised(data, first))[0])


def test_hard_rows_are_found_by_id_in_another_order(tmp_path):
    data = grouped_rows()
    first = fit(tmp_path / "first", data=data, weighting=WeightingConfig("uniform", id_column="key"))
    config = WeightingConfig("uniform", id_column="key", weights_from=first.loss_history)
    second = fit(tmp_path / "second", data=data[::-1], weighting=config)
    assert_same_parameters(second, reference(bert(), data[::-1], "uniform", fixed=raised(data, first)[::-1])[0])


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
    return worst_group_metrics(np.repeat(2 * np.arange(len(subgroups)), list(map(sum, subgroups))), correct)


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
