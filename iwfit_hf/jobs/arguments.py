"""A job's `TrainingArguments`. What could not work is refused here, before any stage trains."""

import copy
from contextlib import nullcontext, suppress
from json import JSONDecodeError
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainingArguments, get_scheduler, is_torch_xla_available
from transformers.integrations import get_reporting_integration_callbacks

from ..data.problems import SINGLE
from ..messages import listing
from ..step.refusals import check_schedule
from .scores import METRICS
from .settings import Settings, chosen

# The first two only say how scores are collected. A job answers SIGTERM itself: see watching.py.
_LEFT_TO_THE_JOB = {"batch_eval_metrics": False, "eval_use_gather_object": False, "enable_jit_checkpoint": False}
_AT_LEAST = {
    "per_device_train_batch_size": 1,
    "per_device_eval_batch_size": 1,
    "gradient_accumulation_steps": 1,
    "eval_accumulation_steps": 1,
    "num_train_epochs": 0,
    "learning_rate": 0,
    "weight_decay": 0,
    "label_smoothing_factor": 0,
    "dataloader_num_workers": 0,
}


def _rehearse(args: TrainingArguments) -> None:
    """Trainer builds these when a stage begins, which may be hours from now."""
    model, part = torch.nn.Linear(1, 1, device="meta"), "--report_to"
    try:
        for reporter in get_reporting_integration_callbacks(args.report_to):
            reporter()
        part = "--optim, or its --optim_args,"
        with suppress(ValueError) if args.optim_target_modules else nullcontext():  # only the real model has those
            Trainer.get_optimizer_cls_and_kwargs(args, model)
        part, optimizer = "--lr_scheduler_type, or its --lr_scheduler_kwargs,", torch.optim.SGD(model.parameters())
        get_scheduler(args.lr_scheduler_type, optimizer, 0, 100, args.lr_scheduler_kwargs)
    except Exception as error:  # each library has kinds of its own
        raise ValueError(f"{part} cannot be used as given: {str(error).strip()}") from error


def training_arguments(settings: Settings) -> TrainingArguments:
    given = chosen(TrainingArguments, settings.flags)
    for name, least in _AT_LEAST.items():
        if not least <= given.get(name, least) < float("inf"):
            raise ValueError(f"--{name} {given[name]} must be a number of at least {least}.")
    if given["prediction_loss_only"] or given.get("label_names", ["labels"]) != ["labels"]:
        raise ValueError(
            "A job scores its predictions by the labels. Leave out --prediction_loss_only and --label_names."
        )
    if given["label_smoothing_factor"] > 1:
        raise ValueError(f"--label_smoothing_factor {given['label_smoothing_factor']} must be at most 1.")
    if "tpu_metrics_debug" in given["debug"] and not is_torch_xla_available():
        raise ValueError("--debug tpu_metrics_debug needs a TPU. Leave it out.")
    try:
        args = TrainingArguments(**{"output_dir": "outputs/run-N"} | given | _LEFT_TO_THE_JOB)  # N is chosen later
    except (TypeError, JSONDecodeError) as error:
        raise ValueError(f"A flag that takes JSON has a syntax error or an unknown key: {error}") from error
    check_schedule(args, settings.finetuning)
    _rehearse(args)
    return args


def require_known_metric(name: str, problem: str = SINGLE) -> None:
    known = [one for one in METRICS[problem] if one not in ("rmse", "mae")]  # Trainer would take the highest as best
    if name.removeprefix("eval_") not in (*known, "loss"):
        raise ValueError(f"--metric_for_best_model {name} must be {listing(known)} or loss.")


def choose_metric(args: TrainingArguments, settings: Settings, problem: str) -> None:
    """Scores have no accuracy, and whole sets of labels are too seldom right to choose an epoch by."""
    if "metric_for_best_model" not in settings.given and problem != SINGLE:
        args.metric_for_best_model, args.greater_is_better = "loss", False


def require_a_batch(args: TrainingArguments, rows: int) -> None:
    if args.dataloader_drop_last and rows < args.train_batch_size * args.world_size:
        raise ValueError(
            f"--dataloader_drop_last leaves no batch of {rows} rows. Leave it out, or lower the batch size."
        )


def stage_arguments(args: TrainingArguments, name: str, **changes: Any) -> TrainingArguments:
    """For a stage before the last, which has a folder of its own."""
    own = {"output_dir": str(Path(args.output_dir, "_stages", name)), "push_to_hub": False, "report_to": []}
    args = copy.copy(args)
    vars(args).update(own | {"max_steps": -1} | changes)
    return args
