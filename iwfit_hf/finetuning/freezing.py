"""Freezes a part of a model for a run."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from transformers.trainer_utils import unwrap_peft_model


def _part(model: Any, part: str) -> Iterable[nn.Parameter]:
    bodies = [getattr(model, "base_model", model), *filter(None, [getattr(model, "backward_model", None)])]
    if bodies[0] is model:
        raise ValueError(
            f'freeze="{part}" needs a model with a base_model under its head, and {type(model).__name__} has none. '
            "Set requires_grad=False on the parameters yourself."
        )
    for body in bodies:
        # BERT's `embeddings` holds the position vectors too.
        embedding = getattr(body, "embeddings", None) or body.get_input_embeddings()
        yield from (embedding if part == "embedding" else body).parameters()


@contextmanager
def frozen(model: nn.Module, part: str | None) -> Iterator[None]:
    """Freeze that part, and afterwards leave every parameter as trainable as it was."""
    before = {parameter: parameter.requires_grad for parameter in model.parameters()}
    try:
        for parameter in _part(unwrap_peft_model(model), part) if part else ():
            parameter.requires_grad_(False)
        if part and not any(parameter.requires_grad for parameter in before):
            raise ValueError(f'freeze="{part}" leaves nothing to train in {type(model).__name__}. Freeze less.')
        yield
    finally:
        for parameter, trainable in before.items():
            if parameter.requires_grad != trainable:
                parameter.requires_grad_(trainable)
