"""Accuracy and macro F1 as an `evaluate` metric. `evaluate.load` would need the Hub; this works offline."""

from typing import Any

import datasets
import evaluate
import numpy as np
from scipy.stats import binomtest

from ..report.rows import joined


class Classification(evaluate.Metric):
    def _info(self) -> evaluate.MetricInfo:
        features = datasets.Features({"predictions": datasets.Value("int64"), "references": datasets.Value("int64")})
        return evaluate.MetricInfo(description="Accuracy and macro F1", citation="", features=features)

    def _compute(self, predictions: Any, references: Any) -> dict[str, float]:
        predicted, true = np.asarray(predictions), np.asarray(references)
        both = np.bincount(np.concatenate([predicted, true]))
        hits = np.bincount(true[predicted == true], minlength=len(both))
        f1 = 2 * hits[both > 0] / both[both > 0]
        return {"accuracy": float(hits.sum() / len(true)), "macro_f1": float(f1.mean())}


def classification_metrics(output: Any) -> dict[str, float]:
    metric, output = Classification(keep_in_memory=True), joined(output)
    return metric.compute(predictions=output.predictions.argmax(-1), references=output.label_ids)


def interval(accuracy: float, rows: int) -> list[float]:
    """Wilson's 95% interval, which covers the draw of the test rows and not the seed."""
    return [float(end) for end in binomtest(round(accuracy * rows), rows).proportion_ci(method="wilson")]
