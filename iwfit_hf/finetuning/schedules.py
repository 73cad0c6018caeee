"""ULMFiT's schedules: slanted triangular learning rates, discriminative learning rates and gradual unfreezing."""

from functools import partial
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR
from transformers import TrainerControl, TrainerState, TrainingArguments

from ..utils.workarounds import steps_per_epoch
from . import Technique
from .layer_groups import LayerGroups


def slanted_triangular_factor(step: int, total: int) -> float:
    """Return the fraction of the peak learning rate at `step`, counted from 0, of a run of `total` steps.

    The paper's formula divides by zero under ten steps and can go negative, so here the decay lasts for exactly the
    steps that remain after the warm-up.
    """
    warmup_steps = max(total // 10, 1)
    decay_steps = max(total - warmup_steps, 1)
    height = step / warmup_steps if step < warmup_steps else max(1 - (step - warmup_steps) / decay_steps, 0)
    return (1 + 31 * height) / 32


class SlantedTriangularLR(LambdaLR):
    """The scheduler for `slanted_triangular_factor`."""

    def __init__(self, optimizer: Optimizer, total: int) -> None:
        super().__init__(optimizer, partial(slanted_triangular_factor, total=total))


def num_unfrozen_groups(step: int, num_groups: int, total: int, steps_per_epoch: int | None) -> int:
    """Return how many layer groups, from the top, are trained at `step` of a run of `total` steps.

    One more is unfrozen in each epoch, or more often if that is needed to unfreeze all by the middle of the run.
    """
    if steps_per_epoch and 2 * (num_groups - 1) * steps_per_epoch <= total:
        return min(1 + step // steps_per_epoch, num_groups)
    return min(1 + step * (num_groups - 1) // max(total // 2, 1), num_groups)


def split_by_layer(optimizer: Optimizer, groups: LayerGroups, decay: float) -> None:
    """Split the optimizer's parameter groups by layer group, and multiply each rate by `decay ** depth`.

    The top layer group has depth 0. It comes first, since Trainer logs the first group's rate.
    """
    param_groups = optimizer.param_groups
    optimizer.param_groups = []
    for depth, layer_parameters in enumerate(reversed(groups.parameters)):
        in_layer = set(layer_parameters)
        for param_group in param_groups:
            params = [parameter for parameter in param_group["params"] if parameter in in_layer]
            if params:
                lr = param_group["lr"] * decay**depth
                optimizer.add_param_group({**param_group, "params": params, "lr": lr, "depth": depth})


class GradualUnfreezing(Technique):
    """Sets `requires_grad` on each layer group at the start of a step.

    It freezes nothing before the first step, or the optimizer and DDP would leave those parameters out for good.
    """

    def __init__(self, groups: LayerGroups) -> None:
        self.groups = groups
        self.num_unfrozen = len(groups)

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        epoch_length = steps_per_epoch(args, kwargs["train_dataloader"])
        num_unfrozen = num_unfrozen_groups(state.global_step, len(self.groups), state.max_steps, epoch_length)
        if num_unfrozen != self.num_unfrozen:
            self.num_unfrozen = num_unfrozen
            for depth, parameters in enumerate(reversed(self.groups.parameters)):
                for parameter in parameters:
                    parameter.requires_grad_(depth < num_unfrozen)
