"""Causal language models whose head returns each label's log-probability and no logits, as TRL's does."""

from dataclasses import replace

from torch import Tensor
from torch.nn import functional as F

from .base import IGNORE, Answers, RowScores
from .next_token import NextToken
from .tokens import Tokens


class ScoredTokens(NextToken):
    """In place of the logits, each token has the one number of its own label."""

    smooths = False

    def fits(self, answers: Answers) -> bool:
        return answers.logits.shape == (*answers.labels.shape, 1) and answers.logits.ndim == 3

    def score(self, answers: Answers) -> RowScores:
        return Tokens.score(self, replace(answers, labels=F.pad(answers.labels[:, 1:], (1, 0), value=IGNORE)))

    def log_probs(self, answers: Answers, labels: Tensor) -> tuple[Tensor, Tensor]:
        return answers.logits.flatten(0, -2).to(answers.precision), labels.clamp(max=0)
