"""What the stages of all jobs share. A stage is one training run, such as pre-training or fine-tuning."""

import shutil
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainingArguments, set_seed

from ..data.repeats import column_values
from ..evaluation.epochs import ComputeMetrics
from ..evaluation.problems import problem_for
from ..trainer import InstanceWeightedTrainer
from ..utils.files import follow_umask, weight_files
from ..utils.workarounds import add_extra_callbacks, forget_deepspeed_plugin, unprepare
from .arguments import require_known_metric, require_trainable
from .backbones import Backbone
from .callbacks import KeepBatchesApart, set_callbacks
from .encoding import Labelled, PaddingCollator, encode, only_logits
from .heads import match_outputs
from .results import read_results, write_results
from .target import Target


def classifier_arguments(start: Backbone, data: Labelled, args: TrainingArguments, title: str) -> dict[str, Any]:
    """Give the model the data's classes, and return `Trainer`'s arguments. Messages call the data by `title`."""
    require_trainable(args, start.model, len(data.splits["train"]))
    match_outputs(start.model, start.trained, data.problem, column_values(data.splits["train"], "label"), title)
    rows = {name: encode(data, name, start.model, start.tokenizer) for name in data.splits if name != "test"}
    adam = {"lr": args.learning_rate, "betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
    return {
        "model": start.model,
        "args": args,
        "train_dataset": rows["train"],
        "eval_dataset": rows.get("validation"),
        "processing_class": start.tokenizer,
        "data_collator": PaddingCollator.for_model(start.model, start.tokenizer),
        "compute_metrics": ComputeMetrics(problem_for(start.model.config)),
        "preprocess_logits_for_metrics": only_logits,
        "optimizer_cls_and_kwargs": (torch.optim.Adam, adam | {"fused": True}) if start.uses_adam else None,
    }


def fine_tuning_arguments(start: Backbone, target: Target, args: TrainingArguments) -> dict[str, Any]:
    """Return `Trainer`'s arguments for the last stage."""
    set_seed(args.seed)
    start.model.config.iwfit_columns = target.columns  # for `iwfit predict`
    return classifier_arguments(start, target, args, "Target")


def ready_trainer(trainer: Trainer, by_group: bool = False) -> None:
    """Check a classifier's `metric_for_best_model` before it trains, and give a stock Trainer the job's callbacks."""
    add_extra_callbacks(trainer)
    metric = trainer.args.metric_for_best_model
    if metric and isinstance(trainer.compute_metrics, ComputeMetrics):  # which a user's script may have replaced
        require_known_metric(metric, trainer.compute_metrics.problem, by_group)
        trainer.add_callback(trainer.pop_callback(KeepBatchesApart) or KeepBatchesApart())


def delete_checkpoints(args: TrainingArguments) -> None:
    if args.should_save:
        for checkpoint in Path(args.output_dir).glob("checkpoint-*"):
            shutil.rmtree(checkpoint)


def save_stage(trainer: Trainer, metrics: dict[str, Any]) -> None:
    """Save a finished stage as a model folder that a later run can start from."""
    trainer.save_model()
    trainer.accelerator.wait_for_everyone()  # Another process may still be loading the best checkpoint.
    delete_checkpoints(trainer.args)
    if trainer.args.should_save:
        folder = Path(trainer.args.output_dir)
        follow_umask(weight_files(folder))
        write_results(folder, metrics)
    trainer.accelerator.wait_for_everyone()
    unprepare(trainer.model)
    if trainer.is_deepspeed_enabled:
        forget_deepspeed_plugin()


def train_stage(arguments: dict[str, Any], **configs: Any) -> None:
    """Train from the beginning, even if an interrupted attempt left checkpoints, and save the stage."""
    delete_checkpoints(arguments["args"])
    set_callbacks(arguments["args"])
    trainer = InstanceWeightedTrainer(**arguments, **configs)
    ready_trainer(trainer, by_group=bool(trainer.weighting.group_column))
    save_stage(trainer, trainer.train().metrics)


def stage_results(args: TrainingArguments, prefix: str) -> dict[str, Any]:
    """Read a finished stage's results, with their names prefixed. Only the main process gets any."""
    results = read_results(Path(args.output_dir)) if args.should_save else {}
    return {f"{prefix}_{name}": value for name, value in results.items()}
