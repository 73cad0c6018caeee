"""A yes or no for each output, which is a regression under binary cross-entropy."""

from torch import Tensor
from torch.nn import functional as F

from .base import Answers
from .regression import Regression


class MultiLabel(Regression):
    name = "multi_label_classification"

    def is_likely(self, answers: Answers) -> bool:
        return answers.problem_type == self.name

    def errors(self, logits: Tensor, labels: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(logits, labels, reduction="none")
