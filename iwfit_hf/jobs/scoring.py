"""Calibrates and scores a job's final model: on held-out rows, or by cross-validation."""

import copy
import gc
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain, compress
from pathlib import Path
from typing import Any

import datasets
import numpy as np
from transformers import (
    EvalPrediction,
    IntervalStrategy,
    Trainer,
    TrainerCallback,
    TrainerControl,
    TrainerState,
)
from transformers.trainer_utils import SaveStrategy

from ..data.repeats import column_values
from ..data.splits import CLUSTER, FOLD, NO_FOLD
from ..evaluation.baseline import baseline_results
from ..evaluation.epochs import ComputeMetrics
from ..evaluation.passes import predict_with_trainer
from ..evaluation.problems import problem_for
from ..evaluation.scores import Predictions, epoch_score
from ..history.columns import read_groups
from ..utils.files import atomically
from ..utils.messages import counted, say
from ..utils.workarounds import add_extra_callbacks, model_of
from ..weighting.fixed import fixed_weights
from . import callbacks, results
from .arguments import stage_arguments, without_validation
from .encoding import encode
from .folder import is_finished
from .heads import calibrate
from .target import Target

BuildTrainer = Callable[[dict[str, Any]], Trainer]
Logits = dict[str, np.ndarray]  # by the names of `Scoring.splits`
LOGITS_FILE = "logits.npy"  # a finished fold's, with the shape (epochs, rows, outputs)
_WEIGHT = "iwfit:weight"


class Scoring:
    """Scores a model on the target's held-out rows. `arguments` are `Trainer`'s, for fine-tuning it.

    Attributes:
        splits: The scored splits. If corrections have changed the test rows, "uncorrected" has them as they were.
        rows: The same splits, tokenized.
    """

    validation = "validation"  # the split that calibrates the model
    test = "test"  # the split whose score is reported

    def __init__(self, target: Target, arguments: dict[str, Any]) -> None:
        self.target = target
        self.arguments = arguments
        self.model = arguments["model"]
        self.splits = {name: target.splits[name] for name in (self.validation, self.test)}
        if target.test_as_given is not None:
            self.splits["uncorrected"] = target.test_as_given
        encoded = {"train": arguments["train_dataset"], "validation": arguments["eval_dataset"]}
        scored = replace(target, splits=self.splits)
        tokenizer = arguments["processing_class"]
        self.rows = {name: encoded.get(name) or encode(scored, name, self.model, tokenizer) for name in self.splits}

    def set_callbacks(self, patience: int) -> None:
        """Set the callbacks of the final training, which decide when it ends."""
        callbacks.set_callbacks(self.arguments["args"], patience)

    def is_scored(self, name: str) -> np.ndarray:
        return np.ones(len(self.splits[name]), bool)

    def predictions(self, name: str, logits: np.ndarray) -> Predictions:
        clusters = column_values(self.splits[name], CLUSTER)
        return Predictions.of(self.rows[name], logits, clusters, bool(self.target.folds))[self.is_scored(name)]

    @cached_property
    def groups(self) -> np.ndarray | None:
        """Each test row's value in the `group_column`, if there is one."""
        column = self.target.weighting.group_column
        test = self.splits[self.test]
        return read_groups(test, column) if column and column in test.column_names else None

    def main_score(self, test_logits: np.ndarray) -> float:
        test = self.predictions(self.test, test_logits)
        return problem_for(self.model.config).main_score(test.labels, test.logits)

    def held_out_logits(self, trainer: Trainer) -> Logits:
        """Return each split's logits, from a model that never saw the scored rows."""
        return {name: _finite_logits(trainer, rows) for name, rows in self.rows.items()}

    def calibrated_logits(self, trainer: Trainer, enabled: bool) -> Logits:
        """Calibrate the model, and return `held_out_logits` as its output layer now gives them."""
        logits = self.held_out_logits(trainer)
        validation = self.predictions(self.validation, logits[self.validation])
        adjust = calibrate(self.model, validation, self.target.label_counts, enabled)
        if getattr(self.model.config, "direction", None) == "both":  # It averages two layers' probabilities.
            return self.held_out_logits(trainer)
        return {name: adjust(values) for name, values in logits.items()}

    def results(self, trainer: Trainer, logits: Logits, before: float) -> dict[str, Any]:
        """Return what `all_results.json` says of the training and of the model."""
        found = {"rule": trainer.loss_history.notes.rule, "folds": self.target.folds, **self.target.left_out}
        found |= results.training_results(trainer)
        scored = {name: self.predictions(name, values) for name, values in logits.items()}
        if trainer.compute_metrics and not isinstance(trainer.compute_metrics, ComputeMetrics):  # a script's own
            for prefix, name in [("eval", self.validation), ("test", self.test)]:
                metrics = trainer.compute_metrics(EvalPrediction(scored[name].logits, scored[name].labels))
                found |= {f"{prefix}_{metric}": float(value) for metric, value in metrics.items()}
        groups = self.groups
        column = str(self.target.weighting.group_column)
        return found | results.held_out_results(
            problem_for(self.model.config),
            self.target.label_counts,
            scored[self.validation],
            scored[self.test],
            before,
            unseen=self.target.unseen_test,
            groups=None if groups is None else (column, groups[self.is_scored(self.test)]),
            as_given=scored.get("uncorrected"),  # since corrections that a model has suggested flatter that model
        )

    def baseline_results(self, seed: int) -> dict[str, float]:
        is_weighted = bool(self.target.weighting.weight_column)
        return baseline_results(self.target.label_counts, self.train_and_test_rows(), seed, is_weighted)

    def train_and_test_rows(self) -> list[tuple[datasets.Dataset, datasets.Dataset]]:
        return [(self.target.splits["train"], self.target.splits["test"])]


class CrossValidation(Scoring):
    """Scores a model by its folds: a copy of it for each fold predicts the rows that it was not trained on."""

    validation = test = "train"

    def train_folds(self, build_trainer: BuildTrainer, patience: int) -> None:
        """Train each fold's model, and choose the epoch at which the final training ends."""
        args = self.arguments["args"]
        self.folds = np.concatenate([column_values(split, FOLD) for split in self.splits.values()])
        self.chooses_epoch = args.load_best_model_at_end and args.max_steps <= 0
        by_fold = []
        for fold in range(self.target.folds):
            by_fold.append(self._fold_logits(fold, build_trainer, patience if self.chooses_epoch else 0))
            gc.collect()  # The fold's model and optimizer are in reference cycles with their trainer.

        def pooled(epoch: int) -> np.ndarray:
            logits = np.zeros((len(self.folds), by_fold[0].shape[2]), np.float32)
            for fold, by_epoch in enumerate(by_fold):  # a fold that stopped early stays at its last epoch
                logits[self.folds == fold] = by_epoch[min(epoch, len(by_epoch) - 1)]
            return logits

        rows = np.flatnonzero(self.is_scored("train"))
        epochs = range(max(map(len, by_fold)))
        scores, losses = zip(*(self._epoch_score(rows, pooled(epoch)[rows]) for epoch in epochs))
        best = _best_epoch(scores, len(rows)) if self.chooses_epoch else epochs[-1]
        self.logits = pooled(best)  # for the splits one after another, as `folds` is
        self.share_of_schedule = min((best + 1) / args.num_train_epochs, 1.0) if self.chooses_epoch else 1.0
        self.still_improving = losses[-1] == min(losses)

    def _epoch_score(self, indices: np.ndarray, logits: np.ndarray) -> tuple[float, float]:
        predictions = Predictions.of([self.rows["train"][index] for index in indices], logits)
        metric = self.arguments["args"].metric_for_best_model.removeprefix("eval_")
        groups = self.groups
        problem = problem_for(self.model.config)
        return epoch_score(problem, metric, predictions, None if groups is None else groups[indices])

    def _fold_logits(self, fold: int, build_trainer: BuildTrainer, patience: int) -> np.ndarray:
        """Train the fold's model, unless an interrupted job has, and return its rows' logits after each epoch."""
        job_args = self.arguments["args"]
        quiet = {"save_strategy": SaveStrategy.NO, "logging_strategy": IntervalStrategy.NO}
        args = stage_arguments(job_args, f"fold-{fold + 1}", max_steps=job_args.max_steps, **quiet)
        without_validation(args)
        path = Path(args.output_dir, LOGITS_FILE)
        if is_finished(args.output_dir):
            return np.load(path)

        count = self.target.folds
        trainings = count + count / (count - 1)  # the last has more rows
        callbacks.set_callbacks(args, patience, trainings if fold == 0 else 0)
        is_left_out = self.folds[: len(self.rows["train"])] == fold
        trainer = _fold_trainer(self.arguments | {"args": args}, np.flatnonzero(~is_left_out), build_trainer)
        rows = list(compress(chain(*self.rows.values()), self.folds == fold))  # any uncorrected ones come last
        scored = np.flatnonzero(is_left_out)
        by_epoch: list[np.ndarray] = []
        evaluations: list[callbacks.Evaluation] = []
        score = self._epoch_score

        class PredictEachEpoch(TrainerCallback):
            def on_epoch_end(self, _: Any, state: TrainerState, control: TrainerControl, **__: Any) -> None:
                by_epoch.append(_finite_logits(trainer, rows))
                evaluations.append((state.epoch, *score(scored, by_epoch[-1][: len(scored)])))
                if patience and callbacks.has_stalled(evaluations, state, patience):
                    control.should_training_stop = True

        trainer.add_callback(PredictEachEpoch())
        metrics = trainer.train().metrics
        say(f"  fold {fold + 1} of {count}  {counted(len(by_epoch), 'epoch')}  held-out loss {evaluations[-1][2]:.3f}")
        if args.should_save:
            with atomically(path) as partial, partial.open("wb") as file:
                np.save(file, by_epoch)
            results.write_results(path.parent, metrics)
        return np.stack(by_epoch)

    def set_callbacks(self, patience: int) -> None:
        args = self.arguments["args"]
        without_validation(args)
        callbacks.set_callbacks(args, trainings=0)  # The first fold's estimate has covered this training.
        args.extra_callbacks.append(callbacks.StopAfter(self.share_of_schedule))

    def is_scored(self, name: str) -> np.ndarray:
        """Leave out the rows that the starting model was trained on."""
        return column_values(self.splits[name], FOLD) != NO_FOLD

    def held_out_logits(self, trainer: Trainer) -> Logits:
        train = self.rows["train"]
        logits = dict(zip(self.splits, np.split(self.logits.copy(), [len(train)])))
        unscored = np.flatnonzero(~self.is_scored("train"))
        if len(unscored):  # The report ranks these too.
            logits["train"][unscored] = _finite_logits(trainer, [train[index] for index in unscored])
        return logits

    def results(self, trainer: Trainer, logits: Logits, before: float) -> dict[str, Any]:
        by_folds = {"chosen_on_validation": self.chooses_epoch, "still_improving": self.still_improving}
        return super().results(trainer, logits, before) | by_folds

    def train_and_test_rows(self) -> list[tuple[datasets.Dataset, datasets.Dataset]]:
        train = self.splits["train"]
        folds = column_values(train, FOLD)
        return [
            (train.select(np.flatnonzero(folds != fold)), train.select(np.flatnonzero(folds == fold)))
            for fold in np.unique(folds[folds != NO_FOLD])
        ]


def _finite_logits(trainer: Trainer, rows: list[dict]) -> np.ndarray:
    logits = predict_with_trainer(trainer, rows)
    if not np.isfinite(logits).all():
        raise callbacks.divergence_error(trainer.args, "the model's outputs are not finite")
    return logits


def _fold_trainer(arguments: dict[str, Any], kept: np.ndarray, build_trainer: BuildTrainer) -> Trainer:
    """Build a trainer for a copy of the model, and the training rows that have the indices `kept`."""
    rows = arguments["train_dataset"]
    model = copy.deepcopy(arguments["model"])
    trainer = build_trainer(arguments | {"model": model, "train_dataset": [rows[index] for index in kept]})
    add_extra_callbacks(trainer)  # a stock Trainer has none yet
    weighting = getattr(trainer, "weighting", None)
    if weighting and weighting.weights_from is not None:  # whose history lists all the rows, and not the fold's
        weights = fixed_weights(rows, model_of(trainer), replace(weighting, group_column=None))
        assert weights is not None
        trainer.train_dataset = [rows[index] | {_WEIGHT: weights[index]} for index in kept]
        trainer.weighting = replace(weighting, weights_from=None, weight_column=_WEIGHT)
    return trainer


def _best_epoch(scores: Sequence[float], num_rows: int) -> int:
    """Return the index of the last epoch whose score is the highest, or short of it by no more than chance.

    The highest of many scores on a few rows is partly luck. To take it would flatter the model, and would often end
    training before the schedule's low learning rates.
    """
    chance = 0.25 * abs(max(scores)) / np.sqrt(num_rows)  # 2% of the score at 150 rows
    return max(epoch for epoch, score in enumerate(scores) if score >= max(scores) - chance)
