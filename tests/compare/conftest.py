import pytest

from iwfit_hf.compare import running, summary

from tests.jobs.conftest import files, sample  # noqa: F401


@pytest.fixture(autouse=True)
def quick(request, monkeypatch):
    """Drawing and timing cost more than these tiny runs, so only a test that asks for `in_full` does them."""
    if "in_full" not in request.fixturenames:
        monkeypatch.setattr(summary, "draw", lambda *_: {})
        monkeypatch.setattr(running, "_median_seconds", lambda _: 0.01)


@pytest.fixture
def in_full():
    pass
