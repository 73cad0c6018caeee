"""ULMFiT's gradual unfreezing."""

from typing import Any

from transformers import TrainerControl, TrainerState, TrainingArguments

from ..epochs import steps_per_epoch
from .groups import LayerGroups
from .schedules import thawed_groups
from .technique import Technique


class GradualUnfreezing(Technique):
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
