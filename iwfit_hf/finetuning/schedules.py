"""ULMFiT's learning rates and order of thawing."""

from functools import partial

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from .groups import LayerGroups


def slanted_triangle(step: int, total: int) -> float:
    """The share of the peak rate at a step counted from 0.

    The paper's formula divides by zero under ten steps and can go negative, so the fall here takes the steps left.
    """
    cut = max(total // 10, 1)
    height = step / cut if step < cut else max(1 - (step - cut) / max(total - cut, 1), 0)
    return (1 + 31 * height) / 32


class SlantedTriangle(LambdaLR):
    def __init__(self, optimizer: Optimizer, total: int) -> None:
        super().__init__(optimizer, partial(slanted_triangle, total=total))


def thawed_groups(step: int, groups: int, total: int, steps_per_epoch: int | None) -> int:
    """How many groups, from the top, learn at a step: one more an epoch, or faster to finish by half of the run."""
    if steps_per_epoch and 2 * (groups - 1) * steps_per_epoch <= total:
        return min(1 + step // steps_per_epoch, groups)
    return min(1 + step * (groups - 1) // max(total // 2, 1), groups)


def split_by_layer(optimizer: Optimizer, groups: LayerGroups, decay: float) -> None:
    """Split each of the optimizer's groups, keeping its settings. The top comes first, as Trainer logs that rate."""
    original, optimizer.param_groups = optimizer.param_groups, []
    for depth, parameters in enumerate(reversed(groups.parameters)):
        members = set(parameters)
        for group in original:
            if own := [parameter for parameter in group["params"] if parameter in members]:
                optimizer.add_param_group({**group, "params": own, "lr": group["lr"] * decay**depth, "depth": depth})
