"""Tasks, each of which computes one loss a row from a model's logits and labels.

A model returns only the mean loss of its batch. `step/scoring.py` finds the task that reproduces that mean, and takes
the rows' losses from it. To add a task, subclass `Task` here, and list it in `TASKS`.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F

IGNORE_INDEX = -100  # the label that is no target
SPAN_LABELS = ("start_positions", "end_positions")
ModelOutputs = MutableMapping[str, Tensor] | Sequence[Tensor]


def find_labels(inputs: Mapping[str, Tensor], label_name: str) -> Tensor | None:
    """Return a batch's labels, or None. An answer's start and end positions are stacked as (rows, 2)."""
    if all(name in inputs for name in SPAN_LABELS):
        return torch.stack([inputs[name].reshape(-1) for name in SPAN_LABELS], 1)
    labels = inputs.get(label_name)
    return labels if isinstance(labels, Tensor) else None


def find_logits(outputs: ModelOutputs) -> Tensor | None:
    """Return a model's logits, or None. Start and end logits are stacked as (rows, 2, tokens)."""
    if not isinstance(outputs, Mapping):
        logits = outputs[1] if isinstance(outputs, Sequence) and len(outputs) > 1 else None
    elif outputs.get("end_logits") is not None:
        logits = torch.stack([outputs["start_logits"], outputs["end_logits"]], 1)
    else:
        logits = outputs.get("logits")
    return logits if isinstance(logits, Tensor) else None


@dataclass(frozen=True)
class LossInputs:
    """One forward pass's logits and labels, and what is known of how they belong together."""

    logits: Tensor
    labels: Tensor
    num_rows: int
    token_rows: Tensor | None = None  # the row of each token, where the collator joined rows into one sequence
    _: KW_ONLY
    smoothing: float = 0.0
    replicas: int = 1  # DataParallel's, which each take the mean loss of their own rows
    is_unpadded: bool = False  # whether the model joined the rows itself, having skipped their padding
    problem_type: str | None = None  # as the model's config has it
    is_causal: bool = False  # whether the model's class is that of a causal language model
    has_shift_labels: bool = False  # whether the labels are shifted already
    has_span_labels: bool = False  # whether they are the positions of an answer's start and end

    @property
    def precision(self) -> torch.dtype:
        return torch.float64 if self.logits.dtype == torch.float64 else torch.float32


@dataclass(frozen=True)
class LabelMargins:
    """How each row's label compares with its rival, which is the strongest other class."""

    labels: Tensor
    label_probs: Tensor
    margins: Tensor  # the label's logit minus the rival's
    rivals: Tensor
    rival_probs: Tensor

    @classmethod
    def from_logits(cls, logits: Tensor, labels: Tensor) -> "LabelMargins":
        """Compute the margins from logits of shape (rows, classes)."""
        labels = labels.long().reshape(-1)
        log_probs = logits.detach().float().log_softmax(1)
        index = labels.clamp(min=0)[:, None]
        label_scores = log_probs.gather(1, index)[:, 0]
        rival_scores, rivals = log_probs.scatter(1, index, -torch.inf).max(1)
        return cls(labels, label_scores.exp(), label_scores - rival_scores, rivals, rival_scores.exp())


@dataclass(frozen=True)
class RowScores:
    """A task's result. Each tensor has one entry a row, and a *target* is one label that the loss is taken against."""

    losses: Tensor  # the mean over the row's targets, with any label smoothing
    unsmoothed: Tensor  # the same, without label smoothing
    num_targets: Tensor
    margins: LabelMargins | None = None  # on single-label tasks

    @classmethod
    def from_losses(cls, losses: Tensor) -> "RowScores":
        """Return the scores of rows that have one target each."""
        return cls(losses, losses, torch.ones_like(losses))


class Task(ABC):
    """One kind of loss that stock models compute."""

    name: str  # stored in the history, and used to choose the report's section
    supports_smoothing = False
    counts_from_labels = True  # whether `count_targets` can do without the logits
    has_margins = False  # whether a row's label is one class, which has a margin over the others
    takes_class_weights = False
    bias: str | None = None  # what weighting by the loss would do to the predictions. The default is then `uniform`

    @abstractmethod
    def fits(self, inputs: LossInputs) -> bool:
        """Whether logits and labels of these shapes and types can be scored."""

    def is_likely(self, inputs: LossInputs) -> bool:
        """Whether to prefer this task where the model's loss does not tell it from another."""
        return False

    @abstractmethod
    def score(self, inputs: LossInputs) -> RowScores:
        """Compute each row's loss, with its gradient."""

    def count_targets(self, labels: Tensor, num_rows: int, token_rows: Tensor | None) -> Tensor:
        """Return each row's number of targets, from the labels alone."""
        return torch.ones(num_rows, device=labels.device)

    def class_ids(self, labels: Tensor) -> Tensor | None:
        """Return the class that each row's label stands for, if the classes exclude each other."""
        return None

    def class_weight_by_row(self, class_weights: Tensor, labels: Tensor) -> Tensor | float:
        """Return what the classes' weights multiply each row's weight by."""
        return 1.0

    def class_weight_loss(self, class_weights: Tensor, inputs: LossInputs) -> Tensor | None:
        """Return what the classes' weights add to each row's loss."""
        return None

    def batch_loss(self, inputs: LossInputs, scores: RowScores) -> Tensor:
        """Compute the loss as a stock model does: the mean over all targets, for each of DataParallel's replicas."""
        means = []
        for losses, counts in zip(scores.unsmoothed.chunk(inputs.replicas), scores.num_targets.chunk(inputs.replicas)):
            means.append((losses * counts).sum() / counts.sum().clamp(min=1))
        return means[0] if len(means) == 1 else torch.stack(means).mean()


class Regression(Task):
    name = "regression"
    bias = "pull the predicted scores towards the outliers"

    def fits(self, inputs: LossInputs) -> bool:
        return inputs.logits.ndim <= 2 and inputs.labels.numel() == inputs.logits.numel()

    def is_likely(self, inputs: LossInputs) -> bool:
        has_one_output = inputs.logits[0].numel() == 1
        return inputs.problem_type == self.name or (inputs.problem_type is None and has_one_output)

    def elementwise_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return F.mse_loss(logits, labels, reduction="none")

    def score(self, inputs: LossInputs) -> RowScores:
        logits = inputs.logits.to(inputs.precision)
        elementwise_loss = self.elementwise_loss(logits, inputs.labels.to(logits).view_as(logits))
        return RowScores.from_losses(elementwise_loss.reshape(len(logits), -1).mean(1))


class MultiLabel(Regression):
    name = "multi_label_classification"
    takes_class_weights = True
    bias = "inflate the probabilities of rare labels"

    def is_likely(self, inputs: LossInputs) -> bool:
        return inputs.problem_type == self.name

    def elementwise_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(logits, labels, reduction="none")

    def class_weight_loss(self, class_weights: Tensor, inputs: LossInputs) -> Tensor:
        """Weight each label's positive term, as `pos_weight` does."""
        logits = inputs.logits.to(inputs.precision).reshape(inputs.num_rows, -1)
        positive_terms = inputs.labels.to(logits).view_as(logits) * F.softplus(-logits)
        return ((class_weights.to(logits) - 1) * positive_terms).mean(1)


class SoftLabels(Task):
    name = "soft_labels"
    bias = "inflate the probabilities of rare classes"

    def fits(self, inputs: LossInputs) -> bool:
        logits = inputs.logits
        return logits.ndim == 2 and logits.shape[1] > 1 and inputs.labels.shape == logits.shape

    def is_likely(self, inputs: LossInputs) -> bool:
        return inputs.problem_type == "single_label_classification"

    def score(self, inputs: LossInputs) -> RowScores:
        log_probs = inputs.logits.log_softmax(1, dtype=inputs.precision)
        return RowScores.from_losses(-(inputs.labels.to(log_probs) * log_probs).sum(1))

    def class_ids(self, labels: Tensor) -> Tensor:
        return labels.argmax(1)


def _sum_by_row(values: Tensor, num_rows: int, token_rows: Tensor | None) -> Tensor:
    if token_rows is None:
        return values.reshape(num_rows, -1).sum(1)
    return values.new_zeros(num_rows).index_add(0, token_rows, values.flatten())


class Tokens(Task):
    name = "tokens"
    supports_smoothing = True

    def fits(self, inputs: LossInputs) -> bool:
        logits = inputs.logits
        has_class_ids = not inputs.labels.is_floating_point() and not inputs.has_span_labels
        return has_class_ids and logits.ndim == 3 and logits.shape[2] > 1 and inputs.labels.shape == logits.shape[:2]

    def align(self, labels: Tensor) -> Tensor:
        """Return the label that the logits at each position are scored against."""
        return labels

    def log_probs(self, inputs: LossInputs, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the log-probabilities of each token's classes, and the index of its label among them."""
        return F.log_softmax(inputs.logits.flatten(0, -2), dim=1, dtype=inputs.precision), labels

    def score(self, inputs: LossInputs) -> RowScores:
        labels = self.align(inputs.labels).flatten().long()
        is_target = (labels != IGNORE_INDEX).to(inputs.precision)
        num_targets = _sum_by_row(is_target, inputs.num_rows, inputs.token_rows)

        def mean_by_row(values: Tensor) -> Tensor:
            return _sum_by_row(values, inputs.num_rows, inputs.token_rows) / num_targets.clamp(min=1)

        log_probs, labels = self.log_probs(inputs, labels)
        unsmoothed = mean_by_row(F.nll_loss(log_probs, labels, reduction="none"))
        if not inputs.smoothing:
            return RowScores(unsmoothed, unsmoothed, num_targets)
        uniform_loss = mean_by_row(-log_probs.mean(1) * is_target)
        return RowScores(torch.lerp(unsmoothed, uniform_loss, inputs.smoothing), unsmoothed, num_targets)

    def count_targets(self, labels: Tensor, num_rows: int, token_rows: Tensor | None) -> Tensor:
        return _sum_by_row((self.align(labels) != IGNORE_INDEX).float(), num_rows, token_rows)


class Tagging(Tokens):
    """Token classification. Only the model's class tells it from a masked language model's task."""

    bias = "inflate the probabilities of rare tags"


class SingleLabel(Tokens):
    name = "single_label_classification"
    has_margins = True
    takes_class_weights = True

    def fits(self, inputs: LossInputs) -> bool:
        """The class ids may be stored as floats, which DeBERTa accepts."""
        logits = inputs.logits
        return logits.ndim == 2 and logits.shape[1] > 1 and inputs.labels.numel() == len(logits)

    def score(self, inputs: LossInputs) -> RowScores:
        return replace(super().score(inputs), margins=LabelMargins.from_logits(inputs.logits, inputs.labels))

    def class_ids(self, labels: Tensor) -> Tensor:
        return labels.long().reshape(-1)

    def class_weight_by_row(self, class_weights: Tensor, labels: Tensor) -> Tensor:
        return class_weights[self.class_ids(labels).clamp(min=0)]  # a row whose label is ignored has no weight anyway


class NextToken(Tokens):
    name = "next_token"

    def fits(self, inputs: LossInputs) -> bool:
        return super().fits(inputs) and not inputs.has_shift_labels

    def is_likely(self, inputs: LossInputs) -> bool:
        return inputs.is_causal

    def align(self, labels: Tensor) -> Tensor:
        return F.pad(labels[:, 1:], (0, 1), value=IGNORE_INDEX)  # shifting the logits instead would copy them


class NextTokenLogProbs(NextToken):
    """In place of logits, each token has one number: the log-probability of its own label."""

    supports_smoothing = False

    def fits(self, inputs: LossInputs) -> bool:
        return inputs.logits.ndim == 3 and inputs.logits.shape == (*inputs.labels.shape, 1)

    def align(self, labels: Tensor) -> Tensor:
        return F.pad(labels[:, 1:], (1, 0), value=IGNORE_INDEX)  # nothing predicts a sequence's first token

    def log_probs(self, inputs: LossInputs, labels: Tensor) -> tuple[Tensor, Tensor]:
        return inputs.logits.flatten(0, -2).to(inputs.precision), labels.clamp(max=0)


class Spans(Tokens):
    name = "spans"
    supports_smoothing = False
    counts_from_labels = False

    def fits(self, inputs: LossInputs) -> bool:
        return inputs.has_span_labels

    def is_likely(self, inputs: LossInputs) -> bool:
        return True

    def score(self, inputs: LossInputs) -> RowScores:
        labels = inputs.labels.clamp(min=0)
        within_row = labels < inputs.logits.shape[2]  # the models take a position beyond the row for no target
        return super().score(replace(inputs, labels=labels.where(within_row, IGNORE_INDEX)))

    def batch_loss(self, inputs: LossInputs, scores: RowScores) -> Tensor:
        """Average the starts and the ends separately, as the models do. That matters where an end was truncated."""
        means = []
        for side in (slice(0, 1), slice(1, 2)):
            part = replace(inputs, logits=inputs.logits[:, side], labels=inputs.labels[:, side])
            means.append(super().batch_loss(part, self.score(part)))
        return torch.stack(means).mean()


class PerRow(Task):
    """`LossInputs.logits` holds the rows' losses themselves."""

    name = "per_row"

    def fits(self, inputs: LossInputs) -> bool:
        return inputs.logits.numel() == inputs.num_rows

    def score(self, inputs: LossInputs) -> RowScores:
        return RowScores.from_losses(inputs.logits.reshape(-1).to(inputs.precision))


TASKS: list[Task] = [  # of two that are equally likely, the earlier is preferred
    Spans(),
    NextTokenLogProbs(),
    SingleLabel(),
    MultiLabel(),
    Regression(),
    SoftLabels(),
    Tokens(),
    NextToken(),
]
PER_ROW = PerRow()  # chosen by the shape of the loss, whatever the logits are


def likely_tasks(inputs: LossInputs, tasks: Sequence[Task] = TASKS) -> list[Task]:
    """Return those of the tasks that can score these logits and labels, the most likely first."""
    return sorted((task for task in tasks if task.fits(inputs)), key=lambda task: not task.is_likely(inputs))
