"""The loss history as users see it."""

import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import torch

from . import storage
from .table import WEIGHT_BINS, HistoryTable, corrected_std

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_PLOTTED_ROWS = 3000
BLUE = "#2563b8"
ORANGE = "#d9650d"


def _new_axes() -> "Axes":
    from matplotlib import pyplot  # which is slow to import, and chooses a backend

    return pyplot.subplots(layout="constrained")[1]


class LossHistory:
    """Statistics of each training row's loss over a run.

    Get one from `trainer.loss_history` or `LossHistory.load`. The attributes `table` and `notes` are internal, and may
    change.

    Args:
        size: The number of rows.
        ids: Each row's id. Without them, a row is known by its position.
        keep_traces: Keep every loss of every row, and not only their statistics.

    Example:
        ```python
        history = LossHistory.load("out")
        hardest = history.to_pandas().nlargest(10, "mean_loss")
        history[hardest.index[0]]  # one row's statistics, by its id
        ```
    """

    def __init__(self, size: int = 0, ids: Sequence | pd.Index | None = None, keep_traces: bool = False) -> None:
        self.table = HistoryTable(size, ids, keep_traces)
        self.notes = storage.RunNotes()

    def __len__(self) -> int:
        return self.table.size

    def __repr__(self) -> str:
        visits = self.table.column("visits")
        known_by = "position" if self.table.ids is None else "id"
        return (
            f"LossHistory({len(self):,} rows by {known_by}, up to {visits.max(initial=0)} visits each, "
            f"rule={self.notes.rule!r}, columns={list(self._columns(np.arange(0)))})"
        )

    def __getitem__(self, row_id: int | str) -> dict[str, Any]:
        """Return the entries of `to_dataset` for the row with that id, which is its position if it has no other.

        Raises:
            KeyError: If no row has that id.
        """
        slot = self._ids.get_indexer(pd.Index([row_id]))[0]
        if slot < 0:
            raise KeyError(f"The history has no row with the id {row_id!r}. Its ids begin {self._ids[:3].tolist()}.")
        return {"id": row_id, **pa.table(self._columns(np.array([slot]))).to_pylist()[0]}

    def __iter__(self) -> Iterator[int | str]:
        return iter(self._ids)

    @property
    def _ids(self) -> pd.Index:
        return pd.RangeIndex(len(self)) if self.table.ids is None else self.table.ids

    def _columns(self, slots: np.ndarray) -> dict[str, Any]:
        """Return a copy of the statistics in those slots, as users see them."""
        arrays = self.table.statistics()
        is_single_label = (arrays["label"] >= 0).any()
        ends = arrays["visits"].cumsum() if self.table.traces is not None else None
        arrays = {name: values[slots] for name, values in arrays.items()}
        visited = arrays["visits"] > 0
        loss_std = corrected_std(torch.from_numpy(arrays["m2"]), torch.from_numpy(arrays["visits"]))
        columns = {
            "visits": arrays["visits"],
            "mean_loss": np.where(visited, arrays["mean_loss"], np.nan),
            "loss_std": loss_std.numpy(),
            "early_loss": np.where(visited, arrays["early_loss"], np.nan),
            "last_loss": arrays["last_loss"],
            "last_weight": arrays["last_weight"],
        }
        if is_single_label:
            columns["mean_margin"] = np.where(visited, arrays["mean_margin"], np.nan)
            columns["mean_prob"] = np.where(visited, arrays["mean_prob"], np.nan)
            columns["label"] = arrays["label"]
            columns["rival_label"] = arrays["rival_label"]
        if "trust" in arrays:
            columns["out_of_fold_margin"] = arrays["out_of_fold_margin"]
            columns["trust"] = arrays["trust"]
        if ends is not None:
            visited_slots, losses = (values.cpu().numpy() for values in self.table.joined_traces())
            by_row = losses[visited_slots.argsort(kind="stable")]
            columns["losses"] = pa.LargeListArray.from_arrays(np.append(0, ends), by_row).take(slots)
        return columns

    def to_pandas(self) -> pd.DataFrame:
        """Return the columns of `to_dataset` as a `DataFrame` that is indexed by id."""
        return pa.table(self._columns(np.arange(len(self)))).to_pandas().set_index(self._ids.rename("id"))

    def to_dataset(self) -> datasets.Dataset:
        """Return a `datasets.Dataset` with one row for each training row, in the same order.

        The columns are `id`, `visits`, `mean_loss`, `loss_std`, `early_loss`, `last_loss`, `last_weight`, and further
        ones that depend on the task and the settings. The page on the loss history explains each.
        """
        ids = self._ids
        if ids.dtype == object:  # which Arrow cannot hold if they are integers of more than 64 bits
            ids = ids.map(str)
        return datasets.Dataset(pa.table({"id": pa.array(ids), **self._columns(np.arange(len(self)))}))

    def weight_quantiles(self, quantiles: Sequence[float] = (0.05, 0.25, 0.5, 0.75, 0.95)) -> dict[int, list[float]]:
        """Return quantiles of the rows' weights in each epoch, to within 1.1%. A step's weights have the mean 1.

        Args:
            quantiles: Numbers from 0 to 1.

        Returns:
            For each epoch, counted from 1, one weight for each of `quantiles`.
        """
        return {
            epoch: np.quantile(WEIGHT_BINS, quantiles, weights=counts.cpu().numpy(), method="inverted_cdf").tolist()
            for epoch, counts in enumerate(self.table.weight_counts, start=1)
            if counts.any()
        }

    def plot_data_map(self, ax: "Axes | None" = None) -> "Axes":
        """Draw each row's mean loss against its spread. Of a large history, a sample is drawn.

        Easy rows lie at the bottom left, and ambiguous ones on the right. Wrong labels tend to lie at the top.

        Args:
            ax: The matplotlib axes to draw on. By default a new figure is made.
        """
        ax = ax or _new_axes()
        slots = np.flatnonzero(self.table.column("visits"))
        if len(slots) > MAX_PLOTTED_ROWS:
            slots = np.random.default_rng(0).choice(slots, MAX_PLOTTED_ROWS, replace=False)
        rows = pa.table(self._columns(slots)).to_pandas()
        kinds = [("row", rows, BLUE)]
        if "mean_margin" in rows:
            is_disputed = rows.mean_margin < 0
            kinds = [("label preferred", rows[~is_disputed], BLUE), ("another preferred", rows[is_disputed], ORANGE)]
        for name, part, colour in kinds:
            ax.scatter(part.loss_std, part.mean_loss, s=9, color=colour, alpha=0.5, linewidths=0, label=name)
        ax.set(title=f"Data map of {len(rows):,} rows", xlabel="spread of the loss", ylabel="mean loss")
        if len(kinds) > 1:
            ax.legend(loc="best", markerscale=2)
        return ax

    def plot_weights(self, ax: "Axes | None" = None) -> "Axes":
        """Draw the median and the spread of the rows' weights in each epoch. A step's weights have the mean 1.

        Args:
            ax: The matplotlib axes to draw on. By default a new figure is made.
        """
        ax = ax or _new_axes()
        quantiles = self.weight_quantiles()
        epochs = list(quantiles)
        lowest, low, median, high, highest = np.reshape(list(quantiles.values()), (-1, 5)).T
        ax.fill_between(epochs, lowest, highest, color="#cddcf3", label="middle 90%")
        ax.fill_between(epochs, low, high, color="#8fb1e3", label="middle half")
        ax.plot(epochs, median, color=BLUE, marker=".", label="median")
        ax.set(title="Weights", xlabel="epoch", ylabel="weight")
        ax.locator_params("x", integer=True, min_n_ticks=1)
        ax.legend()
        return ax

    def save(self, folder: str | os.PathLike) -> None:
        """Write the history to `folder/_iwfit/loss_history.safetensors`.

        Args:
            folder: The folder to write to, which is created if necessary.
        """
        storage.write(storage.history_path(folder), self.table.state_dict(), self.notes)

    @classmethod
    def load(cls, folder: str | os.PathLike) -> "LossHistory":
        """Read a saved history.

        Args:
            folder: A checkpoint, or the `output_dir` of a finished run.

        Raises:
            FileNotFoundError: If the folder has no history.
            InputError: If the file is damaged, or from a newer version of this package.
        """
        history = cls()
        arrays, history.notes = storage.read(storage.history_path(folder))
        history.table.load_state_dict(arrays)
        return history
