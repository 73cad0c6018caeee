"""What a task is given, and what it gives back."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

IGNORE = -100  # the label that is no target


@dataclass(frozen=True)
class Answers:
    """One forward pass's logits and labels, and what is known of how they belong together."""

    logits: Tensor
    labels: Tensor
    rows: int
    owners: Tensor | None = None  # the row of each token, where the collator joined the rows into one sequence
    smoothing: float = 0.0
    problem_type: str | None = None  # as the model's config has it
    causal: bool = False  # whether the model's class is that of a causal language model
    shifted: bool = False  # whether the labels are `shift_labels`
    spans: bool = False  # whether they are the positions of an answer's start and end

    @property
    def precision(self) -> torch.dtype:
        return torch.promote_types(self.logits.dtype, torch.float32)


@dataclass(frozen=True)
class Rivalry:
    """How each row's label stands against the strongest other class."""

    labels: Tensor
    label_probs: Tensor
    margins: Tensor
    rivals: Tensor
    rival_probs: Tensor

    @classmethod
    def of(cls, logits: Tensor, labels: Tensor) -> "Rivalry":
        labels, log_probs = labels.long().reshape(-1), logits.detach().float().log_softmax(1)
        own = labels.clamp(min=0)[:, None]
        label_scores = log_probs.gather(1, own)[:, 0]
        rival_scores, rivals = log_probs.scatter(1, own, -torch.inf).max(1)
        return cls(labels, label_scores.exp(), label_scores - rival_scores, rivals, rival_scores.exp())


@dataclass(frozen=True)
class RowScores:
    losses: Tensor  # the mean over the row's targets, with any label smoothing
    unsmoothed: Tensor
    targets: Tensor  # how many the row has
    rivalry: Rivalry | None = None  # on tasks with one class a row

    def pooled(self, replicas: int = 1) -> Tensor:
        """The loss as the model computes it. DataParallel's replicas each take their own mean."""
        pairs = zip((self.unsmoothed * self.targets).chunk(replicas), self.targets.chunk(replicas))
        return torch.stack([total.sum() / count.sum().clamp(min=1) for total, count in pairs]).mean()


class Task(ABC):
    name: str
    smooths = False  # whether label smoothing has a meaning

    @abstractmethod
    def fits(self, answers: Answers) -> bool:
        """Whether logits and labels of these shapes and types can be scored."""

    def is_likely(self, answers: Answers) -> bool:
        """Whether to try this task ahead of others that fit."""
        return False

    @abstractmethod
    def score(self, answers: Answers) -> RowScores: ...

    def count_targets(self, labels: Tensor) -> Tensor:
        """How many targets each line of a batch has, ahead of its forward pass."""
        return labels.new_ones(len(labels), dtype=torch.long)
