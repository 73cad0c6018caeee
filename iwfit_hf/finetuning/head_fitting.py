"""Linear probing before fine-tuning (Kumar et al. 2022): fits the output layer on the frozen model's features.

Under `noise_robust`, the same features give each row its first trust, from layers that were fitted without the row.
"""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import islice
from typing import Any

import datasets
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
from ..history.table import HistoryTable, trust_from_margins
from ..step.tasks import LossInputs, MultiLabel, Regression, SingleLabel, SoftLabels, likely_tasks
from ..utils.messages import InputError
from ..utils.tensors import preserved_random_state
from ..weighting import fixed
from ..weighting.config import WeightingConfig, refuse_unsuited
from . import head_solvers
from .head_solvers import Head, HeadData

MAX_ROWS = 10_000
Collator = Callable[[list], Mapping[str, Any]]
_SOLVERS: dict[str, Callable[[HeadData, Head], Head]] = {  # by the task's name
    SingleLabel.name: head_solvers.fit_single_label,
    SoftLabels.name: head_solvers.fit_single_label,
    MultiLabel.name: head_solvers.fit_multi_label,
    Regression.name: head_solvers.fit_regression,
}


def fit_head(
    model: nn.Module,
    dataset: columns.AnyDataset,
    collator: Collator,
    weighting: WeightingConfig,
    args: TrainingArguments,
    table: HistoryTable,
    scale: float = 1.0,
) -> None:
    """Replace the weights of the model's output layer by those of a linear model on that layer's inputs.

    At most `MAX_ROWS` rows are used: a random sample of a data set, or the first rows of a stream. Each process runs
    a share of them, and all end with the same weights. Under `noise_robust`, the rows' trust is started in `table`.
    """
    with _evaluating(model), preserved_random_state(args.device):
        rows = dataset
        if isinstance(dataset, IterableDataset):
            rows = list(islice(dataset, MAX_ROWS))
            weighting = replace(weighting, id_column=None)  # a stream may repeat its rows
        sample = np.random.default_rng(args.seed).permutation(len(rows))[:MAX_ROWS]
        layer, data = _extract_features(model, rows, sample, collator, args.per_device_train_batch_size)
        base_model = unwrap_peft_model(model)
        weights = fixed.fixed_weights(rows, base_model, weighting)
        if weights is not None:
            data = replace(data, weights=torch.from_numpy(weights[sample]).float())
        offsets = fixed.group_offsets(rows, base_model, weighting, layer.out_features)
        if offsets is not None:
            row_groups, by_group = offsets
            data = replace(data, logit_offsets=torch.from_numpy(by_group[row_groups[sample]]).float())
        is_confirmed = fixed.confirmed_rows(rows) if weighting.rule == "noise_robust" else None
        current = Head(
            _read(layer.weight), torch.zeros(layer.out_features) if layer.bias is None else _read(layer.bias)
        )

    problem_type = getattr(getattr(base_model, "config", None), "problem_type", None)
    tasks = likely_tasks(
        LossInputs(current.logits(data.features), data.labels, len(sample), problem_type=problem_type)
    )
    if not tasks:
        raise InputError(
            f"fit_head_first cannot fit {layer.out_features} outputs to {data.labels.shape[1]} labels a row. Check "
            "num_labels, or turn it off."
        )
    task = tasks[0]
    refuse_unsuited(weighting, task)
    class_weights = fixed.class_weights(dataset, base_model, weighting, layer.out_features)
    if class_weights is not None:
        data = replace(data, class_weights=torch.from_numpy(class_weights).float())
    class_ids = task.class_ids(data.labels)
    if class_ids is not None:
        data = _with_class_ids(data, class_ids, layer.out_features)
    is_used = data.weights > 0
    if not is_used.any():
        raise InputError("fit_head_first found no row with both a label and a weight. Check the labels and weights.")
    data, sample = data.select(is_used), sample[is_used.numpy()]
    is_finite = data.features.isfinite().all(1) & data.labels.reshape(len(sample), -1).isfinite().all(1)
    if not is_finite.all():
        position = sample[~is_finite.numpy()].min()
        raise InputError(
            f"fit_head_first met NaN or infinity in the label or the features of row {position}. Check it."
        )

    head = None
    margins = np.full(len(rows), np.nan, np.float32)
    if args.process_index == 0:
        if is_confirmed is not None:
            judged = head_solvers.out_of_fold_margins(data, layer.out_features)
            margins[sample] = judged.numpy()
            data = _weighted_by_trust(data, judged, torch.from_numpy(is_confirmed[sample]))
        head = _SOLVERS[task.name](data, current)
        if class_ids is not None:
            head = Head(scale * head.weight, scale * head.bias)
    head, margins = broadcast_object_list([head, margins])
    _assign(layer.weight, head.weight)
    if layer.bias is not None:
        _assign(layer.bias, head.bias)
    if is_confirmed is not None:
        known = len(rows) if rows is dataset else 0  # a stream's rows get their slots only as they arrive
        table.start_trust(margins[:known], is_confirmed[:known])


def _with_class_ids(data: HeadData, labels: Tensor, num_classes: int) -> HeadData:
    """Give the rows those labels, and weight each row by its class."""
    columns.check_labels(labels.numpy(), num_classes, range(len(labels)))
    weights = data.weights.where(labels >= 0, 0)
    if data.class_weights is not None:
        weights = weights * data.class_weights[labels.clamp(min=0)]
    return replace(data, labels=labels, weights=weights)


def _weighted_by_trust(data: HeadData, margins: Tensor, is_confirmed: Tensor) -> HeadData:
    """Weight the rows as `noise_robust` does: by the square root of their trust, with each class's total kept."""
    trust = trust_from_margins(margins).masked_fill(is_confirmed | margins.isnan(), 1)
    weights = data.weights * trust.sqrt()
    factors = data.labels.bincount(data.weights) / data.labels.bincount(weights)
    return replace(data, weights=weights * factors[data.labels])


# Reading the model


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    was_training = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in was_training.items():
            module.training = training


def _extract_features(
    model: nn.Module, dataset: columns.AnyDataset, sample: np.ndarray, collator: Collator, batch_size: int
) -> tuple[nn.Linear, HeadData]:
    """Return the output layer, and its inputs and the labels for the rows at the positions `sample`."""
    order = _lengths(dataset, sample).argsort(kind="stable")  # so that batches have little padding
    device = next(model.parameters()).device
    layer = None
    batches = {}
    # A sharded model needs as many forward passes in each process, so some processes repeat a batch.
    with PartialState().split_between_processes(list(range(0, len(sample), batch_size)), apply_padding=True) as starts:
        for start in starts:
            positions = sample[order[start : start + batch_size]].tolist()
            inputs = dict(collator([dataset[position] for position in positions]))
            if "labels" not in inputs:
                raise InputError('fit_head_first needs batches with "labels". Add them, or turn it off.')
            labels = inputs.pop("labels").float().reshape(len(positions), -1)
            inputs = send_to_device(inputs, device)
            if layer is None:
                layer, dropout = _find_output_layer(model, inputs, len(positions))
            # With the layer passing its input on, the model pools the features just as it pools the logits.
            with layer.register_forward_hook(lambda _layer, layer_inputs, _output: layer_inputs[0]):
                batches[start] = _logits(model, inputs).float().cpu(), labels
    assert layer is not None
    batches = dict(gather_object(list(batches.items())))  # as a dict, so that a repeated batch counts once
    features, labels = (torch.cat(part)[order.argsort()] for part in zip(*batches.values()))
    return layer, HeadData(features, labels, torch.ones(len(sample)), dropout, has_bias=layer.bias is not None)


def _lengths(dataset: columns.AnyDataset, positions: np.ndarray) -> np.ndarray:
    """Return the number of tokens of those rows, or zeros if the data set does not store them."""
    if "input_ids" not in columns.stored_columns(dataset):
        return np.zeros(len(positions))
    if isinstance(dataset, datasets.Dataset):
        tokens = dataset.with_format("arrow", columns=["input_ids"])[positions.tolist()]["input_ids"]
    else:
        tokens = [dataset[position]["input_ids"] for position in positions]
    return np.array([len(row) for row in tokens])


def _logits(model: nn.Module, inputs: Mapping[str, Any]) -> Tensor:
    outputs = model(**inputs)
    if isinstance(outputs, Mapping):
        return outputs["logits"]
    return outputs if isinstance(outputs, Tensor) else outputs[0]


def _find_output_layer(model: nn.Module, inputs: Mapping[str, Any], num_rows: int) -> tuple[nn.Linear, float]:
    """Return the last linear layer that runs, and the rate of an `nn.Dropout` that runs just before it.

    Raises `InputError` unless each row's logits are one of that layer's outputs.
    """
    calls: deque[tuple[nn.Module, Tensor]] = deque(maxlen=2)
    last_layer: nn.Linear | None = None
    last_output = torch.empty(0)
    dropout = 0.0

    def remember(module: nn.Module, module_inputs: tuple, output: Tensor) -> None:
        nonlocal last_layer, last_output, dropout
        calls.append((module, output))
        if isinstance(module, nn.Linear):
            last_layer = module
            last_output = output
            before, its_output = calls[0]
            dropout = before.p if isinstance(before, nn.Dropout) and its_output is module_inputs[0] else 0.0

    with ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, nn.Linear | nn.Dropout):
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
            return last_layer, dropout
    raise InputError(
        f"fit_head_first needs logits that come straight from a trainable nn.Linear, and those of {name} do not. "
        'Turn it off, or with PEFT pass task_type="SEQ_CLS" so that the head is trained.'
    )


def _read(parameter: Tensor) -> Tensor:
    whole = parameter.full_tensor() if isinstance(parameter, DTensor) else parameter
    return whole.detach().to("cpu", torch.float32, copy=True)


@torch.no_grad()
def _assign(parameter: Tensor, values: Tensor) -> None:
    tensor = values.to(parameter.device, parameter.dtype)
    if isinstance(parameter, DTensor):  # FSDP has sharded it, in an evaluation before training
        tensor = distribute_tensor(tensor, parameter.device_mesh, parameter.placements)
    parameter.copy_(tensor)
