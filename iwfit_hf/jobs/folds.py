"""Cross-validation: a model for each fold predicts the rows that it was not trained on."""

import copy
import gc
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from transformers import IntervalStrategy, Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import SaveStrategy, unwrap_peft_model

from ..evaluation.epochs import epoch_score
from ..evaluation.groups import SMOOTHED_METRIC, WORST_GROUP_METRIC, worst_group_metrics
from ..evaluation.passes import predict_with_trainer
from ..evaluation.problems import Problem
from ..evaluation.scores import TITLES, Predictions, format_metric
from ..utils.files import atomically
from ..utils.messages import say
from ..utils.workarounds import add_extra_callbacks
from ..weighting.fixed import fixed_weights
from ..weighting.groups import subgroup_ids
from . import callbacks
from .arguments import stage_arguments
from .folder import is_finished
from .results import write_results

BuildTrainer = Callable[[dict[str, Any]], Trainer]
LOGITS_FILE = "logits.npy"  # a finished fold's, with the shape (epochs, rows, outputs)
_WEIGHT = "iwfit:weight"


@dataclass(frozen=True)
class EpochJudge:
    """Ranks epochs by a job's `metric_for_best_model`."""

    problem: Problem
    metric: str
    groups: np.ndarray | None  # each row's, under --group_column

    def score(self, predictions: Predictions, rows: np.ndarray) -> tuple[float, float]:
        """Return the score of the chosen rows, the higher the better, and the negated loss that breaks a tie."""
        predictions = predictions[rows]
        if self.groups is None or self.metric not in (SMOOTHED_METRIC, WORST_GROUP_METRIC):
            return epoch_score(self.problem, self.metric, predictions)
        correct = self.problem.decode_logits(predictions.logits) == predictions.labels
        worst = worst_group_metrics(subgroup_ids(self.groups[rows], predictions.labels), correct)
        return worst[self.metric], epoch_score(self.problem, "loss", predictions)[1]


class _PredictEachEpoch(TrainerCallback):
    """Keeps the logits of a fold's rows after each epoch, and stops training when they have stopped improving."""

    def __init__(self, trainer: Trainer, rows: list[dict], score: Callable, patience: int) -> None:
        self.trainer = trainer
        self.rows = rows
        self.score = score
        self.patience = patience
        self.logits: list[np.ndarray] = []
        self.evaluations: list[callbacks.Evaluation] = []

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.logits.append(predict_with_trainer(self.trainer, self.rows))
        score, negated_loss = self.score(self.logits[-1])
        self.evaluations.append((state.epoch, score, -negated_loss))
        if self.patience and callbacks.has_stalled(self.evaluations, state, self.patience):
            control.should_training_stop = True


@dataclass(frozen=True)
class OutOfFold:
    """What cross-validation has found."""

    logits: np.ndarray  # at the best epoch. They are 0 for a row of no fold
    share_of_schedule: float  # at which that epoch ends
    was_chosen: bool  # rather than being the last
    still_improving: bool


@dataclass(frozen=True)
class CrossValidation:
    """Trains a copy of the model for each fold.

    Attributes:
        arguments: `Trainer`'s keyword arguments for training on all rows.
        build_trainer: Makes a trainer from such arguments.
        rows: The training rows, followed by any others that are to be predicted.
        folds: The fold that leaves each of `rows` out, or -1 if none does.
        judge: Chooses the best epoch, by the training rows.
        patience: The job's `early_stopping_patience`.
    """

    arguments: dict[str, Any]
    build_trainer: BuildTrainer
    rows: list[dict]
    folds: np.ndarray
    judge: EpochJudge
    patience: int

    @property
    def _is_training_row(self) -> np.ndarray:
        return np.arange(len(self.rows)) < len(self.arguments["train_dataset"])

    def run(self) -> OutOfFold:
        args = self.arguments["args"]
        chooses_epoch = args.load_best_model_at_end and args.max_steps <= 0
        by_fold = []
        for fold in range(self.folds.max() + 1):
            by_fold.append(self._fold_logits(fold, chooses_epoch))
            gc.collect()  # The fold's model and optimizer are in reference cycles with their trainer.
        epochs = max(map(len, by_fold))
        scored = np.flatnonzero(self._is_training_row & (self.folds >= 0))
        pooled = Predictions.of(self.rows, np.zeros((len(self.rows), by_fold[0].shape[2]), np.float32))

        def at(epoch: int) -> Predictions:
            for fold, logits in enumerate(by_fold):  # a fold that stopped early stays at its last epoch
                pooled.logits[self.folds == fold] = logits[min(epoch, len(logits) - 1)]
            return pooled

        scores = [self.judge.score(at(epoch), scored) for epoch in range(epochs)]
        best = _best_epoch([score for score, _ in scores], len(scored)) if chooses_epoch else epochs - 1
        return OutOfFold(
            logits=at(best).logits,
            share_of_schedule=min((best + 1) / args.num_train_epochs, 1.0) if chooses_epoch else 1.0,
            was_chosen=chooses_epoch,
            still_improving=scores[-1][1] == max(negated_loss for _, negated_loss in scores),
        )

    def _fold_logits(self, fold: int, chooses_epoch: bool) -> np.ndarray:
        """Train the fold's model, unless an interrupted job has, and return its rows' logits after each epoch."""
        count = self.folds.max() + 1
        args = stage_arguments(
            self.arguments["args"],
            f"fold-{fold + 1}",
            max_steps=self.arguments["args"].max_steps,
            save_strategy=SaveStrategy.NO,
            logging_strategy=IntervalStrategy.NO,
        )
        without_validation(args)
        path = Path(args.output_dir, LOGITS_FILE)
        if is_finished(args.output_dir):
            return np.load(path)

        # The folds that are left, and the final training, which has more rows.
        trainings = count - fold + count / (count - 1)
        estimate = callbacks.TimeEstimate(self.patience > 0, trainings) if fold == 0 else None
        args.extra_callbacks = callbacks.stage_callbacks(args, estimate)
        trainer = self._fold_trainer(fold, args)
        left_out = np.flatnonzero(self.folds == fold)
        rows = [self.rows[index] for index in left_out]
        is_scored = np.flatnonzero(self._is_training_row[left_out])
        judge = replace(
            self.judge, groups=None if self.judge.groups is None else self.judge.groups[left_out[is_scored]]
        )
        predictions = Predictions.of(rows, np.zeros(len(rows)))

        def score(logits: np.ndarray) -> tuple[float, float]:
            return judge.score(replace(predictions, logits=logits), is_scored)

        recorder = _PredictEachEpoch(trainer, rows, score, self.patience if chooses_epoch else 0)
        trainer.add_callback(recorder)
        metrics = trainer.train().metrics
        logits = np.stack(recorder.logits)
        if not np.isfinite(logits).all():
            raise callbacks.divergence_error(args, f"the outputs of fold {fold + 1} are not finite")
        problem = self.judge.problem
        main = problem.main_score(predictions.labels[is_scored], logits[-1][is_scored])
        say(
            f"  fold {fold + 1} of {count}  {TITLES[problem.main_metric]} {format_metric(problem.main_metric, main)} "
            f"on its {len(is_scored):,} rows, after {len(logits)} epochs"
        )
        if args.should_save:
            with atomically(path) as partial, partial.open("wb") as file:
                np.save(file, logits)
            write_results(path.parent, metrics)
        return logits

    def _fold_trainer(self, fold: int, args: TrainingArguments) -> Trainer:
        all_rows = self.arguments["train_dataset"]
        kept = np.flatnonzero(self.folds[: len(all_rows)] != fold)
        model = copy.deepcopy(self.arguments["model"])
        changes = {"model": model, "args": args, "train_dataset": [all_rows[index] for index in kept]}
        trainer = self.build_trainer(self.arguments | changes)
        add_extra_callbacks(trainer)  # a stock Trainer has none yet
        weighting = getattr(trainer, "weighting", None)
        if weighting and weighting.weights_from is not None:  # whose history lists all the rows, and not the fold's
            weights = fixed_weights(all_rows, unwrap_peft_model(model), replace(weighting, group_column=None))
            assert weights is not None
            trainer.train_dataset = [all_rows[index] | {_WEIGHT: weights[index]} for index in kept]
            trainer.weighting = replace(weighting, weights_from=None, weight_column=_WEIGHT)
        return trainer


def _best_epoch(scores: list[float], num_rows: int) -> int:
    """Return the index of the last epoch whose score is the highest, or short of it by no more than chance.

    The highest of many scores on a few rows is partly luck. To take it would flatter the model, and would often end
    training before the schedule's low learning rates.
    """
    chance = 0.25 * abs(max(scores)) / np.sqrt(num_rows)  # 2% of the score at 150 rows
    return max(epoch for epoch, score in enumerate(scores) if score >= max(scores) - chance)


def without_validation(args: TrainingArguments) -> None:
    """Change the arguments for a run that has no validation rows."""
    args.eval_strategy = IntervalStrategy.NO
    args.eval_on_start = False
    args.load_best_model_at_end = False
    args.metric_for_best_model = None
    if args.save_strategy == SaveStrategy.BEST:
        args.save_strategy = SaveStrategy.EPOCH
