"""Writes a table so that users' text stays text, also in a spreadsheet."""

import codecs
import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from ..utils.files import atomically
from .tables import text_array

SUFFIXES = (".csv", ".tsv", ".jsonl", ".parquet")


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
    return table.to_batches(max(min(5000, 10**6 // table.num_columns), 1))


def iter_rows(table: pa.Table) -> Iterator[dict]:
    """Yield each row as a dictionary, converting a batch at a time."""
    return (row for batch in _batches(table) for row in batch.to_pylist(maps_as_pydicts="lossy"))


def write_table(table: pa.Table, path: Path, objects: Iterable[dict] | None = None) -> None:
    """Write atomically, in the format that the suffix names. In JSON Lines, `objects` replace the table's rows."""
    with atomically(path) as partial, partial.open("wb") as file:
        if path.suffix == ".parquet":
            pq.write_table(table.replace_schema_metadata(), file)
        elif path.suffix == ".jsonl":
            lines = (json.dumps(row, ensure_ascii=False, default=str) + "\n" for row in objects or iter_rows(table))
            file.writelines(line.encode(errors="backslashreplace") for line in lines)  # for half a surrogate pair
        else:
            file.write(codecs.BOM_UTF8)  # Without it, Excel reads Windows-1252.
            names = _escape_formulas(pa.array(table.column_names)).to_pylist()
            delimiter = "\t" if path.suffix == ".tsv" else ","
            for index, batch in enumerate(_batches(table)):
                options = pa.csv.WriteOptions(include_header=index == 0, delimiter=delimiter)
                pa.csv.write_csv(pa.table(list(map(_escape_formulas, batch.columns)), names), file, options)
