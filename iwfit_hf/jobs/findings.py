"""The figures of `iwfit evaluate`, and their wording."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from scipy import special, stats

from ..data.problems import SCORES, SINGLE
from .heads import Scale
from .scores import Outcome, interval

BINS, RESAMPLES, MOST_SHOWN = 10, 2000, 30
_TITLES = {"macro_f1": "macro F1", "micro_f1": "micro F1", "rmse": "RMSE", "mae": "mean error", "r2": "R²"}


def _by_class(outcome: Outcome, names: list[str]) -> dict[str, Any]:
    def share(part: int, whole: int) -> float | None:
        return part / whole if whole else None

    return {
        name: {
            "rows": true,
            "predicted": given,
            "precision": share(hits, given),
            "recall": share(hits, true),
            "f1": share(2 * hits, true + given),
        }
        for name, true, given, hits in zip(names, *(one.tolist() for one in outcome.counts()))
    }


def _by_confidence(confidence: np.ndarray, correct: np.ndarray) -> dict[str, Any]:
    rows = pd.DataFrame({"confidence": confidence, "accuracy": correct})
    groups = rows.groupby(np.minimum(confidence * BINS, BINS - 1).astype(int))
    bins = groups.mean().assign(rows=groups.size())
    thresholds = np.quantile(confidence, np.arange(9, -1, -1) / 10, method="higher")
    answered = [confidence >= threshold for threshold in dict.fromkeys(thresholds)]  # equally sure rows stay together
    return {
        "calibration_error": float(np.average((bins.confidence - bins.accuracy).abs(), weights=bins.rows)),
        "calibration": bins.to_dict("records"),
        "coverage": [
            {"share": one.mean(), "accuracy": correct[one].mean(), "threshold": confidence[one].min()}
            for one in answered
        ],
    }


def of_model(problem: str, outputs: np.ndarray, true: np.ndarray, names: list[str]) -> dict[str, Any]:
    outcome, outputs = Outcome.of(problem, outputs, true, Scale()), outputs.astype(float)
    found: dict[str, Any] = {"samples": len(true), **outcome.figures(), **outcome.baseline()}
    if problem == SCORES:
        return found | {"loss": found["rmse"] ** 2}
    found |= {"accuracy_interval": interval(found["accuracy"], len(true)), "classes": _by_class(outcome, names)}
    if problem == SINGLE:
        log_probs = special.log_softmax(outputs, 1)
        found["loss"], confidence = -log_probs[np.arange(len(true)), true].mean(), np.exp(log_probs.max(1))
        mistakes = Counter(zip(true[~outcome.correct].tolist(), outcome.predicted[~outcome.correct].tolist()))
        found["confusions"] = [
            {"label": names[label], "predicted": names[other], "rows": rows}
            for (label, other), rows in mistakes.most_common()
        ]
    else:
        found["loss"] = -special.log_expit(np.where(outcome.true, outputs, -outputs)).mean()
        confidence = special.expit(np.abs(outputs)).prod(1)  # that every yes and no is right
    return found | _by_confidence(confidence, outcome.correct)


def paired_accuracy(first: np.ndarray, second: np.ndarray) -> list[float]:
    """The 95% interval of Agresti and Min 2005, which adds half a row to each way of being right or wrong."""
    wins, losses, rows = (first & ~second).sum() + 0.5, (second & ~first).sum() + 0.5, len(first) + 2
    margin = stats.norm.ppf(0.975) * np.sqrt(wins + losses - (wins - losses) ** 2 / rows)
    return np.clip((wins - losses + np.array([-margin, margin])) / rows, -1, 1).tolist()


def against(problem: str, outputs: np.ndarray, others: np.ndarray, true: np.ndarray) -> dict[str, Any]:
    """The other model's figures, and the first's differences from them. Both are scored on the same resampled rows."""
    ours, theirs = (Outcome.of(problem, one, true, Scale()) for one in (outputs, others))
    found: dict[str, Any] = theirs.figures()
    for name in ["rmse", "mae"] if problem == SCORES else ["accuracy", "macro_f1"]:
        found[f"{name}_difference"] = ours.figure(name) - theirs.figure(name)
        if name == "accuracy":
            ends = paired_accuracy(ours.correct, theirs.correct)
        else:
            rng = np.random.default_rng(0)
            draws = (rng.integers(len(true), size=len(true)) for _ in range(RESAMPLES))
            gains = [ours.at(rows).figure(name) - theirs.at(rows).figure(name) for rows in draws]
            ends = np.quantile(gains, [0.025, 0.975]).tolist()
        found[f"{name}_difference_interval"] = ends
    return found


def _grid(rows: list[dict[str, Any]]) -> str:
    shown = pd.DataFrame(rows[:MOST_SHOWN]).fillna(np.nan).infer_objects()
    more = f"\n--output has {len(rows) - MOST_SHOWN:,} more." * (len(rows) > MOST_SHOWN)
    return shown.to_string(index=False, float_format="{:.3f}".format, na_rep="-") + more


def _differences(found: dict[str, Any]) -> Iterator[str]:
    yield f"\nAgainst {found['model']}, on the same rows, with 95% intervals:"
    for name in (key.removesuffix("_difference") for key in found if key.endswith("_difference")):
        low, high = found[f"{name}_difference_interval"]
        form = "{:+.2%}" if name == "accuracy" else "{:+.3f}" if name == "macro_f1" else "{:+.3g}"
        better = (high < 0) == (name in ("rmse", "mae"))
        verdict = "no measurable difference" if low <= 0 <= high else "better" if better else "worse"
        numbers = f"{form} ({form} to {form})".format(found[f"{name}_difference"], low, high).replace("%", "")
        yield f"  {_TITLES.get(name, 'accuracy, in points')}: {numbers}, {verdict}"
    yield "The intervals cover the draw of these rows. Another seed would give each model other figures."


def in_words(found: dict[str, Any], model: str) -> Iterator[str]:
    yield f"{model} on {found['samples']:,} rows"
    if "accuracy" in found:
        yield "  accuracy: {:.1%} ({:.1%} to {:.1%})".format(found["accuracy"], *found["accuracy_interval"])
        yield f"  majority baseline: {found['majority_baseline']:.1%}, by always giving the commonest answer"
    else:
        yield f"  baseline: an RMSE of {found['mean_baseline_rmse']:.4g}, by always answering the mean"
    for name in filter(found.__contains__, [*_TITLES, "pearson", "spearman"]):
        yield f"  {_TITLES.get(name, name.title())}: {found[name]:#.4g}"
    if "classes" in found:
        yield f"  calibration error: {found['calibration_error']:.1%}, the mean gap between confidence and accuracy"
        yield "\n" + _grid([{"class": name} | one for name, one in found["classes"].items()])
        if found.get("confusions"):
            yield "\nThe commonest confusions\n" + _grid(found["confusions"][:10])
        yield "\nIf only the surest rows are answered automatically\n" + _grid(found["coverage"])
    if "against" in found:
        yield from _differences(found["against"])
