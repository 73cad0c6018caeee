"""What differs between the three problem types: how labels are encoded, and how outputs are decoded and scored."""

import warnings
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple

import datasets
import numpy as np
import pandas as pd
from scipy import special, stats
from sklearn import metrics as sklearn_metrics
from sklearn.base import BaseEstimator
from sklearn.linear_model import Ridge
from sklearn.multiclass import OneVsRestClassifier
from sklearn.svm import LinearSVC
from transformers import PreTrainedConfig

from ..data.labels import LABEL_FORMATS, dataset_problem_type, label_names, model_problem_type
from ..data.spelling import label_finder
from ..step.tasks import MultiLabel, Regression, SingleLabel, Task
from ..weighting.config import WeightingConfig
from .calibration import Calibration, fit_rare_class_offsets, fit_review_thresholds, fit_scaling
from .intervals import (
    accuracy_interval,
    effective_rows,
    error_totals,
    macro_f1_totals,
    paired_accuracy_interval,
    resampled_interval,
    wilson_interval,
)

Metric = Callable[[np.ndarray, np.ndarray], float]  # of the references and the predictions
ClassIds = Sequence[int] | Mapping[int, int]  # the model's id for each of the data's classes

WORST_GROUP_METRIC = "worst_group_accuracy"
SMOOTHED_METRIC = "smoothed_worst_group_accuracy"
RARE_CLASS_RATIO = 5  # a class is rare if the largest has this many times its rows
SKEWED_SHARE = 0.2  # the classes are skewed if this share of them is rare
CONFIDENCE_BINS = 10


class Scale(NamedTuple):
    """A score is `centre + spread * output`. Training in those units lets one learning rate suit any scores."""

    centre: float = 0.0
    spread: float = 1.0

    @classmethod
    def from_config(cls, config: PreTrainedConfig) -> "Scale":
        return cls(*getattr(config, "iwfit_scale", ()))

    def to_scores(self, outputs: np.ndarray) -> np.ndarray:
        return self.centre + self.spread * outputs.reshape(-1).astype(float)


def output_names(config: PreTrainedConfig) -> list[str]:
    return [name for _, name in sorted(config.id2label.items())]


@dataclass(frozen=True)
class LabelCounts:
    """What the training rows say about their classes, by name. Regression has none."""

    rows: Mapping[str, int] = field(default_factory=dict)
    weights: Mapping[str, float] = field(default_factory=dict)  # empty unless the job weights the classes
    every_row_has_a_label: bool = True
    is_by_group: bool = False  # whether the weights only come of balancing groups

    @classmethod
    def from_split(cls, split: datasets.Dataset, weighting: WeightingConfig | None = None) -> "LabelCounts":
        """Count the labels. Class weights in `weighting` are "balanced", or keyed by the labels' names."""
        problem = dataset_problem(split)
        counts = problem.count_labels(split["label"][:])
        is_by_group = bool(weighting and weighting.group_column)
        weights = weighting and ("balanced" if is_by_group else weighting.class_weights)
        if weights == "balanced":
            weights = {name: problem.balanced_weight(rows, len(split)) for name, rows in counts.rows.items()}
        if not isinstance(weights, Mapping):
            return counts
        return replace(counts, weights={name: weights.get(name, 1.0) for name in counts.rows}, is_by_group=is_by_group)

    @property
    def rare(self) -> list[str]:
        """The rare classes, the rarest first."""
        largest = max(self.rows.values(), default=0)
        return [
            name
            for name in sorted(self.rows, key=self.rows.__getitem__)
            if self.rows[name] <= largest / RARE_CLASS_RATIO
        ]

    @property
    def is_skewed(self) -> bool:
        return bool(self.rare) and len(self.rare) >= SKEWED_SHARE * len(self.rows)

    @property
    def accuracy_misleads(self) -> bool:
        return self.is_skewed or bool(self.weights)


@dataclass(frozen=True)
class Problem(ABC):
    """A problem type, for a model whose outputs have the given names.

    Metrics compare references (decoded labels) with predictions (decoded logits). Both have, for each row, a class
    id, a boolean for each label, or a score in the units of the user's data.
    """

    task: ClassVar[Task]  # which computes the rows' losses in training
    has_classes: ClassVar[bool]
    metrics: ClassVar[dict[str, Metric]]  # the first is the main metric
    epoch_metrics: ClassVar[list[str]]  # those that can choose the best epoch, with the default first
    group_metrics: ClassVar[list[str]] = []  # likewise, and before those, if the validation rows have groups
    compared_metrics: ClassVar[list[str]]  # those that two models' difference is given for
    summary_metrics: ClassVar[list[str]]  # those that a job's summary gives beside the main one
    main_title: ClassVar[str]
    max_loss: ClassVar[float]  # from which training has diverged
    pipeline_arguments: ClassVar[str] = ""  # what a call of `pipeline` needs beside the text

    output_names: Sequence[str]
    calibration: Calibration = field(default_factory=Calibration)
    scale: Scale = field(default_factory=Scale)

    @property
    def name(self) -> str:
        """The `problem_type` of a model's config."""
        return self.task.name

    @property
    def description(self) -> str:
        return LABEL_FORMATS[self.name].description

    @property
    def main_metric(self) -> str:
        return next(iter(self.metrics))

    def epoch_metric(self, counts: LabelCounts) -> str:
        """Return the metric that chooses the best epoch by default."""
        return self.epoch_metrics[0]

    @abstractmethod
    def kept_outputs(self, trained: "Problem") -> dict[str, list[int]]:
        """For each output's name, return the outputs of an already trained model that it can start from."""

    # Labels and logits

    def class_ids(self, names: Sequence[str]) -> list[int]:
        """Return the output for each of the data's classes."""
        return []

    @abstractmethod
    def encode(self, label: Any, ids: ClassIds) -> Any:
        """Convert a row's label to what the model's loss takes."""

    @abstractmethod
    def decode_labels(self, labels: np.ndarray) -> np.ndarray:
        """Convert encoded labels to references."""

    @abstractmethod
    def decode_logits(self, logits: np.ndarray) -> np.ndarray:
        """Convert logits to predictions."""

    def references(self, labels: Sequence[Any], ids: ClassIds) -> np.ndarray:
        """Convert the rows' labels to references."""
        return self.decode_labels(np.array([self.encode(label, ids) for label in labels]))

    def count_labels(self, labels: Sequence[Any]) -> LabelCounts:
        return LabelCounts()

    def balanced_weight(self, rows: int, all_rows: int) -> float:
        """Return what `class_weights="balanced"` gives a class of that many rows."""
        return all_rows / rows

    def calibrated_logits(self, logits: np.ndarray) -> np.ndarray:
        """Return the logits that give honest probabilities, without the shift of a threshold or of class weights."""
        return logits

    def uncalibrated(self, counts: LabelCounts) -> "Problem":
        """Return the problem of a model that has just been trained on those labels."""
        return replace(self, calibration=Calibration())

    def fit_calibration(self, true: np.ndarray, logits: np.ndarray, counts: LabelCounts) -> Calibration:
        """Fit on held-out rows. The offsets are meant for logits that have been divided by the temperature."""
        return Calibration()

    @abstractmethod
    def prediction_columns(self, logits: np.ndarray) -> dict[str, np.ndarray]:
        """Return the columns that `iwfit predict` adds before `source_row`."""

    def confidence_columns(self, logits: np.ndarray, threshold: float | None) -> dict[str, np.ndarray]:
        """Return the columns that `iwfit predict` adds last. Rows below the threshold need review."""
        return {}

    # Metrics

    def compute_metric(self, name: str, true: np.ndarray, predicted: np.ndarray) -> float:
        """Compute one metric. It is NaN where it is undefined."""
        if (len(true) < 2 and name in ("pearson", "spearman")) or not np.isfinite(predicted).all():
            return np.nan
        with warnings.catch_warnings(action="ignore"):  # about undefined metrics, and classes of one row
            return float(self.metrics[name](true, predicted))

    def compute_metrics(self, true: np.ndarray, predicted: np.ndarray) -> dict[str, float]:
        return {name: self.compute_metric(name, true, predicted) for name in self.metrics}

    def main_score(self, labels: np.ndarray, logits: np.ndarray) -> float:
        """Compute the main metric from encoded labels and logits."""
        return self.compute_metric(self.main_metric, self.decode_labels(labels), self.decode_logits(logits))

    @abstractmethod
    def loss(self, true: np.ndarray, logits: np.ndarray) -> float: ...

    @abstractmethod
    def interval(
        self,
        name: str,
        true: np.ndarray,
        predicted: np.ndarray,
        other: np.ndarray | None,
        clusters: np.ndarray | None,
        variance_factor: float = 1,
    ) -> list[float]:
        """Return the interval of one of `compared_metrics`, or with `other` predictions that of the difference."""

    def interval_from_score(self, score: float, clusters: np.ndarray | None, rows: int) -> list[float] | None:
        """Return an interval for the main metric, if its value is enough to tell one."""
        return None

    @abstractmethod
    def constant_baseline_metrics(self, true: np.ndarray) -> dict[str, float]:
        """Score the best prediction that ignores the text."""

    def metrics_by_class(self, true: np.ndarray, predicted: np.ndarray) -> dict[str, dict[str, float]]:
        """Return each class's counts, precision, recall and F1. A metric that is undefined is NaN."""
        return {}

    def detailed_metrics(self, true: np.ndarray, logits: np.ndarray) -> dict[str, Any]:
        """Compute what `iwfit evaluate` gives beyond a job's results."""
        return {}

    def row_classes(self, true: np.ndarray) -> np.ndarray | None:
        """Return each row's class by name, if a row has just one."""
        return None

    @abstractmethod
    def linear_model(self, counts: LabelCounts) -> BaseEstimator:
        """Return the baseline's model, which is fitted to references."""


def _classifier(counts: LabelCounts) -> LinearSVC:
    class_weight = "balanced" if counts.accuracy_misleads else None
    return LinearSVC(tol=0.1, class_weight=class_weight, random_state=0)  # liblinear's own tolerance


class ClassificationProblem(Problem):
    """What single-label and multi-label classification share."""

    has_classes = True
    compared_metrics = ["accuracy", "macro_f1"]
    summary_metrics = ["macro_f1"]
    max_loss = 700  # The exponential of a larger cross-entropy overflows, and no model that learns comes near it.
    weighted_metric: ClassVar[str]  # judges a model that was trained with class weights
    label_form: ClassVar[str]  # in which `TextClassifier` gives a row's labels

    @abstractmethod
    def probabilities(self, logits: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def confidence(self, logits: np.ndarray) -> np.ndarray:
        """Return the probability of each row's prediction."""

    @abstractmethod
    def indicators(self, predicted: np.ndarray) -> np.ndarray:
        """Convert references or predictions to a boolean for each row and class."""

    @abstractmethod
    def as_softmax_inputs(self, true: np.ndarray, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return classes and logits for a softmax cross-entropy. With several labels, each is a yes-or-no choice."""

    @abstractmethod
    def _prior_logits(self, rows: np.ndarray) -> np.ndarray:
        """Return the logits of a model that knows only how many rows each class has."""

    def kept_outputs(self, trained: Problem) -> dict[str, list[int]]:
        find = label_finder(trained.output_names)
        outputs_by_name: dict[str | None, list[int]] = {}
        for output, name in enumerate(trained.output_names):  # --label_map may give several outputs one name
            outputs_by_name.setdefault(name, []).append(output)
        return {name: list(outputs_by_name.get(find(name), [])) for name in self.output_names}

    def class_ids(self, names: Sequence[str]) -> list[int]:
        outputs = {name: output for output, name in enumerate(self.output_names)}
        return [outputs[name] for name in names]

    def _by_output(self, values: Mapping[str, float], default: float = 0.0) -> np.ndarray:
        return np.array([values.get(name, default) for name in self.output_names], np.float32)

    def _by_name(self, values: np.ndarray) -> dict[str, float]:
        return {name: float(value) for name, value in zip(self.output_names, values) if value}

    def _decision_logits(self, logits: np.ndarray) -> np.ndarray:
        offsets = self.calibration.decision_offsets
        return logits + self._by_output(offsets) if offsets else logits

    def calibrated_logits(self, logits: np.ndarray) -> np.ndarray:
        offsets = self.calibration.probability_offsets
        return logits + self._by_output(offsets) if offsets else logits

    def count_labels(self, labels: Sequence[Any]) -> LabelCounts:
        ids = pd.Series(labels).explode()  # a row without a label gives NaN
        counts = {self.output_names[class_id]: int(rows) for class_id, rows in sorted(ids.value_counts().items())}
        return LabelCounts(counts, every_row_has_a_label=not ids.isna().any())

    def _share_direction(self, true: np.ndarray, counts: LabelCounts) -> np.ndarray:
        """Return the direction in which class weights or skew may have moved the logits, or zeros."""
        if counts.weights:
            weights = self._by_output(counts.weights, 1.0)
            return np.log(np.maximum(weights, weights.max() / 1000))
        is_rare = np.isin(list(self.output_names), counts.rare)
        if counts.is_skewed and self.indicators(true)[:, is_rare].any():
            return self._prior_logits(self._by_output(counts.rows, max(counts.rows.values())))
        return np.zeros(len(self.output_names))

    def fit_calibration(self, true: np.ndarray, logits: np.ndarray, counts: LabelCounts) -> Calibration:
        direction = self._share_direction(true, counts)
        _, directions = self.as_softmax_inputs(true, np.broadcast_to(direction, logits.shape))
        temperature, shift = fit_scaling(*self.as_softmax_inputs(true, logits), directions)
        logits = logits / temperature
        probability_offsets = shift * direction
        if counts.is_by_group or not direction.any():
            decision_offsets = np.zeros(len(direction))
        elif counts.weights:  # A model that fits its training rows well has followed the weights only in part.
            decision_offsets = probability_offsets + direction
        else:
            decision_offsets = probability_offsets + self._rare_class_offsets(logits + probability_offsets, counts)
        calibration = replace(
            self.calibration,
            temperature=temperature,
            decision_offsets=self._by_name(decision_offsets),
            probability_offsets=self._by_name(probability_offsets),
        )
        fitted = replace(self, calibration=calibration)
        correct = self.correct(true, fitted.decode_logits(logits))
        return replace(calibration, review_thresholds=fit_review_thresholds(fitted.confidence(logits), correct))

    def _rare_class_offsets(self, calibrated: np.ndarray, counts: LabelCounts) -> np.ndarray:
        largest = max(counts.rows.values())
        rarity = np.log(largest / self._by_output(counts.rows, largest))
        return fit_rare_class_offsets(
            self.probabilities(calibrated), rarity, lambda by: self.indicators(self.decode_logits(calibrated + by))
        )

    def prediction_columns(self, logits: np.ndarray) -> dict[str, np.ndarray]:
        names = np.array(self.output_names, dtype=object)
        labels = np.array(["; ".join(names[row]) for row in self.indicators(self.decode_logits(logits))], dtype=object)
        probabilities = zip(self.output_names, self.probabilities(logits).T)
        return {"predicted_label": labels, **{f"probability_{name}": column for name, column in probabilities}}

    def confidence_columns(self, logits: np.ndarray, threshold: float | None) -> dict[str, np.ndarray]:
        confidence = self.confidence(logits)
        return {"confidence": confidence} | ({} if threshold is None else {"needs_review": confidence < threshold})

    def correct(self, true: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        return (predicted == true).reshape(len(true), -1).all(1)

    def loss(self, true: np.ndarray, logits: np.ndarray) -> float:
        classes, logits = self.as_softmax_inputs(true, self.calibrated_logits(logits))
        return float(-special.log_softmax(logits, axis=1)[np.arange(len(classes)), classes].mean())

    def interval(
        self,
        name: str,
        true: np.ndarray,
        predicted: np.ndarray,
        other: np.ndarray | None,
        clusters: np.ndarray | None,
        variance_factor: float = 1,
    ) -> list[float]:
        if name == "accuracy":
            correct = self.correct(true, predicted)
            if other is None:
                return accuracy_interval(correct, clusters, variance_factor)
            return paired_accuracy_interval(correct, self.correct(true, other), clusters, variance_factor)
        first = macro_f1_totals(self.indicators(true), self.indicators(predicted))
        second = None if other is None else macro_f1_totals(self.indicators(true), self.indicators(other))
        return resampled_interval(first, second, clusters, variance_factor)

    def interval_from_score(self, score: float, clusters: np.ndarray | None, rows: int) -> list[float]:
        # Which rows were right is not known, so each cluster's rows count as alike.
        return wilson_interval(score, effective_rows(np.zeros(rows), clusters))

    def constant_baseline_metrics(self, true: np.ndarray) -> dict[str, float]:
        answers, counts = np.unique(true, axis=0, return_counts=True)
        constant = np.broadcast_to(answers[counts.argmax()], true.shape)
        return {
            "majority_baseline": float(counts.max() / len(true)),
            f"majority_baseline_{self.weighted_metric}": self.compute_metric(self.weighted_metric, true, constant),
        }

    def metrics_by_class(self, true: np.ndarray, predicted: np.ndarray) -> dict[str, dict[str, float]]:
        ids = np.arange(len(self.output_names))
        with warnings.catch_warnings(action="ignore"):
            scores = sklearn_metrics.precision_recall_fscore_support(true, predicted, labels=ids, zero_division=np.nan)
        counts = self.indicators(predicted).sum(0)
        return {
            name: {"rows": int(rows), "predicted": int(count), "precision": precision, "recall": recall, "f1": f1}
            for name, count, precision, recall, f1, rows in zip(self.output_names, counts, *scores)
        }

    def detailed_metrics(self, true: np.ndarray, logits: np.ndarray) -> dict[str, Any]:
        """Compute each class's metrics, the calibration error, and the accuracy of the surest rows."""
        predicted = self.decode_logits(logits)
        confidence = self.confidence(logits)
        correct = self.correct(true, predicted)
        rows = pd.DataFrame({"confidence": confidence, "accuracy": correct})
        by_bin = rows.groupby(np.minimum(confidence * CONFIDENCE_BINS, CONFIDENCE_BINS - 1).astype(int))
        bins = by_bin.mean().assign(rows=by_bin.size())
        coverage = []
        for threshold in pd.unique(np.quantile(confidence, np.arange(9, -1, -1) / 10, method="higher")):
            answered = confidence >= threshold
            coverage.append({"share": answered.mean(), "accuracy": correct[answered].mean(), "threshold": threshold})
        return {
            "classes": self.metrics_by_class(true, predicted),
            "calibration_error": float(np.average((bins.confidence - bins.accuracy).abs(), weights=bins.rows)),
            "calibration": bins.to_dict("records"),
            "coverage": coverage,
        }


def _f1(true: np.ndarray, predicted: np.ndarray, average: str) -> float:
    """Average F1 over the classes that occur or are predicted."""
    return np.nan_to_num(sklearn_metrics.f1_score(true, predicted, average=average, zero_division=np.nan))


class SingleLabelProblem(ClassificationProblem):
    task = SingleLabel()
    metrics = {
        "accuracy": sklearn_metrics.accuracy_score,
        "macro_f1": partial(_f1, average="macro"),
        "balanced_accuracy": sklearn_metrics.balanced_accuracy_score,
    }
    epoch_metrics = ["accuracy", "macro_f1", "balanced_accuracy", "loss"]
    group_metrics = [SMOOTHED_METRIC, WORST_GROUP_METRIC]
    weighted_metric = "balanced_accuracy"
    label_form = "labels"
    main_title = "Accuracy"

    def epoch_metric(self, counts: LabelCounts) -> str:
        if counts.weights:
            return self.weighted_metric
        return "macro_f1" if counts.is_skewed else "accuracy"

    def encode(self, label: int, ids: ClassIds) -> int:
        return ids[label]

    def decode_labels(self, labels: np.ndarray) -> np.ndarray:
        return labels

    def decode_logits(self, logits: np.ndarray) -> np.ndarray:
        return self._decision_logits(logits).argmax(1)

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        return special.softmax(self.calibrated_logits(logits), axis=1)

    def confidence(self, logits: np.ndarray) -> np.ndarray:
        return self.probabilities(logits)[np.arange(len(logits)), self.decode_logits(logits)]

    def indicators(self, predicted: np.ndarray) -> np.ndarray:
        return predicted[:, None] == np.arange(len(self.output_names))

    def as_softmax_inputs(self, true: np.ndarray, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return true, logits

    def _prior_logits(self, rows: np.ndarray) -> np.ndarray:
        return np.log(rows / rows.max())

    def detailed_metrics(self, true: np.ndarray, logits: np.ndarray) -> dict[str, Any]:
        mistakes = Counter((label, other) for label, other in zip(true, self.decode_logits(logits)) if label != other)
        confusions = [
            {"label": self.output_names[label], "predicted": self.output_names[other], "rows": rows}
            for (label, other), rows in mistakes.most_common()
        ]
        return super().detailed_metrics(true, logits) | {"confusions": confusions}

    def row_classes(self, true: np.ndarray) -> np.ndarray:
        return np.array(self.output_names)[true]

    def linear_model(self, counts: LabelCounts) -> BaseEstimator:
        return _classifier(counts)


class MultiLabelProblem(ClassificationProblem):
    task = MultiLabel()
    metrics = {
        "accuracy": sklearn_metrics.accuracy_score,
        "macro_f1": partial(_f1, average="macro"),
        "micro_f1": partial(_f1, average="micro"),
    }
    epoch_metrics = ["loss", "accuracy", "macro_f1", "micro_f1"]  # whole sets of labels are seldom right
    weighted_metric = "macro_f1"
    label_form = "lists"
    main_title = "Accuracy of whole sets of labels"
    pipeline_arguments = ", top_k=None"

    def epoch_metric(self, counts: LabelCounts) -> str:
        return self.weighted_metric if counts.weights else "loss"

    def balanced_weight(self, rows: int, all_rows: int) -> float:
        return max(all_rows - rows, 1) / rows

    def uncalibrated(self, counts: LabelCounts) -> Problem:
        return replace(self, calibration=Calibration(at_least_one_label=counts.every_row_has_a_label))

    def encode(self, label: list[int], ids: ClassIds) -> np.ndarray:
        row = np.zeros(len(self.output_names), np.float32)
        row[[ids[class_id] for class_id in label]] = 1
        return row

    def decode_labels(self, labels: np.ndarray) -> np.ndarray:
        return labels > 0.5

    def decode_logits(self, logits: np.ndarray) -> np.ndarray:
        logits = self._decision_logits(logits)
        predicted = logits > 0
        if self.calibration.at_least_one_label:
            predicted[np.arange(len(logits)), logits.argmax(1)] = True
        return predicted

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        return special.expit(self.calibrated_logits(logits))

    def confidence(self, logits: np.ndarray) -> np.ndarray:
        calibrated = self.calibrated_logits(logits)
        return special.expit(np.where(self.decode_logits(logits), calibrated, -calibrated)).prod(1)

    def indicators(self, predicted: np.ndarray) -> np.ndarray:
        return predicted

    def as_softmax_inputs(self, true: np.ndarray, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return true.ravel().astype(int), np.stack([np.zeros(logits.size), logits.ravel()], axis=1)

    def _prior_logits(self, rows: np.ndarray) -> np.ndarray:
        return np.log(rows / rows.sum())

    def linear_model(self, counts: LabelCounts) -> BaseEstimator:
        return OneVsRestClassifier(_classifier(counts))


class RegressionProblem(Problem):
    task = Regression()
    has_classes = False
    metrics = {
        "rmse": sklearn_metrics.root_mean_squared_error,
        "mae": sklearn_metrics.mean_absolute_error,
        "r2": lambda true, predicted: sklearn_metrics.r2_score(true, predicted) if np.ptp(true) else np.nan,
        "pearson": lambda true, predicted: stats.pearsonr(true, predicted).statistic,
        "spearman": lambda true, predicted: stats.spearmanr(true, predicted).statistic,
    }
    epoch_metrics = ["loss", "r2", "pearson", "spearman"]  # Trainer would take the highest error for the best
    compared_metrics = ["rmse", "mae"]
    summary_metrics = ["pearson", "mae"]
    main_title = "The root mean squared error (RMSE), where lower is better"
    max_loss = np.inf  # One large score makes a squared error of any size.

    def kept_outputs(self, trained: Problem) -> dict[str, list[int]]:
        return {"score": [0] if trained.name == self.name and len(trained.output_names) == 1 else []}

    def encode(self, label: float, ids: ClassIds) -> np.float32:
        return np.float32((label - self.scale.centre) / self.scale.spread)

    def references(self, labels: Sequence[float], ids: ClassIds) -> np.ndarray:
        return np.array(labels, float)  # encoding would round them to single precision

    def decode_labels(self, labels: np.ndarray) -> np.ndarray:
        return self.scale.to_scores(labels)

    def decode_logits(self, logits: np.ndarray) -> np.ndarray:
        return self.scale.to_scores(logits)

    def prediction_columns(self, logits: np.ndarray) -> dict[str, np.ndarray]:
        if len(self.output_names) == 1:
            return {"prediction": logits[:, 0]}
        return {f"predicted_{name}": column for name, column in zip(self.output_names, logits.T)}

    def loss(self, true: np.ndarray, logits: np.ndarray) -> float:
        return float(sklearn_metrics.mean_squared_error(true, self.decode_logits(logits)))

    def interval(
        self,
        name: str,
        true: np.ndarray,
        predicted: np.ndarray,
        other: np.ndarray | None,
        clusters: np.ndarray | None,
        variance_factor: float = 1,
    ) -> list[float]:
        power = 2 if name == "rmse" else 1
        second = None if other is None else error_totals(other - true, power)
        return resampled_interval(error_totals(predicted - true, power), second, clusters, variance_factor)

    def constant_baseline_metrics(self, true: np.ndarray) -> dict[str, float]:
        return {"mean_baseline_rmse": float(true.std())}

    def linear_model(self, counts: LabelCounts) -> BaseEstimator:
        return Ridge()


PROBLEMS: dict[str, type[Problem]] = {
    problem.task.name: problem for problem in (SingleLabelProblem, MultiLabelProblem, RegressionProblem)
}


def problem_for(config: PreTrainedConfig) -> Problem:
    """Return the problem type of the model with that config."""
    problem_class = PROBLEMS[model_problem_type(config)]
    return problem_class(output_names(config), Calibration.from_config(config), Scale.from_config(config))


def dataset_problem(split: datasets.Dataset) -> Problem:
    """Return the problem type of a split, with the classes as the split numbers them."""
    return PROBLEMS[dataset_problem_type(split)](label_names(split))
