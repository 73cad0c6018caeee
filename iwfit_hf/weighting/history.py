"""Running statistics of each row's loss, in memory that does not grow with the epochs."""

import json
import os
from collections.abc import Sequence
from typing import Any

import datasets
import numpy as np
import pyarrow as pa

from . import storage

# name: (type, value before the first visit)
_FIELDS: dict[str, tuple[type, float]] = {
    "visits": (np.int32, 0),
    "mean_loss": (np.float64, 0),
    "m2": (np.float64, 0),  # Welford's sum of squared deviations
    "early_loss": (np.float32, 0),  # a mean in which each visit counts half as much as the one before
    "last_loss": (np.float32, np.nan),
    "last_weight": (np.float32, np.nan),
    "label": (np.int32, -1),
    "mean_margin": (np.float32, 0),
    "mean_prob": (np.float32, 0),
    "rival_label": (np.int32, -1),
    "rival_lead": (np.float32, 0),
}
_PROBS = "mean_probs"  # one number for each class, and so kept only for a run that pulls toward them
# An epoch's weights are counted in bins 2.2% apart, from 2^-10 to 2^10. The first bin stands for 0.
_BIN_VALUES = np.concatenate([[0], np.exp2(np.arange(-320, 321) / 32)])
_BIN_EDGES = _BIN_VALUES[1:] * np.exp2(-1 / 64)


def spread(m2: np.ndarray, visits: np.ndarray) -> np.ndarray:
    """std(h) = sqrt(var + var² / (n - 1)), which is 0 below two visits (Chang, Learned-Miller and McCallum 2017)."""
    var = m2 / np.maximum(visits, 1)
    return np.sqrt(var + var**2 / np.maximum(visits - 1, 1))


class LossHistory:
    """What training has seen of each row. Get one from `trainer.loss_history` or `LossHistory.load`."""

    def __init__(self, size: int = 0, ids: Sequence | None = None, keep_traces: bool = False) -> None:
        self._size = size
        self._ids = None if ids is None else list(ids)
        self._slots: dict | None = None  # by id; only a stream, which meets its rows as they come, builds this
        self._arrays: dict[str, np.ndarray] = {
            name: np.full(size, blank, kind) for name, (kind, blank) in _FIELDS.items()
        }
        self._weight_counts: list[np.ndarray] = []
        self._traces: list[tuple[np.ndarray, np.ndarray]] | None = [] if keep_traces else None
        self._notes: dict[str, Any] = {}  # the run's own state, saved along

    def __len__(self) -> int:
        return self._size

    def to_dataset(self) -> datasets.Dataset:
        """One row for each training row, in order. `docs/history.md` lists the columns."""
        own = {name: values[: self._size] for name, values in self._arrays.items()}
        seen = own["visits"] > 0
        columns = {
            "id": pa.array(np.arange(self._size) if self._ids is None else self._ids),
            "visits": own["visits"].copy(),  # Arrow would share the memory that training goes on changing
            "mean_loss": np.where(seen, own["mean_loss"], np.nan),
            "loss_std": spread(own["m2"], own["visits"]),
            "early_loss": np.where(seen, own["early_loss"], np.nan),
            "last_loss": own["last_loss"].copy(),
            "last_weight": own["last_weight"].copy(),
        }
        if (own["label"] >= 0).any():
            columns |= {name: np.where(seen, own[name], np.nan) for name in ("mean_margin", "mean_prob")}
            columns |= {name: own[name].copy() for name in ("label", "rival_label")}
        if self._traces is not None:
            slots, losses = self._joined_traces()
            offsets = np.concatenate([[0], own["visits"].cumsum()])
            columns["losses"] = pa.LargeListArray.from_arrays(offsets, losses[slots.argsort(kind="stable")])
        return datasets.Dataset(pa.table(columns))

    def weight_quantiles(self, quantiles: Sequence[float] = (0.05, 0.25, 0.5, 0.75, 0.95)) -> dict[int, list[float]]:
        """Those quantiles of the weights in each epoch, to within 1.1%. Within a step the weights' mean is 1."""
        return {
            epoch: np.quantile(_BIN_VALUES, quantiles, weights=counts, method="inverted_cdf").tolist()
            for epoch, counts in enumerate(self._weight_counts, start=1)
            if counts.any()
        }

    def save(self, folder: str | os.PathLike) -> None:
        """Write `folder/_iwfit/loss_history.safetensors`."""
        arrays = {name: values[: self._size] for name, values in self._arrays.items()}
        arrays["weight_counts"] = np.array(self._weight_counts, np.int64).reshape(-1, len(_BIN_VALUES))
        if self._ids is not None:
            arrays["ids"] = np.frombuffer(json.dumps(self._ids, separators=(",", ":")).encode(), np.uint8)
        if self._traces is not None:
            arrays["trace_rows"], arrays["trace_losses"] = self._joined_traces()
        storage.write(storage.history_path(folder), arrays, self._notes)

    @classmethod
    def load(cls, folder: str | os.PathLike) -> "LossHistory":
        """Open the history of a checkpoint, or of a finished run's `output_dir`."""
        arrays, notes = storage.read(storage.history_path(folder))
        history = cls(ids=json.loads(arrays["ids"].tobytes()) if "ids" in arrays else None)
        history._size, history._notes = len(arrays["visits"]), notes
        history._arrays = {name: arrays[name] for name in _FIELDS}
        if _PROBS in arrays:
            history._arrays[_PROBS] = arrays[_PROBS]
        history._weight_counts = list(arrays["weight_counts"])
        if "trace_rows" in arrays:
            history._traces = [(arrays["trace_rows"], arrays["trace_losses"])]
        return history

    # The rest is for the trainer. A slot is a row's place in the arrays.

    def _joined_traces(self) -> tuple[np.ndarray, np.ndarray]:
        slots, losses = zip((np.zeros(0, np.int64), np.zeros(0, np.float32)), *self._traces or [])
        return np.concatenate(slots), np.concatenate(losses).astype(np.float32)

    def _find(self, ids: Sequence, add: bool = False) -> np.ndarray:
        """The slots of these ids. A new id gets a slot if `add`, and else -1."""
        assert self._ids is not None
        if self._slots is None:
            self._slots = {one: slot for slot, one in enumerate(self._ids)}
        for one in ids if add else ():
            if self._slots.setdefault(one, self._size) == self._size:
                self._ids.append(one)
                self._size += 1
        if self._size > len(self._arrays["visits"]):
            for name, values in self._arrays.items():
                blank = 0 if name == _PROBS else _FIELDS[name][1]
                more = np.full((self._size // 4 + len(ids), *values.shape[1:]), blank, values.dtype)
                self._arrays[name] = np.concatenate([values, more])
        return np.array([self._slots.get(one, -1) for one in ids], np.int64)

    def _reorder(self, ids: list) -> None:
        order = self._find(ids)
        self._arrays = {name: values[order] for name, values in self._arrays.items()}
        if self._traces is not None:
            slots, losses = self._joined_traces()
            self._traces = [(order.argsort()[slots], losses)]
        self._ids, self._slots = ids, None

    def _recall(self, slots: np.ndarray, name: str) -> np.ndarray:
        """That statistic, which is 0 for slot -1."""
        values = self._arrays[name]
        found = np.zeros((len(slots), *values.shape[1:]), values.dtype)
        found[slots >= 0] = values[slots[slots >= 0]]
        return found

    def _recall_probs(self, slots: np.ndarray, classes: int) -> np.ndarray:
        if _PROBS not in self._arrays:
            self._arrays[_PROBS] = np.zeros((len(self._arrays["visits"]), classes), np.float32)
        return self._recall(slots, _PROBS)

    def _count_weights(self, weights: np.ndarray, epoch: int) -> None:
        while len(self._weight_counts) < epoch:
            self._weight_counts.append(np.zeros(len(_BIN_VALUES), np.int64))
        np.add.at(self._weight_counts[epoch - 1], np.searchsorted(_BIN_EDGES, weights), 1)

    def _record(self, slots: np.ndarray, rows: dict[str, np.ndarray]) -> None:
        """Add one step's visits. A row that the step met twice is added in two rounds."""
        if self._traces is not None:
            self._traces.append((slots, rows["loss"]))
        waiting = np.arange(len(slots))
        while len(waiting):
            firsts = np.unique(slots[waiting], return_index=True)[1]
            self._visit(slots[waiting[firsts]], {name: values[waiting[firsts]] for name, values in rows.items()})
            waiting = np.delete(waiting, firsts)

    def _visit(self, at: np.ndarray, rows: dict[str, np.ndarray]) -> None:
        own = self._arrays
        own["visits"][at] += 1
        visits, deviation = own["visits"][at], rows["loss"] - own["mean_loss"][at]
        own["mean_loss"][at] += deviation / visits
        own["m2"][at] += deviation**2 * (visits - 1) / visits
        own["early_loss"][at] += (rows["loss"] - own["early_loss"][at]) * 0.5**visits / (1 - 0.5**visits)
        own["last_loss"][at], own["last_weight"][at] = rows["loss"], rows["weight"]
        if "label" not in rows:
            return
        own["label"][at] = rows["label"]
        own["mean_margin"][at] += (rows["margin"] - own["mean_margin"][at]) / visits
        own["mean_prob"][at] += (rows["label_prob"] - own["mean_prob"][at]) / visits
        if "probs" in rows:
            own[_PROBS][at] += (rows["probs"] - own[_PROBS][at]) / visits[:, None]
        # A majority vote in constant memory (Boyer and Moore), each visit voting with its rival's probability.
        same = own["rival_label"][at] == rows["rival"]
        lead = own["rival_lead"][at] + np.where(same, rows["rival_prob"], -rows["rival_prob"])
        own["rival_label"][at] = np.where(lead <= 0, rows["rival"], own["rival_label"][at])
        own["rival_lead"][at] = np.abs(lead)
