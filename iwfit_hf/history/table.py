"""Running statistics of each row's loss, kept in tensors on the training device.

A row's *slot* is its index in those tensors. It is the row's position in the training set, except on a stream, where
slots are handed out as new ids arrive.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter

import numpy as np
import torch
from torch import Tensor

from ..step.tasks import LabelMargins
from ..utils.tensors import map_fields, on_device, widest_float

# Rows that must not be recorded are written to this extra slot. Filtering them out would wait for the device.
SCRATCH_SLOT = -1
# name: (dtype, value before the first visit)
_COLUMNS: dict[str, tuple[torch.dtype, float]] = {
    "visits": (torch.int32, 0),
    "mean_loss": (torch.float64, 0),
    "m2": (torch.float64, 0),  # Welford's sum of squared deviations
    "early_loss": (torch.float32, 0),  # a mean in which each visit counts half as much as the one before
    "last_loss": (torch.float32, np.nan),
    "last_weight": (torch.float32, np.nan),
    "label": (torch.int32, -1),
    "mean_margin": (torch.float32, 0),
    "mean_prob": (torch.float32, 0),
    "rival_label": (torch.int32, -1),  # the most probable class other than the label, by a running vote
    "rival_lead": (torch.float32, 0),  # its lead in that vote
    "mean_probs": (torch.float32, 0),  # shape (rows, classes), so it is allocated only if visits have `probs`
}
# An epoch's weights are counted in bins 2.2% apart, from 2^-10 to 2^10. The first bin stands for 0.
WEIGHT_BINS = np.concatenate([[0], np.exp2(np.arange(-320, 321) / 32)])


@dataclass(frozen=True)
class RowHistory:
    """The statistics of some rows' earlier visits. Before the first visit the label is -1, and the others are 0."""

    visits: Tensor
    mean_loss: Tensor
    loss_std: Tensor
    mean_margin: Tensor
    label: Tensor
    mean_probs: Tensor | None


@dataclass(frozen=True)
class Visits:
    """One optimizer step's results, with one entry a row. A row may occur more than once."""

    slots: Tensor
    losses: Tensor
    weights: Tensor
    margins: LabelMargins | None = None
    probs: Tensor | None = None


def corrected_std(m2: Tensor, visits: Tensor) -> Tensor:
    """Compute sqrt(var + var² / (visits - 1)) (Chang, Learned-Miller and McCallum 2017). It is 0 below two visits."""
    var = m2 / visits.clamp(min=1)
    return (var + var.square() / (visits - 1).clamp(min=1)).sqrt()


class HistoryTable:
    """One tensor for each statistic, indexed by slot.

    `recall` and `count_weights` never wait for the device. Nor does `record`, unless `may_repeat` is set.

    Attributes:
        size: The number of rows.
        ids: The id in each slot, or None if rows are known by their positions.
        traces: Each step's slots and losses, or None unless `keep_traces` is set.
        weight_counts: For each epoch, a histogram of the weights over `WEIGHT_BINS`.
    """

    def __init__(self, size: int = 0, ids: Sequence | None = None, keep_traces: bool = False) -> None:
        self.size = size
        self.ids = None if ids is None else list(ids)
        self.traces: list[tuple[Tensor, Tensor]] | None = [] if keep_traces else None
        self.weight_counts: list[Tensor] = []
        self._slot_by_id: dict[int | str, int] | None = None  # built on first use, since few runs need it
        self._columns = {
            name: torch.full((size + 1,), initial, dtype=dtype)
            for name, (dtype, initial) in _COLUMNS.items()
            if name != "mean_probs"
        }
        self.to(torch.device("cpu"))

    def to(self, device: torch.device) -> None:
        """Move the table to a device, in place."""

        def moved(values: Tensor) -> Tensor:
            return values.to(widest_float(device) if values.dtype == torch.float64 else values.dtype).to(device)

        self.device = device
        self._columns = {name: moved(values) for name, values in self._columns.items()}
        self.weight_counts = [moved(counts) for counts in self.weight_counts]
        self._bin_edges = on_device(WEIGHT_BINS[1:] * np.exp2(-1 / 64), device)
        if self.traces:
            self.traces = [(moved(slots), moved(losses)) for slots, losses in self.traces]

    def recall(self, slots: Tensor) -> RowHistory:
        """Return the history of the rows in `slots`."""
        columns = self._columns
        visits = columns["visits"][slots]
        return RowHistory(
            visits=visits,
            mean_loss=columns["mean_loss"][slots],
            loss_std=corrected_std(columns["m2"][slots], visits),
            mean_margin=columns["mean_margin"][slots],
            label=columns["label"][slots],
            mean_probs=columns["mean_probs"][slots] if "mean_probs" in columns else None,
        )

    def record(self, visits: Visits, may_repeat: bool = True) -> None:
        """Add a step's visits. If a row occurs several times, its visits are added one after another."""
        if self.traces is not None:
            self.traces.append((visits.slots, visits.losses.float()))
        if visits.probs is not None and "mean_probs" not in self._columns:
            self._columns["mean_probs"] = visits.probs.new_zeros(len(self._columns["visits"]), visits.probs.shape[1])
        if not may_repeat:
            self._record_distinct(visits)
            return
        slots = visits.slots.cpu().numpy()
        remaining = np.flatnonzero(slots != SCRATCH_SLOT)
        while len(remaining):
            _, first_occurrences = np.unique(slots[remaining], return_index=True)
            selected = on_device(remaining[first_occurrences], self.device)
            self._record_distinct(map_fields(itemgetter(selected), visits))
            remaining = np.delete(remaining, first_occurrences)

    def _record_distinct(self, visits: Visits) -> None:
        """Add visits among which no slot but the scratch slot occurs twice."""
        columns = self._columns
        slots = visits.slots

        def store(name: str, values: Tensor) -> None:
            columns[name][slots] = values.to(columns[name].dtype)

        def update_mean(name: str, values: Tensor, rate: Tensor) -> None:
            store(name, columns[name][slots].lerp(values.float(), rate))

        count = columns["visits"][slots] + 1
        store("visits", count)
        count = count.float()
        store("last_loss", visits.losses)
        store("last_weight", visits.weights)
        update_mean("early_loss", visits.losses, (count.exp2() - 1).reciprocal())

        # Welford's update
        old_mean = columns["mean_loss"][slots]
        deviation = visits.losses - old_mean
        new_mean = old_mean + deviation / count
        store("mean_loss", new_mean)
        store("m2", columns["m2"][slots].addcmul(deviation, visits.losses - new_mean))

        margins = visits.margins
        if margins is None:
            return
        rate = count.reciprocal()
        store("label", margins.labels)
        update_mean("mean_margin", margins.margins, rate)
        update_mean("mean_prob", margins.label_probs, rate)
        if visits.probs is not None:
            update_mean("mean_probs", visits.probs, rate[:, None])

        # A majority vote in constant memory (Boyer and Moore), each visit voting with its rival's probability.
        old_rival = columns["rival_label"][slots]
        votes = margins.rival_probs.where(old_rival == margins.rivals, -margins.rival_probs)
        lead = columns["rival_lead"][slots] + votes
        store("rival_label", old_rival.where(lead > 0, margins.rivals))
        store("rival_lead", lead.abs())

    def count_weights(self, weights: Tensor, kept: Tensor, epoch: int) -> None:
        """Add the `weights` of the rows that are `kept` to the histogram of `epoch`, which counts from 1."""
        while len(self.weight_counts) < epoch:
            self.weight_counts.append(torch.zeros(len(WEIGHT_BINS), dtype=torch.int32, device=self.device))
        bins = torch.bucketize(weights.to(self._bin_edges), self._bin_edges)
        self.weight_counts[epoch - 1].index_add_(0, bins, kept.int())

    # Rows by id

    def slots_of(self, ids: Sequence, add: bool = False) -> np.ndarray:
        """Return the slots of `ids`. An unknown id gets a new slot if `add` is set, and otherwise the scratch slot."""
        assert self.ids is not None
        if self._slot_by_id is None:
            self._slot_by_id = {row_id: slot for slot, row_id in enumerate(self.ids)}
        if add:
            for row_id in ids:
                if row_id not in self._slot_by_id:
                    self._slot_by_id[row_id] = len(self.ids)
                    self.ids.append(row_id)
        if len(self.ids) >= len(self._columns["visits"]):
            self._reallocate(slice(self.size), capacity=len(self.ids) + self.size // 4)
        self.size = len(self.ids)
        return np.array([self._slot_by_id.get(row_id, SCRATCH_SLOT) for row_id in ids], np.int64)

    def reorder(self, ids: list) -> None:
        """Put the rows in the order of `ids`, which must be a permutation of `self.ids`."""
        order = on_device(self.slots_of(ids), self.device)
        self._reallocate(order, capacity=self.size)
        if self.traces is not None:
            slots, losses = self._joined_traces()
            self.traces = [(order.argsort()[slots], losses)]
        self.ids = ids
        self._slot_by_id = None

    def _reallocate(self, rows: slice | Tensor, capacity: int) -> None:
        """Copy `rows` to the start of new columns, which have `capacity` slots and the scratch slot."""
        for name, values in self._columns.items():
            _, initial = _COLUMNS[name]
            self._columns[name] = values.new_full((capacity + 1, *values.shape[1:]), initial)
            self._columns[name][: self.size] = values[rows]

    # Saving and loading

    def _joined_traces(self) -> tuple[Tensor, Tensor]:
        """Return the slots and the losses of all recorded visits, in the order of the steps."""
        if not self.traces:
            return torch.zeros(0, dtype=torch.long, device=self.device), torch.zeros(0, device=self.device)
        slots = torch.cat([step_slots for step_slots, _ in self.traces])
        losses = torch.cat([step_losses for _, step_losses in self.traces])
        is_recorded = slots != SCRATCH_SLOT
        return slots[is_recorded], losses[is_recorded]

    def column(self, name: str) -> np.ndarray:
        """Return a copy of one statistic on the host."""
        dtype, _ = _COLUMNS[name]
        return self._columns[name][: self.size].to("cpu", copy=True).to(dtype).numpy()

    def state_dict(self) -> dict[str, np.ndarray]:
        """Return the arrays of the stored format."""
        arrays = {name: self.column(name) for name in self._columns}
        counts = [epoch.cpu().numpy() for epoch in self.weight_counts]
        arrays["weight_counts"] = np.array(counts, np.int64).reshape(-1, len(WEIGHT_BINS))
        if self.ids is not None:
            arrays["ids"] = np.frombuffer(json.dumps(self.ids, separators=(",", ":")).encode(), np.uint8)
        if self.traces is not None:
            slots, losses = self._joined_traces()
            arrays["trace_rows"] = slots.cpu().numpy()
            arrays["trace_losses"] = losses.cpu().numpy()
        return arrays

    def load_state_dict(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Replace the table's contents by arrays that `state_dict` returned."""
        self.size = len(arrays["visits"])
        self._slot_by_id = None
        self.ids = json.loads(arrays["ids"].tobytes()) if "ids" in arrays else None
        self._columns = {name: torch.from_numpy(arrays[name]) for name in _COLUMNS if name in arrays}
        self._reallocate(slice(None), capacity=self.size)
        self.weight_counts = list(torch.from_numpy(arrays["weight_counts"]).int())
        self.traces = None
        if "trace_rows" in arrays:
            self.traces = [(torch.from_numpy(arrays["trace_rows"]), torch.from_numpy(arrays["trace_losses"]))]
        self.to(self.device)
