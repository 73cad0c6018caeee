"""Scores logits against labels. A job, `iwfit evaluate` and `iwfit compare` all get their figures here."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from .intervals import OUT_OF_FOLD_VARIANCE
from .problems import SMOOTHED_METRIC, WORST_GROUP_METRIC, Problem

PRIOR_ROWS = 25
ERRORS = ("rmse", "mae", "loss")  # the metrics of which less is better
TITLES = {
    "accuracy": "accuracy",
    "macro_f1": "macro F1",
    "micro_f1": "micro F1",
    "balanced_accuracy": "balanced accuracy",
    "rmse": "RMSE",
    "mae": "mean absolute error",
    "r2": "R²",
    "pearson": "Pearson correlation",
    "spearman": "Spearman correlation",
}


@dataclass(frozen=True)
class Predictions:
    """Some rows' encoded labels, a model's logits for them, and the cluster of each row if any are known."""

    labels: np.ndarray
    logits: np.ndarray
    clusters: np.ndarray | None = None
    out_of_fold: bool = False

    @property
    def variance_factor(self) -> float:
        return OUT_OF_FOLD_VARIANCE if self.out_of_fold else 1

    @classmethod
    def of(
        cls, rows: Sequence[Mapping], logits: np.ndarray, clusters: np.ndarray | None = None, out_of_fold: bool = False
    ) -> "Predictions":
        """Take the labels from tokenized rows."""
        return cls(np.array([row["labels"] for row in rows]), logits, clusters, out_of_fold)

    def __getitem__(self, rows: np.ndarray) -> "Predictions":
        clusters = None if self.clusters is None else self.clusters[rows]
        return Predictions(self.labels[rows], self.logits[rows], clusters, self.out_of_fold)


def format_metric(name: str, value: float) -> str:
    if name.endswith("accuracy"):
        return f"{value:.1%}"
    return f"{value:.4g}" if name in ERRORS else f"{value:.3f}"


def describe_score(metrics: Mapping[str, Any], key: str = "{}") -> str:
    """Put the accuracy, or else the RMSE, into words. `key` is its name in `metrics`, with {} for the metric."""
    name = "accuracy" if key.format("accuracy") in metrics else "rmse"
    words = f"an {TITLES[name]} of {format_metric(name, metrics[key.format(name)])}"
    interval = metrics.get(key.format(f"{name}_interval"))
    return f"{words} ({format_interval(name, interval)})" if interval else words


def format_interval(name: str, interval: Sequence[float]) -> str:
    return " to ".join(format_metric(name, end) for end in interval)


def score(problem: Problem, predictions: Predictions) -> dict[str, Any]:
    """Compute the loss, every metric, the main one's interval, and the score of an answer that ignores the text."""
    true = problem.decode_labels(predictions.labels)
    predicted = problem.decode_logits(predictions.logits)
    scores: dict[str, Any] = {"samples": len(true), "loss": problem.loss(true, predictions.logits)}
    if predictions.clusters is not None:
        scores["clusters"] = len(np.unique(predictions.clusters))
    scores |= problem.compute_metrics(true, predicted) | problem.constant_baseline_metrics(true)
    interval = problem.interval(
        problem.main_metric, true, predicted, None, predictions.clusters, predictions.variance_factor
    )
    return scores | {f"{problem.main_metric}_interval": interval}


def subgroup_accuracies(groups: np.ndarray, labels: np.ndarray | None, correct: np.ndarray) -> pd.DataFrame:
    """Return the `rows` and `accuracy` of each subgroup, the worst first. A subgroup is a `group` and a `class`."""
    keys = {"group": groups} if labels is None else {"group": groups, "class": labels}
    table = pd.DataFrame({**keys, "correct": correct}).groupby(list(keys)).correct.agg(rows="size", accuracy="mean")
    return table.reset_index().sort_values(["accuracy", "rows"], ascending=[True, False], kind="stable")


def worst_group_metrics(groups: np.ndarray, labels: np.ndarray | None, correct: np.ndarray) -> dict[str, float]:
    """Return the lowest accuracy of any subgroup, as it is and smoothed. The smoothed one chooses the best epoch.

    The accuracy of a few rows is mostly chance, and often highest before the model has learnt much. So smoothing gives
    each subgroup `PRIOR_ROWS` more rows that have the overall accuracy, which hardly moves a large one.
    """
    table = subgroup_accuracies(groups, labels, correct)
    smoothed = (table.accuracy * table.rows + PRIOR_ROWS * correct.mean()) / (table.rows + PRIOR_ROWS)
    return {WORST_GROUP_METRIC: float(table.accuracy.min()), SMOOTHED_METRIC: float(smoothed.min())}


def epoch_score(
    problem: Problem, metric: str, predictions: Predictions, groups: np.ndarray | None = None
) -> tuple[float, float]:
    """Return an epoch's score by that metric, the higher the better, and its loss."""
    true = problem.decode_labels(predictions.labels)
    predicted = problem.decode_logits(predictions.logits)
    loss = problem.loss(true, predictions.logits)
    if metric == "loss":
        return -loss, loss
    if groups is not None and metric in problem.group_metrics:
        return worst_group_metrics(groups, true, predicted == true)[metric], loss
    return np.nan_to_num(problem.compute_metric(metric, true, predicted)), loss


def score_groups(problem: Problem, predictions: Predictions, groups: np.ndarray) -> dict[str, Any]:
    """Compute each group's metrics, the worst first. For single-label rows, the worst is a group's worst class."""
    true = problem.decode_labels(predictions.labels)
    predicted = problem.decode_logits(predictions.logits)
    by_group = {
        name: {"samples": len(rows), **problem.compute_metrics(true[rows], predicted[rows])}
        for name, rows in pd.Series(groups).groupby(groups).indices.items()
    }
    main = problem.main_metric
    order = sorted(by_group, key=lambda name: by_group[name][main], reverse=main in ERRORS)
    metrics: dict[str, Any] = {"groups": {name: by_group[name] for name in order}}
    worst = by_group[order[0]][main]
    classes = problem.row_classes(true)
    if classes is not None:
        subgroups = subgroup_accuracies(groups, classes, predicted == true)
        metrics["groups_by_class"] = subgroups.to_dict("records")
        worst = float(subgroups.accuracy.min())
    return metrics | {f"worst_group_{main}": worst}


def score_difference(
    problem: Problem, ours: Predictions, other_problem: Problem, theirs: Predictions
) -> dict[str, Any]:
    """Compute another model's metrics on the same rows, and the differences of ours from them, with intervals."""
    true = problem.decode_labels(ours.labels)
    predicted, other = problem.decode_logits(ours.logits), other_problem.decode_logits(theirs.logits)
    factor = max(ours.variance_factor, theirs.variance_factor)
    metrics: dict[str, Any] = problem.compute_metrics(true, other)
    for name in problem.compared_metrics:
        metrics[f"{name}_difference"] = problem.compute_metric(name, true, predicted) - metrics[name]
        metrics[f"{name}_difference_interval"] = problem.interval(name, true, predicted, other, ours.clusters, factor)
    return metrics
