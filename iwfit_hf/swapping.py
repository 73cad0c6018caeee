"""Changes to a trainer or a model that must not last, where Trainer has no argument for them."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

from accelerate.utils import extract_model_from_parallel
from torch import Tensor, nn


@contextmanager
def replaced(owner: Any, **values: Any) -> Iterator[None]:
    before = {name: getattr(owner, name) for name in values}
    for name, value in values.items():
        setattr(owner, name, value)
    try:
        yield
    finally:
        for name, value in before.items():
            setattr(owner, name, value)


@contextmanager
def precision_kept(model: nn.Module) -> Iterator[None]:
    """Undo a cast of the model, without its rounding."""

    def tensors() -> Iterator[tuple[str, Tensor]]:
        return chain(model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False))

    before = {name: tensor.data for name, tensor in tensors()}
    try:
        yield
    finally:
        for name, tensor in tensors():
            tensor.data = before.get(name, tensor.data)


def unprepare(model: nn.Module) -> None:
    """Accelerate prepares a model only once, so a later training would go without DDP or mixed precision."""
    extract_model_from_parallel(model, keep_fp32_wrapper=False)
    model._is_accelerate_prepared = False  # type: ignore[assignment]  # noqa: SLF001 (it has no public way back)
