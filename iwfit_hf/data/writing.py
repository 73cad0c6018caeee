"""Writes a table so that users' text stays text, also in a spreadsheet."""

import codecs
import json
import os
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from .tables import as_text

SUFFIXES = (".csv", ".tsv", ".jsonl", ".parquet")


def _inert(column: pa.Array) -> pa.Array:
    """A spreadsheet runs a cell that starts with = + - or @ as a formula, unless an apostrophe comes first."""
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if pa.types.is_nested(column.type) or column.type in (pa.binary(), pa.large_binary()):
        column = pa.array(map(as_text, column.to_pylist()), pa.string())
    if column.type not in (pa.string(), pa.large_string()):
        return column
    number = pc.match_substring_regex(column, r"^[+-]?\d*[.,]?\d+([eE][+-]?\d+)?$")
    return pc.if_else(number, column, pc.replace_substring_regex(column, r"^(\s*[=+\-@]|[\t\r])", r"'\1"))


def write_table(table: pa.Table, path: Path) -> None:
    """In the format that the suffix names. The file appears only once it is whole."""
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        if path.suffix == ".parquet":
            pq.write_table(table.replace_schema_metadata(), partial)
        elif path.suffix == ".jsonl":
            with partial.open("w", encoding="utf-8") as lines:
                for batch in table.to_batches(5000):
                    lines.writelines(
                        json.dumps(row, ensure_ascii=False, default=str) + "\n" for row in batch.to_pylist()
                    )
        else:
            names = _inert(pa.array(table.column_names)).to_pylist()
            with partial.open("wb") as file:
                file.write(codecs.BOM_UTF8)  # without it, Excel reads Windows-1252
                for number, batch in enumerate(table.to_batches(5000)):
                    options = pa.csv.WriteOptions(
                        include_header=number == 0, delimiter="\t" if path.suffix == ".tsv" else ","
                    )
                    pa.csv.write_csv(pa.table(list(map(_inert, batch.columns)), names), file, options)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
