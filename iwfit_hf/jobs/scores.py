"""How good some predictions are, for each kind of label. Scores are in the user's own units here."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import stats

from ..data.problems import SCORES, SEVERAL, SINGLE
from ..report.standing import joined
from .heads import Scale

# The first is the one that a summary shows.
METRICS = {
    SINGLE: ["accuracy", "macro_f1"],
    SEVERAL: ["accuracy", "macro_f1", "micro_f1"],
    SCORES: ["rmse", "mae", "r2", "pearson", "spearman"],
}


@dataclass(frozen=True)
class Outcome:
    """Both arrays have a class, a yes or no for each label, or a score, for each row."""

    problem: str
    predicted: np.ndarray
    true: np.ndarray
    width: int  # how many classes there are

    @classmethod
    def of(cls, problem: str, outputs: np.ndarray, labels: np.ndarray, scale: Scale) -> "Outcome":
        if problem == SCORES:
            return cls(problem, scale.scores(outputs), scale.scores(labels), 1)
        predicted, true = (outputs.argmax(1), labels) if problem == SINGLE else (outputs > 0, labels > 0.5)
        return cls(problem, predicted, true, outputs.shape[1])

    def at(self, rows: np.ndarray) -> "Outcome":
        return Outcome(self.problem, self.predicted[rows], self.true[rows], self.width)

    @property
    def correct(self) -> np.ndarray:
        return (self.predicted == self.true).reshape(len(self.true), -1).all(1)

    def counts(self) -> tuple[np.ndarray, ...]:
        """For each class, the rows that have it, that are given it, and both."""
        if self.problem == SEVERAL:
            return self.true.sum(0), self.predicted.sum(0), (self.true & self.predicted).sum(0)
        return tuple(
            np.bincount(one, minlength=self.width) for one in (self.true, self.predicted, self.true[self.correct])
        )

    def figure(self, name: str) -> float:
        """Macro F1 is over the classes that occur or are predicted. A figure that is undefined is NaN."""
        if name == "accuracy":
            return float(self.correct.mean())
        if name.endswith("_f1"):
            true, predicted, hits = self.counts()
            if not (met := true + predicted > 0).any():
                return 0.0
            hits, both = 2 * hits[met], (true + predicted)[met]
            return float((hits / both).mean() if name == "macro_f1" else hits.sum() / both.sum())
        errors = self.predicted - self.true
        if name in ("rmse", "mae"):
            return float(np.sqrt(np.mean(errors**2)) if name == "rmse" else np.abs(errors).mean())
        if not np.ptp(self.true) or (name != "r2" and not np.ptp(self.predicted)):
            return np.nan
        if name == "r2":
            return float(1 - np.mean(errors**2) / self.true.var())
        pair = [self.predicted, self.true]
        return float(np.corrcoef(stats.rankdata(pair, axis=1) if name == "spearman" else pair)[0, 1])

    def figures(self) -> dict[str, float]:
        return {name: self.figure(name) for name in METRICS[self.problem]}

    def baseline(self) -> dict[str, float]:
        """What the best answer that ignores the text would score on these rows."""
        if self.problem == SCORES:
            return {"mean_baseline_rmse": float(self.true.std())}
        return {"majority_baseline": float(np.unique(self.true, axis=0, return_counts=True)[1].max() / len(self.true))}


@dataclass(frozen=True)
class Metrics:
    """A job's `compute_metrics`."""

    problem: str
    scale: Scale

    def outcome(self, output: Any) -> Outcome:
        return Outcome.of(self.problem, output.predictions, output.label_ids, self.scale)

    def __call__(self, output: Any) -> dict[str, float]:
        from .metrics import classification_metrics  # `import iwfit_hf` must not load evaluate

        return classification_metrics(output) if self.problem == SINGLE else self.outcome(joined(output)).figures()


def interval(accuracy: float, rows: int) -> list[float]:
    """Wilson's 95% interval, which covers the draw of the test rows and not the seed."""
    return [float(end) for end in stats.binomtest(round(accuracy * rows), rows).proportion_ci(method="wilson")]
