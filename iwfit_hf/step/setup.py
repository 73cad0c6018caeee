"""Reads a trainer's set-up: the facts that a step depends on, and what cannot be weighted or fine-tuned with it."""

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from transformers import Trainer, TrainingArguments

from ..finetuning.config import FineTuningConfig
from ..finetuning.schedules import SlantedTriangularLR
from ..utils.messages import InputError
from ..utils.workarounds import label_name_of

_KNOWN_PACKAGES = ("iwfit_hf", "transformers", "trl")  # whose trainers' overrides we know


class TrainingSetup:
    """The facts about a trainer that a run depends on, so that the run needs no reference to the trainer."""

    def __init__(self, trainer: Trainer) -> None:
        self.args: TrainingArguments = trainer.args
        self.label_name = label_name_of(trainer)
        self.num_processes: int = trainer.accelerator.num_processes
        self.mixed_precision: str = trainer.accelerator.mixed_precision
        self.is_sharded = sharding_engine(trainer) is not None
        has_static_shapes = trainer.accelerator.state.dynamo_plugin.backend != "NO" or self.args.device.type == "xla"
        # Hooks change the passes, and a compiler or DataParallel's replicas would miss them.
        self.can_change_passes = not has_static_shapes and self.args.n_gpu <= 1
        self.has_loss_function = trainer.compute_loss_func is not None
        is_scaled = getattr(trainer, "loss_is_scaled_for_ga", None)
        # Whether Trainer divides each micro-batch's loss by their number.
        self.trainer_averages_losses = not (self.has_loss_function if is_scaled is None else is_scaled)
        user_classes = [cls for cls in type(trainer).__mro__ if cls.__module__.split(".")[0] not in _KNOWN_PACKAGES]
        self.overridden = {name for owner in (trainer, *user_classes) for name in vars(owner)}  # by the user

    @property
    def uses_ddp(self) -> bool:
        return self.args.parallel_mode.value == "distributed" and not self.is_sharded

    @property
    def can_rescale_gradients(self) -> bool:
        """False where the accumulated gradients are out of our hands, or may hold a subclass's unweighted term."""
        accumulation = self.args.accelerator_config.gradient_accumulation_kwargs or {}
        return not (
            self.is_sharded
            or self.args.optim in ("lomo", "adalomo")  # which step during the backward pass
            or accumulation.get("sync_each_batch")
            or "compute_loss" in self.overridden
        )

    @property
    def owns_gradients(self) -> bool:
        """Whether no engine, and no loss of the user's, can see a gradient while it is being computed."""
        is_one_plain_model = self.can_change_passes and self.num_processes == 1 and not self.is_sharded
        return is_one_plain_model and not self.has_custom_loss(training=True)

    @property
    def may_change_labels(self) -> bool:
        """Whether the user's code sees a batch between the collator and the model."""
        return bool(self.overridden & {"training_step", "_prepare_inputs", "compute_loss"})

    @property
    def loss_rounding(self) -> float:
        """The relative error of the model's own loss under mixed precision.

        Except on a CPU, autocast leaves the log-probabilities within `cross_entropy` in half precision, though the
        loss and the logits both come back in fp32.
        """
        if self.args.device.type == "cpu" or self.mixed_precision == "no":
            return 0.0
        return torch.finfo(torch.float16 if self.mixed_precision == "fp16" else torch.bfloat16).eps

    def has_custom_loss(self, training: bool) -> bool:
        """Whether code outside the model may compute a loss from its logits."""
        if self.has_loss_function or "compute_loss" in self.overridden:
            return True
        if training:
            return "training_step" in self.overridden
        return "prediction_step" in self.overridden or self.args.label_smoothing_factor > 0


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
