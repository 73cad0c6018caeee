"""The metrics of Wang et al. 2019, focal weighting, and one for wrong labels. Each gives one number a row."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass
class RuleInputs:
    """What a rule sees of some rows. The tensors have one entry a row, and a custom rule's are on the CPU."""

    losses: Tensor  # in this forward pass
    labels: Tensor
    visits: Tensor  # how many earlier losses the row has
    mean_loss: Tensor  # their mean, or 0
    loss_std: Tensor  # their std(h), or 0
    epoch: int  # from 1. On a stream of unknown length this counts steps, and so does `num_epochs`.
    num_epochs: int
    label_probs: Tensor | None = None  # the label's probability, on single-label tasks
    margins: Tensor | None = None  # the label's logit minus the best other one, on single-label tasks
    mean_margin: Tensor | None = None  # the mean of the earlier margins, or 0


Rule = Callable[[RuleInputs], Tensor]


def uniform(rows: RuleInputs) -> Tensor:
    return torch.ones_like(rows.losses)


def loss(rows: RuleInputs) -> Tensor:
    """The current loss (eq. 4)."""
    return rows.losses


def variance(rows: RuleInputs) -> Tensor:
    """The spread of the earlier losses (eq. 5)."""
    return rows.loss_std


def hard_mixing(rows: RuleInputs, burn_in_epochs: int | None = None) -> Tensor:
    """The loss during the burn-in, and the spread after it (eq. 6)."""
    return rows.losses if rows.epoch <= burn_in(burn_in_epochs, rows.num_epochs) else rows.loss_std


def soft_mixing(rows: RuleInputs) -> Tensor:
    """The loss, blended into the spread as training goes on (eq. 7)."""
    return torch.lerp(rows.losses, rows.loss_std, (rows.epoch - 1) / max(rows.num_epochs - 1, 1))


def focal(rows: RuleInputs, gamma: float = 2.0) -> Tensor:
    """(1 - p)^gamma (Lin et al. 2017), as a weight: no gradient flows through it."""
    assert rows.label_probs is not None
    return (1 - rows.label_probs) ** gamma


def noise_robust(rows: RuleInputs) -> Tensor:
    """The label's odds against its strongest rival, as a geometric mean over all visits, and at most 1.

    It counts for nothing at the first visit and for half at the second, when the model is still a poor judge.
    """
    assert rows.margins is not None and rows.mean_margin is not None
    mean = torch.lerp(rows.mean_margin, rows.margins, 1 / (rows.visits + 1).to(rows.margins))
    return (mean.clamp(-30, 0) * rows.visits.clamp(max=2) / 2).exp()  # the lower limit keeps it above 0


def burn_in(chosen: int | None, num_epochs: int) -> int:
    return max(2, num_epochs // 5) if chosen is None else chosen


@dataclass(frozen=True)
class RuleSpec:
    """A rule, and what it needs. A new one is a function that reads no value to the host, and a line in `RULES`."""

    metric: Callable[..., Tensor]
    settings: tuple[str, ...] = ()  # the fields of `WeightingConfig` that `metric` takes after the rows
    needs_history: bool = False
    needs_classes: bool = False
    needs_cpu: bool = False  # users' rules were promised CPU tensors
    moving_epsilon: bool = False  # whether ε is by default the moving average of the metric, as in the paper, or 0
    balanced: bool = False  # whether each class keeps its share of the weight


RULES = {
    "uniform": RuleSpec(uniform, moving_epsilon=True),
    "loss": RuleSpec(loss, moving_epsilon=True),
    "variance": RuleSpec(variance, needs_history=True, moving_epsilon=True),
    "hard_mixing": RuleSpec(hard_mixing, ("burn_in_epochs",), needs_history=True, moving_epsilon=True),
    "soft_mixing": RuleSpec(soft_mixing, needs_history=True, moving_epsilon=True),
    "focal": RuleSpec(focal, ("focal_gamma",), needs_classes=True),
    "noise_robust": RuleSpec(noise_robust, needs_history=True, needs_classes=True, balanced=True),
}


def spec_of(rule: str | Rule) -> RuleSpec:
    return RULES[rule] if isinstance(rule, str) else RuleSpec(rule, needs_cpu=True)
