"""Makes an optimizer step descend Σ r·f / Σ r over all its micro-batches, with one forward pass each."""

from collections.abc import Iterable

from torch import Tensor

from ..messages import warn


class StepNormaliser:
    """Chooses the divisor of each micro-batch's Σ r·f.

    The step's Σ r is known only at its last micro-batch. Earlier ones are divided by an estimate, and their
    accumulated gradients are then rescaled. Where those gradients cannot be touched, or hold an unweighted term too,
    the estimate stands: the previous step's mean r, times this step's number of targets.
    """

    def __init__(self, parameters: Iterable[Tensor], mean_weight: float | None) -> None:
        self.parameters = list(parameters)
        self.mean_weight = mean_weight
        self._warned = False
        self._clear()

    def _clear(self) -> None:
        self.divisor: float | None = None
        self.total = self.targets = 0.0

    def add(self, total: float, targets: float, planned: float, last: bool, obstacle: str | None) -> float:
        """Take a micro-batch's sums over all processes, and return its divisor."""
        self.total += total
        self.targets += targets
        if self.divisor is None:
            mean = self.mean_weight or (total / targets if total else 1.0)
            self.divisor = (total if last else mean * planned) or 1.0
        elif last and obstacle:
            if not self._warned:
                self._warned = True
                warn(
                    f"{obstacle}, so under gradient accumulation each step is normalised by the previous step's mean "
                    "weight. Rows keep their weights relative to each other, and a step's length is approximate. "
                    "gradient_accumulation_steps=1 is exact."
                )
        elif last and self.total and self.total != self.divisor:
            factor, self.divisor = self.divisor / self.total, self.total
            for parameter in self.parameters:
                if parameter.grad is not None:
                    parameter.grad.mul_(factor)
        return self.divisor

    def finish(self) -> None:
        if self.total:
            self.mean_weight = self.total / self.targets
        self._clear()
