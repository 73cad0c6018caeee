"""A job's `TrainingArguments`. What could not work is refused here, before any stage trains."""

import copy
import re
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from json import JSONDecodeError
from pathlib import Path

import torch
from transformers import PreTrainedModel, Trainer, TrainingArguments, get_scheduler, is_torch_xla_available
from transformers.integrations import get_reporting_integration_callbacks
from transformers.trainer_utils import IntervalStrategy, SaveStrategy

from ..evaluation.problems import PROBLEMS, Problem
from ..step.setup import check_schedule
from ..utils.messages import InputError, listing
from ..utils.workarounds import is_sharded
from .settings import Settings

# The first two only say how scores are collected. A job answers SIGTERM itself: see callbacks.py.
_LEFT_TO_THE_JOB = {"batch_eval_metrics": False, "eval_use_gather_object": False, "enable_jit_checkpoint": False}
_MINIMUMS = {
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
_WITHOUT_EFFECT = re.compile(
    "batch_eval_metrics|eval_use_gather_object|eval_do_concat_batches|include_for_metrics|length_column_name|"
    "remove_unused_columns|average_tokens_across_devices"
)
# Flags that have no effect without another: a pattern of their names, and that flag, with any value that it needs.
_PREREQUISITES = {
    "source_.*|max_source_samples": "source",
    "general_.*": "general",
    "date_format": "date_column",
    "flip_to": "flip_labels",
    "adversarial_easing": "adversarial",
    "focal_gamma": "rule focal",
    "burn_in_epochs": "rule hard_mixing",
    "optim_(args|target_modules)": "optim",
    "lr_scheduler_kwargs": "lr_scheduler_type",
    "eval_steps": "eval_strategy steps",
    "save_steps": "save_strategy steps",
    "logging_steps": "logging_strategy steps",
    "hub_.*": "push_to_hub",
    "run_name|project|trackio_.*": "report_to",
    "gradient_checkpointing_kwargs": "gradient_checkpointing",
    "activation_checkpointing_kwargs": "activation_checkpointing",
    "liger_kernel_config": "use_liger_kernel",
    "fsdp_config": "fsdp",
}


def describe_idle_flags(settings: Settings) -> Iterator[str]:
    """Yield a line for each of the user's flags that has no effect beside the others."""
    for name in sorted(settings.given):
        if _WITHOUT_EFFECT.fullmatch(name):
            yield f"--{name} has no effect, since a job sees to that itself."
        for pattern, prerequisite in _PREREQUISITES.items():
            other, _, needed = prerequisite.partition(" ")
            value = settings.flags.get(other)
            is_met = value == needed if needed else value and value != "none"
            is_sample = other == "source" and settings.job.target is None  # which has a source
            if re.fullmatch(pattern, name) and not is_met and not is_sample:
                yield f"--{name} has no effect without --{prerequisite}."
    training = settings.training
    if "num_train_epochs" in settings.given and training["max_steps"] > 0:
        yield "--num_train_epochs has no effect beside --max_steps."
    if training["warmup_steps"] and training.get("lr_scheduler_type") in ("constant", "reduce_lr_on_plateau"):
        yield f"--warmup_steps has no effect under --lr_scheduler_type {training['lr_scheduler_type']}."
    if training["eval_strategy"] == "no":
        for name in sorted(settings.given & {"early_stopping_patience", "metric_for_best_model", "eval_delay"}):
            yield f"--{name} has no effect under --eval_strategy no."


def _refuse_contradictions(settings: Settings) -> None:
    """Refuse the flags that ask for what a job cannot do."""
    flags = settings.training
    if "do_train" in settings.given and not flags["do_train"]:
        raise InputError("A job always trains. For a trained model, use iwfit predict or iwfit evaluate.")
    if "do_eval" in settings.given and not flags["do_eval"]:
        raise InputError(
            "A job always scores its model. To skip validation after each epoch, pass --eval_strategy no."
        )
    if getattr(settings.job, "folds", None) and is_sharded(flags):
        raise InputError("--folds copies the model, which FSDP and DeepSpeed do not allow. Use DDP, or --folds 0.")
    if flags["do_predict"] and not settings.job.test_file:
        raise InputError("--do_predict needs a --test_file. To label any other file, run iwfit predict after the job.")
    if flags["prediction_loss_only"] or flags.get("label_names", ["labels"]) != ["labels"]:
        raise InputError(
            "A job scores its predictions by the labels. Leave out --prediction_loss_only and --label_names."
        )
    if flags["load_best_model_at_end"] and "no" in (flags["eval_strategy"], flags["save_strategy"]):
        raise InputError("--load_best_model_at_end needs an --eval_strategy and a --save_strategy other than no.")
    by_steps = flags["save_strategy"] == flags["eval_strategy"] == "steps"
    if flags["load_best_model_at_end"] and by_steps and flags["save_steps"] != flags["eval_steps"]:
        raise InputError(
            f"--save_steps {flags['save_steps']:g} differs from --eval_steps {flags['eval_steps']:g}, so the best "
            "model might not be saved. Pass only one of them, or --load_best_model_at_end false."
        )
    if "greater_is_better" in settings.given and "metric_for_best_model" not in settings.given:
        raise InputError("--greater_is_better needs a --metric_for_best_model. A job knows the direction of its own.")
    if flags["dataloader_persistent_workers"] and not flags["dataloader_num_workers"]:
        raise InputError("--dataloader_persistent_workers needs --dataloader_num_workers above 0.")


def _check_components(args: TrainingArguments) -> None:
    """Build the reporters, the optimizer and the scheduler now. Trainer does so only when a stage begins."""
    model = torch.nn.Linear(1, 1, device="meta")
    flags = "--report_to"
    try:
        for reporter in get_reporting_integration_callbacks(args.report_to):
            reporter()
        flags = "--optim, or its --optim_args,"
        with suppress(ValueError) if args.optim_target_modules else nullcontext():  # only the real model has those
            Trainer.get_optimizer_cls_and_kwargs(args, model)
        flags = "--lr_scheduler_type, or its --lr_scheduler_kwargs,"
        get_scheduler(args.lr_scheduler_type, torch.optim.SGD(model.parameters()), 0, 100, args.lr_scheduler_kwargs)
    except Exception as error:  # Each library raises its own kinds.
        raise InputError(f"{flags} cannot be used as given: {str(error).strip()}") from error


def training_arguments(settings: Settings) -> TrainingArguments:
    _refuse_contradictions(settings)
    flags = dict(settings.training)
    for name, minimum in _MINIMUMS.items():
        if not minimum <= flags.get(name, minimum) < float("inf"):
            raise InputError(f"--{name} {flags[name]} must be a number of at least {minimum}.")
    for name in ("seed", "data_seed"):
        if not 0 <= (flags.get(name) or 0) < 2**32:
            raise InputError(f"--{name} {flags[name]} must be from 0 to {2**32 - 1}.")
    if flags["label_smoothing_factor"] > 1:
        raise InputError(f"--label_smoothing_factor {flags['label_smoothing_factor']} must be at most 1.")
    if "tpu_metrics_debug" in flags["debug"] and not is_torch_xla_available():
        raise InputError("--debug tpu_metrics_debug needs a TPU. Leave it out.")
    try:
        args = TrainingArguments(**{"output_dir": "outputs/run-N"} | flags | _LEFT_TO_THE_JOB)  # N is chosen later
    except (TypeError, JSONDecodeError) as error:
        raise InputError(f"A flag that takes JSON has a syntax error or an unknown key: {error}") from error
    except (ValueError, ImportError) as error:  # transformers' own checks of the flags
        raise InputError(str(error)) from error
    check_schedule(args, settings.finetuning)
    _check_components(args)
    return args


def _epoch_metrics(problem: Problem | type[Problem], by_group: bool) -> list[str]:
    """Return the metrics that can choose a stage's best epoch, with the default first."""
    return [*(problem.group_metrics if by_group else []), *problem.epoch_metrics]


def is_job_metric(name: str) -> bool:
    """Whether some job computes that metric. Any other is a mistake, or comes from a script's `compute_metrics`."""
    return any(name.removeprefix("eval_") in _epoch_metrics(problem, by_group=True) for problem in PROBLEMS.values())


def require_known_metric(name: str, problem: Problem, by_group: bool = False) -> None:
    metrics = [metric for metric in _epoch_metrics(problem, by_group) if metric != "loss"]
    if name.removeprefix("eval_") not in (*metrics, "loss"):
        raise InputError(f"--metric_for_best_model {name} must be {listing(metrics)} or loss.")


def choose_metric(args: TrainingArguments, settings: Settings, problem: Problem, by_group: bool = False) -> None:
    """Set the metric that chooses a stage's best epoch. `by_group` says whether its validation rows have groups.

    A source may be of another problem type than the target, so a metric that does not suit the stage is replaced.
    """
    metrics = _epoch_metrics(problem, by_group)
    metric = settings.training["metric_for_best_model"].removeprefix("eval_")
    is_given = "metric_for_best_model" in settings.given
    is_for_rare_classes = metric != "accuracy" and not by_group  # a default that `Job` has chosen
    if not (is_given or is_for_rare_classes) or (is_job_metric(metric) and metric not in metrics):
        metric = metrics[0]
        is_given = False
    # With groups, the trainer takes a bare "loss" for the default.
    args.metric_for_best_model = "eval_loss" if metric == "loss" and by_group else metric
    args.greater_is_better = not metric.endswith("loss")
    if is_given:
        args.greater_is_better = settings.training.get("greater_is_better", args.greater_is_better)


def require_trainable(args: TrainingArguments, model: PreTrainedModel, rows: int) -> None:
    """Refuse the arguments under which that model could not learn from so many rows."""
    if args.dataloader_drop_last and rows < args.train_batch_size * args.world_size:
        raise InputError(
            f"--dataloader_drop_last leaves no batch of {rows} rows. Leave it out, or lower the batch size."
        )
    least = getattr(model, "min_train_batch_size", 1)
    if args.per_device_train_batch_size < min(least, rows):
        raise InputError(
            "The model's head has batch norm, which does not learn from batches of "
            f"{args.per_device_train_batch_size} rows, however many are accumulated. Set "
            f"--per_device_train_batch_size to {least} or more, and lower --gradient_accumulation_steps instead."
        )
    uses_checkpointing = args.gradient_checkpointing or getattr(args, "activation_checkpointing", None)
    if uses_checkpointing and not model.supports_gradient_checkpointing:
        raise InputError(f"{type(model).__name__} cannot checkpoint its activations. Leave out that flag.")


def stage_arguments(args: TrainingArguments, name: str, **changes: object) -> TrainingArguments:
    """Return a copy of the arguments for a stage before the last, which has its own folder."""
    args = copy.copy(args)
    args.output_dir = str(Path(args.output_dir, "_stages", name))
    args.push_to_hub = False
    args.report_to = []
    args.max_steps = -1
    # Training fills in the "auto" values of DeepSpeed's config, such as the number of steps.
    deepspeed = {field: getattr(args, field, None) for field in ("deepspeed_plugin", "hf_deepspeed_config")}
    vars(args).update(copy.deepcopy(deepspeed) | changes)
    return args


def without_validation(args: TrainingArguments) -> None:
    """Change the arguments for a run that has no validation rows."""
    args.eval_strategy = IntervalStrategy.NO
    args.eval_on_start = False
    args.load_best_model_at_end = False
    args.metric_for_best_model = None
    if args.save_strategy == SaveStrategy.BEST:
        args.save_strategy = SaveStrategy.EPOCH
