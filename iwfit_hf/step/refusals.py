"""Which of Trainer's set-ups must be refused, which are inexact, and which need whole batches."""

from typing import Any

from transformers import Trainer, TrainingArguments

from ..finetuning.config import FineTuningConfig
from ..finetuning.schedules import SlantedTriangle


def check_schedule(args: TrainingArguments, finetuning: FineTuningConfig) -> None:
    if finetuning.slanted_triangular and (args.lr_scheduler_type != "linear" or args.warmup_steps):
        raise ValueError(
            "slanted_triangular is a whole schedule, with its own warm-up. Leave lr_scheduler_type and warmup_steps "
            "at their defaults, or turn it off."
        )


def refuse_other_libraries(*parts: Any) -> None:
    """Before their trainers' own set-up, whose errors would not name the cause."""
    for kind in (kind for part in parts for kind in type(part).__mro__):
        if kind.__module__.partition(".")[0] in ("sentence_transformers", "setfit"):
            raise ValueError(
                f"{kind.__name__} trains on a loss that compares the rows of a batch, which is not a sum over rows "
                "and cannot be weighted by row. Use its own trainer, or open the encoder with "
                "AutoModelForSequenceClassification."
            )


def refuse_unsupported(trainer: Trainer, finetuning: FineTuningConfig) -> None:
    args = trainer.args
    if trainer.compute_loss_func is not None:
        raise ValueError(
            "compute_loss_func returns one number for a batch, which cannot be weighted by row. Use "
            "WeightingConfig(class_weights=...) or a custom rule, or add your term to super().compute_loss()."
        )
    if trainer.get_tp_size() * trainer.get_cp_size() * trainer.get_sp_size() > 1:
        raise ValueError(
            "Tensor, context and sequence parallelism spread one row over several processes, and instance weighting "
            "needs whole rows. Use DDP, FSDP or DeepSpeed's ZeRO."
        )
    chosen = [name for name in ("layerwise_lr_decay", "slanted_triangular") if getattr(finetuning, name)]
    if chosen and (trainer.optimizer is not None or trainer.lr_scheduler is not None):
        raise ValueError(f"{chosen[0]} cannot be used with optimizers=. Pass optimizer_cls_and_kwargs= instead.")
    check_schedule(args, finetuning)
    if (finetuning.layerwise_lr_decay or finetuning.gradual_unfreezing) and _sharding(trainer):
        raise ValueError(
            f"{_sharding(trainer)} flattens the parameters, so layerwise_lr_decay and gradual_unfreezing cannot tell "
            "the layers apart. Use DDP, or turn them off."
        )
    if finetuning.average_parameters and _sharding(trainer):
        raise ValueError(f"{_sharding(trainer)} owns the parameters, so they cannot be averaged. Use DDP.")
    if finetuning.average_parameters and args.optim.startswith("schedule_free"):
        raise ValueError("A schedule-free optimizer averages the parameters itself. Turn average_parameters off.")
    for cause, holds in _needing_one_pass(trainer).items() if finetuning.adversarial else ():
        if holds:
            raise ValueError(
                f"adversarial needs a second pass over each batch, but {cause}. Use one device or plain DDP, without "
                "that setting, or set adversarial=0."
            )
    if finetuning.gradual_unfreezing and (args.ddp_find_unused_parameters is False or args.ddp_static_graph):
        raise ValueError(
            "gradual_unfreezing changes which parameters get a gradient. Leave ddp_find_unused_parameters and "
            "ddp_static_graph unset."
        )


def require_rates_applied(optimizer: Any, scheduler: Any, finetuning: FineTuningConfig) -> None:
    unsplit = finetuning.layerwise_lr_decay and "depth" not in optimizer.param_groups[0]
    if unsplit or (finetuning.slanted_triangular and not isinstance(scheduler, SlantedTriangle)):
        raise ValueError(
            "The optimizer or the scheduler was built elsewhere, so FineTuningConfig's rates would be ignored. "
            "Call super().create_optimizer() and super().create_scheduler(), or turn those settings off."
        )


def _sharding(trainer: Trainer) -> str | None:
    if trainer.is_deepspeed_enabled:
        return "DeepSpeed"
    by_loading = getattr(trainer, "is_distributed_loading_by_transformers", False)
    return "FSDP" if trainer.is_fsdp_enabled or trainer.is_fsdp_xla_enabled or by_loading else None


def _needing_one_pass(trainer: Trainer, training: bool = True) -> dict[str, Any]:
    """What stands against any further pass over a batch, each with whether it holds."""
    args, wrappers = trainer.args, {type(module).__name__ for module in trainer.model.modules()}
    compiled = "OptimizedModule" in wrappers or trainer.accelerator.state.dynamo_plugin.backend != "NO"
    each_pass = trainer.accelerator.gradient_state.plugin_kwargs.get("sync_each_batch") or args.ddp_static_graph
    return {
        f"{_sharding(trainer)} schedules the passes of every process": _sharding(trainer),
        "DataParallel splits the batches itself": args.n_gpu > 1,
        "torch.compile would compile anew for each kind of pass": compiled,
        "the optimizer steps during each backward pass": training
        and ("lomo" in args.optim or "layerwise" in args.optim),
        "DDP is set to expect the same passes in every step": training and each_pass,
    }


def needing_whole_batches(trainer: Trainer, overridden: set[str], training: bool) -> str | None:
    """What in the set-up, whatever the model, stands against running a batch in pieces."""
    causes = _needing_one_pass(trainer, training)
    for name in ("compute_loss", "_prepare_inputs", "training_step" if training else "prediction_step"):
        causes[f"{type(trainer).__name__} has its own {name}, which may depend on the whole batch"] = (
            name in overridden
        )
    causes["NEFTune's noise depends on the width of the batch"] = training and trainer.args.neftune_noise_alpha
    causes["an answer's position is chosen among the padding too"] = "start_positions" in trainer.label_names
    return next(filter(causes.get, causes), None)


def gradient_owner(trainer: Trainer) -> str | None:
    """Why accumulated gradients cannot be rescaled, if they cannot."""
    owner = "LOMO" if trainer.args.optim in ("lomo", "adalomo") else _sharding(trainer)
    return owner and f"{owner} owns the gradients"
