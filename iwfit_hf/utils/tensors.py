"""Small tools for tensors, their devices, and dataclasses of tensors."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from accelerate import PartialState
from accelerate.utils import gather
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import functional as F

Fields = TypeVar("Fields")  # a dataclass whose fields are tensors, None, or such dataclasses
DEVICES_WITHOUT_FLOAT64 = {"mps"}


def widest_float(device: torch.device) -> torch.dtype:
    """Return float64, or float32 on a device that lacks it."""
    return torch.float32 if device.type in DEVICES_WITHOUT_FLOAT64 else torch.float64


def on_device(values: ArrayLike, device: torch.device) -> Tensor:
    """Copy host values to a device without waiting for it. Floats get the dtype `widest_float(device)`."""
    tensor = torch.from_numpy(np.ascontiguousarray(values)).reshape(np.shape(values))
    if tensor.is_floating_point():
        tensor = tensor.to(widest_float(device))
    return tensor.to(device, non_blocking=device.type == "cuda")


@contextmanager
def preserved_random_state(device: torch.device) -> Iterator[None]:
    """Restore the random state of Python, NumPy and torch on exit."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    try:
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def map_fields(function: Callable[..., Any], first: Fields, *others: Fields) -> Fields:
    """Apply `function` to the corresponding tensors of nested dataclasses. Other fields are taken from `first`."""
    if isinstance(first, Tensor):
        return function(first, *others)
    if not is_dataclass(first):
        return first
    results = []
    for field in fields(first):
        values = [getattr(instance, field.name) for instance in (first, *others)]
        results.append(map_fields(function, *values))
    cls: Callable[..., Any] = type(first)
    return cls(*results)


def concatenate_fields(parts: Sequence[Fields]) -> Fields:
    """Concatenate the corresponding tensors of several dataclasses along the rows."""
    return parts[0] if len(parts) == 1 else map_fields(lambda *tensors: torch.cat(tensors), *parts)


def gather_fields(rows: Fields, max_rows: int | None) -> Fields:
    """Gather all processes' rows in one collective. Each process's rows are padded with zeros to `max_rows`."""
    if PartialState().num_processes == 1:
        return rows
    tensors: list[Tensor] = []
    map_fields(tensors.append, rows)
    num_rows = len(tensors[0])
    device = tensors[0].device
    if max_rows is None:  # the processes must then agree on a number, and wait for it
        max_rows = int(gather(torch.tensor([num_rows], device=device)).max())
    assert num_rows <= max_rows
    columns = [tensor.reshape(num_rows, -1).to(widest_float(device)) for tensor in tensors]
    table = gather(F.pad(torch.cat(columns, 1), (0, 0, 0, max_rows - num_rows)))
    gathered = iter(table.split([column.shape[1] for column in columns], 1))
    return map_fields(lambda like: next(gathered).reshape(-1, *like.shape[1:]).to(like.dtype), rows)


class DeferredReads:
    """Collects calls that need the values of some tensors, and makes them all after one copy to the host.

    Each read of a value would make the host wait for the device.
    """

    def __init__(self) -> None:
        self.immediate = True  # in a run's first steps, so that a mistake is refused before it trains anything
        self._calls: list[tuple[Callable[..., None], tuple[Tensor, ...]]] = []

    def defer(self, function: Callable[..., None], *tensors: Tensor) -> None:
        """Call `function` later, with each tensor as a flat array of floats. The tensors must share a device."""
        self._calls.append((function, tensors))
        if self.immediate:
            self.flush()

    @torch.no_grad()
    def flush(self) -> None:
        """Make the deferred calls, in order."""
        calls = self._calls
        self._calls = []
        if not calls:
            return
        flat = [tensor.reshape(-1) for _, tensors in calls for tensor in tensors]
        values = torch.cat(flat).cpu().double().numpy()
        arrays = iter(np.split(values, np.cumsum([len(tensor) for tensor in flat])))
        for function, tensors in calls:
            function(*(next(arrays) for _ in tensors))
