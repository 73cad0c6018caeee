"""A problem's metrics as an `evaluate` metric. `evaluate.load` would need the Hub; this works offline."""

import datasets
import evaluate
import numpy as np

from .problems import Problem


class ProblemMetric(evaluate.Metric):
    def __init__(self, problem: Problem, references: np.ndarray) -> None:
        """Take the metric's features from the type and the shape of `references`."""
        self.problem = problem
        value = datasets.Value(str(references.dtype))
        self.feature = datasets.List(value) if references.ndim > 1 else value
        super().__init__(keep_in_memory=True)

    def _info(self) -> evaluate.MetricInfo:
        features = datasets.Features({"predictions": self.feature, "references": self.feature})
        return evaluate.MetricInfo(description=", ".join(self.problem.metrics), citation="", features=features)

    def _compute(self, predictions: list, references: list) -> dict[str, float]:
        return self.problem.compute_metrics(np.asarray(references), np.asarray(predictions))
