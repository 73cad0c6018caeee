"""Packs a padded batch into one sequence, and unpacks it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..utils.tensors import on_device


@dataclass(frozen=True)
class Group:
    """Rows that attend in one call, at one width."""

    rows: int
    width: int
    mask: Tensor | None  # (rows, width): true for real tokens. None if all are


class PackedBatch:
    """Which positions of a padded batch are computed, and their order in the packed sequence.

    Args:
        real: (batch, width), true for real tokens.
        positions: The computed positions, as indices into the flattened batch. Each row's are adjacent and in order.
        group_positions: For each group, the positions (rows, width) that attend together. They may hold more padding
            than the packed sequence, which attention then adds for itself.
        device: The device of the model's inputs.
    """

    def __init__(
        self, real: np.ndarray, positions: np.ndarray, group_positions: list[np.ndarray], device: torch.device
    ) -> None:
        self.batch_size, self.width = real.shape
        self.positions = on_device(positions, device)
        self.groups = []
        for group in group_positions:
            mask = real.ravel()[group]
            rows, width = group.shape
            self.groups.append(Group(rows, width, mask=None if mask.all() else on_device(mask, device)))

        # Where the groups have more slots than there are packed tokens: each slot's token, and each token's slot.
        self.slot_tokens: Tensor | None = None
        self.token_slots: Tensor | None = None
        slots = np.concatenate([group.ravel() for group in group_positions])
        if len(slots) > len(positions):
            self.slot_tokens = on_device(_indices_in(slots, among=positions, size=real.size), device)
            self.token_slots = on_device(_indices_in(positions, among=slots, size=real.size), device)

    @cached_property
    def rows(self) -> Tensor:
        """The row of each packed token."""
        return self.positions // self.width

    @cached_property
    def columns(self) -> Tensor:
        """The column of each packed token."""
        return self.positions % self.width

    def pack(self, padded: Tensor) -> Tensor:
        """Convert (batch, width, ...) to (1, tokens, ...). A batch of 1, as of rotary angles, stands for all rows."""
        if len(padded) == 1:
            return padded.index_select(1, self.columns)
        return padded.flatten(0, 1).index_select(0, self.positions).unsqueeze(0)

    def unpack(self, packed: Tensor) -> Tensor:
        """Convert (1, tokens, ...) to (batch, width, ...), with zeros at the positions that were skipped."""
        padded = packed.new_zeros(self.batch_size * self.width, *packed.shape[2:])
        # Unlike `index_copy_`, this does not keep its source for the backward pass.
        padded.index_put_((self.positions,), packed.squeeze(0))
        return padded.unflatten(0, (self.batch_size, self.width))


def _indices_in(positions: np.ndarray, among: np.ndarray, size: int) -> np.ndarray:
    """Return the index of each position in `among`, or 0 for one that is not there."""
    indices = np.zeros(size, dtype=np.int64)
    indices[among] = np.arange(len(among))
    return indices[positions]
