"""Sorts a model's trainable parameters into layer groups, from bottom to top."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase

from torch import nn
from transformers import PreTrainedModel
from transformers.trainer_utils import unwrap_peft_model

from ..utils.messages import InputError, listing

# For each model type, regular expressions for parameter names, from bottom to top. A pattern that captures a layer
# number makes a group for each layer, and one that starts with "+" joins the group below it. The parameters that
# match no pattern are the head, which is the top group.
_BERT = [r"embeddings\.", r"encoder\.layer\.(\d+)\."]
_GROUP_PATTERNS = {
    "iwfit_lstm": [r"embedding\.", r"lstm\."],
    "iwfit_textcnn": [r"embedding\.", r"convs\."],
    "iwfit_awd_lstm": [r"embedding\.", r"layers\.(\d+)\."],
    "bert": _BERT,
    "camembert": _BERT,
    "roberta": _BERT,
    "xlm-roberta": _BERT,
    "distilbert": [r"embeddings\.", r"transformer\.layer\.(\d+)\."],
    "gpt2": [r"w[tp]e\.", r"h\.(\d+)\.", r"+ln_f\."],
    "t5": [
        r"shared\.",
        r"encoder\.block\.(\d+)\.",
        r"+encoder\.final_layer_norm\.",
        r"decoder\.block\.(\d+)\.",
        r"+decoder\.final_layer_norm\.",
    ],
}


@dataclass(repr=False)
class LayerGroups:
    """A model's trainable parameters in groups, from bottom to top. Print it for a table.

    Attributes:
        names: The names of each group's parameters.
        parameters: The parameters themselves, in the same order.
    """

    names: list[list[str]]
    parameters: list[list[nn.Parameter]]

    def __len__(self) -> int:
        return len(self.names)

    def __repr__(self) -> str:
        lines = ["group  parameters  names"]
        for number, (names, parameters) in enumerate(zip(self.names, self.parameters)):
            span = names[0] if len(names) == 1 else f"{names[0]} ... {names[-1]}"
            size = sum(parameter.numel() for parameter in parameters)
            lines.append(f"{number:5}  {size:10,}  {span}")
        return "\n".join(lines)


def _default_groups(model: nn.Module, names: list[str]) -> list[list[str]]:
    """Group the parameter names by the patterns of the model's type."""
    model_type = getattr(getattr(model, "config", None), "model_type", None)
    if model_type not in _GROUP_PATTERNS:
        raise InputError(
            f"The layer groups of {type(model).__name__} (model type {model_type!r}) are not known; those of "
            f"{listing(_GROUP_PATTERNS)} are. Pass FineTuningConfig(layer_groups=[...]) with module names from "
            f"bottom to top. Its parameters are {listing(names, max_items=8)}."
        )
    patterns = _GROUP_PATTERNS[model_type]
    if model_type == "iwfit_awd_lstm" and hasattr(model, "lm_head"):
        patterns = patterns[1:]  # as in ULMFiT, the tied embedding is in the output layer's group
    groups: list[list[str]] = []
    for pattern in patterns:
        names_by_layer = defaultdict(list)
        for name in names:
            match = re.search(rf"(?:^|\.){pattern.lstrip('+')}", name)
            if match:
                layer = int(match[1]) if match.lastindex else 0
                names_by_layer[layer].append(name)
        if pattern.startswith("+") and groups:
            groups[-1] += names_by_layer[0]
        else:
            groups += [names_by_layer[layer] for layer in sorted(names_by_layer)]
    grouped = {name for group in groups for name in group}
    head = [name for name in names if name not in grouped]
    return [*groups, head]


def _custom_groups(layer_groups: Sequence[str | Sequence[str]], names: list[str]) -> list[list[str]]:
    """Group the parameter names by the module names of `FineTuningConfig.layer_groups`."""
    group_by_name: dict[str, int] = {}
    for index, group in enumerate(layer_groups):
        patterns = [group] if isinstance(group, str) else group
        for pattern in patterns:
            matches = [name for name in names if fnmatchcase(f".{name}.", f"*.{pattern.strip('.')}.*")]
            if not matches:
                raise InputError(
                    f'layer_groups names "{pattern}", which matches none of: {listing(names, max_items=8)}.'
                )
            for name in matches:
                first_index = group_by_name.setdefault(name, index)
                if first_index != index:
                    raise InputError(f"layer_groups puts {name} in groups {first_index} and {index}. Narrow one.")
    return [[name for name in names if group_by_name.get(name) == index] for index in range(len(layer_groups))]


def named_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """Return all parameters by the names that they have without a PEFT wrapper. A PEFT prompt keeps its name."""
    names = {parameter: name for name, parameter in unwrap_peft_model(model).named_parameters()}
    return {names.get(parameter, name): parameter for name, parameter in model.named_parameters()}


def find_layer_groups(model: nn.Module, layer_groups: Sequence[str | Sequence[str]] | None = None) -> LayerGroups:
    """Sort the model's trainable parameters into groups. A group that has only frozen parameters is left out.

    Args:
        model: A model, with or without a PEFT wrapper.
        layer_groups: As in `FineTuningConfig`. By default, the groups follow from the model's type.
    """
    parameters = named_parameters(model)
    base_model = unwrap_peft_model(model)
    base_parameters = dict(base_model.named_parameters())
    if layer_groups is None:
        groups = _default_groups(base_model, list(base_parameters))
    else:
        groups = _custom_groups(layer_groups, list(parameters))

    grouped = {name for group in groups for name in group}
    ungrouped = [name for name in parameters if name not in grouped]
    # Only a PEFT prompt lies outside the base model. It takes the place of embeddings, so it goes with them.
    groups[0] += [name for name in ungrouped if name not in base_parameters]
    missing = [name for name in ungrouped if name in base_parameters and parameters[name].requires_grad]
    if missing:
        raise InputError(
            f"layer_groups leaves out {listing(missing, max_items=8)}. Every trainable parameter needs a group."
        )

    trainable = [[name for name in group if parameters[name].requires_grad] for group in groups]
    trainable = [group for group in trainable if group]
    return LayerGroups(trainable, [[parameters[name] for name in group] for group in trainable])


def _lower_parameters(model: PreTrainedModel, num_layers: int) -> list[nn.Parameter]:
    """Return the parameters of the embeddings and of the first `num_layers` layers."""
    if getattr(getattr(model, "config", None), "model_type", None) not in _GROUP_PATTERNS:
        raise InputError(
            f"freeze={num_layers} counts layers, which are known for {listing(_GROUP_PATTERNS)}, and not for "
            f"{type(model).__name__}. Set requires_grad=False on the parameters yourself."
        )
    parameters = dict(model.named_parameters())
    *groups, _head = _default_groups(model, list(parameters))
    if num_layers >= len(groups):
        raise InputError(f"freeze={num_layers} is more than the model's {len(groups) - 1} layers. Freeze fewer.")
    return [parameters[name] for group in groups[: 1 + num_layers] for name in group]


def _parameters_to_freeze(model: PreTrainedModel, part: str | int) -> Iterator[nn.Parameter]:
    if isinstance(part, int):
        yield from _lower_parameters(model, part)
        return
    base_model = getattr(model, "base_model", model)
    if base_model is model:
        raise InputError(
            f'freeze="{part}" needs a model with a base_model under its head, and {type(model).__name__} has none. '
            "Set requires_grad=False on the parameters yourself."
        )
    encoders = [base_model]
    if getattr(model, "backward_model", None) is not None:  # a two-way AWD-LSTM
        encoders.append(model.backward_model)
    for encoder in encoders:
        if part == "encoder":
            yield from encoder.parameters()
        elif getattr(encoder, "embeddings", None) is not None:  # BERT's holds the position vectors too
            yield from encoder.embeddings.parameters()
        else:
            yield from encoder.get_input_embeddings().parameters()


@contextmanager
def frozen(model: nn.Module, part: str | int | None) -> Iterator[None]:
    """Freeze what `FineTuningConfig.freeze` names. On exit, restore every parameter's `requires_grad`."""
    was_trainable = {parameter: parameter.requires_grad for parameter in model.parameters()}
    try:
        if part:
            for parameter in _parameters_to_freeze(unwrap_peft_model(model), part):
                parameter.requires_grad_(False)
            if not any(parameter.requires_grad for parameter in model.parameters()):
                raise InputError(f'freeze="{part}" leaves nothing to train in {type(model).__name__}. Freeze less.')
        yield
    finally:
        for parameter, trainable in was_trainable.items():
            if parameter.requires_grad != trainable:
                parameter.requires_grad_(trainable)
