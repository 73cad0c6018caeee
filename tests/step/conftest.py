import pytest

from iwfit_hf.step.padding import planning

from tests.tiny import KEEN


@pytest.fixture
def keen(monkeypatch):
    monkeypatch.setattr(planning, "CPU", KEEN)
