"""Fits a model's output layer to the data: its classes by name, or its scores by their scale."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from ..data.labels import in_order, label_key
from ..data.problems import SCORES, SINGLE, model_problem
from ..messages import listing, say, suggestion

_OUTPUT_LAYER = re.compile(
    r"(^|\.)(out_proj|classifier|score|logits_proj)(\.modules_to_save\.\w+)?$"
)  # or PEFT's copy


class Scale(NamedTuple):
    """A score is `centre + spread * output`. Training in those units lets one learning rate suit any scores."""

    centre: float = 0.0
    spread: float = 1.0

    @classmethod
    def of(cls, config: Any) -> "Scale":
        return cls(*getattr(config, "iwfit_scale", ()))

    def scores(self, outputs: np.ndarray) -> np.ndarray:
        return self.centre + self.spread * outputs.reshape(-1).astype(float)


def checked_renames(label_map: dict[str, str], earlier: list[str], target: list[str]) -> dict[str, str]:
    """`--label_map` by the key of the earlier label. A pair written from the target's side is turned round."""
    old, new = ({label_key(name): name for name in names} for names in (earlier, target))
    renames = {}
    for left, right in label_map.items():
        if label_key(left) in new.keys() - old.keys() and label_key(right) in old:
            left, right = right, left
        for name, known, owner in [(left, old, "the source or the model"), (right, new, "the target")]:
            if label_key(name) not in known:
                raise ValueError(
                    f'--label_map names "{name}", which is no label of {owner} ({listing(known.values())}).'
                    + suggestion(name, known.values())
                )
        renames[label_key(left)] = new[label_key(right)]
    return renames


def _output_layers(model: nn.Module, width: int) -> list[nn.Linear]:
    layers = [
        module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear)
        and _OUTPUT_LAYER.search(name)
        and not name.startswith(f"{model.base_model_prefix}.")
        and module.out_features == width
    ]
    if not layers:
        raise ValueError(
            f"The output layer of {type(model).__name__} was not found, so its classes cannot be changed."
        )
    return layers


def _replace_outputs(model: Any, names: list[str], rows: dict[str, list[int]], problem: str) -> None:
    """`rows` has the present outputs that each label's key takes its weights from."""
    for layer in _output_layers(model, model.config.num_labels):
        fresh = nn.Linear(layer.in_features, len(names), bias=layer.bias is not None).to(layer.weight)
        with torch.no_grad():
            for new, old in zip(fresh.parameters(), layer.parameters()):
                new.normal_(std=0.02) if new.ndim > 1 else new.zero_()
                for row, name in enumerate(names):
                    if label_key(name) in rows:
                        new[row] = old[rows[label_key(name)]].mean(0)
        layer.weight, layer.bias, layer.out_features = fresh.weight, fresh.bias, len(names)
    model.config.id2label = dict(enumerate(names))
    model.config.label2id = {name: row for row, name in enumerate(names)}
    model.config.problem_type = problem
    vars(model.config).pop("iwfit_scale", None)
    model.num_labels = len(names)


def match_classes(model: Any, known: Sequence[str], wanted: list[str], stage: str, problem: str = SINGLE) -> list[int]:
    """Give the model the `wanted` classes, and return the id of each.

    `known` names what the model's outputs were trained for, or is empty. Classes that match by name keep their
    weights, as do the model's others; if none matches, the output layer starts afresh.
    """
    rows: dict[str, list[int]] = defaultdict(list)
    for row, name in enumerate(known):
        rows[label_key(name)].append(row)
    own = {label_key(name) for name in wanted}
    if not own & set(rows):
        if known:
            say(f"{stage}: no label matches the model's ({listing(known)}). --label_map OLD=NEW would pair them.")
        rows.clear()
    names = [*wanted, *(known[rows[key][0]] for key in rows if key not in own)]
    if len(names) == len(rows):
        names.sort(key=lambda name: rows[label_key(name)])  # nothing is new, so the ids stay
    elif len(names) > len(wanted):
        names = in_order(names)

    _replace_outputs(model, names, rows, problem)

    def origin(name: str) -> str:
        if label_key(name) not in rows:
            return "new"
        return f"keeps output {listing(rows[label_key(name)])}" + ("" if label_key(name) in own else ", no rows here")

    say(
        f"{stage} labels: {listing((f'{row} = {name!r} ({origin(name)})' for row, name in enumerate(names)), most=50)}"
    )
    return [model.config.label2id[name] for name in wanted]


@torch.no_grad()
def rescale(model: Any, new: Scale) -> None:
    """Change the units of the model's output, and not what it predicts."""
    if (old := Scale.of(model.config)) == new:
        return
    for layer in _output_layers(model, 1):
        layer.weight *= old.spread / new.spread
        if layer.bias is not None:
            layer.bias.copy_((layer.bias * old.spread + (old.centre - new.centre)) / new.spread)
    model.config.iwfit_scale = list(new)
    if new == Scale():
        del model.config.iwfit_scale


def match_scores(model: Any, known: Sequence[str], scores: np.ndarray, stage: str) -> None:
    """Give the model one output, in the scores' standard units. One that was trained for scores is kept."""
    kept = len(known) == 1 and model_problem(model.config) == SCORES
    if not kept:
        _replace_outputs(model, ["score"], {}, SCORES)
    centre = float(scores.mean()) if _output_layers(model, 1)[0].bias is not None else 0.0
    scale = Scale(centre, float(np.sqrt(np.mean((scores - centre) ** 2))) or 1.0)
    if kept:
        rescale(model, scale)
    model.config.iwfit_scale, model.config.problem_type = list(scale), SCORES
    say(f"{stage} scores: from {scores.min():g} to {scores.max():g}, with {'the trained' if kept else 'a new'} output")
