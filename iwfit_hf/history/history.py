"""The loss history as users see it."""

import os
from collections.abc import Sequence
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import torch

from . import storage
from .table import BIN_VALUES, HistoryTable, spread


class LossHistory:
    """What training has seen of each row. Get one from `trainer.loss_history` or `LossHistory.load`.

    The attributes `table` and `notes` are for this package's own use, and may change.
    """

    def __init__(self, size: int = 0, ids: Sequence | None = None, keep_traces: bool = False) -> None:
        self.table = HistoryTable(size, ids, keep_traces)
        self.notes: dict[str, Any] = {}  # the run's own state, saved along

    def __len__(self) -> int:
        return self.table.size

    def to_dataset(self) -> datasets.Dataset:
        """One row for each training row, in order. `docs/history.md` lists the columns."""
        own = self.table.state_dict()
        seen = own["visits"] > 0
        columns = {
            "id": pa.array(np.arange(len(self)) if self.table.ids is None else self.table.ids),
            "visits": own["visits"],
            "mean_loss": np.where(seen, own["mean_loss"], np.nan),
            "loss_std": spread(torch.from_numpy(own["m2"]), torch.from_numpy(own["visits"])).numpy(),
            "early_loss": np.where(seen, own["early_loss"], np.nan),
            "last_loss": own["last_loss"],
            "last_weight": own["last_weight"],
        }
        if (own["label"] >= 0).any():
            columns |= {name: np.where(seen, own[name], np.nan) for name in ("mean_margin", "mean_prob")}
            columns |= {name: own[name] for name in ("label", "rival_label")}
        if "trace_rows" in own:
            offsets, order = np.concatenate([[0], own["visits"].cumsum()]), own["trace_rows"].argsort(kind="stable")
            columns["losses"] = pa.LargeListArray.from_arrays(offsets, own["trace_losses"][order])
        return datasets.Dataset(pa.table(columns))

    def weight_quantiles(self, quantiles: Sequence[float] = (0.05, 0.25, 0.5, 0.75, 0.95)) -> dict[int, list[float]]:
        """Those quantiles of the weights in each epoch, to within 1.1%. Within a step the weights' mean is 1."""
        return {
            epoch: np.quantile(BIN_VALUES, quantiles, weights=counts.cpu().numpy(), method="inverted_cdf").tolist()
            for epoch, counts in enumerate(self.table.weight_counts, start=1)
            if counts.any()
        }

    def save(self, folder: str | os.PathLike) -> None:
        """Write `folder/_iwfit/loss_history.safetensors`."""
        storage.write(storage.history_path(folder), self.table.state_dict(), self.notes)

    @classmethod
    def load(cls, folder: str | os.PathLike) -> "LossHistory":
        """Open the history of a checkpoint, or of a finished run's `output_dir`."""
        history = cls()
        arrays, history.notes = storage.read(storage.history_path(folder))
        history.table.load_state_dict(arrays)
        return history
