"""Computes the metrics of `iwfit evaluate`, and formats them for the console."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from ..jobs.results import describe_uncorrected
from ..weighting.groups import subgroup_accuracies
from .problems import ClassificationProblem, Problem, SingleLabelProblem, describe_score

BINS = 10
RESAMPLES = 2000
MAX_TABLE_ROWS = 30
_TITLES = {
    "macro_f1": "macro F1",
    "micro_f1": "micro F1",
    "rmse": "RMSE",
    "mae": "mean absolute error",
    "r2": "R²",
    "pearson": "Pearson correlation",
    "spearman": "Spearman correlation",
}
_DIFFERENCE_FORMATS = {"accuracy": "{:+.2%}", "macro_f1": "{:+.3f}", "rmse": "{:+.3g}", "mae": "{:+.3g}"}


def _confidence_metrics(confidence: np.ndarray, correct: np.ndarray) -> dict[str, Any]:
    """Compute the expected calibration error, and the accuracy of the most confident tenth, fifth and so on."""
    rows = pd.DataFrame({"confidence": confidence, "accuracy": correct})
    by_bin = rows.groupby(np.minimum(confidence * BINS, BINS - 1).astype(int))
    bins = by_bin.mean().assign(rows=by_bin.size())
    coverage = []
    for threshold in pd.unique(np.quantile(confidence, np.arange(9, -1, -1) / 10, method="higher")):
        answered = confidence >= threshold
        coverage.append({"share": answered.mean(), "accuracy": correct[answered].mean(), "threshold": threshold})
    return {
        "calibration_error": float(np.average((bins.confidence - bins.accuracy).abs(), weights=bins.rows)),
        "calibration": bins.to_dict("records"),
        "coverage": coverage,
    }


def model_metrics(problem: Problem, true: np.ndarray, logits: np.ndarray) -> dict[str, Any]:
    """Compute one model's metrics over all the rows, and for each class."""
    predicted = problem.decode_logits(logits)
    metrics = problem.score(true, logits)
    if isinstance(problem, ClassificationProblem):
        metrics["classes"] = problem.metrics_by_class(true, predicted)
        metrics |= _confidence_metrics(problem.confidence(logits), problem.correct(true, predicted))
    if isinstance(problem, SingleLabelProblem):
        mistakes = Counter((label, other) for label, other in zip(true, predicted) if label != other)
        metrics["confusions"] = [
            {"label": problem.output_names[label], "predicted": problem.output_names[other], "rows": rows}
            for (label, other), rows in mistakes.most_common()
        ]
    return metrics


def group_metrics(problem: Problem, true: np.ndarray, logits: np.ndarray, groups: np.ndarray) -> dict[str, Any]:
    """Compute each group's metrics, with the worst first. With one class a row, the worst is a group's worst class."""
    predicted = problem.decode_logits(logits)
    by_group = {
        name: {"samples": len(rows), **problem.compute_metrics(true[rows], predicted[rows])}
        for name, rows in pd.Series(groups).groupby(groups).indices.items()
    }
    main = problem.main_metric
    order = sorted(by_group, key=lambda name: by_group[name][main], reverse=main == "rmse")
    metrics: dict[str, Any] = {"groups": {name: by_group[name] for name in order}}
    worst = by_group[order[0]][main]
    if isinstance(problem, SingleLabelProblem):
        subgroups = subgroup_accuracies(groups, np.array(problem.output_names)[true], predicted == true)
        metrics["groups_by_class"] = subgroups.to_dict("records")
        worst = subgroups.accuracy.min()
    return metrics | {f"worst_group_{main}": worst}


def paired_accuracy_interval(first: np.ndarray, second: np.ndarray) -> list[float]:
    """Return the 95% interval of Agresti and Min (2005) for two models' difference, from the rows each gets right."""
    wins = (first & ~second).sum() + 0.5
    losses = (second & ~first).sum() + 0.5
    rows = len(first) + 2
    margin = stats.norm.ppf(0.975) * np.sqrt(wins + losses - (wins - losses) ** 2 / rows)
    return np.clip((wins - losses + np.array([-margin, margin])) / rows, -1, 1).tolist()


def compare_models(problem: Problem, true: np.ndarray, logits: np.ndarray, other_logits: np.ndarray) -> dict[str, Any]:
    """Compute the other model's metrics, and the first model's differences from them, with paired intervals."""
    first = problem.decode_logits(logits)
    other = problem.decode_logits(other_logits)

    def difference(name: str, rows: np.ndarray) -> float:
        score = partial(problem.compute_metric, name, true[rows])
        return score(first[rows]) - score(other[rows])

    metrics: dict[str, Any] = problem.compute_metrics(true, other)
    rows = np.arange(len(true))
    for name in filter(problem.metrics.get, _DIFFERENCE_FORMATS):
        if name == "accuracy" and isinstance(problem, ClassificationProblem):
            interval = paired_accuracy_interval(problem.correct(true, first), problem.correct(true, other))
        else:
            options = {"n_resamples": RESAMPLES, "batch": 1, "method": "percentile", "random_state": 0}
            interval = list(stats.bootstrap((rows,), partial(difference, name), **options).confidence_interval)
        metrics |= {f"{name}_difference": difference(name, rows), f"{name}_difference_interval": interval}
    return metrics


def _table(title: str, rows: list[dict[str, Any]]) -> str:
    table = pd.DataFrame(rows[:MAX_TABLE_ROWS]).to_string(index=False, float_format="{:.3f}".format, na_rep="-")
    if len(rows) > MAX_TABLE_ROWS:
        table += f"\n--output has {len(rows) - MAX_TABLE_ROWS:,} more."
    return f"\n{title}\n{table}"


def _format_differences(against: dict[str, Any]) -> Iterator[str]:
    yield f"\nThe difference from {against['model']} on the same rows, with 95% intervals:"
    for name, form in _DIFFERENCE_FORMATS.items():
        if name in against:
            low, high = against[f"{name}_difference_interval"]
            is_better = high < 0 if name in ("rmse", "mae") else low > 0
            verdict = "better" if is_better else "worse"
            if low <= 0 <= high:
                verdict = "no measurable difference"
            numbers = f"{form} ({form} to {form})".format(against[f"{name}_difference"], low, high).replace("%", "")
            yield f"  {_TITLES.get(name, 'accuracy, in points')}: {numbers}, {verdict}"
    yield "The intervals cover the choice of rows. Training with another seed would change each model's scores."


def format_metrics(metrics: dict[str, Any], model: str) -> Iterator[str]:
    """Yield the lines that `iwfit evaluate` prints."""
    yield f"{model} on {metrics['samples']:,} rows"
    if "accuracy" in metrics:
        low, high = metrics["accuracy_interval"]
        yield f"  accuracy: {metrics['accuracy']:.1%} (95% interval: {low:.1%} to {high:.1%})"
        yield f"  majority baseline: {metrics['majority_baseline']:.1%}, by always giving the commonest answer"
        yield f"  calibration error: {metrics['calibration_error']:.1%}, the mean gap between confidence and accuracy"
    else:
        yield f"  baseline: an RMSE of {metrics['mean_baseline_rmse']:.4g}, by always answering the mean"
    for name, title in _TITLES.items():
        if name in metrics:
            yield f"  {title}: {metrics[name]:#.4g}"
    if "unseen" in metrics:
        unseen = metrics["unseen"]
        yield f"  On the {unseen['samples']:,} rows that it was not trained on, it has {describe_score(unseen)}."
    if "classes" in metrics:
        classes = [{"class": name} | scores for name, scores in metrics["classes"].items()]
        yield _table("By class, the worst first", sorted(classes, key=lambda row: np.nan_to_num(row["f1"], nan=2)))
        if metrics.get("confusions"):
            yield _table("The commonest mistakes", metrics["confusions"][:10])
        yield _table("Accuracy on the share of the rows whose confidence reaches a threshold", metrics["coverage"])
    if "groups" in metrics:
        groups = [{"group": name} | scores for name, scores in metrics["groups"].items()]
        yield _table(f"By {metrics['by']}, the worst first", groups)
        if "groups_by_class" in metrics:
            yield _table(f"By {metrics['by']} and class, the worst first", metrics["groups_by_class"])
        yield f"\nThe worst group has {describe_score(metrics, 'worst_group_{}')}."
        if "against" in metrics:
            yield f"That of {metrics['against']['model']} has {describe_score(metrics['against'], 'worst_group_{}')}."
    if "against" in metrics:
        yield from _format_differences(metrics["against"])
    if "as_given" in metrics:
        as_given = metrics["as_given"]
        yield f"\n{describe_uncorrected(as_given['samples'], describe_score(as_given))}"
        if "against" in as_given:
            yield f"{as_given['against']['model']} has {describe_score(as_given['against'])} on them."
