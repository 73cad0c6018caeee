"""Makes an optimizer step descend Σ r·f / Σ r over all its rows, with one forward pass for each."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..tensors import on_device


class Normaliser:
    """Chooses the divisor of each pass's Σ r·f.

    The step's Σ r is known only at its last pass. Earlier ones are divided by an estimate, and their accumulated
    gradients are then rescaled. Where those gradients cannot be touched, or hold an unweighted term too, the estimate
    stands: the previous step's mean r, times this step's number of targets.
    """

    def __init__(self, parameters: Iterable[Tensor], device: torch.device) -> None:
        self.parameters, self.device = list(parameters), device
        self.divisor: Tensor | None = None
        self.load_state_dict({})

    def state_dict(self) -> dict[str, Any]:
        return {"mean_weight": self.mean_weight.item() or None}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.mean_weight = on_device(state.get("mean_weight") or 0.0, self.device)  # 0 until a step had any weight

    def estimate(self, total: Tensor, targets: Tensor, planned: Tensor) -> None:
        """From the first pass's Σ r and number of targets, and the whole step's number of targets."""
        mean = self.mean_weight.where(self.mean_weight > 0, (total / targets).where(total > 0, 1))
        self.divisor = (mean * planned).where(planned > 0, 1)

    def settle(self, total: Tensor, obstructed: Tensor | bool) -> None:
        """Before the last backward pass, with the step's Σ r."""
        if self.divisor is None:
            self.divisor = total.where(total > 0, 1)
        elif obstructed is not True:
            settled = self.divisor.where((total == 0) | obstructed, total)
            factor, self.divisor = self.divisor / settled, settled
            for parameter in self.parameters:
                if parameter.grad is not None:
                    parameter.grad.mul_(factor.to(parameter.grad.device))

    def finish(self, total: Tensor, targets: Tensor) -> None:
        self.mean_weight, self.divisor = (total / targets).where(total > 0, self.mean_weight), None
