"""Scores the validation rows after each epoch, and chooses the best epoch."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import datasets
import numpy as np
from transformers import EvalPrediction, TrainerCallback, TrainerState, TrainingArguments

from .problems import Problem
from .scores import Predictions


@cache
def _metric_class() -> type:
    """Define a problem's metrics as an `evaluate` metric, on first use, since that library is slow to import.

    `evaluate.load` would need the Hub; this works offline.
    """
    import evaluate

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

    return ProblemMetric


@dataclass(frozen=True)
class ComputeMetrics:
    """A job's `compute_metrics`. It also takes lists of batches, as under `eval_do_concat_batches=False`."""

    problem: Problem

    def __call__(self, output: EvalPrediction) -> dict[str, float]:
        labels, logits = output.label_ids, output.predictions
        if isinstance(logits, list):
            labels, logits = np.concatenate(labels), np.concatenate(logits)
        true = self.problem.decode_labels(labels)
        metric = _metric_class()(self.problem, true)
        return metric.compute(predictions=self.problem.decode_logits(logits), references=true)


def epoch_score(problem: Problem, metric: str, predictions: Predictions) -> tuple[float, float]:
    """Return what ranks an epoch by that metric, the higher the better. Ties go to the lower loss."""
    true = problem.decode_labels(predictions.labels)
    loss = problem.loss(true, predictions.logits)
    if metric == "loss":
        return -loss, -loss
    return np.nan_to_num(problem.compute_metric(metric, true, problem.decode_logits(predictions.logits))), -loss


class LowerLossBreaksTies(TrainerCallback):
    """Makes an evaluation the best one if it ties with the best so far, at a lower loss. Trainer keeps the first."""

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, *_: Any, metrics: dict, **__: Any) -> None:
        if not args.metric_for_best_model or state.best_metric is None:
            return
        metric = "eval_" + args.metric_for_best_model.removeprefix("eval_")
        tied = [entry for entry in state.log_history if entry.get(metric) == state.best_metric]
        earlier_losses = [entry["eval_loss"] for entry in tied if entry["step"] < state.global_step]
        is_tied = metrics.get(metric) == state.best_metric and earlier_losses
        if is_tied and metrics["eval_loss"] < min(earlier_losses):
            # Trainer compares the metric next, and takes one that is better by the smallest margin.
            state.best_metric = float(np.nextafter(state.best_metric, -np.inf if args.greater_is_better else np.inf))
