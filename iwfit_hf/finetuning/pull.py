"""The pull toward a row's earlier predictions, which were made before the model had learnt its label by heart."""

from torch import Tensor

from ..history.table import Past
from ..tasks.base import Answers, RowScores
from .technique import Technique


class PredictionPull(Technique):
    def __init__(self, strength: float) -> None:
        self.strength = strength

    def row_term(self, answers: Answers, scores: RowScores, past: Past) -> Tensor | None:
        """The cross-entropy against the mean probabilities, squared and rescaled. It is 0 at a row's first visit."""
        if past.mean_probs is None:
            return None
        sharpened = past.mean_probs.to(answers.logits.device).square()
        targets = self.strength * sharpened / sharpened.sum(1, keepdim=True).clamp(min=1e-30)
        return -(targets * answers.logits.log_softmax(1, dtype=answers.precision)).sum(1)
