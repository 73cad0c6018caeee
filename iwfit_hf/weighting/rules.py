"""The weighting rules: those of Wang et al. 2019, focal weighting, and one for wrong labels.

A rule is a function from `RuleInputs` to one *metric* a row. `Weigher.weigh` turns that metric into the row's weight.

To add a built-in rule:

1. Write the function here. Each metric must be finite, at least 0, and independent of the other rows. The tensors are
   on the training device, so do not read their values with `.item()` or `if`, which would wait for it.
2. Give it a name and a `RuleSpec` in `RULES`. `WeightingConfig`, `--rule` and `iwfit compare` read that table.
   Set `moving_epsilon=True` to smooth the weights as the paper's rules do. Otherwise ε is 0.
3. If it has a setting, add a field to `WeightingConfig`, and name that field in `RuleSpec.settings`.
4. List it in the docstring of `WeightingConfig` and in the table of docs/trainer.md.
5. Add its formula to `reference` in `tests/tiny.py`, and test it in `tests/weighting/test_equations.py`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from torch import Tensor


@dataclass
class RuleInputs:
    """The argument of a weighting rule: what is known about the rows of one micro-batch.

    Each tensor has one entry a row and no gradient. A custom rule gets them on the CPU. A visit is one occasion on
    which a row was trained on, so there is usually one in each epoch.

    Args:
        losses: The losses in the current forward pass.
        labels: The batch's labels.
        visits: How many earlier losses each row has.
        mean_loss: The mean of the earlier losses, or 0 if there are none.
        loss_std: The spread of the earlier losses, sqrt(var + var² / (visits - 1)). It is 0 below two visits.
        epoch: The current epoch, from 1. On a stream of unknown length it is the current step.
        num_epochs: The number of epochs. On a stream of unknown length it is the number of steps.
        label_probs: The predicted probability of the label. None unless the task is single-label.
        margins: The label's logit minus the highest other logit. None unless the task is single-label.
        mean_margin: The mean of the earlier margins, or 0. None unless the task is single-label.
        trust: The running trust in the label, with this visit. None except under `noise_robust` with `fit_head_first`.

    Example:
        ```python
        def recently_harder(rows: RuleInputs) -> torch.Tensor:
            return 1 + (rows.losses - rows.mean_loss).clamp(min=0)

        trainer = InstanceWeightedTrainer(model, args, train_dataset=train, weighting=recently_harder)
        ```
    """

    losses: Tensor
    labels: Tensor
    visits: Tensor
    mean_loss: Tensor
    loss_std: Tensor
    epoch: int
    num_epochs: int
    label_probs: Tensor | None = None
    margins: Tensor | None = None
    mean_margin: Tensor | None = None
    trust: Tensor | None = None


Rule = Callable[[RuleInputs], Tensor]


def uniform(rows: RuleInputs) -> Tensor:
    """Return 1 for every row."""
    return torch.ones_like(rows.losses)


def loss(rows: RuleInputs) -> Tensor:
    """Return the current loss (eq. 4)."""
    return rows.losses


def variance(rows: RuleInputs) -> Tensor:
    """Return the spread of the earlier losses (eq. 5)."""
    return rows.loss_std


def hard_mixing(rows: RuleInputs, burn_in_epochs: int | None = None, mixing_epochs: int | None = None) -> Tensor:
    """Return the loss during the burn-in, and the spread after it (eq. 6)."""
    if rows.epoch <= resolve_burn_in_epochs(burn_in_epochs, mixing_epochs, rows.num_epochs):
        return rows.losses
    return rows.loss_std


def soft_mixing(rows: RuleInputs, mixing_epochs: int | None = None) -> Tensor:
    """Interpolate linearly from the loss in the first epoch to the spread in the last (eq. 7)."""
    return torch.lerp(rows.loss_std, rows.losses, soft_mixing_beta(rows.epoch, mixing_epochs, rows.num_epochs))


def focal(rows: RuleInputs, gamma: float = 2.0) -> Tensor:
    """Return (1 - p)^gamma, with p the label's probability (Lin et al. 2017). No gradient flows through it."""
    assert rows.label_probs is not None
    return (1 - rows.label_probs) ** gamma


def noise_robust(rows: RuleInputs) -> Tensor:
    """Return the square root of the row's trust, in a run that began with `fit_head_first`.

    Otherwise, return the label's odds against the most probable other class, as a geometric mean over all visits, up
    to 1. They are raised to the power 0 at the first visit and 1/2 at the second, when the model is a poor judge.
    """
    if rows.trust is not None:
        return rows.trust.sqrt()
    assert rows.margins is not None and rows.mean_margin is not None
    mean_margin = torch.lerp(rows.mean_margin, rows.margins, 1 / (rows.visits + 1).to(rows.margins))
    log_odds = mean_margin.clamp(-30, 0)  # the lower limit keeps the result above 0
    return (log_odds * rows.visits.clamp(max=2) / 2).exp()


def soft_mixing_beta(epoch: int, mixing_epochs: int | None, num_epochs: int) -> float:
    """Return the loss's share of the metric, which falls from 1 in the first epoch to 0 in the last of the mixing."""
    last = min(mixing_epochs or num_epochs, num_epochs)
    return max(1 - (epoch - 1) / max(last - 1, 1), 0.0)


def resolve_burn_in_epochs(burn_in_epochs: int | None, mixing_epochs: int | None, num_epochs: int) -> int:
    """Return the setting, or its default: a fifth of the epochs of the mixing, and at least 2."""
    return max(2, min(mixing_epochs or num_epochs, num_epochs) // 5) if burn_in_epochs is None else burn_in_epochs


@dataclass(frozen=True)
class RuleSpec:
    """A rule, and what the trainer must provide for it.

    Attributes:
        metric: The rule's function.
        settings: The fields of `WeightingConfig` that are passed to `metric` after the rows, in this order.
        needs_loss: Whether it reads the current forward pass: `losses`, `label_probs` or `margins`. If not, a step
            that must know its weights in advance can save a forward pass, and `losses` may then be zeros.
        needs_history: Whether it reads earlier visits. A stream then needs an `id_column`.
        needs_classes: Whether it reads `label_probs` or the margins, which only a single-label task has.
        needs_cpu: Whether it gets its tensors on the CPU, as custom rules do.
        moving_epsilon: Whether ε defaults to the moving average of the metric, as in the paper, or to 0.
        keeps_class_shares: When `keep_class_shares` is on by default.
    """

    metric: Callable[..., Tensor]
    settings: tuple[str, ...] = ()
    needs_loss: bool = True
    needs_history: bool = False
    needs_classes: bool = False
    needs_cpu: bool = False
    moving_epsilon: bool = False
    keeps_class_shares: Literal["always", "if_skewed", "never"] = "never"


DEFAULT_RULE = "soft_mixing"
_paper_rule = partial(RuleSpec, moving_epsilon=True, keeps_class_shares="if_skewed")
RULES = {
    "uniform": RuleSpec(uniform, needs_loss=False, moving_epsilon=True),
    "loss": _paper_rule(loss),
    "variance": _paper_rule(variance, needs_loss=False, needs_history=True),
    "hard_mixing": _paper_rule(hard_mixing, settings=("burn_in_epochs", "mixing_epochs"), needs_history=True),
    "soft_mixing": _paper_rule(soft_mixing, settings=("mixing_epochs",), needs_history=True),
    "focal": RuleSpec(focal, settings=("focal_gamma",), needs_classes=True),
    "noise_robust": RuleSpec(noise_robust, needs_history=True, needs_classes=True, keeps_class_shares="always"),
}


def get_rule_spec(rule: str | Rule | None) -> RuleSpec:
    """Return the spec of a built-in rule's name, or of a custom rule. None stands for `DEFAULT_RULE`."""
    return RuleSpec(rule, needs_cpu=True) if callable(rule) else RULES[rule or DEFAULT_RULE]
