"""The two layouts in which a batch's tokens go through an LSTM, and pooling over them.

`Packing` leaves the padding out. `PaddedRows` keeps it, for graphs whose shapes must not depend on the data.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from .plain import is_capturing_graph

POOLINGS = ("mean", "last", "max", "concat")


class TokenOrder(ABC):
    """Lists a batch's tokens along one dimension, and reduces each row's to one vector. An empty row gives zeros."""

    rows: Tensor  # for each listed token, its row in the batch
    lengths: Tensor  # each row's number of real tokens
    width: int  # of the batch

    @abstractmethod
    def pack(self, padded: Tensor) -> Tensor:
        """Convert (rows, width, ...) to (tokens, ...)."""

    @abstractmethod
    def unpack(self, packed: Tensor) -> Tensor:
        """Convert (tokens, size) to (rows, width, size), with zeros at padding."""

    @abstractmethod
    def sum(self, packed: Tensor) -> Tensor: ...

    @abstractmethod
    def max(self, packed: Tensor) -> Tensor: ...

    @abstractmethod
    def last(self, packed: Tensor) -> Tensor: ...

    def pool(self, packed: Tensor, pooling: str) -> Tensor:
        """Reduce (tokens, size) to one vector a row, by one of `POOLINGS`."""
        if pooling == "concat":
            return torch.cat([self.pool(packed, part) for part in ("last", "max", "mean")], dim=1)
        if pooling == "mean":
            return self.sum(packed) / self.lengths.clamp(min=1)[:, None]
        return self.max(packed) if pooling == "max" else self.last(packed)


@dataclass
class Packing(TokenOrder):
    """The layout of `PackedSequence`, for any mask: padded on either side, with gaps, or with empty rows."""

    rows: Tensor  # for each packed token, its row in the batch
    columns: Tensor  # for each packed token, its column in the batch
    batch_sizes: list[int]  # as in `PackedSequence`: how many rows have a token at each time step
    lengths: Tensor
    nonempty_rows: Tensor  # longest first
    last_tokens: Tensor  # for each of those, the index of its last token among the packed ones
    width: int

    @classmethod
    def from_mask(cls, mask: Tensor, reverse: bool = False, device: torch.device | None = None) -> "Packing":
        """Lay out the tokens that `mask` marks, for tensors on `device`, which is the mask's by default."""
        # Every size here depends on the mask, so one copy to the host replaces a wait for the device at each.
        device = device or mask.device
        mask = mask.cpu()
        lengths = mask.sum(1)
        sorted_lengths, order = lengths.sort(descending=True, stable=True)
        has_token = torch.arange(int(sorted_lengths[0]))[:, None] < sorted_lengths  # (time steps, sorted rows)
        steps, ranks = has_token.nonzero(as_tuple=True)
        rows = order[ranks]
        index_in_row = lengths[rows] - 1 - steps if reverse else steps
        row_starts = lengths.cumsum(0) - lengths
        columns = mask.nonzero()[:, 1][row_starts[rows] + index_in_row]
        batch_sizes = has_token.sum(1)
        step_starts = batch_sizes.cumsum(0) - batch_sizes
        nonempty_rows = order[sorted_lengths > 0]
        last_tokens = step_starts[lengths[nonempty_rows] - 1] + torch.arange(len(nonempty_rows))

        def to_device(tensor: Tensor) -> Tensor:
            return tensor.to(device, non_blocking=device.type == "cuda")

        return cls(
            rows=to_device(rows),
            columns=to_device(columns),
            batch_sizes=batch_sizes.tolist(),
            lengths=to_device(lengths),
            nonempty_rows=to_device(nonempty_rows),
            last_tokens=to_device(last_tokens),
            width=mask.shape[1],
        )

    def pack(self, padded: Tensor) -> Tensor:
        return padded[self.rows, self.columns]

    def unpack(self, packed: Tensor) -> Tensor:
        padded = packed.new_zeros(len(self.lengths), self.width, packed.shape[1])
        return padded.index_put_((self.rows, self.columns), packed)

    def sum(self, packed: Tensor) -> Tensor:
        return self._zeros_by_row(packed).index_add_(0, self.rows, packed)

    def max(self, packed: Tensor) -> Tensor:
        index = self.rows[:, None].expand_as(packed)
        return self._zeros_by_row(packed).scatter_reduce(0, index, packed, "amax", include_self=False)

    def last(self, packed: Tensor) -> Tensor:
        return self._zeros_by_row(packed).index_put_((self.nonempty_rows,), packed.index_select(0, self.last_tokens))

    def _zeros_by_row(self, packed: Tensor) -> Tensor:
        return packed.new_zeros(len(self.lengths), packed.shape[1])


class PaddedRows(TokenOrder):
    """Row after row, each with its text first and then its padding. No shape depends on the mask's values."""

    def __init__(self, mask: Tensor, reverse: bool = False) -> None:
        self.width = mask.shape[1]
        self.lengths = mask.sum(1)
        self.rows = torch.arange(mask.shape[0], device=mask.device)[:, None].expand_as(mask).flatten()
        self._columns = torch.arange(self.width, device=mask.device)
        self._is_text = self._columns < self.lengths[:, None]
        tokens_so_far = mask.long().cumsum(1)
        text_columns = self.lengths[:, None] - tokens_so_far if reverse else tokens_so_far - 1
        padding_columns = self.lengths[:, None] + self._columns - tokens_so_far
        self._new_columns = torch.where(mask, text_columns, padding_columns)  # where each position moves to

    def by_row(self, packed: Tensor) -> Tensor:
        """Convert (tokens, size) to (rows, width, size), with each row's text still first, and zeros after it."""
        return packed.reshape(self.lengths.shape[0], self.width, packed.shape[1]).where(self._is_text[..., None], 0)

    def pack(self, padded: Tensor) -> Tensor:
        new_columns = self._new_columns if padded.ndim == 2 else self._new_columns[..., None].expand_as(padded)
        return torch.zeros_like(padded).scatter(1, new_columns, padded).flatten(0, 1)

    def unpack(self, packed: Tensor) -> Tensor:
        rows = self.by_row(packed)
        return rows.gather(1, self._new_columns[..., None].expand_as(rows))

    def sum(self, packed: Tensor) -> Tensor:
        return self.by_row(packed).sum(1)

    def max(self, packed: Tensor) -> Tensor:
        maxima = self.by_row(packed).where(self._is_text[..., None], -torch.inf).amax(1)
        return maxima.where(self.lengths[:, None] > 0, 0)

    def last(self, packed: Tensor) -> Tensor:
        is_last = self._columns == self.lengths[:, None] - 1
        return self.by_row(packed).where(is_last[..., None], 0).sum(1)


@torch.compiler.disable  # or `torch.compile` would count as capturing
def order_tokens(mask: Tensor, device: torch.device, reverse: bool = False) -> TokenOrder:
    """Return a `Packing` of the tokens that `mask` marks, or `PaddedRows` if a graph is being captured."""
    if is_capturing_graph():
        return PaddedRows(mask.to(device), reverse)
    return Packing.from_mask(mask, reverse, device)
