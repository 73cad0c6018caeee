"""The settings of fine-tuning, apart from the rows' weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from ..utils.messages import InputError
from ..weighting.config import expected_task


def _is_list_of_groups(groups: Sequence[str | Sequence[str]]) -> bool:
    """Whether there is at least one group, and each is a name or a non-empty list of names."""
    if isinstance(groups, str) or not groups:
        return False
    return all(group and all(isinstance(name, str) for name in group) for group in groups)


@dataclass(kw_only=True)
class FineTuningConfig:
    """The settings of fine-tuning techniques, such as ULMFiT's (Howard and Ruder 2018). They suit any weighting.

    Args:
        fit_head_first: Before the first step, fit the model's output layer on the frozen model's features (Kumar et
            al. 2022). Use it where that layer is new: from random weights, many classes take very many steps.
        head_scale: Multiply a fitted single-label output layer by this. Below 1 it predicts the same classes less
            surely, which leaves the layers under it more to learn. That helps with few classes.
        layerwise_lr_decay: Each layer group's learning rate as a fraction of that of the group above it. ULMFiT's
            1/2.6 suits five groups; for BERT's fourteen, 0.75 gives the same range.
        slanted_triangular: Raise the learning rate from 1/32 of its peak over the first tenth of the steps, then
            lower it back.
        gradual_unfreezing: Train only the top layer group at first, and unfreeze the others from the top down.
        layer_groups: The groups from bottom to top, each a module name or a list of them. `*` matches anything.
        freeze: Keep the `"embedding"`, the whole `"encoder"` with it, or the embedding and this number of lower layers
            fixed for the run. 0 freezes nothing. With a number, BERT and RoBERTa run those layers once for each row.
        bf16_steps: Run the layers of a BERT or RoBERTa in bfloat16 in training steps. Unlike with the argument `bf16`,
            evaluation and prediction stay in float32.
        average_parameters: Evaluate and save a moving average of the parameters, and end training with it.
        skip_padding: Do no work on padding, in training and in evaluation, wherever that leaves the result unchanged.
        adversarial: Run each row a second time, with its embeddings moved by this fraction of their norm in the
            direction that raises its loss, and train on the mean of both losses. It doubles the work of a step.
        adversarial_easing: Multiply each row's `adversarial` radius by exp(-loss) to this power, so that rows which
            the model fits badly are moved less. In a single-label task, exp(-loss) is the label's probability.

    Example:
        ```python
        finetuning = FineTuningConfig(layerwise_lr_decay=0.75, slanted_triangular=True)
        trainer = InstanceWeightedTrainer(model, args, train_dataset=train, finetuning=finetuning)
        print(trainer.layer_groups())
        ```
    """

    fit_head_first: bool = False
    head_scale: float = 1.0
    layerwise_lr_decay: float | None = None
    slanted_triangular: bool = False
    gradual_unfreezing: bool = False
    layer_groups: Sequence[str | Sequence[str]] | None = None
    freeze: str | int | None = None
    bf16_steps: bool = False
    average_parameters: bool = False
    skip_padding: bool = True
    adversarial: float = 0.0
    adversarial_easing: float = 0.0

    def __post_init__(self) -> None:
        if not (isinstance(self.head_scale, Real) and 0 < float(self.head_scale) <= 1):
            raise InputError(f"head_scale={self.head_scale!r} must be above 0 and at most 1.")
        decay = self.layerwise_lr_decay
        if decay is not None and not (isinstance(decay, Real) and 0 < float(decay) <= 1):
            raise InputError(f"layerwise_lr_decay={decay!r} must be above 0 and at most 1. ULMFiT's is 1/2.6.")
        radius = self.adversarial
        if isinstance(radius, bool) or not (isinstance(radius, Real) and 0 <= float(radius) < 1):
            raise InputError(f"adversarial={radius!r} must be a radius of at least 0 and below 1, such as 0.05.")
        easing = self.adversarial_easing
        if not (isinstance(easing, Real) and 0 <= float(easing) < math.inf):
            raise InputError(f"adversarial_easing={easing!r} must be a power of at least 0, such as 2.")
        if str(self.freeze).isdecimal():  # a flag gives the number as text
            self.freeze = int(str(self.freeze)) or None
        elif self.freeze not in (None, "embedding", "encoder"):
            raise InputError(
                f'freeze={self.freeze!r} is unknown. Choose "embedding", "encoder", a number of layers or None.'
            )
        groups = self.layer_groups
        if groups is not None and not _is_list_of_groups(groups):
            raise InputError(
                f'layer_groups={groups!r} must list module names from bottom to top, as in ["embed", ["rnn", "head"]].'
            )


MIN_CLASSES_TO_FIT_HEAD = 20  # with fewer, a random output layer soon catches up


def is_word_model(config: PreTrainedConfig | None) -> bool:
    """Whether the model is this package's LSTM, CNN or AWD-LSTM."""
    return str(getattr(config, "model_type", "")).startswith("iwfit")


def can_fit_head(config: PreTrainedConfig, pretrained: bool) -> bool:
    """Whether a new output layer gains from being fitted on this model's features before it is trained.

    A layer that is fitted to a random CNN's features sets training back. The AWD-LSTM's head has batch norm, whose
    statistics are not yet known.
    """
    if config.model_type == "iwfit_textcnn":
        return pretrained
    return config.model_type != "iwfit_awd_lstm"


def initial_config(finetuning: object) -> FineTuningConfig:
    """Return the config for a trainer's `finetuning` argument. "recommended" is empty until the model is known."""
    if isinstance(finetuning, FineTuningConfig):
        return finetuning
    if finetuning not in (None, "recommended"):
        raise InputError(f'finetuning={finetuning!r} must be a FineTuningConfig, "recommended" or None.')
    return FineTuningConfig()


def recommended(model: PreTrainedModel) -> FineTuningConfig:
    """Return the recommended config. It has the defaults, except for a new text classifier with many classes."""
    if not type(model).__name__.endswith("ForSequenceClassification"):
        return FineTuningConfig()
    config = model.config
    task = expected_task(model, ())
    if config.num_labels < MIN_CLASSES_TO_FIT_HEAD or (task and not task.has_margins):
        return FineTuningConfig()
    pretrained = bool(config.name_or_path)
    return FineTuningConfig(fit_head_first=_has_new_head(model) and can_fit_head(config, pretrained))


def _has_new_head(model: PreTrainedModel) -> bool:
    """Whether the output layer is trainable and untrained."""
    layer = [module for module in model.modules() if isinstance(module, nn.Linear)][-1]
    if not layer.weight.requires_grad:
        return False
    if layer.bias is not None:
        return not layer.bias.any()  # it is initialized to zeros
    saved_classes = model.config.architectures
    return bool(saved_classes) and type(model).__name__ not in saved_classes


def changed_fields(config: Any) -> dict[str, Any]:
    """Return the values of a dataclass's fields that are not at their defaults."""
    defaults = {field.name: field.default for field in fields(config)}
    return {name: getattr(config, name) for name, default in defaults.items() if getattr(config, name) != default}


def describe(config: FineTuningConfig) -> str:
    """Return the console line that says what "recommended" has chosen."""
    settings = ", ".join(f"{name}={value!r}" for name, value in changed_fields(config).items())
    if not settings:
        return 'finetuning="recommended" adds nothing here, since no technique has helped this task and model.'
    return f"Fine-tuning with FineTuningConfig({settings})"
