import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from iwfit_hf.compare import storage
from iwfit_hf.compare.command import parallel_seconds
from iwfit_hf.compare.running import flipped
from iwfit_hf.compare.summary import mean_and_error, paired_difference

SEEDS = st.integers(0, 2**32 - 1)


def outcomes(rng, seeds, rows=400, by_seed=0.0, by_row=0.0, gain=0.0):
    """Which rows two methods get right. They share each row's ease, and are equally good unless there is a gain."""
    own = rng.normal(0, by_seed, (2, seeds, 1)) + rng.normal(0, by_row, (2, 1, rows))
    own[0] += gain
    return rng.normal(0.15, 1, rows) + own + rng.normal(0, 0.35, (2, seeds, rows)) > 0


def share_called(verdicts, trials, *args, **kwargs):
    rng = np.random.default_rng(0)
    return np.mean([paired_difference(*outcomes(rng, *args, **kwargs)).verdict in verdicts for _ in range(trials)])


@pytest.mark.parametrize(("seeds", "by_seed", "by_row"), [(3, 0, 0), (3, 0.1, 0), (5, 0.1, 0.3), (10, 0, 0.3)])
def test_equal_methods_are_called_different_about_one_time_in_twenty(seeds, by_seed, by_row):
    assert 0.025 < share_called(("better", "worse"), 800, seeds, by_seed=by_seed, by_row=by_row) < 0.07


def test_a_real_gain_is_found():
    assert share_called(("better",), 100, 5, rows=4000, gain=0.1) > 0.9


def test_without_row_effects_it_is_the_paired_t_test_over_seeds():
    first, second = np.zeros((2, 3, 900), bool)
    first[0, :100], first[1, 100:250], first[2, 250:380] = True, True, True
    found, expected = paired_difference(first, second), stats.ttest_rel(first.mean(1), second.mean(1))
    assert (found.low, found.high) == pytest.approx(expected.confidence_interval())


def test_without_seed_effects_it_is_the_paired_t_test_over_rows():
    first, second = outcomes(np.random.default_rng(0), 1)
    found = paired_difference(first.repeat(3, 0), second.repeat(3, 0))
    assert (found.low, found.high) == pytest.approx(stats.ttest_rel(first[0] * 1, second[0] * 1).confidence_interval())


@given(SEEDS, st.integers(2, 6), st.integers(2, 60))
def test_swapping_the_methods_mirrors_the_interval_and_order_does_not_matter(seed, seeds, rows):
    first, second = outcomes(rng := np.random.default_rng(seed), seeds, rows, 0.1, 0.3)
    order = rng.permutation(rows)
    found, mirrored = paired_difference(first, second), paired_difference(second[::-1, order], first[::-1, order])
    assert found.low <= found.mean == pytest.approx(first.mean() - second.mean())
    assert (found.low, found.high) == pytest.approx((-mirrored.high, -mirrored.low))


def test_one_seed_or_one_lucky_row_decides_nothing():
    first, second = np.zeros((2, 2, 50), bool)
    first[0, 0] = first[1, 1] = True
    assert paired_difference(first, second).verdict == "no measurable difference"
    assert paired_difference(~second[:1], second[:1]).verdict == "too few runs to tell"
    assert mean_and_error([0.5]) == {"mean": 0.5, "standard_error": None}
    assert mean_and_error([0.5, 0.7]) == pytest.approx({"mean": 0.6, "standard_error": 0.1})


@given(st.lists(st.booleans(), min_size=1))
def test_packed_rows_come_back(flags):
    assert storage.unpack(storage.pack(np.array(flags)), len(flags)).tolist() == flags


@given(SEEDS, st.integers(2, 6), st.floats(0, 0.9), st.sampled_from(["random", "neighbour"]))
def test_exactly_that_share_of_labels_becomes_wrong(seed, classes, share, kind):
    labels = (rng := np.random.default_rng(seed)).integers(classes, size=200)
    found = flipped(labels, classes, share, kind, rng)
    assert (found != labels).sum() == round(200 * share)
    assert 0 <= found.min() <= found.max() < classes
    assert kind == "random" or abs(found - labels).max() <= 1


def test_flips_are_spread_evenly():
    labels, rng = np.full(8000, 2), np.random.default_rng(0)
    assert np.bincount(flipped(labels, 5, 0.5, "random", rng)) == pytest.approx([1000, 1000, 4000, 1000, 1000], abs=90)
    assert np.bincount(flipped(labels, 5, 0.5, "neighbour", rng)) == pytest.approx([0, 2000, 4000, 2000], abs=90)


def test_an_interval_stays_within_what_is_possible():
    first, second = np.zeros((2, 2, 20), bool)
    first[0], second[1, :3] = True, True
    found = paired_difference(first, second)
    assert (found.low, found.high) == (-1, 1)


def test_the_seeds_that_an_open_question_needs_are_those_of_the_t_interval():
    first, second = np.zeros((2, 3, 9000), bool)
    first[0, :400], first[1, 400:450], second[2, 450:500] = True, True, True
    found, gains = paired_difference(first, second), first.mean(1) - second.mean(1)
    enough = next(n for n in range(3, 99) if stats.t.ppf(0.975, n - 1) * gains.std(ddof=1) / n**0.5 < gains.mean())
    assert found.needs == {"seeds": enough, "rows": 9000, "margin": pytest.approx(gains.mean())}


def test_where_the_rows_are_too_few_more_seeds_are_not_advised():
    first, second = np.zeros((2, 3, 100), bool)
    first[:, :6], second[:, 6:10] = True, True
    assert paired_difference(first, second).needs == {"seeds": 3, "rows": 1600, "margin": pytest.approx(0.02)}
    assert paired_difference(np.tile(first, 16), np.tile(second, 16)).needs is None


def test_copies_of_the_rows_hardly_narrow_the_interval():
    correct, baseline = outcomes(np.random.default_rng(0), 5, rows=100, by_row=0.5)
    copies = np.arange(100).repeat(4)
    single = paired_difference(correct, baseline)
    copied = paired_difference(correct[:, copies], baseline[:, copies], clusters=copies)
    assert 1 <= (copied.high - copied.low) / (single.high - single.low) < 1.15


@pytest.mark.parametrize(
    ("seconds", "jobs", "expected"),
    [([10] * 3, 1, 30), ([10] * 3, 2, 20), ([10] * 3, 3, 10), ([10] * 3, 16, 10), ([100, 1, 1], 3, 100)],
)
def test_the_time_estimate_splits_no_run_between_workers(seconds, jobs, expected):
    assert parallel_seconds(seconds, jobs) == expected
