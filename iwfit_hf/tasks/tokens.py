"""A class for each token: token classification, masked language models, sequence to sequence."""

import torch
from torch import Tensor
from torch.nn import functional as F

from .base import IGNORE, Answers, RowScores, Task


class Tokens(Task):
    name = "tokens"
    smooths = True

    def fits(self, answers: Answers) -> bool:
        logits, labels = answers.logits, answers.labels
        return (
            not labels.is_floating_point()
            and logits.ndim == 3
            and labels.shape == logits.shape[:2]
            and logits.shape[2] > 1
        )

    def score(self, answers: Answers) -> RowScores:
        def by_row(values: Tensor) -> Tensor:
            if answers.owners is None:
                return values.view(answers.rows, -1).sum(1)
            return values.new_zeros(answers.rows).index_add(0, answers.owners, values)

        labels = answers.labels.flatten().long()
        counted = labels != IGNORE
        targets = by_row(counted.to(answers.precision))
        log_probs, labels = self.log_probs(answers, labels)
        losses = plain = by_row(F.nll_loss(log_probs, labels, reduction="none")) / targets.clamp(min=1)
        if answers.smoothing:
            losses = torch.lerp(plain, by_row(-log_probs.mean(1) * counted) / targets.clamp(min=1), answers.smoothing)
        return RowScores(losses, plain, targets)

    def log_probs(self, answers: Answers, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Those of each token's classes, and where its label is among them."""
        return F.log_softmax(answers.logits.flatten(0, -2), dim=1, dtype=answers.precision), labels

    def count_targets(self, labels: Tensor) -> Tensor:
        return (labels != IGNORE).reshape(len(labels), -1).sum(1)
