"""Sorts a model's trainable parameters into layer groups, from bottom to top."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from torch import nn
from transformers.trainer_utils import unwrap_peft_model

from ..messages import listing

# For each model type, patterns from bottom to top. One with a number in it makes a group for each number, and one
# that starts with "+" joins the group below. What matches none is the head.
_BERT = [r"embeddings\.", r"encoder\.layer\.(\d+)\."]
_LAYOUTS = {
    "iwfit_lstm": [r"embedding\.", r"lstm\."],
    "iwfit_textcnn": [r"embedding\.", r"convs\."],
    "iwfit_awd_lstm": [r"embedding\.", r"layers\.(\d+)\."],
    "bert": _BERT,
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
    """`names[0]` lists the bottom group's parameters. Print it for a table."""

    names: list[list[str]]
    parameters: list[list[nn.Parameter]]

    def __len__(self) -> int:
        return len(self.names)

    def __repr__(self) -> str:
        lines = ["group  parameters  names"]
        for number, (names, parameters) in enumerate(zip(self.names, self.parameters)):
            span = names[0] if len(names) == 1 else f"{names[0]} ... {names[-1]}"
            lines.append(f"{number:5}  {sum(p.numel() for p in parameters):10,}  {span}")
        return "\n".join(lines)


def _by_layout(model: Any, names: list[str]) -> list[list[str]]:
    kind = getattr(getattr(model, "config", None), "model_type", None)
    if kind not in _LAYOUTS:
        raise ValueError(
            f"The layer groups of {type(model).__name__} (model type {kind!r}) are not known; those of "
            f"{listing(_LAYOUTS)} are. Pass FineTuningConfig(layer_groups=[...]) with module names from bottom to "
            f"top. Its parameters are {listing(names, most=8)}."
        )
    layout = _LAYOUTS[kind]
    if kind == "iwfit_awd_lstm" and hasattr(model, "lm_head"):
        layout = layout[1:]  # as in ULMFiT, the tied embedding learns with the output layer, new words and all
    groups: list[list[str]] = []
    for pattern in layout:
        numbered = defaultdict(list)
        for name in names:
            if match := re.search(rf"(?:^|\.){pattern.lstrip('+')}", name):
                numbered[int(match[1]) if match.lastindex else 0].append(name)
        if pattern.startswith("+") and groups:
            groups[-1] += numbered[0]
        else:
            groups += [numbered[number] for number in sorted(numbered)]
    placed = {name for group in groups for name in group}
    return [*groups, [name for name in names if name not in placed]]


def _by_choice(chosen: Sequence[str | Sequence[str]], names: list[str]) -> list[list[str]]:
    owner: dict[str, int] = {}
    for number, patterns in enumerate(chosen):
        for pattern in [patterns] if isinstance(patterns, str) else patterns:
            matches = [name for name in names if fnmatchcase(f".{name}.", f"*.{pattern.strip('.')}.*")]
            if not matches:
                raise ValueError(f'layer_groups names "{pattern}", which matches none of: {listing(names, most=8)}.')
            for name in matches:
                if owner.setdefault(name, number) != number:
                    raise ValueError(f"layer_groups puts {name} in groups {owner[name]} and {number}. Narrow one.")
    return [[name for name in names if owner.get(name) == number] for number in range(len(chosen))]


def named_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """All of them, by the names that they have without a PEFT wrapper. A prompt exists only in the wrapper."""
    names = {parameter: name for name, parameter in unwrap_peft_model(model).named_parameters()}
    return {names.get(parameter, name): parameter for name, parameter in model.named_parameters()}


def find_layer_groups(model: nn.Module, chosen: Sequence[str | Sequence[str]] | None = None) -> LayerGroups:
    """Frozen parameters are left out, and so is a group that has no others."""
    named, bare = named_parameters(model), unwrap_peft_model(model)
    inner = dict(bare.named_parameters())
    groups = _by_layout(bare, list(inner)) if chosen is None else _by_choice(chosen, list(named))
    placed = {name for group in groups for name in group}
    prompt = [name for name in named if name not in inner and name not in placed]
    groups[0] += prompt  # it stands in for embeddings
    placed.update(prompt)
    if missed := [name for name, parameter in named.items() if parameter.requires_grad and name not in placed]:
        raise ValueError(
            f"layer_groups leaves out {listing(missed, most=8)}. Every trainable parameter needs a group."
        )
    trainable = [kept for group in groups if (kept := [name for name in group if named[name].requires_grad])]
    return LayerGroups(trainable, [[named[name] for name in group] for group in trainable])
