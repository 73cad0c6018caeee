"""One file as an Arrow table. The format is told from the content, since names lie."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ..messages import say
from . import limits
from .decoding import guess_encoding, open_text, read_lines, unpacked
from .delimited import read_delimited
from .json_files import read_json
from .options import ReadOptions
from .workbooks import read_workbook

Records = Iterable[tuple[int, dict]]


@dataclass
class Table:
    """A file's rows with all their columns. `numbers` counts from 1, as an editor or a spreadsheet shows the file."""

    data: pa.Table
    file: str
    numbers: np.ndarray

    @classmethod
    def of(cls, data: pa.Table, file: str) -> "Table":
        return cls(data, file, np.arange(1, len(data) + 1))

    def class_label(self, column: str) -> list[str] | None:
        """The class names that `datasets` stored with a column of ids."""
        if b"huggingface" not in (self.data.schema.metadata or {}):
            return None
        return getattr(datasets.Features.from_arrow_schema(self.data.schema).get(column), "names", None)


def as_text(value: Any) -> str | None:
    if value is None or value != value:
        return None
    text = json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, dict | list) else str(value)
    return text.encode(errors="replace").decode()  # JSON can hold half of a surrogate pair


def _array(values: list) -> pa.Array:
    """Numbers and booleans keep their type. Mixed and nested values become text."""
    kinds = set(map(type, values)) - {type(None)}
    if kinds in ({str}, {bool}, set()) or kinds <= {int, float}:
        try:
            return pa.array(values)
        except (OverflowError, UnicodeError, pa.ArrowException):
            pass
    return pa.array(map(as_text, values), pa.string())


def stack(parts: list[pa.Table]) -> pa.Table:
    """Join tables without copying them. A column whose types disagree becomes text."""
    for name in {name for part in parts for name in part.column_names}:
        kinds = {part[name].type for part in parts if name in part.column_names} - {pa.null()}
        numeric = all(pa.types.is_integer(kind) or pa.types.is_floating(kind) for kind in kinds)
        if len(kinds) > 1 and not numeric and kinds != {pa.string(), pa.large_string()}:
            parts = [
                part.set_column(
                    part.column_names.index(name), name, pa.array(map(as_text, part[name].to_pylist()), pa.string())
                )
                if name in part.column_names
                else part
                for part in parts
            ]
    return pa.concat_tables(parts, promote_options="permissive")


def from_records(records: Records, file: str, names: Iterable[str] = ()) -> Table:
    parts, numbers, remaining, columns = [], [], iter(records), dict.fromkeys(names)
    while batch := list(islice(remaining, 5000)):
        numbers.append(np.array([number for number, _ in batch]))
        columns |= dict.fromkeys(name for _, row in batch for name in row)
        if len(columns) > limits.COLUMNS:
            raise ValueError(f"It has over {limits.COLUMNS:,} columns. Keep the ones that are needed.")
        parts.append(pa.table({name: _array([row.get(name) for _, row in batch]) for name in columns}))
    if not parts or not columns:
        raise ValueError("It has no rows.")
    return Table(stack(parts), file, np.concatenate(numbers))


def _fasttext(lines: Iterator[str]) -> Records:
    for number, line in enumerate(lines, start=1):
        labels = re.findall(r"(?<!\S)__label__(\S+)", line)
        if len(labels) > 1:
            raise ValueError(f"Line {number} has {len(labels)} labels. The commands need one label a row.")
        if line.strip():
            text = re.sub(r"(?<!\S)__label__\S+", "", line).strip()
            yield number, {"text": text, "label": labels[0] if labels else None}


def _read(path: Path, name: str, options: ReadOptions, notes: list[str]) -> Table:
    with path.open("rb") as file:
        magic = file.read(4)
    if magic == b"PAR1":
        notes.append("Parquet")
        with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            return Table.of(pa.Table.from_batches(file.iter_batches(5000), file.schema_arrow), name)
    if magic == b"\xd0\xcf\x11\xe0":
        raise ValueError("It is an old or password-protected Office file. Save it as .xlsx or CSV.")
    if magic == b"PK\x03\x04":
        names, records = read_workbook(path, options, notes)
        return from_records(records, name, names)
    encoding = options.encoding or guess_encoding(path)
    notes.append(encoding)
    with open_text(path, encoding) as text:
        head = text.read(4096).lstrip()
    lines = partial(read_lines, path, encoding, options)
    if options.prose and path.suffix == ".txt" and not options.separator:
        return from_records(((number, {"text": line.strip()}) for number, line in enumerate(lines(), start=1)), name)
    if re.match(r'\{\s*"|\[\s*[{\["\]]', head) or (head and path.suffix in (".json", ".jsonl", ".ndjson")):
        return from_records(read_json(path, encoding, options, notes), name)
    if re.search(r"(^| )__label__[^\s,;]+( |\t|$)", head.partition("\n")[0]) and not options.separator:
        notes.append("fastText")
        return from_records(_fasttext(lines()), name)
    names, records = read_delimited(lines, path.suffix, options, notes)
    return from_records(records, name, names)


def read_file(path: Path, name: str, options: ReadOptions) -> Table:
    notes: list[str] = []
    try:
        with unpacked(path) as plain:
            table = _read(plain, name, options, notes)
    except UnicodeError as error:
        raise ValueError(f"{path} does not decode ({error}). Set {options.flag('encoding')}.") from error
    except (ValueError, pa.ArrowException) as error:
        raise ValueError(f"Cannot read {path}. {error}") from error
    say(f"{path}: {len(table.data):,} rows; {'; '.join(notes)}")
    return table
