"""Chooses what to skip in a batch, and packs and unpacks it.

The choice follows from the mask and the model alone, and never from a timing, so a run can be repeated.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..utils.tensors import on_device

# Below these shares of skipped positions, the copies cost about as much time or memory as they save.
MIN_SKIPPED_SHARE_ON_CPU = 0.1
MIN_SKIPPED_SHARE_ON_ACCELERATOR = 0.25
# Skipped positions × hidden size², which is proportional to the multiply-adds that a layer saves. At this figure they
# take a GPU of 100 TFLOPS 0.7 ms in training, which is more than the launches of the added kernels. It is unmeasured.
MIN_SKIPPED_WORK_ON_ACCELERATOR = 1e9
# Positions × hidden size² from which packing pays on a CPU even if attention gains nothing.
MIN_DENSE_WORK_ON_CPU = 3e6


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
        self.slot_counts = [group.size for group in group_positions]  # each group's rows × width

        self._positions_on_host = positions
        self._first_positions = np.concatenate([group[:, 0] for group in group_positions])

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

    @cached_property
    def first_tokens(self) -> Tensor:
        """The index of each row's first token in the packed sequence, in the order of the groups."""
        size = self.batch_size * self.width
        return on_device(_indices_in(self._first_positions, self._positions_on_host, size), self.positions.device)

    @cached_property
    def row_order(self) -> Tensor:
        """The indices that bring one entry a row from the order of the groups into that of the batch."""
        return on_device(np.argsort(self._first_positions), self.positions.device)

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


def may_pay(positions: int, hidden_size: int, device: torch.device) -> bool:
    """Whether skipping that many positions can be worth it on the device."""
    return device.type == "cpu" or positions * hidden_size**2 >= MIN_SKIPPED_WORK_ON_ACCELERATOR


def plan(
    real: np.ndarray, hidden_size: int, device: torch.device, by_groups: bool, first_token_only: bool, rounds_up: bool
) -> PackedBatch | None:
    """Return the packing for a mask in which each row has a real token, or None if the batch is best left whole."""
    batch_size, width = real.shape
    ends = width - real[:, ::-1].argmax(axis=1)
    starts = np.zeros_like(ends) if by_groups else real.argmax(axis=1)
    lengths = ends - starts

    def windows(rows: np.ndarray) -> np.ndarray:
        """Return, for each row, a run of positions as long as the longest row, which holds all its real tokens."""
        longest = lengths[rows].max()
        first = rows * width + np.minimum(starts[rows], width - longest)
        return first[:, None] + np.arange(longest)

    on_cpu = device.type == "cpu"
    # On an accelerator each call is costly, so all rows attend in one.
    row_groups = group_rows(lengths, hidden_size, by_groups) if on_cpu else [np.arange(batch_size)]
    groups = [windows(rows) for rows in row_groups]
    slots = np.concatenate([group.ravel() for group in groups])
    rows, columns = np.divmod(slots, width)
    is_computed = np.full(len(slots), by_groups) | ((columns >= starts[rows]) & (columns < ends[rows]))
    if on_cpu and rounds_up:
        is_computed[_padding_that_rounds_up(is_computed)] = True
    positions = slots[is_computed]

    if on_cpu:
        most = (1 - MIN_SKIPPED_SHARE_ON_CPU) * real.size
        saves_dense_work = first_token_only or len(positions) <= most
        pays = len(slots) <= most or (saves_dense_work and real.size * hidden_size**2 >= MIN_DENSE_WORK_ON_CPU)
    else:
        skipped = real.size - len(positions)
        pays = skipped >= MIN_SKIPPED_SHARE_ON_ACCELERATOR * real.size and may_pay(skipped, hidden_size, device)
    return PackedBatch(real, positions, groups, device) if pays else None


def _padding_that_rounds_up(is_computed: np.ndarray) -> np.ndarray:
    """Return the slots of padding that make the number of tokens a round one, or none if there are too few.

    oneDNN, which a CPU uses for bfloat16 and in cpu.py, compiles its kernels anew for each number of tokens.
    """
    num_tokens = int(is_computed.sum())
    multiple = max(16, 2 ** (num_tokens.bit_length() - 6))
    num_added = -num_tokens % multiple
    padding = np.flatnonzero(~is_computed)
    return padding[: num_added if num_added <= len(padding) else 0]


def group_rows(lengths: np.ndarray, hidden_size: int, by_groups: bool) -> list[np.ndarray]:
    """Split the rows into groups of similar length, longest first.

    A group ends once its padding would cost more than starting another group does. Costs are in tokens through the
    dense layers. They are rough, since the best grouping is a broad optimum.
    """
    attention_call = (700 / hidden_size) ** 2
    encoder_pass = 48 + (1200 / hidden_size) ** 2  # its Python, and a gradient for each weight
    group_cost = encoder_pass if by_groups else attention_call
    slot_cost = 1.0 if by_groups else 0.1  # in a packed sequence, a slot of padding is only copied

    groups: list[list[int]] = []
    width = 0
    padding_cost = float("inf")
    for row in np.argsort(-lengths, kind="stable").tolist():
        length = int(lengths[row])
        padding_cost += (width - length) * (slot_cost + width / hidden_size)  # the second term is attention's
        if padding_cost > group_cost:
            groups.append([])
            width = length
            padding_cost = 0.0
        groups[-1].append(row)
    return [np.array(rows) for rows in groups]
