"""What a pass's loss holds beyond its rows' losses: a model's auxiliary loss, and another parent class's terms."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..messages import warn
from ..rows.tagging import without_tags
from ..tasks.base import RowScores
from .alarms import Alarms
from .scoring import beyond_rounding, loss_and_logits

ParentsLoss = Callable[[nn.Module, dict[str, Any]], tuple[Tensor, Any]]


@dataclass(frozen=True)
class Forward:
    inputs: Mapping[str, Any]
    outputs: Any
    parents_loss: Tensor | None = None  # what another parent class made of the outputs

    @property
    def declared(self) -> Tensor | None:
        return self.outputs.get("aux_loss") if isinstance(self.outputs, Mapping) else None


@dataclass(frozen=True)
class Extra:
    """The loss to descend is `factor` times the weighted loss, plus `term`."""

    factor: Tensor | float = 1.0
    term: Tensor | None = None


class Parent:
    """Runs the model, through the `compute_loss` of another parent class if there is one."""

    def __init__(self, compute_loss: ParentsLoss | None, rounding: float) -> None:
        self.compute_loss, self.rounding = compute_loss, rounding

    def forward(self, model: nn.Module, inputs: Mapping[str, Any]) -> Forward:
        if self.compute_loss is None:
            return Forward(inputs, model(**without_tags(inputs)))
        passed = without_tags(inputs)  # the parent may pop the labels, or change them
        loss, outputs = self.compute_loss(model, passed)
        logits = loss_and_logits(outputs)[1]
        if logits is not None and (logits.requires_grad or not loss.requires_grad):
            return Forward({**inputs, **passed}, outputs, loss)
        self._pass_over(self.compute_loss, model, inputs)
        return self.forward(model, inputs)

    def _pass_over(self, compute_loss: ParentsLoss, model: nn.Module, inputs: Mapping[str, Any]) -> None:
        cause = "The other parent class's compute_loss returns no logits to learn from"
        modes = {module: module.training for module in model.modules()}
        model.eval()
        with torch.no_grad():
            theirs, own = compute_loss(model, dict(inputs))[0], loss_and_logits(model(**inputs))[0]
        for module, training in modes.items():
            module.training = training
        if own is None or beyond_rounding(theirs.mean() - own.mean(), own, max(self.rounding, 1e-3)):
            raise ValueError(
                f"{cause}, and its loss is not the model's own, so it cannot be weighted by row. Choose that class's "
                "plain cross-entropy, or train with that class alone."
            )
        warn(f"{cause}. Its loss equals the model's own, which is weighted in its place. Its metrics are not kept.")
        self.compute_loss = None


def _slope(total: Tensor, part: Tensor | None) -> Tensor | None:
    """How many times `part` counts in `total`, if it does. Only the few operations between the two are run."""
    if not (isinstance(part, Tensor) and part.requires_grad and total.requires_grad):
        return None
    [slope] = torch.autograd.grad(total.mean(), part, retain_graph=True, allow_unused=True)
    return None if slope is None else slope.sum()


def ends_in_sum(loss: Tensor) -> bool:
    """Such a loss may hold a term that is still 0. This shows it without a look at any value."""
    return loss.grad_fn is not None and loss.grad_fn.name().startswith(("AddBackward", "SubBackward"))


class Extras:
    def __init__(self, rounding: float, alarms: Alarms) -> None:
        self.rounding, self.alarms = rounding, alarms
        self.has_remainder = False

    def of(self, forward: Forward, scores: RowScores, task: str) -> Extra:
        own, parents = loss_and_logits(forward.outputs)[0], forward.parents_loss
        if parents is None or parents is own:
            return Extra(term=self._beyond_rows(own, forward.declared, scores, task, "model"))
        factor = _slope(parents, own)
        if factor is None or own is None:  # the parent took its loss from the logits
            return Extra(term=self._beyond_rows(parents, forward.declared, scores, task, "other parent class"))
        term = parents.mean() - factor * own.mean()
        models = self._beyond_rows(own, forward.declared, scores, task, "model")
        return Extra(factor, term if models is None else term + factor * models)

    def _beyond_rows(
        self, loss: Tensor | None, declared: Tensor | None, scores: RowScores, task: str, owner: str
    ) -> Tensor | None:
        if loss is None:
            return None
        rest, known = loss.mean() - scores.pooled(loss.numel()), None
        if declared is not None:
            if (scale := _slope(loss, declared)) is None:
                return rest.where(rest.isfinite(), 0)
            known = scale * declared.mean()  # unlike `rest`, it does not lead back through the logits
            rest = rest - known
        real = beyond_rounding(rest.detach(), loss, 0.0 if self.has_remainder else self.rounding)
        self.alarms.check("remainder", rest.detach().where(real, 0), partial(self._explain, task, owner))
        if not (self.has_remainder or (ends_in_sum(loss) and known is None)):
            return known
        return rest.where(real, 0) + (0 if known is None else known)

    def _explain(self, task: str, owner: str, rest: float) -> None:
        self.has_remainder = True
        found = f"The {owner}'s loss differs by {rest:+.3g} from the stock {task} loss of its logits"
        if rest < 0:
            raise ValueError(
                f"{found}, so it is a loss of its own that cannot be split by row. Move class weights to "
                'WeightingConfig(class_weights=...), or return an added term as "aux_loss" too.'
            )
        warn(
            f"{found}. The difference is taken for an auxiliary loss, and added unweighted. If it replaces the stock "
            "loss instead (a CRF, class weights of its own), that is wrong: use the stock Trainer."
        )
