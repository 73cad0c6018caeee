"""A file's rows as an Arrow table, in types that `datasets` takes."""

import json
import uuid
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice

import datasets
import numpy as np
import pyarrow as pa
from datasets.features.features import FeatureType

from ..utils.messages import InputError
from .limits import Budget

BATCH_ROWS = 5000
Record = tuple[int, dict]  # a row's number, and its cells by column


@dataclass
class SourceTable:
    """A file's rows with all their columns. `numbers` counts from 1, as an editor or a spreadsheet shows the file."""

    data: pa.Table
    numbers: np.ndarray
    file: str = ""
    header: dict[str, str] = field(default_factory=dict)  # each column's name in the file, where names can repeat
    objects: list[dict] | None = None  # a JSON file's original objects, if it is read verbatim
    unstripped: bool = False  # whether cells still have the spaces around them, which training strips
    revision: str | None = None  # the commit of a Hub data set

    @classmethod
    def numbered(cls, data: pa.Table, file: str = "") -> "SourceTable":
        return cls(data, np.arange(1, len(data) + 1), file)

    def column(self, name: str) -> pa.ChunkedArray:
        """Return a column, or the values under a dotted path into one, such as `data.text`."""
        if name in self.data.column_names:
            return self.data[name]
        first, *keys = name.split(".")
        values = []
        for cell in text_array(self.data[first]).to_pylist():
            try:
                matches = _values_at(json.loads(cell or "null"), keys)
            except json.JSONDecodeError:
                matches = []
            values.append(matches[0] if len(matches) == 1 else matches or None)
        return pa.chunked_array([_to_array(values)])

    def class_names(self, name: str) -> list[str]:
        """Return the names that `datasets` stored with a column of ids, or of lists of ids."""
        if b"huggingface" not in (self.data.schema.metadata or {}) or name not in self.data.column_names:
            return []
        feature = datasets.Features.from_arrow_schema(self.data.select([name]).schema)[name]
        return getattr(getattr(feature, "feature", feature), "names", [])


def _values_at(value: object, keys: list[str]) -> list:
    """Return the values under the keys. In a list, a number picks an item, and a name looks into every item."""
    if isinstance(value, list) and keys and keys[0].isdecimal():
        return _values_at(value[int(keys[0]) :][:1], keys[1:])
    if isinstance(value, list):
        return [match for item in value for match in _values_at(item, keys)]
    if keys:
        return _values_at(value.get(keys[0]), keys[1:]) if isinstance(value, dict) else []
    return [] if value is None else [value]


def as_text(value: object) -> str | None:
    """Convert a cell to text, a list or an object to JSON, and a missing value to None."""
    if value is None or value != value:  # NaN
        return None
    text = json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, dict | list) else str(value)
    return text.encode(errors="replace").decode()  # JSON can hold half of a surrogate pair.


def text_array(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    return pa.array(map(as_text, column.to_pylist(maps_as_pydicts="lossy")), pa.string())


def _to_array(values: list) -> pa.Array:
    """Build an array in which numbers and booleans keep their type, and mixed and nested values become text."""
    kinds = set(map(type, values)) - {type(None)}
    if kinds in ({str}, {bool}) or kinds <= {int, float}:
        with suppress(OverflowError, UnicodeError, pa.ArrowException):
            return pa.array(values)
    return pa.array(map(as_text, values), pa.string())


def from_records(records: Iterable[Record], budget: Budget, names: Iterable[str] = ()) -> SourceTable:
    """Build a table batch by batch, within the budget. `names` are columns that it has even if they are empty."""
    parts = []
    numbers = []
    columns = dict.fromkeys(names)
    remaining = iter(records)
    for batch in iter(lambda: list(islice(remaining, BATCH_ROWS)), []):
        numbers.append(np.array([number for number, _ in batch]))
        columns |= dict.fromkeys(name for _, row in batch for name in row)
        budget.add_columns(columns)
        parts.append(pa.table({name: _to_array([row.get(name) for _, row in batch]) for name in columns}))
        budget.spend("in memory", parts[-1].nbytes)
    if not parts or not columns:
        raise InputError("It has no rows.")
    return SourceTable(stack(parts), np.concatenate(numbers))


def plain_types(data: pa.Table, keep_nested: bool) -> pa.Table:
    """Cast the table to types that `datasets` and Arrow's own functions take. Other columns become text."""
    for index, (name, column) in enumerate(zip(data.column_names, data.columns)):
        if pa.types.is_dictionary(column.type):
            column = column.cast(column.type.value_type)
        elif column.type in (pa.string_view(), pa.binary_view()):
            column = column.cast(pa.large_string() if column.type == pa.string_view() else pa.large_binary())
        elif getattr(column.type, "extension_name", "").startswith("pandas."):  # whose storage is a bare number
            column = pa.array(column.to_pandas().astype("string"), pa.string())
        elif not (keep_nested and pa.types.is_nested(column.type)):
            try:
                datasets.Features.from_arrow_schema(pa.schema({name: column.type}))
            except ValueError:
                column = text_array(column)
        data = data.set_column(index, name, column)
    return data


def stack(parts: list[pa.Table]) -> pa.Table:
    """Concatenate tables without copying them. A column whose types disagree becomes text."""
    types = defaultdict(set)
    for column in (column for part in parts for column in part.schema if column.type != pa.null()):
        types[column.name].add(column.type)
    parts = list(parts)
    for name, kinds in types.items():
        numeric = all(pa.types.is_integer(kind) or pa.types.is_floating(kind) for kind in kinds)
        if len(kinds) > 1 and not numeric and kinds != {pa.string(), pa.large_string()}:
            for index, part in enumerate(parts):
                if name in part.column_names:
                    parts[index] = part.set_column(part.column_names.index(name), name, text_array(part[name]))
    return pa.concat_tables(parts, promote_options="permissive")


def as_dataset(rows: pa.Table, label: FeatureType) -> datasets.Dataset:
    """Wrap the rows, with that feature for `label`. Without a fingerprint, `datasets` would pickle them for one."""
    features = datasets.Features.from_arrow_schema(rows.schema)
    features["label"] = label
    return datasets.Dataset(rows, info=datasets.DatasetInfo(features=features), fingerprint=uuid.uuid4().hex)
