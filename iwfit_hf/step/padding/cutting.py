"""Builds the inputs of any of a step's rows, at any width."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...rows.extents import Layout
from ...tensors import on_device


class Inexact(Exception):
    """Says why pieces would not give what whole batches give."""


@dataclass(frozen=True)
class Axis:
    """The columns of some inputs. The arrays have one entry a row."""

    names: list[str]
    dim: int
    lengths: np.ndarray  # how many columns the row needs
    widths: np.ndarray  # how many its batch has
    left: bool  # whether the padding comes first

    @property
    def can_be_widened(self) -> bool:
        """Only where some row shows what padding looks like."""
        return bool((self.lengths < self.widths).any())

    def cells(self, rows: np.ndarray, width: int) -> np.ndarray:
        """Where those rows' columns lie among all the batches' cells. Missing ones are copies of a padding cell."""
        ends, widths = self.widths.cumsum(), self.widths[rows, None]
        padded = (self.lengths < self.widths).argmax()
        padding = ends[padded] - (self.widths[padded] if self.left else 1)
        columns = np.arange(width) + (widths - width if self.left else 0)
        return np.where((columns >= 0) & (columns < widths), ends[rows, None] - widths + columns, padding)


class Window:
    """The micro-batches of one step, or a batch to evaluate."""

    def __init__(self, batches: Sequence[Mapping[str, Any]], extents: Sequence[np.ndarray], layout: Layout) -> None:
        self.batches, self.sizes = batches, np.array([len(one) for one in extents])
        kinds = [(layout.token_inputs(batch), list(batch)) for batch in batches]
        (own, decoders), (starts, stops, decoded) = kinds[0][0], np.concatenate(extents).T
        widths = self._widths("attention_mask", -1)
        left = bool((stops == widths).all() and starts.any())
        self.axes = [
            Axis(own, batches[0]["attention_mask"].ndim - 1, widths - starts if left else stops, widths, left)
        ]
        if decoders:
            self.axes.append(Axis(decoders, 1, decoded, self._widths("labels", 1), left=False))
        self.widest = [int(axis.widths.max()) for axis in self.axes]
        alike = all(kind == kinds[0] for kind in kinds)
        self.joins = alike and all(axis.can_be_widened or np.ptp(axis.widths) == 0 for axis in self.axes)
        self._joined: dict[str, Any] = {}

    def _widths(self, name: str, dim: int) -> np.ndarray:
        return np.repeat([batch[name].shape[dim] for batch in self.batches], self.sizes)

    def take(self, rows: np.ndarray, widths: Sequence[int]) -> dict[str, Any]:
        """`widths` has one number for each axis."""
        self._joined = self._joined or {name: self._join(name) for name in self.batches[0]}
        taken: dict[str, Any] = {}
        for axis, width in zip(self.axes, widths):
            cells = on_device(axis.cells(rows, width), self._joined[axis.names[0]].device)
            taken |= {name: self._joined[name][cells].movedim(1, axis.dim).contiguous() for name in axis.names}
        for name, values in self._joined.items():
            if name not in taken and isinstance(values, Tensor):
                taken[name] = values[on_device(rows, values.device)]
            elif name not in taken:
                taken[name] = [values[row] for row in rows] if isinstance(values, list) else values
        return taken

    def _join(self, name: str) -> Any:
        parts = [batch[name] for batch in self.batches]
        if isinstance(parts[0], bool | int | float | str | None) and all(part == parts[0] for part in parts):
            return parts[0]
        if all(isinstance(part, list) and len(part) == size for part, size in zip(parts, self.sizes)):
            return [value for part in parts for value in part]
        if all(isinstance(part, Tensor) and part.shape[:1] == (size,) for part, size in zip(parts, self.sizes)):
            for axis in self.axes:
                if name in axis.names and all(part.ndim > axis.dim for part in parts):
                    parts = [part.movedim(axis.dim, 1).flatten(0, 1) for part in parts]
                    if sum(map(len, parts)) != axis.widths.sum():
                        raise Inexact(f'the input "{name}" is not as wide as the labels')
            if len({part.shape[1:] for part in parts}) == 1:
                return torch.cat(parts)
        raise Inexact(f'the input "{name}" cannot be split by row')


def within(whole: Tensor, piece: Tensor, left: bool) -> Tensor:
    """The view of an output with all its padding that has the columns of a piece's output."""
    pairs = zip(whole.shape[1:], piece.shape[1:], strict=True)
    return whole[:, *(slice(full - own, full) if left else slice(own) for full, own in pairs)]
