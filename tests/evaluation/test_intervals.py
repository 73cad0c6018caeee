"""The intervals, against SciPy and against how often they hold the truth."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import f1_score

from iwfit_hf.evaluation import intervals
from iwfit_hf.evaluation.intervals import accuracy_interval, paired_accuracy_interval
from iwfit_hf.evaluation.problems import RegressionProblem, SingleLabelProblem
from iwfit_hf.evaluation.scores import Predictions, score


@given(st.lists(st.booleans(), min_size=1, max_size=200))
def test_independent_rows_get_wilsons_interval(correct):
    expected = stats.binomtest(sum(correct), len(correct)).proportion_ci(method="wilson")
    assert accuracy_interval(np.array(correct)) == pytest.approx(expected, abs=1e-9)
    assert accuracy_interval(np.array(correct), np.arange(len(correct))) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("share", [0.7, 1.0])
def test_copies_of_rows_do_not_narrow_the_interval(share):
    correct = np.arange(200) < 200 * share
    copied = accuracy_interval(correct.repeat(5), np.arange(200).repeat(5))
    assert copied == pytest.approx(accuracy_interval(correct), abs=1e-3)


def test_out_of_fold_predictions_get_a_wider_interval():
    labels = (np.arange(225) < 45).astype(int)
    found = score(SingleLabelProblem("ab"), Predictions(labels, np.tile([1.0, 0], (225, 1)), out_of_fold=True))
    assert found["accuracy_interval"] == pytest.approx(stats.binomtest(80, 100).proportion_ci(method="wilson"))
    true, errors = np.random.default_rng(0).normal(size=(2, 200))
    both = [Predictions(true, true + errors, out_of_fold=out_of_fold) for out_of_fold in (False, True)]
    held_out, by_folds = (np.ptp(score(RegressionProblem(["score"]), rows)["rmse_interval"]) for rows in both)
    assert by_folds == pytest.approx(1.5 * held_out)


def test_the_interval_of_clustered_rows_holds_the_truth_nineteen_times_in_twenty():
    rng = np.random.default_rng(0)
    holds = []
    for _ in range(400):
        clusters = np.arange(40).repeat(rng.integers(1, 12, 40))
        correct = rng.random(len(clusters)) < rng.beta(0.7, 0.3, 40)[clusters]
        ends = [accuracy_interval(correct, clusters), accuracy_interval(correct)]
        holds.append([low < 0.7 < high for low, high in ends])
    by_cluster, by_row = np.mean(holds, axis=0)
    assert by_row < 0.8 < 0.93 < by_cluster < 0.99


@pytest.mark.parametrize(("rows", "copies"), [(30, 1), (500, 1), (60, 4)])
def test_the_paired_interval_holds_the_truth_nineteen_times_in_twenty(rows, copies):
    draws = np.random.default_rng(0).choice(4, (1000, rows), p=[0.15, 0.1, 0.05, 0.7]).repeat(copies, axis=1)
    clusters = np.arange(rows).repeat(copies) if copies > 1 else None
    ends = np.array([paired_accuracy_interval(draw % 2 == 1, draw > 1, clusters) for draw in draws])
    assert 0.93 < np.mean((ends[:, 0] < 0.05) & (ends[:, 1] > 0.05)) < 0.98


@pytest.mark.parametrize(("name", "power"), [("mae", 1), ("rmse", 2)])
@pytest.mark.parametrize("max_blocks", [1000, 150])
def test_the_resampled_interval_of_an_error_is_scipys(name, power, max_blocks, monkeypatch):
    monkeypatch.setattr(intervals, "MAX_BLOCKS", max_blocks)
    true, *errors = np.random.default_rng(0).normal(size=(3, 300))
    ours, theirs = true + errors[0], true + errors[0] + errors[1] / 2

    def gain(*pair, axis):
        first, second = ((np.abs(errors) ** power).mean(axis) ** (1 / power) for errors in pair)
        return first - second

    expected = stats.bootstrap((ours - true, theirs - true), gain, paired=True, method="percentile", random_state=0)
    problem = RegressionProblem(["score"])
    found = problem.interval(name, true, ours, theirs, None)
    assert found == pytest.approx(expected.confidence_interval, abs=0.008)
    copied = (values.repeat(3) for values in (true, ours, theirs, np.arange(300)))
    assert problem.interval(name, *copied) == pytest.approx(found)


@given(st.integers(0, 2**32 - 1))
def test_the_macro_f1_of_a_resample_is_scikit_learns(seed):
    rng = np.random.default_rng(seed)
    true, predicted, times = rng.integers(5, size=(3, 12))
    times[0] += 1
    problem = SingleLabelProblem("abcdef")
    totals = intervals.macro_f1_totals(problem.indicators(true), problem.indicators(predicted))
    expected = f1_score(true.repeat(times), predicted.repeat(times), average="macro")
    assert totals.metric(times[None] @ totals.terms) == pytest.approx([expected])
