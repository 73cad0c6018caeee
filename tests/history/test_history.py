import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from matplotlib import pyplot
from matplotlib.figure import Figure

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


def history_of(ids, steps=2):
    """Row n has the losses n, n + 1 and so on, and the weight 1."""
    history = LossHistory(len(ids), ids, keep_traces=True)
    slots = torch.arange(len(ids))
    for step in range(steps):
        weights = torch.ones(len(ids))
        history.table.record(Visits(slots, slots + float(step), weights))
        history.table.count_weights(weights, weights > 0, step + 1)
    return history


id_lists = st.one_of(
    st.lists(kind, min_size=1, max_size=6, unique=True)
    for kind in (st.text(), st.integers(-(2**63), 2**63 - 1), st.integers(0, 2**64 - 1), st.integers(-1, 2**128))
)


@given(id_lists)
def test_any_ids_find_their_rows_after_saving(tmp_path_factory, ids):
    folder = tmp_path_factory.mktemp("history")
    history_of(ids).save(folder)
    history = LossHistory.load(folder)
    assert list(history) == history.to_pandas().index.tolist() == ids
    assert [str(row_id) for row_id in history.to_dataset()["id"]] == list(map(str, ids))
    assert [history[row_id]["losses"] for row_id in ids] == [[n, n + 1] for n in range(len(ids))]


def test_ids_that_are_a_slice_of_longer_ones_are_saved_as_they_are(tmp_path):
    history_of(pd.Index(["a", "bb", "é", "d"], dtype="string[pyarrow]")[1:3]).save(tmp_path)
    assert list(LossHistory.load(tmp_path)) == ["bb", "é"]


def test_a_row_is_found_by_its_id_and_never_by_its_position():
    history = history_of([7, 0, 5])
    assert history[0] == history.to_dataset()[1]
    assert history.to_pandas().mean_loss.to_dict() == {7: 0.5, 0: 1.5, 5: 2.5}
    assert repr(history).startswith("LossHistory(3 rows by id, up to 2 visits each, rule=None, columns=['visits', ")
    for unknown in (1, -1, "7"):
        with pytest.raises(KeyError, match="no row with the id"):
            history[unknown]
    assert LossHistory(3)[2]["visits"] == 0


def test_what_was_read_does_not_change_with_later_steps():
    history = history_of([1, 2])
    frame, dataset = history.to_pandas(), history.to_dataset()
    history.table.record(Visits(torch.arange(2), torch.ones(2), torch.ones(2)))
    assert frame.visits.tolist() == list(dataset["visits"]) == [2, 2]


def test_the_pictures_show_the_rows_and_the_weights():
    history = history_of(["a", "b"], steps=3)
    left, right = Figure().subplots(1, 2)
    assert history.plot_data_map(left) is left
    np.testing.assert_allclose(left.collections[0].get_offsets(), [[std([0, 1, 2]), 1], [std([1, 2, 3]), 2]])
    assert history.plot_weights(right).lines[0].get_xydata().tolist() == [[1, 1], [2, 1], [3, 1]]


@pytest.mark.parametrize("plot", [LossHistory.plot_data_map, LossHistory.plot_weights])
def test_a_history_without_visits_gives_an_empty_picture_on_new_axes(plot):
    ax = plot(LossHistory(2))
    assert ax.get_xlabel()
    assert not np.isfinite(ax.dataLim.get_points()).any()
    pyplot.close(ax.figure)


def test_a_row_takes_at_most_64_bytes(tmp_path):
    LossHistory(100_000).save(tmp_path)
    assert (tmp_path / "_iwfit/loss_history.safetensors").stat().st_size <= 64 * 100_000
