"""Changes a model's output layer: its classes by name, the scale of its scores, and its calibration."""

import re
from collections.abc import Callable
from itertools import chain

import numpy as np
import torch
from torch import nn
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import PreTrainedModel

from ..data.spelling import label_finder, label_key, sort_labels
from ..evaluation.calibration import Calibration
from ..evaluation.problems import LabelCounts, Problem, Scale, output_names, problem_for
from ..evaluation.scores import Predictions
from ..utils.messages import InputError, listing, say, suggestion
from ..utils.workarounds import gathered_parameters

OUTPUT_LAYER = re.compile(r"(^|\.)(out_proj|classifier|score|logits_proj)(\.modules_to_save\.\w+)?$")  # or PEFT's copy


def resolve_label_map(label_map: dict[str, str], earlier: list[str], target: list[str]) -> dict[str, str]:
    """Check `--label_map`, and return it as a map from an earlier label's `label_key` to a label of the target."""

    def find(name: str, known: list[str], owner: str) -> str:
        label = label_finder(known)(name)
        if label is None:
            hint = suggestion(name, known)
            raise InputError(f'--label_map names "{name}", which is no label of {owner} ({listing(known)}).{hint}')
        return label

    return {
        label_key(find(old, earlier, "the source or the model")): find(new, target, "the target")
        for old, new in label_map.items()
    }


def _output_layers(model: PreTrainedModel, width: int) -> list[nn.Linear]:
    """Find the output layer. A model that reads in both directions has two, and so has one under PEFT."""
    layers = [
        module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear)
        and OUTPUT_LAYER.search(name)
        and not name.startswith(f"{model.base_model_prefix}.")
        and module.out_features == width
    ]
    if not layers:
        raise InputError(
            f"The output layer of {type(model).__name__} was not found, so its classes cannot be changed."
        )
    return layers


def _add_output_layers_to_adapter(model: PreTrainedModel) -> None:
    """Have PEFT train and save the output layer, as it does by itself only under `task_type="SEQ_CLS"`."""
    from peft.utils import ModulesToSaveWrapper

    layers = _output_layers(model, model.config.num_labels)
    if any(layer.weight.requires_grad for layer in layers):
        return
    config = model.peft_config[model.active_adapter]
    base = model.get_base_model()
    for name, module in list(base.named_modules()):
        if module in layers:
            wrapper = ModulesToSaveWrapper(module, model.active_adapter)
            wrapper.set_adapter(model.active_adapter)
            base.set_submodule(name, wrapper)
            config.modules_to_save = [*(config.modules_to_save or []), name]


def _replace_outputs(model: PreTrainedModel, names: list[str], old_ids: dict[str, list[int]], problem: str) -> None:
    """Give the model an output for each name. It starts as the mean of its `old_ids`, or at random without any."""
    for layer in _output_layers(model, model.config.num_labels):
        new_layer = nn.Linear(layer.in_features, len(names), bias=layer.bias is not None).to(layer.weight)
        nn.init.normal_(new_layer.weight, std=0.02)
        if new_layer.bias is not None:
            nn.init.zeros_(new_layer.bias)
        with torch.no_grad():
            for new, old in zip(new_layer.parameters(), layer.parameters()):
                for row, name in enumerate(names):
                    if old_ids.get(name):
                        new[row] = old[old_ids[name]].mean(0)
        if hasattr(model, "peft_config"):  # An adapter's checkpoint has only what PEFT has made trainable.
            new_layer.requires_grad_(layer.weight.requires_grad)
        layer.weight = new_layer.weight
        layer.bias = new_layer.bias
        layer.out_features = len(names)
    model.config.id2label = dict(enumerate(names))
    model.config.label2id = {name: row for row, name in enumerate(names)}
    model.config.problem_type = problem
    vars(model.config).pop("iwfit_scale", None)
    Calibration().store(model.config)
    model.num_labels = len(names)
    if hasattr(model, "peft_config"):
        _add_output_layers_to_adapter(model)


def _match_classes(model: PreTrainedModel, trained: Problem, problem: Problem, stage: str) -> None:
    """Classes that match by name keep their weights, as do the model's others. If none matches, all start afresh."""
    known = trained.output_names
    old_ids = problem.kept_outputs(trained)
    wanted = list(old_ids)
    if not any(old_ids.values()):
        if known:
            say(f"{stage}: no label matches the model's ({listing(known)}). --label_map OLD=NEW would pair them.")
        _replace_outputs(model, wanted, {}, problem.name)
        return

    matched = set(chain(*old_ids.values()))
    for row, name in enumerate(known):
        if row not in matched:
            old_ids.setdefault(name, []).append(row)
    names = list(old_ids)
    if all(old_ids.values()):
        names.sort(key=lambda name: old_ids[name])  # nothing is new, so the ids stay
    elif len(names) > len(wanted):
        names = sort_labels(names)
    _replace_outputs(model, names, old_ids, problem.name)

    mapping = []
    for row, name in enumerate(names):
        origin = f"keeps output {listing(old_ids[name])}" if old_ids[name] else "new"
        if name not in wanted:
            origin += ", not in this data"
        mapping.append(f"{row} = {name!r} ({origin})")
    say(f"{stage} labels are matched by name to the model's outputs: {listing(mapping, max_items=50)}")


@torch.no_grad()
def rescale(model: PreTrainedModel, new: Scale) -> None:
    """Change the units of the model's output, and not what it predicts."""
    old = Scale.from_config(model.config)
    if old == new:
        return
    for layer in _output_layers(model, 1):
        with gathered_parameters(model, layer):
            layer.weight.mul_(old.spread / new.spread)
            if layer.bias is not None:
                layer.bias.copy_((layer.bias * old.spread + (old.centre - new.centre)) / new.spread)
    model.config.iwfit_scale = list(new)
    if new == Scale():
        del model.config.iwfit_scale


def _match_scores(model: PreTrainedModel, trained: Problem, problem: Problem, scores: np.ndarray, stage: str) -> None:
    """Give the model one output, in the scores' standard units. An output that was trained for scores is kept."""
    kept = any(problem.kept_outputs(trained).values())
    if not kept:
        _replace_outputs(model, ["score"], {}, problem.name)
    centre = float(scores.mean()) if _output_layers(model, 1)[0].bias is not None else 0.0
    scale = Scale(centre, float(np.sqrt(np.mean((scores - centre) ** 2))) or 1.0)
    if kept:
        rescale(model, scale)
    model.config.iwfit_scale = list(scale)
    model.config.problem_type = problem.name
    output = "keeps its trained output layer" if kept else "gets a new output layer"
    say(f"{stage} scores run from {scores.min():g} to {scores.max():g}. The model {output}.")


def match_outputs(model: PreTrainedModel, trained: Problem, problem: Problem, labels: np.ndarray, stage: str) -> None:
    """Change a model whose outputs were `trained` for one problem, so that it can learn those labels of another."""
    if problem.has_classes:
        _match_classes(model, trained, problem, stage)
    else:
        _match_scores(model, trained, problem, labels, stage)


@torch.no_grad()
def calibrate(
    model: PreTrainedModel, held_out: Predictions, counts: LabelCounts, enabled: bool = True
) -> Callable[[np.ndarray], np.ndarray]:
    """Fit the calibration on held-out rows, and return a function from the model's old logits to its new ones.

    The temperature and the thresholds go into the output layer, so that `pipeline` gives the same labels. The rest
    goes into the config. Unless it is `enabled`, the layer stays as it is.
    """
    problem = problem_for(model.config).uncalibrated(counts)
    calibration = problem.calibration
    if enabled:
        calibration = problem.fit_calibration(problem.decode_labels(held_out.labels), held_out.logits, counts)
    temperature = calibration.temperature or 1.0
    bias = np.zeros(model.config.num_labels, np.float32)
    if calibration.temperature:
        layers = _output_layers(model, model.config.num_labels)
        if layers[0].bias is not None:
            bias += [calibration.decision_offsets.get(name, 0) for name in output_names(model.config)]
            calibration = calibration.with_decisions_in_layer()
        for layer in layers:
            with gathered_parameters(model, layer):
                layer.weight.div_(temperature)
                if layer.bias is not None:
                    offsets = torch.from_numpy(bias).to(layer.bias.device, layer.bias.dtype)
                    if isinstance(layer.bias, DTensor):  # under FSDP, each process has a part of it
                        offsets = distribute_tensor(offsets, layer.bias.device_mesh, layer.bias.placements)
                    layer.bias.div_(temperature).add_(offsets)
    calibration.store(model.config)
    return lambda logits: logits / temperature + bias
