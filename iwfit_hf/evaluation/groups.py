"""The worst group's accuracy, and how it joins a trainer's evaluation so that it can choose the best epoch."""

from collections.abc import Iterator, Sized
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor, nn
from torch.utils.data import IterableDataset
from transformers import Trainer
from transformers.trainer_utils import EvalLoopOutput, unwrap_peft_model

from ..history import columns
from ..utils.messages import say
from ..utils.workarounds import replaced
from ..weighting.groups import class_ids, read_groups, subgroup_ids

WORST_GROUP_METRIC = "worst_group_accuracy"
SMOOTHED_METRIC = "smoothed_worst_group_accuracy"
PRIOR_ROWS = 25


def subgroup_accuracies(groups: np.ndarray, labels: np.ndarray | None, correct: np.ndarray) -> pd.DataFrame:
    """Return the `group`, `class`, `rows` and `accuracy` of each subgroup, with the worst first."""
    keys = {"group": groups} if labels is None else {"group": groups, "class": labels}
    table = pd.DataFrame({**keys, "correct": correct}).groupby(list(keys)).correct.agg(rows="size", accuracy="mean")
    return table.reset_index().sort_values(["accuracy", "rows"], ascending=[True, False], kind="stable")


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
