"""Extractive question answering: a row has two targets, its answer's first token and its last."""

from dataclasses import replace

from .base import IGNORE, Answers, RowScores
from .tokens import Tokens


class Spans(Tokens):
    name = "spans"
    smooths = False

    def fits(self, answers: Answers) -> bool:
        return answers.spans

    def is_likely(self, answers: Answers) -> bool:
        return True

    def score(self, answers: Answers) -> RowScores:
        labels = answers.labels.clamp(min=0)  # the models take a position beyond the row for no target
        return super().score(replace(answers, labels=labels.where(labels < answers.logits.shape[2], IGNORE)))
