"""Running statistics of each row's loss, as tensors on the training device. A slot is a row's place in them."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..tasks.base import Rivalry
from ..tensors import each_field, on_device, widest_float

SPARE = -1  # the slot of whatever is not to be kept, so that no tensor's shape depends on the data
# name: (type, value before the first visit)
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
    "rival_label": (torch.int32, -1),
    "rival_lead": (torch.float32, 0),
    "mean_probs": (torch.float32, 0),  # one number for each class, and so kept only once visits bring them
}
# An epoch's weights are counted in bins 2.2% apart, from 2^-10 to 2^10. The first bin stands for 0.
BIN_VALUES = np.concatenate([[0], np.exp2(np.arange(-320, 321) / 32)])


@dataclass(frozen=True)
class Past:
    """What earlier steps saw of some rows. All but the label are 0 before the first visit."""

    visits: Tensor
    mean_loss: Tensor
    loss_std: Tensor
    mean_margin: Tensor
    label: Tensor
    mean_probs: Tensor | None


@dataclass(frozen=True)
class Visits:
    """What one step saw of its rows. A row may come up more than once."""

    slots: Tensor
    losses: Tensor
    weights: Tensor
    rivalry: Rivalry | None = None
    probs: Tensor | None = None


def spread(m2: Tensor, visits: Tensor) -> Tensor:
    """std(h) = sqrt(var + var² / (n - 1)), which is 0 below two visits (Chang, Learned-Miller and McCallum 2017)."""
    var = m2 / visits.clamp(min=1)
    return (var + var**2 / (visits - 1).clamp(min=1)).sqrt()


class HistoryTable:
    """`recall`, `record` and `count_weights` never wait for the device."""

    def __init__(self, size: int = 0, ids: Sequence | None = None, keep_traces: bool = False) -> None:
        self.size = size
        self.ids = None if ids is None else list(ids)
        self.traces: list[tuple[Tensor, Tensor]] | None = [] if keep_traces else None
        self.weight_counts: list[Tensor] = []  # a histogram for each epoch
        self._slots: dict | None = None  # by id; only a stream, which meets its rows as they come, needs this
        self._columns = {
            name: torch.full((size + 1,), blank, dtype=kind)
            for name, (kind, blank) in _COLUMNS.items()
            if name != "mean_probs"
        }
        self.to(torch.device("cpu"))

    def to(self, device: torch.device) -> None:
        def moved(values: Tensor) -> Tensor:
            return values.to(widest_float(device) if values.dtype == torch.float64 else values.dtype).to(device)

        self.device = device
        self._columns = {name: moved(values) for name, values in self._columns.items()}
        self.weight_counts = [moved(counts) for counts in self.weight_counts]
        self._bin_edges = on_device(BIN_VALUES[1:] * np.exp2(-1 / 64), device)
        if self.traces:
            self.traces = [(moved(slots), moved(losses)) for slots, losses in self.traces]

    def recall(self, slots: Tensor) -> Past:
        own = self._columns
        visits, probs = own["visits"][slots], own["mean_probs"][slots] if "mean_probs" in own else None
        loss_std = spread(own["m2"][slots], visits)
        return Past(visits, own["mean_loss"][slots], loss_std, own["mean_margin"][slots], own["label"][slots], probs)

    def record(self, visits: Visits) -> None:
        if self.traces is not None:
            self.traces.append((visits.slots, visits.losses.float()))
        if visits.probs is not None and "mean_probs" not in self._columns:
            self._columns["mean_probs"] = visits.probs.new_zeros(len(self._columns["visits"]), visits.probs.shape[1])
        # Sorted, a row's visits lie side by side. Each of them works out the row's new values from all of them.
        order = visits.slots.sort(stable=True).indices
        seen = each_field(lambda values: values[order], visits)
        first, last = (torch.searchsorted(seen.slots, seen.slots, right=bool(end)) - end for end in (0, 1))
        old = {name: values[seen.slots] for name, values in self._columns.items()}
        count, losses = old["visits"] + last - first + 1, seen.losses.to(old["m2"].dtype)

        def total(values: Tensor) -> Tensor:
            return torch.zeros_like(values).index_add(0, first, values)[first]

        def mean(name: str, values: Tensor) -> Tensor:
            return old[name] + total(values - old[name]) / count.view(-1, *[1] * (values.ndim - 1))

        number = (old["visits"] + torch.arange(len(first), device=first.device) - first + 1).to(losses)
        early = total(0.5**number * (losses - old["early_loss"])) / (1 - 0.5 ** number[last])
        new = {"visits": count, "mean_loss": mean("mean_loss", losses), "early_loss": old["early_loss"] + early}
        new["m2"] = old["m2"] + total((losses - old["mean_loss"]) * (losses - new["mean_loss"])).clamp(min=0)
        new |= {"last_loss": losses[last], "last_weight": seen.weights[last]}
        if seen.probs is not None:
            new["mean_probs"] = mean("mean_probs", seen.probs)
        if standing := seen.rivalry:
            new |= {"label": standing.labels[last], "mean_margin": mean("mean_margin", standing.margins)}
            new["mean_prob"] = mean("mean_prob", standing.label_probs)
            # A majority vote in constant memory (Boyer and Moore), each step voting with its rival's probability.
            rival = standing.rivals[last]
            vote = total(standing.rival_probs * (standing.rivals == rival))
            lead = old["rival_lead"] + torch.where(old["rival_label"] == rival, vote, -vote)
            new |= {"rival_label": torch.where(lead <= 0, rival, old["rival_label"]), "rival_lead": lead.abs()}
        for name, values in new.items():
            self._columns[name][seen.slots] = values.to(old[name].dtype)

    def count_weights(self, weights: Tensor, kept: Tensor, epoch: int) -> None:
        while len(self.weight_counts) < epoch:
            self.weight_counts.append(torch.zeros(len(BIN_VALUES), dtype=torch.int32, device=self.device))
        bins = torch.bucketize(weights.to(self._bin_edges), self._bin_edges)
        self.weight_counts[epoch - 1].index_add_(0, bins, kept.int())

    # Rows by id

    def find(self, ids: Sequence, add: bool = False) -> np.ndarray:
        """The slots of these ids. A new id gets a slot if `add`, and else the spare one."""
        assert self.ids is not None
        if self._slots is None:
            self._slots = {one: slot for slot, one in enumerate(self.ids)}
        for one in ids if add else ():
            if self._slots.setdefault(one, len(self.ids)) == len(self.ids):
                self.ids.append(one)
        if len(self.ids) >= len(self._columns["visits"]):
            self._rearrange(slice(self.size), room=len(self.ids) + self.size // 4)
        self.size = len(self.ids)
        return np.array([self._slots.get(one, SPARE) for one in ids], np.int64)

    def reorder(self, ids: list) -> None:
        order = on_device(self.find(ids), self.device)
        self._rearrange(order, room=self.size)
        if self.traces is not None:
            slots, losses = self._joined_traces()
            self.traces = [(order.argsort()[slots], losses)]
        self.ids, self._slots = ids, None

    def _rearrange(self, kept: slice | Tensor, room: int) -> None:
        for name, values in self._columns.items():
            self._columns[name] = values.new_full((room + 1, *values.shape[1:]), _COLUMNS[name][1])
            self._columns[name][: self.size] = values[kept]

    # The arrays of the stored format

    def _joined_traces(self) -> tuple[Tensor, Tensor]:
        nothing = torch.zeros(0, dtype=torch.long, device=self.device), torch.zeros(0, device=self.device)
        slots, losses = map(torch.cat, zip(nothing, *self.traces or []))
        return slots[slots != SPARE], losses[slots != SPARE]

    def column(self, name: str) -> np.ndarray:
        """A copy on the host."""
        return self._columns[name][: self.size].to("cpu", copy=True).to(_COLUMNS[name][0]).numpy()

    def state_dict(self) -> dict[str, np.ndarray]:
        arrays = {name: self.column(name) for name in self._columns}
        counts = [one.cpu().numpy() for one in self.weight_counts]
        arrays["weight_counts"] = np.array(counts, np.int64).reshape(-1, len(BIN_VALUES))
        if self.ids is not None:
            arrays["ids"] = np.frombuffer(json.dumps(self.ids, separators=(",", ":")).encode(), np.uint8)
        if self.traces is not None:
            arrays["trace_rows"], arrays["trace_losses"] = (part.cpu().numpy() for part in self._joined_traces())
        return arrays

    def load_state_dict(self, arrays: Mapping[str, np.ndarray]) -> None:
        self.size, self._slots = len(arrays["visits"]), None
        self.ids = json.loads(arrays["ids"].tobytes()) if "ids" in arrays else None
        self._columns = {name: torch.from_numpy(arrays[name]) for name in _COLUMNS if name in arrays}
        self._rearrange(slice(None), room=self.size)
        self.weight_counts = list(torch.from_numpy(arrays["weight_counts"]).int())
        self.traces = None
        if "trace_rows" in arrays:
            self.traces = [(torch.from_numpy(arrays["trace_rows"]), torch.from_numpy(arrays["trace_losses"]))]
        self.to(self.device)
