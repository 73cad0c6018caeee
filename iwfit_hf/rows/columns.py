"""Reads ids, fixed weights and labels from the training set, and checks them, before the first step."""

import math
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import datasets
import numpy as np

from ..messages import listing, suggestion
from ..tasks.base import IGNORE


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


def as_number(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        return math.nan


def as_weight(value: Any) -> float:
    """A single value that is no number becomes NaN, which `check_weights` reports with its row."""
    weight = as_number(value)
    if math.isnan(weight) and (isinstance(value, list | tuple | Mapping) or np.ndim(value) > 0):
        raise ValueError(
            f"weight_column holds {'mappings' if isinstance(value, Mapping) else 'lists'}, and a row takes one "
            "weight. Give one number a row. To leave single tokens out, set their labels to -100."
        )
    return weight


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


def _is_transformed(dataset: Any) -> bool:
    return isinstance(dataset, datasets.Dataset) and dataset.format["type"] == "custom"


def _sample(dataset: Any) -> list[int]:
    return np.linspace(0, len(dataset) - 1, 32).astype(int).tolist()


def read_column(dataset: Any, option: str, column: str) -> Sequence:
    if isinstance(dataset, datasets.Dataset):
        if column in dataset.column_names:
            return dataset.with_format("arrow", columns=[column])[:][column].to_pylist()
        if not _is_transformed(dataset):  # a transform may yet add it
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
    for name in {"label", "labels"}.intersection([] if _is_transformed(dataset) else _stored_columns(dataset)):
        if isinstance(dataset, datasets.Dataset):
            labels = dataset.with_format("arrow", columns=[name])[:][name].to_numpy()
        else:
            labels = np.array([row[name] if isinstance(row[name], Integral) else IGNORE for row in dataset])
        if labels.dtype.kind == "i":
            check_labels(labels, num_labels, ids)


def read_labels(dataset: Any) -> tuple[str, Sequence]:
    """The name of the label column, and the labels as the collator gets them."""
    name = "labels" if isinstance(first := dataset[0], Mapping) and "labels" in first else "label"
    labels = read_column(dataset, "The label column", name)
    if _is_transformed(dataset) and any(labels[row] != dataset[row].get(name) for row in _sample(dataset)):
        labels = [cell(dataset[row], "The label column", name) for row in range(len(dataset))]
    return name, labels


def order_digest(dataset: Any) -> int | None:
    """A checksum of the token ids of a few rows, to notice a reordered data set at a resume."""
    if "input_ids" not in _stored_columns(dataset):
        return None
    sample = _sample(dataset)
    if isinstance(dataset, datasets.Dataset):
        rows = dataset.with_format("arrow", columns=["input_ids"])[sample]["input_ids"].to_pylist()
    else:
        rows = [dataset[index]["input_ids"] for index in sample]
    return zlib.crc32(str([row.tolist() if hasattr(row, "tolist") else row for row in rows]).encode())
