"""Freezes parts of a model for a run, or thaws them during it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..epochs import steps_per_epoch
from .groups import LayerGroups
from .schedules import thawed_groups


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
        for parameter in _part(model, part) if part else ():
            parameter.requires_grad_(False)
        if part and not any(parameter.requires_grad for parameter in before):
            raise ValueError(f'freeze="{part}" leaves nothing to train in {type(model).__name__}. Freeze less.')
        yield
    finally:
        for parameter, trainable in before.items():
            if parameter.requires_grad != trainable:
                parameter.requires_grad_(trainable)


class GradualUnfreezing(TrainerCallback):
    """Freezes only once training has begun: a parameter frozen earlier is left out of the optimizer and of DDP."""

    def __init__(self, groups: LayerGroups) -> None:
        self.groups = groups
        self.thawed = len(groups)

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kw: Any) -> None:
        epoch = steps_per_epoch(args, kw["train_dataloader"])
        thawed = thawed_groups(state.global_step, len(self.groups), state.max_steps, epoch)
        if thawed != self.thawed:
            self.thawed = thawed
            for depth, parameters in enumerate(reversed(self.groups.parameters)):
                for parameter in parameters:
                    parameter.requires_grad_(depth < thawed)
