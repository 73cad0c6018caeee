"""Reads and checks the ids, fixed weights and labels of the training set."""

import math
import zlib
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from numbers import Integral
from typing import Any

import datasets
import numpy as np

from ..step.tasks import IGNORE_INDEX
from ..utils.messages import InputError, listing, suggestion

AnyDataset = Any  # Trainer takes a datasets.Dataset, a torch Dataset, or anything else that has rows
NUM_SAMPLED_ROWS = 32  # for the checks that would be too slow on every row


def _require_column(available: Collection[str], option: str, column: str) -> None:
    if column not in available:
        raise InputError(
            f'{option}="{column}" is not in the training set (columns: {listing(available)}).'
            + suggestion(column, available)
        )


def get_value(row: object, option: str, column: str) -> object:
    """Return `row[column]`. An error names `option`, the setting that asked for the column."""
    if not isinstance(row, Mapping):
        raise InputError(f"{option} needs rows that are mappings, and the training set has {type(row).__name__} rows.")
    _require_column(row, option, column)
    return row[column]


def as_id(value: object) -> int | str:
    """Convert a value of the id column, which may be a NumPy or torch scalar, to a Python one."""
    if hasattr(value, "item"):
        value = value.item()
    if not isinstance(value, int | str):
        raise InputError(f"id_column holds {value!r}. Ids must be integers or strings, with none missing.")
    return value


def as_number(value: object) -> float:
    """Convert a value to a float, or to NaN if it is not a number."""
    try:
        return float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return math.nan


def as_weight(value: object) -> float:
    """Convert a value of the weight column. A non-number becomes NaN, which `check_weights` reports."""
    weight = as_number(value)
    if math.isnan(weight) and (isinstance(value, list | tuple | Mapping) or getattr(value, "ndim", 0) > 0):
        kind = "mappings" if isinstance(value, Mapping) else "lists"
        raise InputError(
            f"weight_column holds {kind}, and a row takes one weight. Give one number a row. To leave single tokens "
            "out, set their labels to -100."
        )
    return weight


def check_weights(weights: np.ndarray, ids: Sequence, source: str) -> None:
    """Raise `InputError` for the first weight that is negative or not finite. `source` names their origin."""
    invalid = np.flatnonzero(~((weights >= 0) & np.isfinite(weights)))
    if len(invalid):
        row = invalid[0]
        raise InputError(
            f"{source} gives row {as_id(ids[row])!r} the weight {weights[row]:g}. Weights must be finite "
            "numbers of at least 0; a weight of 0 leaves a row out."
        )


def _stored_columns(dataset: AnyDataset) -> list[str]:
    """Return the names of the columns that can be read without running the user's code."""
    if isinstance(dataset, datasets.Dataset):
        return dataset.column_names
    if isinstance(dataset, list) and isinstance(dataset[0], Mapping):
        return list(dataset[0])
    return []


def _has_transform(dataset: AnyDataset) -> bool:
    return isinstance(dataset, datasets.Dataset) and dataset.format["type"] == "custom"


def has_column(dataset: AnyDataset, column: str) -> bool:
    """Whether the column is stored in the data set, or added to its rows by a transform."""
    if isinstance(dataset, datasets.Dataset) and column in dataset.column_names:
        return True
    return len(dataset) > 0 and isinstance(dataset[0], Mapping) and column in dataset[0]


def _sample_positions(dataset: AnyDataset) -> list[int]:
    return np.linspace(0, len(dataset) - 1, NUM_SAMPLED_ROWS).astype(int).tolist()


def read_column(dataset: AnyDataset, option: str, column: str) -> Sequence:
    """Return a column's value in each row. An error names `option`, the setting that asked for the column."""
    if isinstance(dataset, datasets.Dataset):
        if column in dataset.column_names:
            return dataset.with_format("arrow", columns=[column])[:][column].to_pylist()
        if not _has_transform(dataset):  # which could add the column
            _require_column(dataset.column_names, option, column)
    return [get_value(dataset[index], option, column) for index in range(len(dataset))]


def read_ids(dataset: AnyDataset, column: str) -> list:
    """Return each row's id, after checking that the ids are distinct and of one type."""
    ids = [as_id(value) for value in read_column(dataset, "id_column", column)]
    if len(set(map(type, ids))) > 1:
        raise InputError(f'id_column="{column}" mixes integers and strings. Convert them to one kind.')
    if len(set(ids)) < len(ids):
        [(repeated, count)] = Counter(ids).most_common(1)
        raise InputError(f'id_column="{column}" holds {repeated!r} {count} times. Give each row an id of its own.')
    return ids


def read_weights(dataset: AnyDataset, column: str, ids: Sequence) -> np.ndarray:
    """Return each row's fixed weight, after checking them. `ids` name the rows in errors."""
    weights = np.array([as_weight(value) for value in read_column(dataset, "weight_column", column)])
    check_weights(weights, ids, f'weight_column="{column}"')
    if not weights.any():
        raise InputError(f'weight_column="{column}" is 0 in every row, so nothing would be learnt. Check the column.')
    return weights


def check_labels(labels: np.ndarray, num_labels: int, ids: Sequence) -> None:
    """Raise `InputError` for the first label that is neither a class id nor -100. `ids` name the rows in errors."""
    invalid = np.flatnonzero(((labels < 0) | (labels >= num_labels)) & (labels != IGNORE_INDEX))
    if len(invalid):
        row = invalid[0]
        raise InputError(
            f"Row {as_id(ids[row])!r} has the label {labels[row]}, and the model's labels run from 0 to "
            f"{num_labels - 1}. Renumber the labels from 0, or build the model with a larger num_labels."
        )


def check_stored_labels(dataset: AnyDataset, num_labels: int, ids: Sequence) -> None:
    """Run `check_labels` on the whole data set, if its labels can be read without running the user's code."""
    if _has_transform(dataset):
        return
    for name in {"label", "labels"}.intersection(_stored_columns(dataset)):
        if isinstance(dataset, datasets.Dataset):
            labels = dataset.with_format("arrow", columns=[name])[:][name].to_numpy()
        else:
            labels = np.array([row[name] if isinstance(row[name], Integral) else IGNORE_INDEX for row in dataset])
        if labels.dtype.kind == "i":
            check_labels(labels, num_labels, ids)


def read_labels(dataset: AnyDataset) -> tuple[str, Sequence]:
    """Return the name of the label column, and the labels as the collator gets them."""
    first = dataset[0]
    name = "labels" if isinstance(first, Mapping) and "labels" in first else "label"
    labels = read_column(dataset, "The label column", name)
    if _has_transform(dataset):
        changes_labels = any(labels[row] != dataset[row].get(name) for row in _sample_positions(dataset))
        if changes_labels:
            labels = [get_value(dataset[row], "The label column", name) for row in range(len(dataset))]
    return name, labels


def order_digest(dataset: AnyDataset) -> int | None:
    """Return a checksum of some rows' token ids, by which a reordering shows. It is None if none are stored."""
    if "input_ids" not in _stored_columns(dataset):
        return None
    sample = _sample_positions(dataset)
    if isinstance(dataset, datasets.Dataset):
        rows = dataset.with_format("arrow", columns=["input_ids"])[sample]["input_ids"].to_pylist()
    else:
        rows = [dataset[index]["input_ids"] for index in sample]
    return zlib.crc32(str([row.tolist() if hasattr(row, "tolist") else row for row in rows]).encode())
