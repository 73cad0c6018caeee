"""Writes a table so that users' text stays text, also in a spreadsheet."""

import codecs
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from .tables import text_array

SUFFIXES = (".csv", ".tsv", ".jsonl", ".parquet")


def _inert(column: pa.Array) -> pa.Array:
    """A spreadsheet runs a cell that starts with = + - or @ as a formula, unless an apostrophe comes first."""
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if pa.types.is_nested(column.type) or column.type in (pa.binary(), pa.large_binary()):
        column = text_array(column)
    if column.type not in (pa.string(), pa.large_string()):
        return column
    number = pc.match_substring_regex(column, r"^[+-]?\d*[.,]?\d+([eE][+-]?\d+)?$")
    return pc.if_else(number, column, pc.replace_substring_regex(column, r"^(\s*[=+\-@]|[\t\r])", r"'\1"))


def _batches(table: pa.Table) -> list[pa.RecordBatch]:
    return table.to_batches(max(min(5000, 10**6 // table.num_columns), 1))


def rows_of(table: pa.Table) -> Iterator[dict]:
    return (row for batch in _batches(table) for row in batch.to_pylist(maps_as_pydicts="lossy"))


def write_table(table: pa.Table, path: Path, objects: Iterable[dict] | None = None) -> None:
    """In the format that the suffix names; `objects` replace the rows in JSON Lines. Only a whole file appears."""
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        if path.suffix == ".parquet":
            pq.write_table(table.replace_schema_metadata(), partial)
        elif path.suffix == ".jsonl":
            with partial.open("w", encoding="utf-8", errors="backslashreplace") as lines:  # half a surrogate pair
                lines.writelines(
                    json.dumps(x, ensure_ascii=False, default=str) + "\n" for x in objects or rows_of(table)
                )
        else:
            names = _inert(pa.array(table.column_names)).to_pylist()
            with partial.open("wb") as file:
                file.write(codecs.BOM_UTF8)  # without it, Excel reads Windows-1252
                for number, batch in enumerate(_batches(table)):
                    options = pa.csv.WriteOptions(
                        include_header=number == 0, delimiter="\t" if path.suffix == ".tsv" else ","
                    )
                    pa.csv.write_csv(pa.table(list(map(_inert, batch.columns)), names), file, options)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
