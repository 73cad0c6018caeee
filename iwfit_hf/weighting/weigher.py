"""Gives each row its weight, from its loss and its past."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..history.table import Past
from ..tasks.base import Answers, Rivalry, RowScores
from ..tensors import each_field, on_device, widest_float
from .advice import refuse_without_classes
from .balancing import ClassBalance
from .classes import class_weights
from .config import WeightingConfig
from .rules import RuleInputs, spec_of


@dataclass(frozen=True)
class Weights:
    values: Tensor  # (metric + ε) × class weight
    metric: Tensor
    unbalanced: Tensor  # the metric before any class balance


class Weigher:
    """Its state is the moving average of the metric, which is the paper's ε, and the class balance."""

    def __init__(
        self, config: WeightingConfig, dataset: Any, id2label: Mapping[int, str], device: torch.device
    ) -> None:
        self.config, self.spec = config, spec_of(config.rule)
        self.dataset, self.id2label, self.device = dataset, id2label, device
        self.class_weights: Tensor | None = None
        self.load_state_dict({})

    def state_dict(self) -> dict[str, Any]:
        balance = {"class_balance": self.balance.state.tolist()} if self.balance else {}
        return {"mean_metric": self.mean_metric.item(), **balance}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.mean_metric = on_device(state.get("mean_metric", 1.0), self.device)
        self.balance = (
            ClassBalance(on_device(state["class_balance"], self.device)) if "class_balance" in state else None
        )

    def weigh(self, answers: Answers, scores: RowScores, past: Past, epoch: int, num_epochs: int) -> Weights:
        config, standing, classes = self.config, scores.rivalry, answers.logits.shape[-1]
        if standing is None:
            refuse_without_classes(config)
        unbalanced = metric = self._metric(_rule_inputs(answers.labels, scores, past, epoch, num_epochs))
        if standing and self.spec.balanced:
            self.balance = self.balance or ClassBalance(on_device(np.zeros((2, classes)), self.device))
            metric = self.balance.balanced(metric, standing.labels)
        usual_epsilon = self.mean_metric if self.spec.moving_epsilon else 0.0
        values = metric + (usual_epsilon if config.epsilon is None else config.epsilon)
        if config.metric_bounds:
            values = values.clamp(*config.metric_bounds)
        if standing and config.class_weights is not None:
            if self.class_weights is None:
                found = class_weights(config.class_weights, self.dataset, self.id2label, classes)
                self.class_weights = on_device(found, self.device)
            values = values * self.class_weights[standing.labels.clamp(min=0)]
        return Weights(values, metric, unbalanced)

    def _metric(self, rows: RuleInputs) -> Tensor:
        if self.spec.needs_cpu:
            rows = each_field(lambda value: value.cpu() if isinstance(value, Tensor) else value, rows)
        metric = torch.as_tensor(self.config.metric(rows)).detach()
        if metric.shape != rows.losses.shape:
            raise ValueError(
                f"The rule returned shape {tuple(metric.shape)} for {len(rows.losses)} rows. Return one number a row."
            )
        return metric.to(widest_float(self.device)).to(self.device)

    def add_step(self, weights: Weights, standing: Rivalry | None, kept: Tensor) -> None:
        mean = weights.metric.where(kept, 0).sum() / kept.sum()
        self.mean_metric = (0.9 * self.mean_metric + 0.1 * mean).clamp(min=1e-6).where(kept.any(), self.mean_metric)
        if self.balance and self.spec.balanced and standing:
            self.balance.add_step(weights.unbalanced, standing.labels, kept)


def _rule_inputs(labels: Tensor, scores: RowScores, past: Past, epoch: int, num_epochs: int) -> RuleInputs:
    # A non-finite loss spoils the gradient as it does in Trainer, which is how fp16 finds its scale. It must not
    # spoil the weights' running state too.
    losses = scores.losses.detach().nan_to_num(0, 0, 0)
    rows = RuleInputs(
        losses,
        labels.detach(),
        past.visits.long(),
        past.mean_loss.to(losses),
        past.loss_std.to(losses),
        epoch,
        num_epochs,
    )
    if standing := scores.rivalry:
        rows.label_probs, rows.margins = standing.label_probs.nan_to_num(0), standing.margins.nan_to_num(0)
        rows.mean_margin = past.mean_margin
    return rows
