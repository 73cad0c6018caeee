import pytest

from iwfit_hf.padding import planning


@pytest.fixture(autouse=True)
def group_as_for_a_wide_model(monkeypatch):
    """The tests' models are so narrow that all rows would share one group."""
    group_rows = planning.group_rows
    monkeypatch.setattr(
        planning,
        "group_rows",
        lambda lengths, _, by_groups: group_rows(lengths, 256 if by_groups else 2048, by_groups),
    )
