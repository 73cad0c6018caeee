from pathlib import Path

import pytest

from iwfit_hf.comparison import estimates
from iwfit_hf.comparison.workers import Task


def forecast(seconds, jobs, after=None):
    tasks = [Task(name, int, Path(), None if name == after else after) for name in seconds]
    return estimates.Forecast(tasks, seconds, jobs)


@pytest.mark.parametrize(("jobs", "expected"), [(1, 30 + 3 * 10), (2, 30 + 2 * 10), (3, 30 + 10), (16, 30 + 10)])
def test_runs_wait_for_their_pretraining_and_are_not_split_between_workers(jobs, expected):
    assert forecast({"source": 30, "a": 10, "b": 10, "c": 10}, jobs, after="source").remaining() == expected


def test_a_forecast_follows_the_pace_so_far_and_credits_running_tasks(monkeypatch):
    ahead = forecast({"a": 1000, "b": 1500, "c": 100}, jobs=2)
    monkeypatch.setattr(estimates, "monotonic", lambda: 0)
    ahead.started("a")
    ahead.started("b")
    monkeypatch.setattr(estimates, "monotonic", lambda: 2000)
    ahead.ended("a", 2000)
    assert ahead.remaining() == pytest.approx(2 * 1500 - 2000, rel=0.01)
    ahead.ended("b", None)
    assert ahead.remaining() == pytest.approx(2 * 100, rel=0.01)
