"""Raises `InputError` for set-ups of Trainer that cannot be weighted, or that a chosen technique cannot work with."""

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from transformers import Trainer, TrainingArguments

from ..finetuning.config import FineTuningConfig
from ..finetuning.schedules import SlantedTriangularLR
from ..utils.messages import InputError


def sharding_engine(trainer: Trainer) -> str | None:
    """Return "DeepSpeed" or "FSDP" if one of them manages the model's parameters, else None."""
    if trainer.is_deepspeed_enabled:
        return "DeepSpeed"
    sharded_on_loading = getattr(trainer, "is_distributed_loading_by_transformers", False)
    return "FSDP" if trainer.is_fsdp_enabled or trainer.is_fsdp_xla_enabled or sharded_on_loading else None


def check_schedule(args: TrainingArguments, finetuning: FineTuningConfig) -> None:
    """Refuse `slanted_triangular` together with another schedule or a warm-up."""
    if finetuning.slanted_triangular and (args.lr_scheduler_type != "linear" or args.warmup_steps):
        raise InputError(
            "slanted_triangular is a whole schedule, with its own warm-up. Leave lr_scheduler_type and warmup_steps "
            "at their defaults, or turn it off."
        )


def refuse_other_libraries(trainer: Trainer, model: object) -> None:
    """Refuse sentence-transformers and SetFit, before their own `__init__` fails with an error that hides why."""
    for cls in (*type(trainer).__mro__, *type(model).__mro__):
        if cls.__module__.partition(".")[0] in ("sentence_transformers", "setfit"):
            raise InputError(
                f"{cls.__name__} trains on a loss that compares the rows of a batch, which is not a sum over rows "
                "and cannot be weighted by row. Use its own trainer, or open the encoder with "
                "AutoModelForSequenceClassification."
            )


def refuse_unsupported(trainer: Trainer, finetuning: FineTuningConfig) -> None:
    """Refuse combinations of a trainer's arguments and `finetuning` that cannot work."""
    args = trainer.args
    engine = sharding_engine(trainer)
    if trainer.get_tp_size() * trainer.get_cp_size() * trainer.get_sp_size() > 1:
        raise InputError(
            "Tensor, context and sequence parallelism spread one row over several processes, and instance weighting "
            "needs whole rows. Use DDP, FSDP or DeepSpeed's ZeRO."
        )
    if args.use_liger_kernel and (args.liger_kernel_config or {}).get("cross_entropy"):
        raise InputError(
            "Liger's cross_entropy overwrites the logits with their gradients, so no row's loss can be taken from "
            'them. Pass liger_kernel_config={"cross_entropy": False, "fused_linear_cross_entropy": False}.'
        )
    for name in ("layerwise_lr_decay", "slanted_triangular"):
        if getattr(finetuning, name) and (trainer.optimizer is not None or trainer.lr_scheduler is not None):
            raise InputError(f"{name} cannot be used with optimizers=. Pass optimizer_cls_and_kwargs= instead.")
    check_schedule(args, finetuning)
    if engine and (finetuning.layerwise_lr_decay or finetuning.gradual_unfreezing):
        raise InputError(
            f"{engine} flattens the parameters, so layerwise_lr_decay and gradual_unfreezing cannot tell the layers "
            "apart. Use DDP, or turn them off."
        )
    if engine and finetuning.average_parameters:
        raise InputError(f"{engine} owns the parameters, so they cannot be averaged. Use DDP.")
    if finetuning.average_parameters and args.optim.startswith("schedule_free"):
        raise InputError("A schedule-free optimizer averages the parameters itself. Turn average_parameters off.")
    if finetuning.gradual_unfreezing and (args.ddp_find_unused_parameters is False or args.ddp_static_graph):
        raise InputError(
            "gradual_unfreezing changes which parameters get a gradient. Leave ddp_find_unused_parameters and "
            "ddp_static_graph unset."
        )
    obstacle = _obstacle_to_a_second_pass(trainer) if finetuning.adversarial else None
    if obstacle:
        raise InputError(f"adversarial needs a second pass over each batch, but {obstacle}, or set adversarial=0.")


def _obstacle_to_a_second_pass(trainer: Trainer) -> str | None:
    """Return what prevents a second forward and backward pass over a batch, with its remedy, or None."""
    args = trainer.args
    if sharding_engine(trainer):
        return f"{sharding_engine(trainer)} schedules the passes of every process. Use one device or plain DDP"
    if args.n_gpu > 1:
        return (
            f"{args.n_gpu} GPUs are visible, and DataParallel splits the batches itself. Use them all with "
            "`accelerate launch`, or choose one with CUDA_VISIBLE_DEVICES=0"
        )
    is_compiled = any(type(module).__name__ == "OptimizedModule" for module in trainer.model.modules())
    if is_compiled or trainer.accelerator.state.dynamo_plugin.backend != "NO":
        return "torch.compile would compile anew for each kind of pass. Do not compile the model"
    if "lomo" in args.optim or "layerwise" in args.optim:
        return "the optimizer steps during each backward pass. Choose another optimizer"
    if args.ddp_static_graph or trainer.accelerator.gradient_state.plugin_kwargs.get("sync_each_batch"):
        return "DDP is set to expect the same passes in every step. Unset ddp_static_graph and sync_each_batch"
    return None


def require_rates_applied(optimizer: Optimizer, scheduler: LRScheduler, finetuning: FineTuningConfig) -> None:
    """Refuse an optimizer or scheduler that was built without the learning rates that `finetuning` asks for."""
    scheduler = getattr(scheduler, "scheduler", scheduler)  # Accelerate wraps the one that DeepSpeed builds
    lacks_groups = finetuning.layerwise_lr_decay and "depth" not in optimizer.param_groups[0]
    lacks_schedule = finetuning.slanted_triangular and not isinstance(scheduler, SlantedTriangularLR)
    if lacks_groups or lacks_schedule:
        raise InputError(
            "The optimizer or the scheduler was built elsewhere, so FineTuningConfig's rates would be ignored. "
            "Call super().create_optimizer() and super().create_scheduler(), take the scheduler out of DeepSpeed's "
            "config, or turn those settings off."
        )
