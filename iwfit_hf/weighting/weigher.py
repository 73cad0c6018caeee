"""Computes each row's weight from its loss and its history."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..history.columns import AnyDataset
from ..history.storage import RunNotes
from ..history.table import RowHistory
from ..step.tasks import LabelMargins
from ..utils.messages import InputError
from ..utils.tensors import map_fields, on_device, widest_float
from .config import WeightingConfig, refuse_without_classes
from .fixed import class_weights
from .rules import RuleInputs, get_rule_spec

DECAY = 0.9  # per step. Decaying per row would make a rare class's mean lag by whole epochs
MAX_METRIC = 4.0


class ClassBalance:
    """Divides each row's metric by a moving average of its class's metric.

    The average covers the row itself and the class's rows in earlier steps. Leaving out the rest of the current step
    makes the result independent of how the step is split into micro-batches. A class with no recent rows gets 1.

    Args:
        state: Shape (2, classes): each class's decayed sum of metrics, and its decayed count of rows.
    """

    def __init__(self, state: Tensor) -> None:
        self.state = state

    def balanced(self, metric: Tensor, labels: Tensor) -> Tensor:
        """Return each row's metric divided by its class's average, up to `MAX_METRIC`."""
        total, count = self.state[:, labels.clamp(min=0)]
        return (metric * (count + 1) / (total + metric)).clamp(max=MAX_METRIC)

    def add_step(self, metric: Tensor, labels: Tensor, kept: Tensor) -> None:
        """Add a step's rows that are `kept`. A step that has none changes nothing."""
        added = torch.stack([metric.where(kept, 0), kept.to(metric)])
        self.state = (self.state * DECAY).index_add(1, labels.clamp(min=0), added).where(kept.any(), self.state)


EPSILON_RATE = 0.1  # the weight of each new step in the moving average of the metric
MIN_EPSILON = 1e-6


@dataclass(frozen=True)
class RowWeights:
    """The weights of some rows, before they are normalized within the step. Each tensor has one entry a row."""

    values: Tensor  # (metric + ε) × class weight × fixed weight
    num_targets: Tensor  # 1 for a classifier, or the number of labelled tokens. A filler has 0
    totals: Tensor  # values × num_targets, since each of a row's targets counts with its weight
    metric: Tensor
    unbalanced_metric: Tensor | None  # before `ClassBalance`, under a rule that has one


def rule_inputs(
    labels: Tensor, losses: Tensor, margins: LabelMargins | None, history: RowHistory, epoch: int, num_epochs: int
) -> RuleInputs:
    """Build a rule's argument from a forward pass and the rows' history."""
    # A non-finite loss spoils the gradient as it does in Trainer, which is how fp16 finds its scale. It must not
    # spoil the weights' running state too.
    losses = losses.nan_to_num(0, 0, 0)
    rows = RuleInputs(
        losses=losses,
        labels=labels,
        visits=history.visits.long(),
        mean_loss=history.mean_loss.to(losses),
        loss_std=history.loss_std.to(losses),
        epoch=epoch,
        num_epochs=num_epochs,
    )
    if margins:
        rows.label_probs = margins.label_probs.nan_to_num(0)
        rows.margins = margins.margins.nan_to_num(0)
        rows.mean_margin = history.mean_margin
    return rows


class Weigher:
    """Computes the rows' weights during one run.

    It keeps state between steps: the moving average of the metric, which is the paper's ε, and the class balance.

    Args:
        config: The settings.
        dataset: The training set, whose labels `class_weights="balanced"` counts.
        id2label: The model's label names, which `class_weights` may use.
        device: The training device.
        notes: The state to start from. After a resume it is the checkpoint's.
    """

    def __init__(
        self,
        config: WeightingConfig,
        dataset: AnyDataset,
        id2label: Mapping[int, str],
        device: torch.device,
        notes: RunNotes,
    ) -> None:
        self.config = config
        self.spec = get_rule_spec(config.rule)
        self.dataset = dataset
        self.id2label = id2label
        self.device = device
        self.mean_metric = on_device(notes.mean_metric, device)
        self.class_weights: Tensor | None = None
        self.balance: ClassBalance | None = None
        if self.spec.balances_classes and notes.class_balance:
            self.balance = ClassBalance(on_device(notes.class_balance, device))

    def save_to(self, notes: RunNotes) -> None:
        """Write the state into `notes`, to be saved with the history."""
        notes.mean_metric = self.mean_metric.item()
        notes.class_balance = self.balance.state.tolist() if self.balance else None

    def set_classes(self, num_classes: int | None) -> None:
        """Set up what depends on the number of classes, which only a forward pass shows. None means there are none."""
        if num_classes is None:
            refuse_without_classes(self.config)
            return
        if self.spec.balances_classes and self.balance is None:
            self.balance = ClassBalance(on_device(np.zeros((2, num_classes)), self.device))
        if self.config.class_weights is not None and self.class_weights is None:
            weights = class_weights(self.config.class_weights, self.dataset, self.id2label, num_classes)
            self.class_weights = on_device(weights, self.device)

    def weigh(self, rows: RuleInputs, num_targets: Tensor, fixed_weights: np.ndarray | None) -> RowWeights:
        """Compute each row's weight: (metric + ε) × class weight × fixed weight. A row without targets gets 0."""
        config = self.config
        metric = self._metric(rows)
        unbalanced_metric = None
        if self.balance:
            unbalanced_metric = metric
            metric = self.balance.balanced(metric, _class_ids(rows.labels))

        if config.epsilon is not None:
            values = metric + config.epsilon
        elif self.spec.moving_epsilon:
            values = metric + self.mean_metric
        else:
            values = metric
        if config.metric_bounds:
            values = values.clamp(*config.metric_bounds)
        if self.class_weights is not None:
            values = values * self.class_weights[_class_ids(rows.labels)]
        if fixed_weights is not None:
            values = values * on_device(fixed_weights, self.device)
        values = values.masked_fill(num_targets == 0, 0)
        return RowWeights(values, num_targets, values * num_targets, metric, unbalanced_metric)

    def _metric(self, rows: RuleInputs) -> Tensor:
        """Call the rule, check the shape of its result, and put that on the training device."""
        if self.spec.needs_cpu:
            rows = map_fields(lambda values: values.cpu(), rows)
        metric = torch.as_tensor(self.config.apply_rule(rows))
        if metric.shape != rows.losses.shape:
            raise InputError(
                f"The rule returned shape {tuple(metric.shape)} for {len(rows.losses)} rows. Return one number a row."
            )
        return metric.to(widest_float(self.device)).to(self.device)

    def add_step(self, weights: RowWeights, margins: LabelMargins | None, kept: Tensor) -> None:
        """Update the state with the rows of a step that are `kept`."""
        count = kept.sum()
        mean = weights.metric.where(kept, 0).sum() / count
        updated = self.mean_metric.lerp(mean, EPSILON_RATE).clamp(min=MIN_EPSILON)
        self.mean_metric = updated.where(count > 0, self.mean_metric)
        if self.balance and margins and weights.unbalanced_metric is not None:
            self.balance.add_step(weights.unbalanced_metric, margins.labels, kept)


def _class_ids(labels: Tensor) -> Tensor:
    """Return the labels as indices. An ignored label becomes 0, which is harmless, since its row has no weight."""
    return labels.long().reshape(-1).clamp(min=0)
