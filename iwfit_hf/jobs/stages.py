"""What the stages of all jobs share. A stage is one training run, such as pre-training or fine-tuning."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import EvalPrediction, Trainer, TrainingArguments, set_seed

from ..data.labels import REGRESSION
from ..data.repeats import column_values
from ..evaluation.passes import concatenate_batches
from ..evaluation.problems import Problem, problem_for
from ..trainer import InstanceWeightedTrainer
from ..utils.files import follow_umask, weight_files
from ..utils.workarounds import forget_deepspeed_plugin, unprepare
from .arguments import require_a_batch, require_known_metric
from .backbones import Backbone
from .callbacks import add_callbacks
from .encoding import Labelled, PaddingCollator, encode, only_logits
from .heads import match_classes, match_scores
from .results import read_results, write_results
from .target import Target


@dataclass(frozen=True)
class ComputeMetrics:
    """A job's `compute_metrics`. It also takes lists of batches, as under `eval_do_concat_batches=False`."""

    problem: Problem

    def __call__(self, output: EvalPrediction) -> dict[str, float]:
        from ..evaluation.metrics import ProblemMetric

        output = concatenate_batches(output)
        true = self.problem.decode_labels(output.label_ids)
        predicted = self.problem.decode_logits(output.predictions)
        return ProblemMetric(self.problem, true).compute(predictions=predicted, references=true)


def classifier_arguments(start: Backbone, data: Labelled, args: TrainingArguments, title: str) -> dict[str, Any]:
    """Give the model the data's classes, and return `Trainer`'s arguments. Messages call the data by `title`."""
    require_a_batch(args, len(data.splits["train"]))
    if data.problem == REGRESSION:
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
        "data_collator": PaddingCollator.for_model(start.model, start.tokenizer),
        "compute_metrics": ComputeMetrics(problem_for(start.model.config)),
        "preprocess_logits_for_metrics": only_logits,
        "optimizer_cls_and_kwargs": (torch.optim.Adam, adam | {"fused": True}) if start.uses_adam else None,
    }


def fine_tuning_arguments(
    start: Backbone, target: Target, args: TrainingArguments
) -> tuple[dict[str, Any], list[dict]]:
    """Return `Trainer`'s arguments for the last stage, and the encoded test rows."""
    set_seed(args.seed)
    start.model.config.iwfit_columns = target.columns  # for `iwfit predict`
    return classifier_arguments(start, target, args, "Target"), encode(target, "test", start.model, start.tokenizer)


def add_classifier_callbacks(trainer: Trainer, sigterm: bool = False, patience: int = 0) -> None:
    """Add a job's callbacks to a classifier's trainer, and check its `metric_for_best_model`."""
    has_job_metrics = isinstance(trainer.compute_metrics, ComputeMetrics)  # a user's script may have replaced them
    if has_job_metrics:
        by_group = hasattr(trainer, "weighting") and bool(trainer.weighting.group_column)
        require_known_metric(trainer.args.metric_for_best_model, trainer.compute_metrics.problem.name, by_group)
    add_callbacks(trainer, has_job_metrics, sigterm, patience)


def _delete_checkpoints(args: TrainingArguments) -> None:
    if args.should_save:
        for checkpoint in Path(args.output_dir).glob("checkpoint-*"):
            shutil.rmtree(checkpoint)


def save_stage(trainer: Trainer, metrics: dict[str, Any]) -> None:
    """Save a finished stage as a model folder that a later run can start from."""
    trainer.save_model()
    _delete_checkpoints(trainer.args)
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
    _delete_checkpoints(arguments["args"])
    trainer = InstanceWeightedTrainer(**arguments, **configs)
    add_classifier_callbacks(trainer)
    save_stage(trainer, trainer.train().metrics)


def stage_results(args: TrainingArguments, prefix: str) -> dict[str, Any]:
    """Read a finished stage's results, with their names prefixed. Only the main process gets any."""
    results = read_results(Path(args.output_dir)) if args.should_save else {}
    return {f"{prefix}_{name}": value for name, value in results.items()}
