"""Cross-validation: a model for each fold predicts the rows that it was not trained on."""

import copy
import gc
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain, compress
from pathlib import Path
from typing import Any

import numpy as np
from transformers import IntervalStrategy, Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import SaveStrategy, unwrap_peft_model

from ..utils.files import atomically
from ..utils.messages import counted, say
from ..utils.workarounds import add_extra_callbacks
from ..weighting.fixed import fixed_weights
from . import callbacks
from .arguments import stage_arguments
from .folder import is_finished
from .results import write_results
from .scoring import OutOfFold, Scoring, finite_logits

BuildTrainer = Callable[[dict[str, Any]], Trainer]
LOGITS_FILE = "logits.npy"  # a finished fold's, with the shape (epochs, rows, outputs)
_WEIGHT = "iwfit:weight"


def cross_validate(
    scoring: Scoring, arguments: dict[str, Any], build_trainer: BuildTrainer, patience: int
) -> OutOfFold:
    """Train a copy of the model for each fold, and choose the epoch. `arguments` are `Trainer`'s, for all rows."""
    args = arguments["args"]
    chooses_epoch = args.load_best_model_at_end and args.max_steps <= 0
    folds = scoring.folds
    by_fold = []
    for fold in range(scoring.target.folds):
        by_fold.append(_fold_logits(fold, scoring, arguments, build_trainer, patience if chooses_epoch else 0))
        gc.collect()  # The fold's model and optimizer are in reference cycles with their trainer.

    def pooled(epoch: int) -> np.ndarray:
        logits = np.zeros((len(folds), by_fold[0].shape[2]), np.float32)
        for fold, by_epoch in enumerate(by_fold):  # a fold that stopped early stays at its last epoch
            logits[folds == fold] = by_epoch[min(epoch, len(by_epoch) - 1)]
        return logits

    rows = np.flatnonzero(scoring.is_scored("train"))
    epochs = range(max(map(len, by_fold)))
    scores, losses = zip(*(scoring.epoch_score(args, rows, pooled(epoch)[rows]) for epoch in epochs))
    best = _best_epoch(scores, len(rows)) if chooses_epoch else epochs[-1]
    return OutOfFold(
        logits=pooled(best),
        share_of_schedule=min((best + 1) / args.num_train_epochs, 1.0) if chooses_epoch else 1.0,
        was_chosen=chooses_epoch,
        still_improving=losses[-1] == min(losses),
    )


def _fold_logits(
    fold: int, scoring: Scoring, arguments: dict[str, Any], build_trainer: BuildTrainer, patience: int
) -> np.ndarray:
    """Train the fold's model, unless an interrupted job has, and return its rows' logits after each epoch."""
    job_args = arguments["args"]
    quiet = {"save_strategy": SaveStrategy.NO, "logging_strategy": IntervalStrategy.NO}
    args = stage_arguments(job_args, f"fold-{fold + 1}", max_steps=job_args.max_steps, **quiet)
    without_validation(args)
    path = Path(args.output_dir, LOGITS_FILE)
    if is_finished(args.output_dir):
        return np.load(path)

    count = scoring.target.folds
    estimate = callbacks.TimeEstimate(patience > 0, trainings=count + count / (count - 1))  # the last has more rows
    args.extra_callbacks = callbacks.stage_callbacks(args, estimate if fold == 0 else None)
    is_left_out = scoring.folds[: len(arguments["train_dataset"])] == fold
    trainer = _fold_trainer(arguments | {"args": args}, np.flatnonzero(~is_left_out), build_trainer)
    rows = list(compress(chain(*scoring.rows.values()), scoring.folds == fold))  # any uncorrected ones come last
    scored = np.flatnonzero(is_left_out)
    by_epoch: list[np.ndarray] = []
    evaluations: list[callbacks.Evaluation] = []

    class PredictEachEpoch(TrainerCallback):
        def on_epoch_end(self, _: TrainingArguments, state: TrainerState, control: TrainerControl, **__: Any) -> None:
            by_epoch.append(finite_logits(trainer, rows))
            evaluations.append((state.epoch, *scoring.epoch_score(job_args, scored, by_epoch[-1][: len(scored)])))
            if patience and callbacks.has_stalled(evaluations, state, patience):
                control.should_training_stop = True

    trainer.add_callback(PredictEachEpoch())
    metrics = trainer.train().metrics
    say(f"  fold {fold + 1} of {count}  {counted(len(by_epoch), 'epoch')}  held-out loss {evaluations[-1][2]:.3f}")
    if args.should_save:
        with atomically(path) as partial, partial.open("wb") as file:
            np.save(file, by_epoch)
        write_results(path.parent, metrics)
    return np.stack(by_epoch)


def _fold_trainer(arguments: dict[str, Any], kept: np.ndarray, build_trainer: BuildTrainer) -> Trainer:
    """Build a trainer for a copy of the model, and the training rows that have the indices `kept`."""
    rows = arguments["train_dataset"]
    model = copy.deepcopy(arguments["model"])
    trainer = build_trainer(arguments | {"model": model, "train_dataset": [rows[index] for index in kept]})
    add_extra_callbacks(trainer)  # a stock Trainer has none yet
    weighting = getattr(trainer, "weighting", None)
    if weighting and weighting.weights_from is not None:  # whose history lists all the rows, and not the fold's
        weights = fixed_weights(rows, unwrap_peft_model(model), replace(weighting, group_column=None))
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


def without_validation(args: TrainingArguments) -> None:
    """Change the arguments for a run that has no validation rows."""
    args.eval_strategy = IntervalStrategy.NO
    args.eval_on_start = False
    args.load_best_model_at_end = False
    args.metric_for_best_model = None
    if args.save_strategy == SaveStrategy.BEST:
        args.save_strategy = SaveStrategy.EPOCH
