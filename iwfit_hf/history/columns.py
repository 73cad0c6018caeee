"""Reads and checks the ids, fixed weights, labels and groups of a data set."""

import math
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from torch.utils.data import IterableDataset

from ..data.spelling import label_key
from ..data.tables import arrow_column
from ..step.tasks import IGNORE_INDEX
from ..utils.messages import InputError, listing, suggestion, warn

AnyDataset = Any  # Trainer takes a datasets.Dataset, a torch Dataset, or anything else that has rows
DEFAULT_ID_COLUMN = "id"
NO_GROUP = "(empty)"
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


def check_weights(weights: np.ndarray, ids: Sequence | pd.Index, source: str) -> None:
    """Raise `InputError` for the first weight that is negative or not finite. `source` names their origin."""
    invalid = np.flatnonzero(~((weights >= 0) & np.isfinite(weights)))
    if len(invalid):
        row = invalid[0]
        raise InputError(
            f"{source} gives row {as_id(ids[row])!r} the weight {weights[row]:g}. Weights must be finite "
            "numbers of at least 0; a weight of 0 leaves a row out."
        )


def stored_columns(dataset: AnyDataset) -> list[str]:
    """Return the names of the columns that can be read without running the user's code."""
    if isinstance(dataset, datasets.Dataset):
        return dataset.column_names
    if isinstance(dataset, list) and dataset and isinstance(dataset[0], Mapping):
        return list(dataset[0])
    return []


def has_transform(dataset: AnyDataset) -> bool:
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
            return arrow_column(dataset, column).to_pylist()
        if not has_transform(dataset):  # which could add the column
            _require_column(dataset.column_names, option, column)
    return [get_value(dataset[index], option, column) for index in range(len(dataset))]


def as_ids(values: Sequence | pa.Array | pa.ChunkedArray | pd.Index) -> pd.Index:
    """Convert ids to an index of int64, uint64 or Arrow strings, none of which needs a Python object for each id."""
    if isinstance(values, pd.Index):
        return values
    if not isinstance(values, pa.Array | pa.ChunkedArray):
        needs_all_bits = any(isinstance(value, int) and value >= 2**63 for value in values)
        values = pa.array(values, pa.uint64() if needs_all_bits else None)
    if pa.types.is_integer(values.type):
        return pd.Index(np.asarray(values, np.uint64 if values.type == pa.uint64() else np.int64))
    strings = values.cast(pa.large_string())
    if isinstance(strings, pa.ChunkedArray):  # from which each lookup would first join the chunks
        strings = strings.combine_chunks()
    return pd.Index(pd.arrays.ArrowExtensionArray(strings))


def read_id_column(dataset: AnyDataset, column: str) -> pd.Index:
    """Return each row's id, after checking that the ids are distinct and of one type."""
    values: Any = None
    if isinstance(dataset, datasets.Dataset) and column in dataset.column_names:
        values = arrow_column(dataset, column)
        is_id_type = pa.types.is_integer(values.type) or values.type in (pa.string(), pa.large_string())
        if values.null_count or not is_id_type:
            values = None  # `as_id` names the value that is no id
    if values is None:
        values = [as_id(value) for value in read_column(dataset, "id_column", column)]
        if len(set(map(type, values))) > 1:
            raise InputError(f'id_column="{column}" mixes integers and strings. Convert them to one kind.')
    try:
        ids = as_ids(values)
    except OverflowError as error:
        raise InputError(f'id_column="{column}" has integers that 64 bits cannot hold. Make them strings.') from error
    in_order = pa.array(ids).sort()  # a hash table would take several times the ids' memory
    if pc.any(pc.equal(in_order[1:], in_order[:-1])).as_py():
        counts = ids.value_counts()
        repeated = as_id(counts.index[0])
        raise InputError(
            f'id_column="{column}" holds {repeated!r} {counts.iloc[0]} times. Give each row an id of its own.'
        )
    return ids.rename(column)


def find_ids(dataset: AnyDataset, id_column: str | None = None, explain: bool = False) -> pd.Index | None:
    """Return the ids in `id_column`, or else those of a stored column "id" that identifies the rows, or else None.

    The index has the column's name. With `explain`, a warning says why a column "id" is passed over.
    """
    if id_column:
        return as_ids([]) if isinstance(dataset, IterableDataset) else read_id_column(dataset, id_column)
    try:
        return read_id_column(dataset, DEFAULT_ID_COLUMN) if DEFAULT_ID_COLUMN in stored_columns(dataset) else None
    except InputError as error:
        if explain:
            warn(f'The column "id" does not identify the rows, so they are known by their positions. {error}')
        return None


def row_ids(dataset: AnyDataset, id_column: str | None = None) -> pd.Index:
    """Return the ids of any split, which may lack `id_column`. Rows without ids get a `RangeIndex`."""
    ids = find_ids(dataset, id_column if id_column and has_column(dataset, id_column) else None)
    return pd.RangeIndex(len(dataset)) if ids is None else ids


def read_weights(dataset: AnyDataset, column: str, ids: Sequence | pd.Index) -> np.ndarray:
    """Return each row's fixed weight, after checking them. `ids` name the rows in errors."""
    weights = np.array([as_weight(value) for value in read_column(dataset, "weight_column", column)])
    check_weights(weights, ids, f'weight_column="{column}"')
    if not weights.any():
        raise InputError(f'weight_column="{column}" is 0 in every row, so nothing would be learnt. Check the column.')
    return weights


def check_labels(labels: np.ndarray, num_labels: int, ids: Sequence | pd.Index) -> None:
    """Raise `InputError` for the first label that is neither a class id nor -100. `ids` name the rows in errors."""
    invalid = np.flatnonzero(((labels < 0) | (labels >= num_labels)) & (labels != IGNORE_INDEX))
    if len(invalid):
        row = invalid[0]
        raise InputError(
            f"Row {as_id(ids[row])!r} has the label {labels[row]}, and the model's labels run from 0 to "
            f"{num_labels - 1}. Renumber the labels from 0, or build the model with a larger num_labels."
        )


def stored_labels(dataset: AnyDataset) -> Iterator[np.ndarray]:
    """Yield each label column that can be read without running the user's code. A label that is no number is NaN."""
    for name in sorted({"labels", "label"}.intersection(stored_columns(dataset)), reverse=True):
        if isinstance(dataset, datasets.Dataset):
            labels = arrow_column(dataset, name).to_numpy()
        else:
            labels = np.array([as_number(row[name]) for row in dataset])
        if labels.dtype.kind in "biuf":
            yield labels


def read_labels(dataset: AnyDataset) -> tuple[str, Sequence]:
    """Return the name of the label column, and the labels as the collator gets them."""
    first = dataset[0]
    name = "labels" if isinstance(first, Mapping) and "labels" in first else "label"
    labels = read_column(dataset, "The label column", name)
    if has_transform(dataset):
        changes_labels = any(labels[row] != dataset[row].get(name) for row in _sample_positions(dataset))
        if changes_labels:
            labels = [get_value(dataset[row], "The label column", name) for row in range(len(dataset))]
    return name, labels


def group_names(values: Iterable) -> np.ndarray:
    """Return each row's group as text. Values that differ only in case, spacing or number format are one group."""
    cells = pd.Series([value.item() if isinstance(value, np.generic) else value for value in values], dtype=object)
    cells = cells.fillna("").map(str)
    first_spellings: dict[str, str] = {}
    names = {}
    for cell in cells.unique():
        names[cell] = first_spellings.setdefault(label_key(cell), cell.strip() or NO_GROUP)
    return cells.map(names).to_numpy(dtype=object)


def read_groups(dataset: AnyDataset, column: str) -> np.ndarray:
    return group_names(read_column(dataset, "group_column", column))


def order_digest(dataset: AnyDataset) -> int | None:
    """Return a checksum of some rows' token ids, by which a reordering shows. It is None if none are stored."""
    if "input_ids" not in stored_columns(dataset):
        return None
    sample = _sample_positions(dataset)
    if isinstance(dataset, datasets.Dataset):
        rows = dataset.with_format("arrow", columns=["input_ids"])[sample]["input_ids"].to_pylist()
    else:
        rows = [dataset[index]["input_ids"] for index in sample]
    return zlib.crc32(str([row.tolist() if hasattr(row, "tolist") else row for row in rows]).encode())
