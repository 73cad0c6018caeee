"""What the stages of all jobs share: a classifier's trainer, and the folder that an early stage leaves."""

import shutil
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainingArguments, set_seed

from ..data.problems import SCORES
from ..data.repeats import column_values
from ..files import follow_umask, weights_in
from ..swapping import unprepare
from ..trainer import InstanceWeightedTrainer
from .arguments import require_a_batch, require_known_metric
from .backbones import Backbone
from .encoding import Labelled, Padder, encode, only_logits
from .heads import Scale, match_classes, match_scores
from .results import read_results, write_results
from .scores import Metrics
from .target import Target
from .watching import watch


def classifier_arguments(start: Backbone, data: Labelled, args: TrainingArguments, title: str) -> dict[str, Any]:
    """Give the model the data's classes, and return `Trainer`'s arguments for training it."""
    require_a_batch(args, len(data.splits["train"]))
    if data.problem == SCORES:
        match_scores(start.model, start.labels, column_values(data.splits["train"], "label"), title)
    else:
        match_classes(start.model, start.labels, list(dict.fromkeys(data.labels)), title, data.problem)
    adam = {"lr": args.learning_rate, "betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
    return {
        "model": start.model,
        "args": args,
        "train_dataset": encode(data, "train", start.model, start.tokenizer),
        "eval_dataset": encode(data, "validation", start.model, start.tokenizer),
        "processing_class": start.tokenizer,
        "data_collator": Padder.of(start.model, start.tokenizer),
        "compute_metrics": Metrics(data.problem, Scale.of(start.model.config)),
        "preprocess_logits_for_metrics": only_logits,
        "optimizer_cls_and_kwargs": (torch.optim.Adam, adam | {"fused": True}) if start.plain_adam else None,
    }


def fine_tuning(start: Backbone, target: Target, args: TrainingArguments) -> tuple[dict[str, Any], list[dict]]:
    """The last stage's arguments for `Trainer`, and its test rows."""
    set_seed(args.seed)
    start.model.config.iwfit_columns = target.columns  # for `iwfit predict`
    return classifier_arguments(start, target, args, "Target"), encode(target, "test", start.model, start.tokenizer)


def watch_classifier(trainer: Trainer, sigterm: bool = False) -> None:
    if ours := isinstance(trainer.compute_metrics, Metrics):
        require_known_metric(trainer.args.metric_for_best_model, trainer.compute_metrics.problem)
    watch(trainer, ours, sigterm)


def _delete_checkpoints(args: TrainingArguments) -> None:
    for checkpoint in Path(args.output_dir).glob("checkpoint-*") if args.should_save else ():
        shutil.rmtree(checkpoint)


def save_stage(trainer: Trainer, metrics: dict[str, Any]) -> None:
    """Leave a model folder that a later run can start from."""
    trainer.save_model()
    _delete_checkpoints(trainer.args)
    if trainer.args.should_save:
        follow_umask(weights_in(folder := Path(trainer.args.output_dir)))
        write_results(folder, metrics)
    trainer.accelerator.wait_for_everyone()
    unprepare(trainer.model)


def train_stage(arguments: dict[str, Any], **configs: Any) -> None:
    """From its beginning, even if an interrupted attempt left checkpoints."""
    _delete_checkpoints(arguments["args"])
    watch_classifier(trainer := InstanceWeightedTrainer(**arguments, **configs))
    save_stage(trainer, trainer.train().metrics)


def stage_results(args: TrainingArguments, prefix: str) -> dict[str, Any]:
    found = read_results(Path(args.output_dir)) if args.should_save else {}
    return {f"{prefix}_{name}": value for name, value in found.items()}
