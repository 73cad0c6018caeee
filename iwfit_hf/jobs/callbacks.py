"""The callbacks that a job adds to each trainer: its console output, and its reasons to stop."""

import logging
import signal
import sys
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from accelerate.utils import reduce, wait_for_everyone
from tqdm.auto import tqdm
from transformers import ProgressCallback, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import unwrap_peft_model
from transformers.utils import is_in_notebook

from ..evaluation.problems import SMOOTHED_METRIC, WORST_GROUP_METRIC, problem_for
from ..evaluation.scores import TITLES, format_metric
from ..utils.messages import InputError, duration, say
from ..utils.workarounds import ExtraCallbacks, steps_per_epoch

LOSS_TOLERANCE = 0.01  # a smaller relative fall of the validation loss is no improvement
MIN_STEPS = 50  # without improvement. The epochs of a tiny data set are too short to show a stall
_TITLES = TITLES | {WORST_GROUP_METRIC: "worst group's accuracy", SMOOTHED_METRIC: "smoothed"}
Evaluation = tuple[float, float, float]  # its epoch, its score (the higher the better) and its loss


def epochs_without_improvement(evaluations: Sequence[Evaluation]) -> float:
    """Count the epochs since an evaluation last improved the score, or clearly lowered the loss.

    The loss counts too because accuracy on a small validation set can stand still while the model learns.
    """
    best_score = -np.inf
    best_loss = np.inf
    improved_at = epoch = 0.0
    for epoch, score, loss in evaluations:
        if score > best_score:
            best_score = score
            improved_at = epoch
        if loss < best_loss * (1 - LOSS_TOLERANCE):
            best_loss = loss
            improved_at = epoch
    return epoch - improved_at


def has_stalled(evaluations: Sequence[Evaluation], state: TrainerState, patience: int) -> bool:
    epochs = epochs_without_improvement(evaluations)
    steps = epochs * state.max_steps / state.num_train_epochs
    return epochs >= patience and steps >= MIN_STEPS and state.global_step < state.max_steps


def _stop(control: TrainerControl) -> None:
    control.should_training_stop = True
    # Trainer would train on from a checkpoint of this step. From the one before, it stops here again.
    control.should_save = False


class StopWhenValidationStalls(TrainerCallback):
    """Like `EarlyStoppingCallback`, but it reads the log, so that a resumed run stops where an unbroken one would."""

    def __init__(self, patience: int) -> None:
        self.patience = patience

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        metric = "eval_" + args.metric_for_best_model.removeprefix("eval_")
        sign = 1 if args.greater_is_better else -1
        evaluations = [
            (entry.get("epoch", 0.0), sign * entry[metric], entry["eval_loss"])
            for entry in state.log_history
            if "eval_loss" in entry
        ]
        if has_stalled(evaluations, state, self.patience):
            since = state.epoch - epochs_without_improvement(evaluations)
            say(f"  Validation has not improved since epoch {since:.3g}, so training stops.")
            _stop(control)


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


class StopAfter(TrainerCallback):
    """Ends training after a share of its steps. Unlike a lower number of epochs, that leaves the schedule as it is."""

    def __init__(self, share: float) -> None:
        self.share = share

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if round(self.share * state.max_steps) <= state.global_step < state.max_steps:
            _stop(control)

    on_epoch_end = on_step_end


def _progress_bar(args: TrainingArguments, total: int, unit: str, initial: int = 0) -> tqdm:
    disable = False if is_in_notebook() else None  # with None, only a terminal shows it
    if args.disable_tqdm or args.process_index > 0:
        disable = True
    return tqdm(total=total, initial=initial, unit=unit, leave=False, dynamic_ncols=True, disable=disable)


class Console(ProgressCallback):
    """Shows one progress bar at a time, and prints a line for each epoch."""

    training_bar: tqdm | None = None
    prediction_bar: tqdm | None = None
    training_loss: float | None = None

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any) -> None:
        self.training_bar = _progress_bar(args, state.max_steps, "step", state.global_step)

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if self.training_bar is not None:
            self.training_bar.update()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        if self.training_bar is not None:
            self.training_bar.close()
            self.training_bar = None

    def on_prediction_step(self, args: TrainingArguments, *_: Any, **kwargs: Any) -> None:
        if self.training_bar is None:
            if self.prediction_bar is None:
                self.prediction_bar = _progress_bar(args, len(kwargs["eval_dataloader"]), "batch")
            self.prediction_bar.update()

    def on_predict(self, *_: Any, **__: Any) -> None:
        if self.prediction_bar is not None:
            self.prediction_bar.close()
            self.prediction_bar = None

    on_evaluate = on_predict

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        logs = kwargs["logs"]
        if "loss" in logs:
            self.training_loss = logs.get("plain_loss", logs["loss"])
        line = f"  epoch {round(state.epoch or 0, 2):g}"
        if self.training_loss is not None:
            line += f"  training loss {self.training_loss:.3f}"
        shown = ["accuracy", "rmse", WORST_GROUP_METRIC, str(args.metric_for_best_model).removeprefix("eval_")]
        metrics = [
            f"{_TITLES[name]} {format_metric(name, logs[f'eval_{name}'])}"
            for name in dict.fromkeys(shown)
            if name in _TITLES and f"eval_{name}" in logs
        ]
        if metrics:
            line += f"  validation loss {logs.get('eval_loss', torch.nan):.3f}, {', '.join(metrics)}"
        awaits_evaluation = control.should_evaluate and not metrics
        if state.is_world_process_zero and (metrics or "loss" in logs) and not awaits_evaluation:
            with tqdm.external_write_mode():
                say(line)


class TimeEstimate(TrainerCallback):
    """Prints how long training will take, once a few steps have been timed. The first step is slow, and left out.

    `trainings` is the number of runs of this length that the job has still to do.
    """

    TIMED_STEPS = 5

    def __init__(self, may_stop_early: bool, trainings: float) -> None:
        self.trainings = trainings
        self.may_stop_early = may_stop_early
        self.step_ends: list[float] = []

    def on_step_end(self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any) -> None:
        if len(self.step_ends) > self.TIMED_STEPS:
            return
        self.step_ends.append(time.monotonic())
        if len(self.step_ends) > self.TIMED_STEPS:
            step_seconds = (self.step_ends[-1] - self.step_ends[0]) / self.TIMED_STEPS
            rest = duration(step_seconds * (self.trainings * state.max_steps - state.global_step))
            epoch = duration(step_seconds * state.max_steps / state.num_train_epochs)
            total = f"about {rest}"
            if self.may_stop_early:
                total = f"at most {rest}. It stops when validation stops improving"
            with tqdm.external_write_mode():
                say(f"  An epoch takes about {epoch}, and training will take {total}.")


def divergence_error(args: TrainingArguments, symptom: str) -> InputError:
    remedy = f"Try a lower learning rate than {args.learning_rate:g}, or --max_grad_norm 1"
    if args.fp16:
        remedy += ", or --bf16 in place of --fp16"
    return InputError(f"Training diverged: {symptom}. {remedy}, in another --output_dir.")


class StopIfDiverged(TrainerCallback):
    """Raises if training diverges. It checks the parameters, since Trainer does not log a loss that is not finite."""

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kw: Any) -> None:
        if state.global_step % 100 == 0 or control.should_save or control.should_evaluate:
            self.on_epoch_end(args, state, **kw)

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, *_: Any, **kwargs: Any) -> None:
        if not torch.stack([parameter.isfinite().all() for parameter in kwargs["model"].parameters()]).all():
            raise divergence_error(args, f"by step {state.global_step}, some parameters are not finite")

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, *_: Any, metrics: dict, **kw: Any) -> None:
        loss = metrics.get("eval_loss", 0)
        if not loss < problem_for(unwrap_peft_model(kw["model"]).config).max_loss:
            raise divergence_error(args, f"at step {state.global_step}, the validation loss is {loss:.3g}")


class DisableInValidation(TrainerCallback):
    """Turns one of the arguments off during training. The training loader is built by then, so it keeps it."""

    name: str

    def on_train_begin(self, args: TrainingArguments, *_: Any, **__: Any) -> None:
        self.original = getattr(args, self.name)
        setattr(args, self.name, False)

    def on_train_end(self, args: TrainingArguments, *_: Any, **__: Any) -> None:
        setattr(args, self.name, self.original)


class ValidateAllRows(DisableInValidation):
    name = "dataloader_drop_last"


class KeepBatchesApart(DisableInValidation):
    name = "eval_do_concat_batches"  # which takes quadratic time


class SaveOnSigterm(TrainerCallback):
    """On SIGTERM, saves a checkpoint after the step in progress, and exits.

    Trainer's `enable_jit_checkpoint` may save within a step, lets a part of an epoch compete for the best model, and
    returns as if training had finished.
    """

    def __init__(self) -> None:
        self.received_signal = False  # in this process
        self.is_stopping = False  # in all processes

    def on_train_begin(self, args: TrainingArguments, *_: Any, **kwargs: Any) -> None:
        self.epoch_length = steps_per_epoch(args, kwargs["train_dataloader"])
        self.previous_handler = signal.signal(signal.SIGTERM, lambda *_: setattr(self, "received_signal", True))

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if state.global_step % self.epoch_length and not control.should_training_stop:  # else evaluation comes first
            self.on_epoch_end(args, state, control)

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.is_stopping = bool(reduce(torch.tensor(float(self.received_signal), device=args.device)))
        control.should_save |= self.is_stopping

    def on_save(self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any) -> None:
        if self.is_stopping:
            wait_for_everyone()
            self.on_train_end(args, state)

    def on_train_end(self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any) -> None:
        signal.signal(signal.SIGTERM, self.previous_handler)
        if self.is_stopping or self.received_signal:
            print(f"Stopped at step {state.global_step}. To go on, add --resume_from_checkpoint true", file=sys.stderr)
            raise SystemExit(128 + signal.SIGTERM)


def set_callbacks(args: TrainingArguments, patience: int = 0, trainings: float = 1) -> None:
    """Give a job's callbacks to any trainer that is built with `args`. That leaves `callbacks=` to a user's script.

    The time is estimated for that number of `trainings`, unless it is 0.
    """
    callbacks = [StopIfDiverged(), ValidateAllRows(), LowerLossBreaksTies()]
    if args.get_process_log_level() > logging.INFO:  # else Trainer's own log is shown
        callbacks += [Console(), TimeEstimate(patience > 0, trainings)] if trainings else [Console()]
    if patience and args.metric_for_best_model:
        callbacks.append(StopWhenValidationStalls(patience))
    args.extra_callbacks = ExtraCallbacks(callbacks)
