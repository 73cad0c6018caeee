"""Small tools for tensors and their devices."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

Bundle = TypeVar("Bundle")


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def on_device(values: Any, device: torch.device) -> Tensor:
    """Copy host values without waiting for the device. Floats get its widest type."""
    tensor = torch.from_numpy(np.ascontiguousarray(values)).reshape(np.shape(values))
    if tensor.is_floating_point():
        tensor = tensor.to(widest_float(device))
    return tensor.to(device, non_blocking=device.type == "cuda")


@contextmanager
def same_random_state(device: torch.device) -> Iterator[None]:
    """Leave the run's random numbers as they were, whatever is drawn meanwhile."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def each_field(function: Callable[..., Any], first: Bundle, *others: Bundle) -> Bundle:
    """Apply `function` to matching fields of nested dataclasses. A field that is None stays so."""
    if not is_dataclass(first):
        return first if first is None else function(first, *others)
    columns = ([getattr(one, field.name) for one in (first, *others)] for field in fields(first))
    kind: Any = type(first)
    return kind(*(each_field(function, *column) for column in columns))
