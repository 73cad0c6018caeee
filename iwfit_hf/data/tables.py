"""A file's rows as an Arrow table."""

import json
import uuid
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from typing import Any

import datasets
import numpy as np
import pyarrow as pa

from .limits import Budget

BATCH_ROWS = 5000


@dataclass
class Table:
    """A file's rows with all their columns. `numbers` counts from 1, as an editor or a spreadsheet shows the file."""

    data: pa.Table
    file: str
    numbers: np.ndarray
    objects: list[dict] | None = None  # a JSON file's own rows, if it is read verbatim
    padded: bool = False  # whether the cells still have the padding that a grid's lose for training

    def class_names(self, column: str) -> list[str] | None:
        """The names that `datasets` stored with a column of ids, or of lists of ids."""
        if b"huggingface" not in (self.data.schema.metadata or {}):
            return None
        feature = datasets.Features.from_arrow_schema(self.data.select([column]).schema)[column]
        return getattr(getattr(feature, "feature", feature), "names", None)


def as_text(value: Any) -> str | None:
    if value is None or value != value:
        return None
    text = json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, dict | list) else str(value)
    return text.encode(errors="replace").decode()  # JSON can hold half of a surrogate pair


def text_array(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    return pa.array(map(as_text, column.to_pylist(maps_as_pydicts="lossy")), pa.string())


def _array(values: list) -> pa.Array:
    """Numbers and booleans keep their type. Mixed and nested values become text."""
    kinds = set(map(type, values)) - {type(None)}
    if kinds in ({str}, {bool}, set()) or kinds <= {int, float}:
        try:
            return pa.array(values)
        except (OverflowError, UnicodeError, pa.ArrowException):
            pass
    return pa.array(map(as_text, values), pa.string())


def plain_types(data: pa.Table, keep_nested: bool) -> pa.Table:
    """The table in types that `datasets` and Arrow's own functions take. Other columns become text."""
    for place, field in enumerate(data.schema):
        column = data.column(place)
        if pa.types.is_dictionary(field.type):
            column = column.cast(field.type.value_type)
        elif field.type in (pa.string_view(), pa.binary_view()):
            column = column.cast(pa.large_string() if field.type == pa.string_view() else pa.large_binary())
        elif str(getattr(field.type, "extension_name", "")).startswith("pandas."):  # whose storage is a bare number
            column = pa.array(column.to_pandas().astype("string"), pa.string())
        elif not (keep_nested and pa.types.is_nested(field.type)):
            try:
                datasets.Features.from_arrow_schema(pa.schema([field]))
                continue
            except ValueError:
                column = text_array(column)
        data = data.set_column(place, field.name, column)
    return data


def stack(parts: list[pa.Table]) -> pa.Table:
    """Join tables without copying them. A column whose types disagree becomes text."""
    kinds = defaultdict(set)
    for field in (field for part in parts for field in part.schema if field.type != pa.null()):
        kinds[field.name].add(field.type)
    for name, found in kinds.items():
        numeric = all(pa.types.is_integer(kind) or pa.types.is_floating(kind) for kind in found)
        if len(found) > 1 and not numeric and found != {pa.string(), pa.large_string()}:
            places = [part.schema.get_field_index(name) for part in parts]
            parts = [p if n < 0 else p.set_column(n, name, text_array(p[name])) for p, n in zip(parts, places)]
    return pa.concat_tables(parts, promote_options="permissive")


def as_dataset(rows: pa.Table, label: Any) -> datasets.Dataset:
    """With that feature for its labels. Given no fingerprint, `datasets` would pickle the whole table to make one."""
    features = datasets.Features.from_arrow_schema(rows.schema)
    features["label"] = label
    return datasets.Dataset(rows, info=datasets.DatasetInfo(features=features), fingerprint=uuid.uuid4().hex)


def from_records(records: Iterable[tuple[int, dict]], file: str, budget: Budget, names: Iterable[str] = ()) -> Table:
    parts, numbers, remaining, columns = [], [], iter(records), dict.fromkeys(names)
    while batch := list(islice(remaining, BATCH_ROWS)):
        numbers.append(np.array([number for number, _ in batch]))
        columns |= dict.fromkeys(name for _, row in batch for name in row)
        budget.add_columns(columns)
        parts.append(pa.table({name: _array([row.get(name) for _, row in batch]) for name in columns}))
        budget.spend("in memory", parts[-1].nbytes)
    if not parts or not columns:
        raise ValueError("It has no rows.")
    return Table(stack(parts), file, np.concatenate(numbers))
