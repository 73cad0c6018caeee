"""The callbacks that a job gives each trainer: its console, and its reasons to stop."""

import logging
import signal
import sys
from typing import Any

import torch
from tqdm.auto import tqdm
from transformers import PrinterCallback, ProgressCallback, Trainer, TrainerCallback

from ..epochs import steps_per_epoch

_MOST_LOSS = 700  # e to the power of a larger one is no float, and no model that learns comes near it
_SHOWN = {"eval_accuracy": "accuracy {:.1%}", "eval_micro_f1": "micro F1 {:.3f}", "eval_rmse": "RMSE {:.4g}"}


class Console(TrainerCallback):
    """One bar at a time, on a terminal only, and a line for each epoch."""

    training: Any = None
    scoring: Any = None
    loss = ""

    def _bar(self, args: Any, total: int, done: int, unit: str) -> tqdm:
        hidden = args.disable_tqdm or args.process_index > 0 or None
        return tqdm(total=total, initial=done, unit=unit, leave=False, dynamic_ncols=True, disable=hidden)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.training = self._bar(args, state.max_steps, state.global_step, "step")

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.training.update()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self.training = self.training.close()

    def on_prediction_step(self, args: Any, *_: Any, **kw: Any) -> None:
        if self.training is None:
            self.scoring = (
                self._bar(args, len(kw["eval_dataloader"]), 0, "batch") if self.scoring is None else self.scoring
            )
            self.scoring.update()

    def on_predict(self, *_: Any, **__: Any) -> None:
        self.scoring = None if self.scoring is None else self.scoring.close()

    on_evaluate = on_predict

    def on_log(self, args: Any, state: Any, control: Any, logs: dict, **_: Any) -> None:
        if "loss" in logs:
            self.loss = f"  loss {logs.get('plain_loss', logs['loss']):.3f}"
        score = "".join(f"  validation {form.format(logs[name])}" for name, form in _SHOWN.items() if name in logs)
        if state.is_world_process_zero and (score or ("loss" in logs and not control.should_evaluate)):
            tqdm.write(f"  epoch {round(state.epoch or 0, 2):g}{self.loss}{score}")
            sys.stdout.flush()


def diverged(args: Any, what: str) -> ValueError:
    return ValueError(
        f"Training diverged: {what}. Try a lower learning rate than {args.learning_rate:g}, or --max_grad_norm 1"
        f"{', or --bf16 in place of --fp16' * args.fp16}, in another --output_dir."
    )


class StopIfDiverged(TrainerCallback):
    """Goes by the parameters, since Trainer leaves losses that are not finite out of its log."""

    def on_step_end(self, args: Any, state: Any, control: Any, **kw: Any) -> None:
        if state.global_step % 100 == 0 or control.should_save or control.should_evaluate:
            self.on_epoch_end(args, state, control, **kw)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kw: Any) -> None:
        if not torch.stack([part.isfinite().all() for part in kw["model"].parameters()]).all():
            raise diverged(args, f"by step {state.global_step}, some parameters are not finite")

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: dict, **_: Any) -> None:
        if not metrics.get("eval_loss", 0) < _MOST_LOSS:
            raise diverged(args, f"at step {state.global_step}, the validation loss is {metrics['eval_loss']:.3g}")


class WholeValidation(TrainerCallback):
    """Once the training loader is built, these two arguments act on validation alone."""

    def __init__(self, args: Any, takes_batches: bool) -> None:
        names = ["dataloader_drop_last", *["eval_do_concat_batches"] * takes_batches]  # which takes quadratic time
        self.before = {name: getattr(args, name) for name in names}

    def on_train_begin(self, args: Any, *_: Any, **__: Any) -> None:
        vars(args).update(dict.fromkeys(self.before, False))

    def on_train_end(self, args: Any, *_: Any, **__: Any) -> None:
        vars(args).update(self.before)


class SaveOnSigterm(TrainerCallback):
    """Save after the step in progress, and exit.

    Trainer's own may save within a step, lets a part of an epoch compete for the best, and returns as if done.
    """

    def __init__(self, accelerator: Any) -> None:
        self.accelerator, self.asked, self.saving = accelerator, False, False

    def on_train_begin(self, args: Any, *_: Any, **kw: Any) -> None:
        self.epoch_length = steps_per_epoch(args, kw["train_dataloader"])
        self.before = signal.signal(signal.SIGTERM, lambda *_: setattr(self, "asked", True))

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step % self.epoch_length and not control.should_training_stop:  # else evaluation comes first
            self.on_epoch_end(args, state, control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.saving = bool(self.accelerator.reduce(torch.tensor(float(self.asked), device=args.device)))
        control.should_save |= self.saving

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.saving:
            self.accelerator.wait_for_everyone()
            self.on_train_end(args, state, control)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        signal.signal(signal.SIGTERM, self.before)
        if self.saving or self.asked:
            print(
                f"Stopped at step {state.global_step}. To go on, add --resume_from_checkpoint true.", file=sys.stderr
            )
            raise SystemExit(128 + signal.SIGTERM)


def watch(trainer: Trainer, metrics_take_batches: bool = False, sigterm: bool = False) -> None:
    """A second call changes nothing."""
    present = {type(callback): callback for callback in trainer.callback_handler.callbacks}
    if StopIfDiverged in present:
        return
    added = [StopIfDiverged(), WholeValidation(trainer.args, metrics_take_batches)]
    added += [SaveOnSigterm(trainer.accelerator)] * sigterm
    if trainer.args.get_process_log_level() > logging.INFO:
        for kind in present.keys() & {ProgressCallback, PrinterCallback}:
            trainer.remove_callback(present[kind])
        added.insert(0, Console())
    for callback in added:
        trainer.add_callback(callback)
