"""Causal language models, whose logits at one token are scored against the next token's label."""

from dataclasses import replace

from torch import Tensor
from torch.nn import functional as F

from .base import IGNORE, Answers, RowScores
from .tokens import Tokens


class NextToken(Tokens):
    name = "next_token"

    def fits(self, answers: Answers) -> bool:
        return super().fits(answers) and not answers.shifted

    def is_likely(self, answers: Answers) -> bool:
        return answers.causal

    def score(self, answers: Answers) -> RowScores:
        labels = F.pad(answers.labels[:, 1:], (0, 1), value=IGNORE)  # shifting the logits instead would copy them
        return super().score(replace(answers, labels=labels))

    def count_targets(self, labels: Tensor) -> Tensor:
        return super().count_targets(labels[:, 1:])
