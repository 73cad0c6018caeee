"""A number for each output, scored by the squared error."""

import torch
from torch import Tensor
from torch.nn import functional as F

from .base import Answers, RowScores, Task


class Regression(Task):
    name = "regression"

    def fits(self, answers: Answers) -> bool:
        return answers.logits.ndim <= 2 and answers.labels.numel() == answers.logits.numel()

    def is_likely(self, answers: Answers) -> bool:
        one_output = answers.logits[0].numel() == 1
        return answers.problem_type == self.name or (answers.problem_type is None and one_output)

    def errors(self, logits: Tensor, labels: Tensor) -> Tensor:
        return F.mse_loss(logits, labels, reduction="none")

    def score(self, answers: Answers) -> RowScores:
        logits = answers.logits.to(answers.precision)
        losses = self.errors(logits, answers.labels.to(logits).view_as(logits)).reshape(len(logits), -1).mean(1)
        return RowScores(losses, losses, torch.ones_like(losses))
