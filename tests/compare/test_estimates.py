import pytest

from iwfit_hf.compare.estimates import parallel_seconds


@pytest.mark.parametrize(("jobs", "expected"), [(1, 3 * 10), (2, 2 * 10), (3, 10), (16, 10)])
def test_a_run_is_not_split_between_workers(jobs, expected):
    assert parallel_seconds([10, 10, 10], jobs) == expected


def test_the_estimate_is_at_least_the_longest_run():
    assert parallel_seconds([100, 1, 1], jobs=3) == 100
