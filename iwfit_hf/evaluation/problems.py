"""What differs between the three problem types: how labels are encoded, and how outputs are decoded and scored."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

import numpy as np
from scipy import special, stats
from sklearn import metrics as sklearn_metrics
from transformers import PreTrainedConfig

from ..data.problems import MULTI_LABEL, REGRESSION, SINGLE_LABEL, model_problem_type
from ..jobs.heads import Scale, output_names

Metric = Callable[[np.ndarray, np.ndarray], float]  # of the references and the predictions
ClassIds = Sequence[int] | Mapping[int, int]  # the model's id for each of the data's classes


def accuracy_interval(accuracy: float, rows: int) -> list[float]:
    """Return Wilson's 95% interval. It covers the sampling of the test rows, not the variation between seeds."""
    return [float(end) for end in stats.binomtest(round(accuracy * rows), rows).proportion_ci(method="wilson")]


def describe_score(metrics: Mapping[str, Any], key: str = "{}") -> str:
    """Put the accuracy, or else the RMSE, into words. `key` is its name in `metrics`, with {} for the metric."""
    if key.format("accuracy") in metrics:
        return f"an accuracy of {metrics[key.format('accuracy')]:.1%}"
    return f"an RMSE of {metrics[key.format('rmse')]:.4g}"


@dataclass(frozen=True)
class Problem(ABC):
    """A problem type, for a model whose outputs have the given names.

    Metrics compare references (decoded labels) with predictions (decoded logits). Both have, for each row, a class
    id, a boolean for each label, or a score in the units of the user's data.
    """

    name: ClassVar[str]
    metrics: ClassVar[dict[str, Metric]]  # the first is the main metric, which a summary shows
    epoch_metrics: ClassVar[list[str]]  # those that can choose the best epoch, with the default first
    output_names: Sequence[str]

    @abstractmethod
    def encode(self, label: Any, ids: ClassIds) -> Any:
        """Convert a row's label to what the model's loss takes."""

    @abstractmethod
    def decode_labels(self, labels: np.ndarray) -> np.ndarray:
        """Convert encoded labels to references."""

    @abstractmethod
    def decode_logits(self, logits: np.ndarray) -> np.ndarray:
        """Convert logits to predictions."""

    @abstractmethod
    def loss(self, true: np.ndarray, logits: np.ndarray) -> float: ...

    @abstractmethod
    def constant_baseline_metrics(self, true: np.ndarray) -> dict[str, float]:
        """Score the best prediction that ignores the text."""

    @abstractmethod
    def prediction_columns(self, logits: np.ndarray) -> dict[str, np.ndarray]:
        """Return the columns that `iwfit predict` adds."""

    @abstractmethod
    def summary(self, results: Mapping[str, Any]) -> Iterator[str]:
        """Yield the lines that end a job, with its test results. The last one has the baseline's score."""

    @property
    def main_metric(self) -> str:
        return next(iter(self.metrics))

    def references(self, labels: Sequence[Any], ids: ClassIds) -> np.ndarray:
        """Convert the rows' labels to references."""
        return self.decode_labels(np.array([self.encode(label, ids) for label in labels]))

    def compute_metric(self, name: str, true: np.ndarray, predicted: np.ndarray) -> float:
        """Compute one metric. It is NaN where it is undefined."""
        if (len(true) < 2 and name in ("pearson", "spearman")) or not np.isfinite(predicted).all():
            return np.nan
        with warnings.catch_warnings(action="ignore"):  # about undefined metrics, and classes of one row
            return float(self.metrics[name](true, predicted))

    def compute_metrics(self, true: np.ndarray, predicted: np.ndarray) -> dict[str, float]:
        return {name: self.compute_metric(name, true, predicted) for name in self.metrics}

    def score(self, true: np.ndarray, logits: np.ndarray) -> dict[str, Any]:
        """Compute what a job and `iwfit evaluate` both report: the loss, every metric, and the constant baseline."""
        scores: dict[str, Any] = {"samples": len(true), "loss": float(self.loss(true, logits))}
        scores |= self.compute_metrics(true, self.decode_logits(logits)) | self.constant_baseline_metrics(true)
        if "accuracy" in scores:
            scores["accuracy_interval"] = accuracy_interval(scores["accuracy"], len(true))
        return scores


class ClassificationProblem(Problem):
    """What single-label and multi-label classification share."""

    @abstractmethod
    def probabilities(self, logits: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def confidence(self, logits: np.ndarray) -> np.ndarray:
        """Return the probability of each row's prediction."""

    @abstractmethod
    def predicted_labels(self, logits: np.ndarray) -> list[str]: ...

    @abstractmethod
    def as_softmax_inputs(self, true: np.ndarray, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return classes and logits for a softmax cross-entropy. With several labels, each is a yes-or-no choice."""

    def correct(self, true: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        return (predicted == true).reshape(len(true), -1).all(1)

    def loss(self, true: np.ndarray, logits: np.ndarray) -> float:
        classes, logits = self.as_softmax_inputs(true, logits)
        return -special.log_softmax(logits, axis=1)[np.arange(len(classes)), classes].mean()

    def constant_baseline_metrics(self, true: np.ndarray) -> dict[str, float]:
        _, counts = np.unique(true, axis=0, return_counts=True)
        return {"majority_baseline": float(counts.max() / len(true))}

    def metrics_by_class(self, true: np.ndarray, predicted: np.ndarray) -> dict[str, dict[str, float]]:
        """Return each class's counts, precision, recall and F1. A metric that is undefined is NaN."""
        ids = np.arange(len(self.output_names))
        with warnings.catch_warnings(action="ignore"):
            scores = sklearn_metrics.precision_recall_fscore_support(true, predicted, labels=ids, zero_division=np.nan)
        counts = predicted.sum(0) if predicted.ndim > 1 else np.bincount(predicted, minlength=len(ids))
        return {
            name: {"rows": int(rows), "predicted": int(count), "precision": precision, "recall": recall, "f1": f1}
            for name, count, precision, recall, f1, rows in zip(self.output_names, counts, *scores)
        }

    def prediction_columns(self, logits: np.ndarray) -> dict[str, np.ndarray]:
        probabilities = zip(self.output_names, self.probabilities(logits).T)
        labels = np.array(self.predicted_labels(logits), dtype=object)
        return {"predicted_label": labels, **{f"probability_{name}": column for name, column in probabilities}}

    def summary(self, results: Mapping[str, Any]) -> Iterator[str]:
        accuracy = "Accuracy of whole sets of labels" if self.name == MULTI_LABEL else "Accuracy"
        yield f"macro F1 (the mean over classes) is {results['test_macro_f1']:.3f}. {accuracy}, with its 95% interval:"
        for title, key in [("before fine-tuning", "test_accuracy_before"), ("after fine-tuning", "test_accuracy")]:
            low, high = results[f"{key}_interval"]
            yield f"  {title:18} {results[key]:6.1%}  ({low:.1%} to {high:.1%})"
        yield f"  {'baseline':18} {results['baseline_accuracy']:6.1%}"


def _f1(true: np.ndarray, predicted: np.ndarray, average: str) -> float:
    """Average F1 over the classes that occur or are predicted."""
    return np.nan_to_num(sklearn_metrics.f1_score(true, predicted, average=average, zero_division=np.nan))


class SingleLabelProblem(ClassificationProblem):
    name = SINGLE_LABEL
    metrics = {"accuracy": sklearn_metrics.accuracy_score, "macro_f1": partial(_f1, average="macro")}
    epoch_metrics = ["accuracy", "macro_f1", "loss"]

    def encode(self, label: int, ids: ClassIds) -> int:
        return ids[label]

    def decode_labels(self, labels: np.ndarray) -> np.ndarray:
        return labels

    def decode_logits(self, logits: np.ndarray) -> np.ndarray:
        return logits.argmax(1)

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        return special.softmax(logits, axis=1)

    def confidence(self, logits: np.ndarray) -> np.ndarray:
        return self.probabilities(logits).max(1)

    def predicted_labels(self, logits: np.ndarray) -> list[str]:
        return [self.output_names[best] for best in logits.argmax(1)]

    def as_softmax_inputs(self, true: np.ndarray, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return true, logits


class MultiLabelProblem(ClassificationProblem):
    name = MULTI_LABEL
    metrics = SingleLabelProblem.metrics | {"micro_f1": partial(_f1, average="micro")}
    epoch_metrics = ["loss", "accuracy", "macro_f1", "micro_f1"]  # whole sets of labels are seldom right

    def encode(self, label: list[int], ids: ClassIds) -> np.ndarray:
        row = np.zeros(len(self.output_names), np.float32)
        row[[ids[class_id] for class_id in label]] = 1
        return row

    def decode_labels(self, labels: np.ndarray) -> np.ndarray:
        return labels > 0.5

    def decode_logits(self, logits: np.ndarray) -> np.ndarray:
        return logits > 0

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        return special.expit(logits)

    def confidence(self, logits: np.ndarray) -> np.ndarray:
        return special.expit(np.abs(logits)).prod(1)

    def predicted_labels(self, logits: np.ndarray) -> list[str]:
        names = np.array(self.output_names, dtype=object)
        return ["; ".join(names[row]) for row in logits > 0]

    def as_softmax_inputs(self, true: np.ndarray, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return true.ravel().astype(int), np.stack([np.zeros(logits.size), logits.ravel()], axis=1)


@dataclass(frozen=True)
class RegressionProblem(Problem):
    name = REGRESSION
    metrics = {
        "rmse": sklearn_metrics.root_mean_squared_error,
        "mae": sklearn_metrics.mean_absolute_error,
        "r2": lambda true, predicted: sklearn_metrics.r2_score(true, predicted) if np.ptp(true) else np.nan,
        "pearson": lambda true, predicted: stats.pearsonr(true, predicted).statistic,
        "spearman": lambda true, predicted: stats.spearmanr(true, predicted).statistic,
    }
    epoch_metrics = ["loss", "r2", "pearson", "spearman"]  # Trainer would take the highest error for the best
    scale: Scale = field(default_factory=Scale)

    def encode(self, label: float, ids: ClassIds) -> np.float32:
        return np.float32((label - self.scale.centre) / self.scale.spread)

    def references(self, labels: Sequence[float], ids: ClassIds) -> np.ndarray:
        return np.array(labels, float)  # encoding would round them to single precision

    def decode_labels(self, labels: np.ndarray) -> np.ndarray:
        return self.scale.to_scores(labels)

    def decode_logits(self, logits: np.ndarray) -> np.ndarray:
        return self.scale.to_scores(logits)

    def loss(self, true: np.ndarray, logits: np.ndarray) -> float:
        return sklearn_metrics.mean_squared_error(true, self.decode_logits(logits))

    def constant_baseline_metrics(self, true: np.ndarray) -> dict[str, float]:
        return {"mean_baseline_rmse": float(true.std())}

    def prediction_columns(self, logits: np.ndarray) -> dict[str, np.ndarray]:
        if len(self.output_names) == 1:
            return {"prediction": logits[:, 0]}
        return {f"predicted_{name}": column for name, column in zip(self.output_names, logits.T)}

    def summary(self, results: Mapping[str, Any]) -> Iterator[str]:
        yield f"the correlation is {results['test_pearson']:.3f} and mean absolute error {results['test_mae']:.4g}."
        yield "The root mean squared error (RMSE), where lower is better:"
        yield f"  before fine-tuning {results['test_rmse_before']:.4g}"
        yield f"  after fine-tuning  {results['test_rmse']:.4g}"
        yield f"  baseline           {results['baseline_rmse']:.4g}"


PROBLEMS: dict[str, type[Problem]] = {
    SINGLE_LABEL: SingleLabelProblem,
    MULTI_LABEL: MultiLabelProblem,
    REGRESSION: RegressionProblem,
}


def problem_for(config: PreTrainedConfig) -> Problem:
    """Return the problem type of the model with that config."""
    if model_problem_type(config) == REGRESSION:
        return RegressionProblem(output_names(config), Scale.from_config(config))
    return PROBLEMS[model_problem_type(config)](output_names(config))
