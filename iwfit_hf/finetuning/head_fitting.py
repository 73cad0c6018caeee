"""Linear probing before fine-tuning (Kumar et al. 2022): fits the output layer on the frozen model's features."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from accelerate import PartialState
from accelerate.utils import broadcast_object_list, gather_object, send_to_device
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils.data import IterableDataset
from transformers import TrainingArguments
from transformers.trainer_utils import unwrap_peft_model

from ..history import columns
from ..utils.messages import InputError
from ..utils.tensors import preserved_random_state
from ..weighting.config import WeightingConfig
from ..weighting.fixed import class_weights, fixed_weights
from . import head_solvers

MAX_ROWS = 10_000
Collator = Callable[[list], Mapping[str, Any]]


def fit_head(
    model: nn.Module,
    dataset: columns.AnyDataset,
    collator: Collator,
    weighting: WeightingConfig,
    args: TrainingArguments,
) -> None:
    """Replace the weights of the model's output layer by those of a linear model on that layer's inputs.

    At most `MAX_ROWS` rows are used: a random sample of a data set, or the first rows of a stream. Each process runs
    a share of them, and all end with the same weights.
    """
    was_training = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad(), preserved_random_state(args.device):
            layer, features, labels, weights = _extract_features(model, dataset, collator, weighting, args)
    finally:
        for module, training in was_training.items():
            module.training = training

    config = getattr(unwrap_peft_model(model), "config", None)
    solver = _choose_solver(getattr(config, "problem_type", None), labels, layer.out_features)
    if solver is head_solvers.fit_single_label:
        labels = labels.reshape(len(labels), -1)
        labels = labels[:, 0].astype(int) if labels.shape[1] == 1 else labels.argmax(1)  # ids, or soft labels
        columns.check_labels(labels, layer.out_features, range(len(labels)))
        weights = np.where(labels >= 0, weights, 0)
        if weighting.class_weights is not None:
            id2label = getattr(config, "id2label", None) or {}
            weight_by_class = class_weights(weighting.class_weights, dataset, id2label, layer.out_features)
            weights *= weight_by_class[labels.clip(min=0)]
    is_used = weights > 0
    if not is_used.any():
        raise InputError("fit_head_first found no row with both a label and a weight. Check the labels and weights.")

    fitted = None
    if args.process_index == 0:
        has_bias = layer.bias is not None
        fitted = solver(features[is_used], labels[is_used], weights[is_used], layer.out_features, has_bias)
    [(weight, bias)] = broadcast_object_list([fitted])
    _assign(layer.weight, weight)
    if layer.bias is not None:
        _assign(layer.bias, bias)


def _extract_features(
    model: nn.Module,
    dataset: columns.AnyDataset,
    collator: Collator,
    weighting: WeightingConfig,
    args: TrainingArguments,
) -> tuple[nn.Linear, np.ndarray, np.ndarray, np.ndarray]:
    """Return the output layer, and for each sampled row the layer's input, the label and the fixed weight."""
    if isinstance(dataset, IterableDataset):
        dataset = list(islice(dataset, MAX_ROWS))
        weighting = replace(weighting, id_column=None)  # a stream may repeat its rows
    sample = np.random.default_rng(args.seed).permutation(len(dataset))[:MAX_ROWS].tolist()
    all_weights = fixed_weights(dataset, unwrap_peft_model(model), weighting)
    batch_size = args.per_device_train_batch_size
    device = next(model.parameters()).device
    layer = None
    batches = {}
    # A sharded model needs as many forward passes in each process, so some processes repeat a batch.
    with PartialState().split_between_processes(list(range(0, len(sample), batch_size)), apply_padding=True) as starts:
        for start in starts:
            indices = sample[start : start + batch_size]
            weights = np.ones(len(indices)) if all_weights is None else all_weights[indices]
            inputs = dict(collator([dataset[index] for index in indices]))
            if "labels" not in inputs:
                raise InputError('fit_head_first needs batches with "labels". Add them, or turn it off.')
            labels = inputs.pop("labels").double().numpy()
            inputs = send_to_device(inputs, device)
            if layer is None:
                layer = _find_output_layer(model, inputs, len(indices))
            # With the layer passing its input on, the model pools the features just as it pools the logits.
            with layer.register_forward_hook(lambda _layer, layer_inputs, _output: layer_inputs[0]):
                batches[start] = _logits(model, inputs).float().cpu().numpy(), labels, weights
    assert layer is not None
    batches = dict(gather_object(list(batches.items())))  # as a dict, so that a repeated batch counts once
    features, labels, weights = (np.concatenate(part) for part in zip(*batches.values()))
    return layer, features, labels, weights


def _logits(model: nn.Module, inputs: Mapping[str, Any]) -> Tensor:
    outputs = model(**inputs)
    if isinstance(outputs, Mapping):
        return outputs["logits"]
    return outputs if isinstance(outputs, Tensor) else outputs[0]


def _find_output_layer(model: nn.Module, inputs: Mapping[str, Any], num_rows: int) -> nn.Linear:
    """Return the last linear layer that runs, after checking that each row's logits are one of its outputs."""
    last_layer: nn.Linear | None = None
    last_output = torch.empty(0)

    def remember(layer: nn.Linear, layer_inputs: tuple, output: Tensor) -> None:
        nonlocal last_layer, last_output
        last_layer = layer
        last_output = output

    with ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, nn.Linear):
                hooks.enter_context(module.register_forward_hook(remember))
        logits = _logits(model, inputs)

    name = type(unwrap_peft_model(model)).__name__
    if logits.ndim != 2 or len(logits) != num_rows:
        raise InputError(
            f"fit_head_first is for models that classify or score whole texts, and {name} gives logits of the shape "
            f"{tuple(logits.shape)} for {num_rows} rows. Turn it off."
        )
    if last_layer is not None and last_layer.out_features == logits.shape[1] and last_layer.weight.requires_grad:
        # A decoder's classifier runs the layer on every token, and takes one token's output.
        outputs = last_output.to(logits).reshape(num_rows, -1, last_layer.out_features)
        token_gives_logits = (outputs == logits[:, None]).all(dim=2)
        if token_gives_logits.any(dim=1).all():
            return last_layer
    raise InputError(
        f"fit_head_first needs logits that come straight from a trainable nn.Linear, and those of {name} do not. "
        'Turn it off, or with PEFT pass task_type="SEQ_CLS" so that the head is trained.'
    )


def _choose_solver(problem_type: str | None, labels: np.ndarray, num_labels: int) -> head_solvers.Solver:
    if problem_type == "regression" or (problem_type is None and num_labels == 1):
        return head_solvers.fit_regression
    has_label_for_each_output = labels.size == len(labels) * num_labels
    if has_label_for_each_output and problem_type != "single_label_classification":
        return head_solvers.fit_multi_label
    return head_solvers.fit_single_label


@torch.no_grad()
def _assign(parameter: Tensor, values: np.ndarray) -> None:
    tensor = torch.from_numpy(values).to(parameter.device, parameter.dtype)
    if isinstance(parameter, DTensor):  # FSDP has sharded it, in an evaluation before training
        tensor = distribute_tensor(tensor, parameter.device_mesh, parameter.placements)
    parameter.copy_(tensor)
