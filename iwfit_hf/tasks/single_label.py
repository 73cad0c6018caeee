"""One class a row, which is scored as a row of one token."""

from dataclasses import replace

from .base import Answers, Rivalry, RowScores
from .tokens import Tokens


class SingleLabel(Tokens):
    name = "single_label_classification"

    def fits(self, answers: Answers) -> bool:
        logits, labels = answers.logits, answers.labels
        classes = logits.ndim == 2 and logits.shape[1] > 1
        return classes and not labels.is_floating_point() and labels.numel() == len(logits)

    def score(self, answers: Answers) -> RowScores:
        return replace(super().score(answers), rivalry=Rivalry.of(answers.logits, answers.labels))
