"""The settings of fine-tuning, apart from the rows' weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real


@dataclass
class FineTuningConfig:
    """How layers learn (Howard and Ruder 2018). It combines with any weighting.

    Args:
        layerwise_lr_decay: Each lower layer group's rate as a share of the one above. ULMFiT's 1/2.6 suits five
            groups; for BERT's fourteen, 0.75 gives the same spread.
        slanted_triangular: Rise from 1/32 of the rate over the first tenth of the steps, then fall back to it.
        gradual_unfreezing: Start with the top group alone, and thaw the others from the top.
        layer_groups: The groups from bottom to top, each a module name or a list of them. `*` matches anything.
        freeze: Keep the `"embedding"`, or the whole `"encoder"` with it, fixed for the run.
        average_parameters: Evaluate and save a moving average of the parameters, and end training with it.
        skip_padding: Do no work on padding, in training and in evaluation, wherever that leaves the result unchanged.
        adversarial: Run each row a second time, with its embeddings moved by this share of their norm in the
            direction that raises its loss, and descend the mean of both losses. It doubles the work of a step.
        adversarial_easing: Multiplies each row's radius by exp(-loss) to this power, so that rows which the model
            fits badly are moved less. With one class a row, exp(-loss) is the label's probability.
    """

    layerwise_lr_decay: float | None = None
    slanted_triangular: bool = False
    gradual_unfreezing: bool = False
    layer_groups: Sequence[str | Sequence[str]] | None = None
    freeze: str | None = None
    average_parameters: bool = False
    skip_padding: bool = True
    adversarial: float = 0.0
    adversarial_easing: float = 0.0

    def __post_init__(self) -> None:
        decay, groups = self.layerwise_lr_decay, self.layer_groups
        if decay is not None and not (isinstance(decay, Real) and 0 < float(decay) <= 1):
            raise ValueError(f"layerwise_lr_decay={decay!r} must be above 0 and at most 1. ULMFiT's is 1/2.6.")
        radius = self.adversarial
        if isinstance(radius, bool) or not (isinstance(radius, Real) and 0 <= float(radius) < 1):
            raise ValueError(f"adversarial={radius!r} must be a radius of at least 0 and below 1, such as 0.05.")
        if not (isinstance(self.adversarial_easing, Real) and 0 <= float(self.adversarial_easing) < math.inf):
            raise ValueError(
                f"adversarial_easing={self.adversarial_easing!r} must be a power of at least 0, such as 2."
            )
        if self.freeze not in (None, "embedding", "encoder"):
            raise ValueError(f'freeze={self.freeze!r} is unknown. Choose "embedding", "encoder" or None.')
        if groups is not None and (
            isinstance(groups, str) or not groups or not all(g and all(isinstance(n, str) for n in g) for g in groups)
        ):
            raise ValueError(
                f'layer_groups={groups!r} must list module names from bottom to top, as in ["embed", ["rnn", "head"]].'
            )
