"""The real tokens of a padded batch, laid out one time step after another, and pooling over them."""

from dataclasses import dataclass

import torch
from torch import Tensor

POOLINGS = ("mean", "last", "max", "concat")


def real_tokens(input_ids: Tensor, attention_mask: Tensor | None, pad_token_id: int | None) -> Tensor:
    """Say which positions hold text. Without a mask, the padding token marks the others."""
    if attention_mask is not None:
        return attention_mask.bool()
    return input_ids != (-1 if pad_token_id is None else pad_token_id)


@dataclass
class Packing:
    """The layout of `PackedSequence`, for any mask: padded on either side, with gaps, or with empty rows."""

    rows: Tensor  # for each packed token, its row in the batch
    columns: Tensor  # ... and its column
    step_sizes: list[int]  # how many rows are still running at each time step
    lengths: Tensor
    running: Tensor  # the rows that have any token, longest first
    ends: Tensor  # where each of those has its last token
    width: int

    @classmethod
    def of(cls, mask: Tensor, reverse: bool = False, device: torch.device | None = None) -> "Packing":
        """Lay out the tokens that `mask` marks, for tensors on `device`, which is the mask's by default."""
        # Every size here depends on the mask, so one copy to the host replaces a wait for the device at each.
        device, mask = device or mask.device, mask.cpu()
        lengths = mask.sum(1)
        sorted_lengths, order = lengths.sort(descending=True, stable=True)
        live = torch.arange(int(sorted_lengths[0]))[:, None] < sorted_lengths
        steps, places = live.nonzero(as_tuple=True)
        rows = order[places]
        nth = lengths[rows] - 1 - steps if reverse else steps
        columns = mask.nonzero()[:, 1][(lengths.cumsum(0) - lengths)[rows] + nth]
        sizes = live.sum(1)
        running = order[sorted_lengths > 0]
        ends = (sizes.cumsum(0) - sizes)[lengths[running] - 1] + torch.arange(len(running))
        rows, columns, lengths, running, ends = (
            part.to(device, non_blocking=device.type == "cuda") for part in (rows, columns, lengths, running, ends)
        )
        return cls(rows, columns, sizes.tolist(), lengths, running, ends, mask.shape[1])

    def pack(self, padded: Tensor) -> Tensor:
        return padded[self.rows, self.columns]

    def unpack(self, packed: Tensor) -> Tensor:
        padded = packed.new_zeros(len(self.lengths), self.width, packed.shape[1])
        return padded.index_put_((self.rows, self.columns), packed)

    def sum(self, packed: Tensor) -> Tensor:
        return self._blank(packed).index_add_(0, self.rows, packed)

    def max(self, packed: Tensor) -> Tensor:
        index = self.rows[:, None].expand_as(packed)
        return self._blank(packed).scatter_reduce(0, index, packed, "amax", include_self=False)

    def last(self, packed: Tensor) -> Tensor:
        return self._blank(packed).index_put_((self.running,), packed.index_select(0, self.ends))

    def pool(self, packed: Tensor, how: str) -> Tensor:
        """Reduce each row's tokens to one vector. An empty row gives zeros."""
        if how == "concat":
            return torch.cat([self.pool(packed, part) for part in ("last", "max", "mean")], dim=1)
        if how == "mean":
            return self.sum(packed) / self.lengths.clamp(min=1)[:, None]
        return self.max(packed) if how == "max" else self.last(packed)

    def _blank(self, packed: Tensor) -> Tensor:
        return packed.new_zeros(len(self.lengths), packed.shape[1])
