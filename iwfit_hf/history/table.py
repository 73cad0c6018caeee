"""Running statistics of each row's loss, kept in tensors on the training device.

A row's *slot* is its index in those tensors. It is the row's position in the training set, except on a stream, where
slots are handed out as new ids arrive.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from torch import Tensor

from ..step.tasks import LabelMargins
from ..utils.tensors import map_fields, on_device, widest_float
from .columns import as_ids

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
    "mean_probs": (torch.float32, 0),  # shape (rows, classes)
    "out_of_fold_margin": (torch.float32, np.nan),
    "trust": (torch.float32, np.nan),
    "is_confirmed": (torch.bool, False),
}
_TRUST_COLUMNS = ("out_of_fold_margin", "trust", "is_confirmed")  # allocated by `start_trust`
_OPTIONAL_COLUMNS = ("mean_probs", *_TRUST_COLUMNS)
MIN_LOG_TRUST = -30.0  # keeps a trust above 0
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
    trust: Tensor | None  # None unless the run keeps a trust, and NaN for a row that has not been judged yet
    is_confirmed: Tensor | None

    def trust_after(self, margins: Tensor) -> Tensor | None:
        """Return the trust after a visit with these margins: the mean of the earlier trust and the model's."""
        if self.trust is None or self.is_confirmed is None:
            return None
        judged = trust_from_margins(margins).to(self.trust)
        return judged.where(self.trust.isnan(), (self.trust + judged) / 2).masked_fill(self.is_confirmed, 1)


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


def trust_from_margins(margins: Tensor) -> Tensor:
    """Return the label's probability divided by that of the most probable class."""
    return margins.clamp(MIN_LOG_TRUST, 0).exp()


def _id_index(ids: Sequence | pd.Index) -> pd.Index:
    try:
        return as_ids(ids)
    except (OverflowError, pa.ArrowException):  # a stream's ids may be of mixed types, or have more than 64 bits
        return pd.Index(ids, dtype=object)


def _id_arrays(ids: pd.Index) -> dict[str, np.ndarray]:
    """Return the ids in their stored form, without making a Python object of each."""
    if pd.api.types.is_integer_dtype(ids):
        return {"id_numbers": np.ascontiguousarray(ids)}
    if len(ids) == 0 or ids.dtype == object:
        return {"id_json": np.frombuffer(json.dumps(ids.tolist()).encode(), np.uint8)}
    texts = pa.array(ids, pa.large_string())
    if isinstance(texts, pa.ChunkedArray):
        texts = texts.chunk(0) if texts.num_chunks == 1 else texts.combine_chunks()
    _, offsets, data = texts.buffers()
    ends = np.frombuffer(offsets, np.int64)[texts.offset : texts.offset + len(texts) + 1]
    return {"id_offsets": ends, "id_text": np.frombuffer(data, np.uint8)}


def _stored_ids(arrays: Mapping[str, np.ndarray]) -> pd.Index | None:
    if "id_numbers" in arrays:
        return pd.Index(arrays["id_numbers"])
    if "id_json" in arrays:
        return _id_index(json.loads(arrays["id_json"].tobytes()))
    if "id_text" in arrays:
        offsets, text = pa.py_buffer(arrays["id_offsets"]), pa.py_buffer(arrays["id_text"])
        texts = pa.LargeStringArray.from_buffers(len(arrays["id_offsets"]) - 1, offsets, text)
        return as_ids(texts)
    return None


class HistoryTable:
    """One tensor for each statistic, indexed by slot.

    `recall` and `count_weights` never wait for the device. Nor does `record`, unless `may_repeat` is set.

    Attributes:
        size: The number of rows.
        traces: Each step's slots and losses, or None unless `keep_traces` is set.
        weight_counts: For each epoch, a histogram of the weights over `WEIGHT_BINS`.
    """

    _ids: pd.Index | None

    def __init__(self, size: int = 0, ids: Sequence | pd.Index | None = None, keep_traces: bool = False) -> None:
        self.size = size
        self.ids = ids
        self.traces: list[tuple[Tensor, Tensor]] | None = [] if keep_traces else None
        self.weight_counts: list[Tensor] = []
        self._columns = {
            name: torch.full((size + 1,), initial, dtype=dtype)
            for name, (dtype, initial) in _COLUMNS.items()
            if name not in _OPTIONAL_COLUMNS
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

        def optional(name: str) -> Tensor | None:
            return columns[name][slots] if name in columns else None

        return RowHistory(
            visits=visits,
            mean_loss=columns["mean_loss"][slots],
            loss_std=corrected_std(columns["m2"][slots], visits),
            mean_margin=columns["mean_margin"][slots],
            label=columns["label"][slots],
            mean_probs=optional("mean_probs"),
            trust=optional("trust"),
            is_confirmed=optional("is_confirmed"),
        )

    def start_trust(self, margins: np.ndarray, is_confirmed: np.ndarray) -> None:
        """Keep a trust for each row from now on, which starts from its out-of-fold margin, if that is not NaN."""
        judged = torch.from_numpy(margins).float()
        confirmed = torch.from_numpy(is_confirmed)
        trust = trust_from_margins(judged).masked_fill(confirmed, 1)
        for name, values in zip(_TRUST_COLUMNS, (judged, trust, confirmed)):
            dtype, initial = _COLUMNS[name]
            self._columns[name] = torch.full_like(self._columns["visits"], initial, dtype=dtype)
            self._columns[name][: self.size] = values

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
        trust = self.recall(slots).trust_after(margins.margins) if "trust" in columns else None
        if trust is not None:
            store("trust", trust)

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

    @property
    def ids(self) -> pd.Index | None:
        """The id in each slot, or None if rows are known by their positions."""
        if self._ids is not None and self._slot_by_id and len(self._slot_by_id) > len(self._ids):
            self._ids = _id_index(list(self._slot_by_id))
        return self._ids

    @ids.setter
    def ids(self, ids: Sequence | pd.Index | None) -> None:
        self._ids = None if ids is None else _id_index(ids)
        self._slot_by_id: dict[int | str, int] | None = None  # only for a stream, whose ids arrive one by one

    def slots_of(self, ids: Sequence | pd.Index, add: bool = False) -> np.ndarray:
        """Return the slots of `ids`. An unknown id gets a new slot if `add` is set, and otherwise the scratch slot."""
        assert self._ids is not None
        if self._slot_by_id is None:
            if not add:
                return self._ids.get_indexer(_id_index(ids))  # -1 for an unknown id
            self._slot_by_id = {row_id: slot for slot, row_id in enumerate(self._ids.tolist())}
        if add:
            for row_id in ids:
                self._slot_by_id.setdefault(row_id, len(self._slot_by_id))
        if len(self._slot_by_id) >= len(self._columns["visits"]):
            self._reallocate(slice(self.size), capacity=len(self._slot_by_id) + self.size // 4)
        self.size = len(self._slot_by_id)
        return np.array([self._slot_by_id.get(row_id, SCRATCH_SLOT) for row_id in ids], np.int64)

    def reorder(self, ids: Sequence | pd.Index) -> None:
        """Put the rows in the order of `ids`, which must be a permutation of `self.ids`."""
        order = on_device(self.slots_of(ids), self.device)
        self._reallocate(order, capacity=self.size)
        if self.traces is not None:
            slots, losses = self.joined_traces()
            self.traces = [(order.argsort()[slots], losses)]
        self.ids = ids

    def _reallocate(self, rows: slice | Tensor, capacity: int) -> None:
        """Copy `rows` to the start of new columns, which have `capacity` slots and the scratch slot."""
        for name, values in self._columns.items():
            _, initial = _COLUMNS[name]
            self._columns[name] = values.new_full((capacity + 1, *values.shape[1:]), initial)
            self._columns[name][: self.size] = values[rows]

    # Saving and loading

    def joined_traces(self) -> tuple[Tensor, Tensor]:
        """Return the slots and the losses of all recorded visits, in the order of the steps."""
        if not self.traces:
            return torch.zeros(0, dtype=torch.long, device=self.device), torch.zeros(0, device=self.device)
        slots = torch.cat([step_slots for step_slots, _ in self.traces])
        losses = torch.cat([step_losses for _, step_losses in self.traces])
        is_recorded = slots != SCRATCH_SLOT
        return slots[is_recorded], losses[is_recorded]

    def column(self, name: str) -> np.ndarray:
        """Return one statistic on the host. It may share the table's memory, so copy it to keep it."""
        dtype, _ = _COLUMNS[name]
        return self._columns[name][: self.size].cpu().to(dtype).numpy()

    def statistics(self) -> dict[str, np.ndarray]:
        """Return every `column` that the table has."""
        return {name: self.column(name) for name in self._columns}

    def state_dict(self) -> dict[str, np.ndarray]:
        """Return the arrays of the stored format."""
        arrays = self.statistics()
        counts = [epoch.cpu().numpy() for epoch in self.weight_counts]
        arrays["weight_counts"] = np.array(counts, np.int64).reshape(-1, len(WEIGHT_BINS))
        if self.ids is not None:
            arrays |= _id_arrays(self.ids)
        if self.traces is not None:
            slots, losses = self.joined_traces()
            arrays["trace_rows"] = slots.cpu().numpy()
            arrays["trace_losses"] = losses.cpu().numpy()
        return arrays

    def load_state_dict(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Replace the table's contents by arrays that `state_dict` returned."""
        self.size = len(arrays["visits"])
        self.ids = _stored_ids(arrays)
        self._columns = {name: torch.from_numpy(arrays[name]) for name in _COLUMNS if name in arrays}
        self._reallocate(slice(None), capacity=self.size)
        self.weight_counts = list(torch.from_numpy(arrays["weight_counts"]).int())
        self.traces = None
        if "trace_rows" in arrays:
            self.traces = [(torch.from_numpy(arrays["trace_rows"]), torch.from_numpy(arrays["trace_losses"]))]
        self.to(self.device)
