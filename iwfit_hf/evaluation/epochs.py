"""Scores the validation rows within Trainer's evaluation: by a problem type's metrics, and by the worst group."""

from collections.abc import Iterator, Sized
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import datasets
import numpy as np
from torch import Tensor, nn
from torch.utils.data import IterableDataset
from transformers import EvalPrediction, Trainer
from transformers.trainer_utils import EvalLoopOutput

from ..history import columns
from ..utils.messages import say
from ..utils.workarounds import model_of, replaced
from ..weighting.fixed import class_ids
from .problems import SMOOTHED_METRIC, Problem
from .scores import worst_group_metrics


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


def _groups_and_classes(trainer: Trainer, dataset: columns.AnyDataset, column: str) -> tuple[np.ndarray, ...] | None:
    """Return each row's group and class, or None if the data set does not have both."""
    if isinstance(dataset, str):
        dataset = trainer.eval_dataset[dataset]
    elif dataset is None:
        dataset = trainer.eval_dataset
    # For a dictionary of data sets, Trainer calls `evaluate` again with each of them.
    if isinstance(dataset, dict | IterableDataset) or not isinstance(dataset, Sized):
        return None
    if not columns.has_column(dataset, column):
        return None
    labels = class_ids(dataset, model_of(trainer))
    return None if labels is None else (columns.read_groups(dataset, column), labels)


def _choose_by_worst_group(trainer: Trainer, run_cleanup: ExitStack) -> None:
    """Replace `TrainingArguments`' default metric until the run ends. Some schedulers follow it, and need a loss."""
    args = trainer.args
    follows_metric = args.lr_scheduler_type in ("reduce_lr_on_plateau", "greedy")
    if trainer.is_in_train and args.metric_for_best_model == "loss" and not follows_metric:
        say(f'The best epoch is chosen by {SMOOTHED_METRIC}. metric_for_best_model="eval_loss" goes by the loss.')
        run_cleanup.enter_context(replaced(args, metric_for_best_model=SMOOTHED_METRIC, greater_is_better=True))


@contextmanager
def scoring_worst_group(
    trainer: Trainer, dataset: columns.AnyDataset, column: str | None, run_cleanup: ExitStack
) -> Iterator[None]:
    """Add the metrics to `Trainer.evaluate(dataset)`, if the rows have that column and one class each."""
    groups_and_classes = _groups_and_classes(trainer, dataset, column) if column else None
    if groups_and_classes is None:
        yield
        return
    groups, labels = groups_and_classes
    predictions: list[np.ndarray] = []
    prediction_step = trainer.prediction_step
    evaluation_loop = trainer.evaluation_loop

    def recording_step(model: nn.Module, inputs: dict, loss_only: bool, **options: Any) -> tuple:
        loss, outputs, batch_labels = prediction_step(model, inputs, False, **options)
        logits = outputs[0] if isinstance(outputs, tuple | list) and outputs else outputs
        if isinstance(logits, Tensor) and logits.ndim == 2:
            predictions.append(trainer.accelerator.gather_for_metrics(logits.argmax(1)).cpu().numpy())
        return (loss, None, None) if loss_only else (loss, outputs, batch_labels)

    def scoring_loop(*args: Any, metric_key_prefix: str = "eval", **options: Any) -> EvalLoopOutput:
        output = evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **options)
        has_label = labels >= 0
        if predictions and has_label.any():
            correct = np.concatenate(predictions)[: len(labels)] == labels
            for name, value in worst_group_metrics(groups[has_label], labels[has_label], correct[has_label]).items():
                output.metrics[f"{metric_key_prefix}_{name}"] = value
            if metric_key_prefix == "eval":
                _choose_by_worst_group(trainer, run_cleanup)
        return output

    with (
        replaced(trainer.args, train_sampling_strategy="sequential", dataloader_drop_last=False),
        replaced(trainer, prediction_step=recording_step, evaluation_loop=scoring_loop),
    ):
        yield
