"""Accuracy and macro F1 as an `evaluate` metric. `evaluate.load` would need the Hub; this works offline."""

from typing import Any

import datasets
import evaluate
import numpy as np

from ..data.problems import SINGLE
from ..report.standing import joined
from .scores import Outcome


class Classification(evaluate.Metric):
    def _info(self) -> evaluate.MetricInfo:
        features = datasets.Features({"predictions": datasets.Value("int64"), "references": datasets.Value("int64")})
        return evaluate.MetricInfo(description="Accuracy and macro F1", citation="", features=features)

    def _compute(self, predictions: Any, references: Any) -> dict[str, float]:
        predicted, true = np.asarray(predictions), np.asarray(references)
        return Outcome(SINGLE, predicted, true, 1 + max(predicted.max(), true.max())).figures()


def classification_metrics(output: Any) -> dict[str, float]:
    metric, output = Classification(keep_in_memory=True), joined(output)
    return metric.compute(predictions=output.predictions.argmax(-1), references=output.label_ids)
