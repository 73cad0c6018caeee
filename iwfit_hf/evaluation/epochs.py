"""Scores the validation rows after each epoch, and chooses the best epoch: by a metric, or by the worst group."""

from collections.abc import Iterator, Sized
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import datasets
import numpy as np
from torch import Tensor, nn
from torch.utils.data import IterableDataset
from transformers import EvalPrediction, Trainer, TrainerCallback, TrainerState, TrainingArguments
from transformers.trainer_utils import EvalLoopOutput, unwrap_peft_model

from ..history import columns
from ..utils.messages import say
from ..utils.workarounds import replaced
from ..weighting.groups import class_ids, read_groups, subgroup_ids
from .problems import Problem
from .scores import Predictions, subgroup_accuracies

WORST_GROUP_METRIC = "worst_group_accuracy"
SMOOTHED_METRIC = "smoothed_worst_group_accuracy"
PRIOR_ROWS = 25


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


# The worst group


def worst_group_metrics(subgroups: np.ndarray, correct: np.ndarray) -> dict[str, float]:
    """Return the lowest accuracy of any subgroup, as it is and smoothed. The smoothed one chooses the best epoch.

    The accuracy of a few rows is mostly chance, and often highest before the model has learnt much. So smoothing gives
    each subgroup `PRIOR_ROWS` more rows that have the overall accuracy, which hardly moves a large one.
    """
    table = subgroup_accuracies(subgroups, None, correct)
    smoothed = (table.accuracy * table.rows + PRIOR_ROWS * correct.mean()) / (table.rows + PRIOR_ROWS)
    return {WORST_GROUP_METRIC: float(table.accuracy.min()), SMOOTHED_METRIC: float(smoothed.min())}


def _validation_subgroups(trainer: Trainer, dataset: columns.AnyDataset, column: str) -> tuple[np.ndarray, ...] | None:
    """Return each row's subgroup and class, or None if the data set does not have both."""
    if isinstance(dataset, str):
        dataset = trainer.eval_dataset[dataset]
    elif dataset is None:
        dataset = trainer.eval_dataset
    # For a dictionary of data sets, Trainer calls `evaluate` again with each of them.
    if isinstance(dataset, dict | IterableDataset) or not isinstance(dataset, Sized):
        return None
    if not columns.has_column(dataset, column):
        return None
    labels = class_ids(dataset, unwrap_peft_model(trainer.accelerator.unwrap_model(trainer.model)))
    if labels is None:
        return None
    return subgroup_ids(read_groups(dataset, column), labels), labels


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
    subgroups_and_labels = _validation_subgroups(trainer, dataset, column) if column else None
    if subgroups_and_labels is None:
        yield
        return
    subgroups, labels = subgroups_and_labels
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
            for name, value in worst_group_metrics(subgroups[has_label], correct[has_label]).items():
                output.metrics[f"{metric_key_prefix}_{name}"] = value
            if metric_key_prefix == "eval":
                _choose_by_worst_group(trainer, run_cleanup)
        return output

    with (
        replaced(trainer.args, train_sampling_strategy="sequential", dataloader_drop_last=False),
        replaced(trainer, prediction_step=recording_step, evaluation_loop=scoring_loop),
    ):
        yield
