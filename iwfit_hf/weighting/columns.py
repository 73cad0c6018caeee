"""Reads ids, fixed weights and labels from the training set, and checks them, before the first step."""

import math
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import datasets
import numpy as np
from torch.utils.data import IterableDataset

from ..messages import listing, suggestion
from .config import WeightingConfig
from .losses import IGNORE


def cell(row: Any, option: str, column: str) -> Any:
    if not isinstance(row, Mapping):
        raise ValueError(f"{option} needs rows that are mappings, and the training set has {type(row).__name__} rows.")
    if column not in row:
        raise ValueError(
            f'{option}="{column}" is not in the training set (columns: {listing(row)}).' + suggestion(column, row)
        )
    return row[column]


def as_id(value: Any) -> int | str:
    value = value.item() if hasattr(value, "item") else value
    if not isinstance(value, int | str):
        raise ValueError(f"id_column holds {value!r}. Ids must be integers or strings, with none missing.")
    return value


def as_weight(value: Any) -> float:
    """Anything that is no number becomes NaN, which `check_weights` reports with its row."""
    try:
        return float(value)
    except (TypeError, ValueError):
        return math.nan


def check_weights(weights: np.ndarray, ids: Any, source: str) -> None:
    bad = np.flatnonzero(~((weights >= 0) & np.isfinite(weights)))
    if len(bad):
        raise ValueError(
            f"{source} gives row {as_id(ids[bad[0]])!r} the weight {weights[bad[0]]:g}. Weights must be finite "
            "numbers of at least 0; a weight of 0 leaves a row out."
        )


def _stored_columns(dataset: Any) -> list[str]:
    if isinstance(dataset, datasets.Dataset):
        return dataset.column_names
    return list(dataset[0]) if isinstance(dataset, list) and isinstance(dataset[0], Mapping) else []


def read_column(dataset: Any, option: str, column: str) -> Sequence:
    if isinstance(dataset, datasets.Dataset):
        if column in dataset.column_names:
            return dataset.with_format("arrow", columns=[column])[:][column].to_pylist()
        if dataset.format["type"] != "custom":  # a transform may yet add it
            cell(dict.fromkeys(dataset.column_names), option, column)
    return [cell(dataset[index], option, column) for index in range(len(dataset))]


def read_ids(dataset: Any, column: str) -> list:
    ids = [as_id(value) for value in read_column(dataset, "id_column", column)]
    if len(set(map(type, ids))) > 1:
        raise ValueError(f'id_column="{column}" mixes integers and strings. Convert them to one kind.')
    if len(set(ids)) < len(ids):
        [(repeated, count)] = Counter(ids).most_common(1)
        raise ValueError(f'id_column="{column}" holds {repeated!r} {count} times. Give each row an id of its own.')
    return ids


def read_weights(dataset: Any, column: str, ids: Any) -> np.ndarray:
    weights = np.array([as_weight(value) for value in read_column(dataset, "weight_column", column)])
    check_weights(weights, ids, f'weight_column="{column}"')
    if not weights.any():
        raise ValueError(f'weight_column="{column}" is 0 in every row, so nothing would be learnt. Check the column.')
    return weights


def check_labels(labels: np.ndarray, num_labels: int, ids: Any) -> None:
    bad = np.flatnonzero(((labels < 0) | (labels >= num_labels)) & (labels != IGNORE))
    if len(bad):
        raise ValueError(
            f"Row {as_id(ids[bad[0]])!r} has the label {labels[bad[0]]}, and the model's labels run from 0 to "
            f"{num_labels - 1}. Renumber the labels from 0, or build the model with a larger num_labels."
        )


def check_stored_labels(dataset: Any, num_labels: int, ids: Any) -> None:
    """Check all the labels, where that costs no pass through the user's own code."""
    transformed = isinstance(dataset, datasets.Dataset) and dataset.format["type"] == "custom"
    for name in {"label", "labels"}.intersection([] if transformed else _stored_columns(dataset)):
        if isinstance(dataset, datasets.Dataset):
            labels = dataset.with_format("arrow", columns=[name])[:][name].to_numpy()
        else:
            labels = np.array([row[name] if isinstance(row[name], Integral) else IGNORE for row in dataset])
        if labels.dtype.kind == "i":
            check_labels(labels, num_labels, ids)


def class_weights(config: WeightingConfig, dataset: Any, model_config: Any, num_labels: int) -> np.ndarray:
    given = config.class_weights
    if given == "balanced":
        if isinstance(dataset, IterableDataset):
            raise ValueError('class_weights="balanced" cannot count a stream. Pass the weights themselves.')
        name = "labels" if "labels" in (_stored_columns(dataset) or dataset[0]) else "label"
        labels = np.array([as_weight(label) for label in read_column(dataset, "The label column", name)])
        if np.isnan(labels).any():
            raise ValueError(f'class_weights="balanced" needs class ids in "{name}". Pass the weights themselves.')
        check_labels(labels.astype(int), num_labels, range(len(labels)))
        counts = np.bincount(labels[labels != IGNORE].astype(int), minlength=num_labels)
        return counts.sum() / np.count_nonzero(counts) / counts.clip(min=1)
    if isinstance(given, Mapping):
        names = {name: index for index, name in (getattr(model_config, "id2label", None) or {}).items()}
        weights = np.ones(num_labels)
        for label, weight in given.items():
            index = names.get(label, label)
            if index not in range(num_labels):
                raise ValueError(
                    f"class_weights names the label {label!r}, and the model has {listing(names or range(num_labels))}"
                    f" (ids 0 to {num_labels - 1}).{suggestion(label, names)}"
                )
            weights[index] = weight
        return weights
    weights = np.array(given, dtype=float)
    if len(weights) != num_labels:
        raise ValueError(f"class_weights has {len(weights)} entries for {num_labels} classes. Give one a class.")
    return weights


def order_digest(dataset: Any) -> int | None:
    """A checksum of the token ids of a few rows, to notice a reordered data set at a resume."""
    if "input_ids" not in _stored_columns(dataset):
        return None
    sample = np.linspace(0, len(dataset) - 1, 32).astype(int).tolist()
    if isinstance(dataset, datasets.Dataset):
        rows = dataset.with_format("arrow", columns=["input_ids"])[sample]["input_ids"].to_pylist()
    else:
        rows = [dataset[index]["input_ids"] for index in sample]
    return zlib.crc32(str([row.tolist() if hasattr(row, "tolist") else row for row in rows]).encode())
