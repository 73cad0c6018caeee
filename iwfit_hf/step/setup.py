"""What a run needs to know about the trainer that it serves."""

from dataclasses import dataclass

import torch
from transformers import Trainer, TrainingArguments

from ..finetuning.config import FineTuningConfig
from ..utils.workarounds import has_reentrant_checkpointing
from ..weighting.config import WeightingConfig
from .refusals import sharding_engine

_SUPPORTED_PACKAGES = ("iwfit_hf", "transformers", "trl")  # whose trainers' overrides we know


@dataclass(frozen=True, kw_only=True)
class TrainingSetup:
    """The facts about a trainer that a run depends on, so that the run needs no reference to the trainer."""

    args: TrainingArguments
    weighting: WeightingConfig
    finetuning: FineTuningConfig
    label_name: str  # the input that the loss is taken against
    num_processes: int
    mixed_precision: str
    is_sharded: bool  # by FSDP or DeepSpeed
    is_compiled: bool
    has_reentrant_checkpointing: bool
    has_loss_function: bool  # whether there is a `compute_loss_func`
    trainer_averages_losses: bool  # whether Trainer divides each micro-batch's loss by their number
    overridden: frozenset[str]  # the trainer's methods that the user has replaced

    @classmethod
    def from_trainer(
        cls, trainer: Trainer, weighting: WeightingConfig, finetuning: FineTuningConfig
    ) -> "TrainingSetup":
        user_classes = [
            base for base in type(trainer).__mro__ if base.__module__.split(".")[0] not in _SUPPORTED_PACKAGES
        ]
        is_scaled = getattr(trainer, "loss_is_scaled_for_ga", None)
        if is_scaled is None:
            is_scaled = trainer.compute_loss_func is not None
        return cls(
            args=trainer.args,
            weighting=weighting,
            finetuning=finetuning,
            label_name=trainer.label_names[0] if len(trainer.label_names) == 1 else "labels",
            num_processes=trainer.accelerator.num_processes,
            mixed_precision=trainer.accelerator.mixed_precision,
            is_sharded=sharding_engine(trainer) is not None,
            is_compiled=trainer.accelerator.state.dynamo_plugin.backend != "NO",
            has_reentrant_checkpointing=trainer.model is not None and has_reentrant_checkpointing(trainer.model),
            has_loss_function=trainer.compute_loss_func is not None,
            trainer_averages_losses=not is_scaled,
            overridden=frozenset(name for owner in (trainer, *user_classes) for name in vars(owner)),
        )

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

    # Skipping padding

    @property
    def skips_padding(self) -> bool:
        has_static_shapes = self.is_compiled or self.args.device.type == "xla"
        return self.finetuning.skip_padding and not has_static_shapes and self.args.n_gpu <= 1

    @property
    def needs_fixed_passes(self) -> bool:
        """Whether each layer must run once a batch."""
        return self.is_sharded or (self.uses_ddp and self.has_reentrant_checkpointing)

    def has_custom_loss(self, training: bool) -> bool:
        """Whether code outside the model may compute a loss from its logits."""
        if self.has_loss_function or "compute_loss" in self.overridden:
            return True
        if training:
            return "training_step" in self.overridden
        return "prediction_step" in self.overridden or self.args.label_smoothing_factor > 0
