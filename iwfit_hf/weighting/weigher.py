"""Computes each row's weight from its loss and its history."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from ..history.columns import AnyDataset, stored_labels
from ..history.storage import RunNotes
from ..history.table import RowHistory
from ..step.tasks import IGNORE_INDEX, LabelMargins, LossInputs, Task
from ..utils.messages import InputError
from ..utils.tensors import map_fields, on_device, widest_float
from . import fixed
from .config import WeightingConfig, refuse_unsuited
from .rules import RuleInputs, get_rule_spec, resolve_burn_in_epochs, soft_mixing_beta

EPSILON_RATE = 0.1  # the weight of each new step in the moving average of the metric
MIN_EPSILON = 1e-6
DOMINANT_SHARE = 2 / 3  # of the rows, from which one class dominates
DECAY = 0.9  # of a class's average, per step. Decaying per row would make a rare class's lag by whole epochs
MAX_METRIC = 4.0


class ClassBalance:
    """Divides each row's metric by a moving average of its class's metric, so that each class keeps its share.

    The average covers the row itself and the class's rows in earlier steps. Leaving out the rest of the current step
    makes the result independent of how the step is split into micro-batches. A class with no recent rows gets 1.

    Args:
        state: Shape (3, classes): each class's decayed sum of metrics, and its decayed and its total count of rows.
        only_if_skewed: Leave the metric as it is until the steps so far show that one class dominates.
    """

    def __init__(self, state: Tensor, only_if_skewed: bool = False) -> None:
        self.state = state
        self.only_if_skewed = only_if_skewed

    def balanced(self, metric: Tensor, labels: Tensor) -> Tensor:
        """Return each row's metric divided by its class's average, up to `MAX_METRIC`."""
        total, count, _ = self.state[:, labels.clamp(min=0)]
        balanced = (metric * (count + 1) / (total + metric)).clamp(max=MAX_METRIC).where(total + metric != 0, metric)
        if not self.only_if_skewed:
            return balanced
        largest, seen = self.state[2].max(), self.state[2].sum()
        is_beyond_chance = largest > seen / 2 + 2 * seen.sqrt()  # four standard deviations, for two equal classes
        return balanced.where((largest >= DOMINANT_SHARE * seen) & is_beyond_chance, metric)

    def add_step(self, metric: Tensor, labels: Tensor, kept: Tensor) -> None:
        """Add a step's rows that are `kept`. A step that has none changes nothing."""
        added = torch.stack([metric.where(kept, 0), kept.to(metric), kept.to(metric)])
        decayed = torch.cat([self.state[:2] * DECAY, self.state[2:]])
        self.state = decayed.index_add(1, labels.clamp(min=0), added).where(kept.any(), self.state)


@dataclass(frozen=True)
class RowWeights:
    """The weights of some rows, before they are normalized within the step. Each tensor has one entry a row."""

    values: Tensor  # (metric + ε) × class weight × fixed weight
    num_targets: Tensor  # 1 for a classifier, or the number of labelled tokens. A filler has 0
    totals: Tensor  # values × num_targets, since each of a row's targets counts with its weight
    metric: Tensor
    unbalanced_metric: Tensor | None  # before `ClassBalance`, in a run that has one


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
        rows.trust = history.trust_after(rows.margins)
    return rows


class Weigher:
    """Computes the rows' weights during one run.

    It keeps state between steps: the moving average of the metric, which is the paper's ε, and the class balance.
    That state starts from `notes`, which after a resume are the checkpoint's.
    """

    def __init__(
        self, config: WeightingConfig, dataset: AnyDataset, model: nn.Module, device: torch.device, notes: RunNotes
    ) -> None:
        self.config = config
        self.spec = get_rule_spec(config.rule)
        self.dataset = dataset
        self.model = model
        self.device = device
        self.mean_metric = on_device(notes.mean_metric, device)
        # The rest depends on the task, which only a forward pass shows.
        self._task: Task | None = None
        self._saved_balance = notes.class_balance
        self._balance: ClassBalance | None = None
        self._class_weights: Tensor | None = None
        self._groups_and_offsets: list[Tensor] = []

    def save_to(self, notes: RunNotes) -> None:
        """Write the state into `notes`, to be saved with the history."""
        notes.mean_metric = self.mean_metric.item()
        notes.keep_class_shares = self.config.keep_class_shares
        notes.class_balance = self._balance.state.tolist() if self._balance else self._saved_balance

    def logged_settings(self, epoch: int, num_epochs: int) -> dict[str, float]:
        """Return the present ε and β, under the rules that have them. This waits for the device."""
        config = self.config
        values = {}
        if config.epsilon is not None:
            values["epsilon"] = config.epsilon
        elif self.spec.moving_epsilon and config.rule != "uniform":
            values["epsilon"] = self.mean_metric.item()
        if config.rule_name == "soft_mixing":
            values["mixing_beta"] = soft_mixing_beta(epoch, config.mixing_epochs, num_epochs)
        elif config.rule == "hard_mixing":
            burn_in = resolve_burn_in_epochs(config.burn_in_epochs, config.mixing_epochs, num_epochs)
            values["mixing_beta"] = float(epoch <= burn_in)
        return values

    def set_task(self, task: Task, num_outputs: int) -> None:
        """Set up what depends on the task and on the width of the logits. Call it before weighing a forward pass."""
        if task is self._task:
            return
        refuse_unsuited(self.config, task)
        self._task = task
        class_weights = fixed.class_weights(self.dataset, self.model, self.config, num_outputs)
        if class_weights is not None:
            self._class_weights = on_device(class_weights, self.device)
        if task.has_margins:
            self._balance = self._new_balance(num_outputs)
            offsets = fixed.group_offsets(self.dataset, self.model, self.config, num_outputs)
            self._groups_and_offsets = [on_device(values, self.device) for values in offsets or ()]

    def _new_balance(self, num_classes: int) -> ClassBalance | None:
        is_kept = self.config.keep_class_shares
        if is_kept is None and self.spec.keeps_class_shares != "if_skewed":
            is_kept = self.spec.keeps_class_shares == "always"
        complete = (labels for labels in stored_labels(self.dataset) if np.isfinite(labels).all())
        if is_kept is None and (labels := next(complete, None)) is not None:
            _, counts = np.unique(labels[labels != IGNORE_INDEX], return_counts=True)
            is_kept = counts.max(initial=0) >= DOMINANT_SHARE * counts.sum()
        if is_kept is not None and not is_kept:
            return None
        state = on_device(self._saved_balance or np.zeros((3, num_classes)), self.device)
        return ClassBalance(state, only_if_skewed=is_kept is None)

    def extra_losses(self, inputs: LossInputs, slots: Tensor, history: RowHistory) -> Iterator[Tensor]:
        """Yield what the settings add to each row's loss. The rule and the history see the loss without it."""
        task = self._task
        assert task is not None
        if (
            self._class_weights is not None
            and (loss := task.class_weight_loss(self._class_weights, inputs)) is not None
        ):
            yield loss
        if self._groups_and_offsets:
            row_groups, offsets = self._groups_and_offsets
            logits = inputs.logits.to(inputs.precision)
            adjusted = replace(inputs, logits=logits + offsets[row_groups[slots]].to(logits))
            yield task.score(adjusted).losses - task.score(inputs).losses
        if self.config.prediction_pull and history.mean_probs is not None:
            # The cross-entropy against the row's squared and renormalized mean probabilities. A first visit has 0.
            sharpened = history.mean_probs.to(inputs.logits.device).square()
            targets = self.config.prediction_pull * sharpened / sharpened.sum(1, keepdim=True).clamp(min=1e-30)
            yield -(targets * inputs.logits.log_softmax(1, dtype=inputs.precision)).sum(1)

    def weigh(self, rows: RuleInputs, num_targets: Tensor, fixed_weights: np.ndarray | None) -> RowWeights:
        """Compute each row's weight: (metric + ε) × class weight × fixed weight. A row without targets gets 0."""
        config = self.config
        metric = self._metric(rows)
        unbalanced_metric = None
        if self._balance:
            unbalanced_metric = metric
            metric = self._balance.balanced(metric, rows.labels.long().reshape(-1))

        if config.epsilon is not None:
            values = metric + config.epsilon
        elif self.spec.moving_epsilon:
            values = metric + self.mean_metric
        else:
            values = metric
        if config.metric_bounds:
            values = values.clamp(*config.metric_bounds)
        if self._task and self._class_weights is not None:
            values = values * self._task.class_weight_by_row(self._class_weights, rows.labels)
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
        if self._balance and margins and weights.unbalanced_metric is not None:
            self._balance.add_step(weights.unbalanced_metric, margins.labels, kept)
