"""Parses a job's command line, with defaults that follow the model that it names."""

from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any

import torch
from transformers import HfArgumentParser, TrainingArguments

COMMON_DEFAULTS = {
    "per_device_train_batch_size": 32,
    "per_device_eval_batch_size": 64,
    "eval_strategy": "epoch",
    "logging_strategy": "epoch",
    "save_strategy": "epoch",
    "save_total_limit": 1,
    "load_best_model_at_end": True,
    "metric_for_best_model": "accuracy",
    "hub_strategy": "end",
    "disable_tqdm": False,
}


def parse(
    parser: HfArgumentParser, argv: Sequence[str] | None, defaults: Callable[[Namespace], dict[str, Any]]
) -> Namespace:
    """Add the flags of `TrainingArguments`, and parse twice: the first time to choose the defaults."""
    parser._add_dataclass_arguments(TrainingArguments)  # noqa: SLF001 (it has no public way to add one later)
    parser.set_defaults(optim=None, lr_scheduler_type=None, dataloader_pin_memory=torch.cuda.is_available())
    given = parser.parse_args(argv)
    parser.set_defaults(**COMMON_DEFAULTS | defaults(given))
    flags = parser.parse_args(argv)
    if flags.slanted_triangular:
        flags.lr_scheduler_type = given.lr_scheduler_type
    # The best model can be loaded only if each evaluation has a checkpoint.
    if "no" in (flags.save_strategy, flags.eval_strategy):
        flags.load_best_model_at_end = False
    elif "steps" in (flags.save_strategy, flags.eval_strategy) and flags.load_best_model_at_end:
        flags.save_strategy = flags.eval_strategy = "steps"
        flags.save_steps = flags.eval_steps = flags.eval_steps or flags.save_steps
    return flags


def training_arguments(flags: Namespace) -> TrainingArguments:
    chosen = {field.name: getattr(flags, field.name) for field in fields(TrainingArguments) if field.init}
    return TrainingArguments(**{name: value for name, value in chosen.items() if value is not None})
