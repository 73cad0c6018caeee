"""Makes a step's further passes cheap on a CPU, where an embedding's full gradient takes longer than a small pass."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import nn


def lookup_tables(model: nn.Module) -> list[nn.Embedding]:
    """The embeddings whose gradient can be added for the looked-up rows alone. A user's hook expects a dense one."""
    plain = (one for one in model.modules() if type(one) is nn.Embedding and one.weight.device.type == "cpu")
    return [one for one in plain if not (one.sparse or one.scale_grad_by_freq or one.weight._backward_hooks)]  # noqa: SLF001


@contextmanager
def adding_rows(tables: Sequence[nn.Embedding]) -> Iterator[None]:
    """Meanwhile, a table that has a dense gradient gets a sparse one added in place. The sum stays dense."""
    begun = [one for one in tables if one.weight.grad is not None]
    try:
        for one in begun:
            one.sparse = True
        yield
    finally:
        for one in begun:
            one.sparse = False
