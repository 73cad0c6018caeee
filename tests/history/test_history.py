import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from iwfit_hf import LossHistory
from iwfit_hf.history.table import SCRATCH_SLOT, Visits
from iwfit_hf.step.tasks import LabelMargins

from tests.tiny import std

visits = st.tuples(st.integers(SCRATCH_SLOT, 4), st.floats(0, 50, width=32))


@given(st.lists(st.lists(visits, min_size=1, max_size=8), max_size=6))
def test_running_statistics_equal_those_of_the_whole_lists(steps):
    history = LossHistory(5, keep_traces=True)
    expected = [[] for _ in range(5)]
    for step in steps:  # in which a row may come up more than once
        slots, losses = map(torch.tensor, zip(*step))
        history.table.record(Visits(slots, losses, torch.ones(len(step))))
        for slot, loss in step:
            if slot != SCRATCH_SLOT:
                expected[slot].append(loss)
    for row, row_losses in zip(history.to_dataset(), expected):
        assert row["losses"] == row_losses
        assert row["last_loss"] == pytest.approx(row_losses[-1] if row_losses else np.nan, nan_ok=True)
        assert row["loss_std"] == pytest.approx(std(row_losses), abs=1e-9)
        early = np.average(row_losses, weights=0.5 ** np.arange(len(row_losses))) if row_losses else np.nan
        assert row["early_loss"] == pytest.approx(early, abs=1e-4, nan_ok=True)
        assert row["mean_loss"] == pytest.approx(np.mean(row_losses) if row_losses else np.nan, nan_ok=True)


@given(st.lists(st.tuples(st.integers(1, 3), st.floats(0.01, 1)), min_size=1, max_size=12))
def test_a_rival_with_most_of_the_probability_is_kept(votes):
    history = LossHistory(1)
    for rival, prob in votes:
        zero = torch.tensor([0])
        one = torch.ones(1)
        prob = torch.tensor([prob])
        history.table.record(Visits(zero, one, one, LabelMargins(zero, one, prob, torch.tensor([rival]), prob)))
    [row] = history.to_dataset()
    totals = np.bincount(*zip(*votes))
    assert row["rival_label"] == totals.argmax() or totals.max() < 0.501 * totals.sum()
    assert row["mean_margin"] == pytest.approx(totals.sum() / len(votes), abs=1e-5)


def test_a_row_takes_at_most_64_bytes(tmp_path):
    LossHistory(100_000).save(tmp_path)
    assert (tmp_path / "_iwfit/loss_history.safetensors").stat().st_size <= 64 * 100_000
