"""Users' rows as Arrow tables: builds them in types that `datasets` takes, and writes them to files."""

import codecs
import json
import uuid
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
from datasets.features.features import FeatureType

from ..utils.files import atomically
from ..utils.messages import InputError
from .options import Budget, unique_name

BATCH_ROWS = 5000
STANDARD_COLUMNS = ("text", "text_pair", "label", "weight", "source_file", "source_row")  # of a loaded split
SUFFIXES = (".csv", ".tsv", ".jsonl", ".parquet")  # of the files that can be written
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
            is_unsigned = kinds == {int} and max(filter(None, values), default=0) >= 2**63  # as 64-bit hashes are
            return pa.array(values, pa.uint64() if is_unsigned else None)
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


def from_frame(frame: pd.DataFrame) -> pa.Table:
    """Convert a `DataFrame`. The named levels of its index become columns, after its own."""
    levels = [(name, frame.index.get_level_values(level)) for level, name in enumerate(frame.index.names)]
    columns: dict[str, pa.Array] = {}
    for name, values in [*frame.items(), *(level for level in levels if level[0] not in [None, *frame.columns])]:
        try:
            array = pa.array(values.astype(object) if values.dtype == "category" else values, from_pandas=True)
        except (OverflowError, UnicodeError, pa.ArrowException):  # Python objects of several types
            array = _to_array([None if missing else value for value, missing in zip(values, values.isna())])
        columns[unique_name(str(name), columns)] = array
    return pa.table(columns)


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
    """Concatenate tables without copying them. A column becomes text if no other type holds all of its values."""
    parts = list(parts)
    for name in {name for part in parts for name in part.column_names}:
        columns = {index: part[name] for index, part in enumerate(parts) if name in part.column_names}
        for index, column in zip(columns, _in_one_type(list(columns.values()))):
            parts[index] = parts[index].set_column(parts[index].column_names.index(name), name, column)
    return pa.concat_tables(parts, promote_options="permissive")


def _in_one_type(columns: list[pa.ChunkedArray]) -> list[pa.ChunkedArray]:
    kinds = {column.type for column in columns} - {pa.null()}
    if len(kinds) < 2 or kinds == {pa.string(), pa.large_string()}:
        return columns
    if all(pa.types.is_integer(kind) or pa.types.is_floating(kind) for kind in kinds):
        for kind in [pa.int64(), pa.uint64()] if all(map(pa.types.is_integer, kinds)) else [pa.float64()]:
            with suppress(pa.ArrowInvalid):  # The cast would change a value.
                return [column.cast(kind) for column in columns]
    return list(map(text_array, columns))


def arrow_column(dataset: datasets.Dataset, name: str) -> pa.ChunkedArray:
    """Return a stored column, whatever the data set's format or transform."""
    return dataset.with_format("arrow", columns=[name])[:][name]


def as_dataset(rows: pa.Table, label: FeatureType) -> datasets.Dataset:
    """Wrap the rows, with that feature for `label`. Without a fingerprint, `datasets` would pickle them for one."""
    features = datasets.Features.from_arrow_schema(rows.schema)
    features["label"] = label
    return datasets.Dataset(rows, info=datasets.DatasetInfo(features=features), fingerprint=uuid.uuid4().hex)


def _escape_formulas(column: pa.Array) -> pa.Array:
    """Put an apostrophe before a text that starts with = + - or @, which a spreadsheet would run as a formula."""
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if pa.types.is_nested(column.type) or column.type in (pa.binary(), pa.large_binary()):
        column = text_array(column)
    if column.type not in (pa.string(), pa.large_string()):
        return column
    is_number = pc.match_substring_regex(column, r"^[+-]?\d*[.,]?\d+([eE][+-]?\d+)?$")
    return pc.if_else(is_number, column, pc.replace_substring_regex(column, r"^(\s*[=+\-@]|[\t\r])", r"'\1"))


def _batches(table: pa.Table) -> list[pa.RecordBatch]:
    return table.to_batches(max(min(BATCH_ROWS, 10**6 // table.num_columns), 1))


def iter_rows(table: pa.Table) -> Iterator[dict]:
    """Yield each row as a dictionary, converting a batch at a time."""
    return (row for batch in _batches(table) for row in batch.to_pylist(maps_as_pydicts="lossy"))


def write_table(rows: pa.Table | Iterable[pa.Table], path: Path, objects: Iterable[dict] | None = None) -> None:
    """Write a table atomically, in the format that the suffix names. Its parts may come one by one, with one schema.

    In JSON Lines, `objects` replace the table's rows.
    """
    parts = iter([rows] if isinstance(rows, pa.Table) else rows)
    with atomically(path) as partial, partial.open("wb") as file:
        if path.suffix == ".jsonl":
            for row in objects or chain.from_iterable(map(iter_rows, parts)):
                line = json.dumps(row, ensure_ascii=False, default=str) + "\n"
                file.write(line.encode(errors="backslashreplace"))  # for half a surrogate pair
        elif path.suffix == ".parquet":
            first = next(parts)
            with pq.ParquetWriter(file, first.schema.remove_metadata()) as writer:
                for part in chain([first], parts):
                    writer.write_table(part)
        else:
            file.write(codecs.BOM_UTF8)  # Without it, Excel reads Windows-1252.
            delimiter = "\t" if path.suffix == ".tsv" else ","
            for index, batch in enumerate(chain.from_iterable(map(_batches, parts))):
                names = _escape_formulas(pa.array(batch.column_names)).to_pylist()
                options = pa.csv.WriteOptions(include_header=index == 0, delimiter=delimiter)
                pa.csv.write_csv(pa.table(list(map(_escape_formulas, batch.columns)), names), file, options)
