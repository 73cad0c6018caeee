"""Reads one file as a table. Its format is detected from its content, since suffixes are often wrong."""

import csv
import io
import json
import lzma
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import IO

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from fsspec.utils import infer_compression

from ..utils.files import detect_encoding, open_unpacked
from ..utils.messages import InputError, listing, say
from .grids import read_delimited, read_workbook
from .options import MAX_LINE_CHARACTERS, TEXT_NAMES, Budget, ReadOptions, normalize_name, unique_name
from .tables import BATCH_ROWS, Record, SourceTable, from_records, plain_types

_UNREAD_FORMATS = [  # each with its suffixes, and a pattern for how a file starts
    ("ARFF", [".arff"], r"(?i)(%.*\n\s*)*@relation\s"),
    ("YAML", [".yml", ".yaml"], "%YAML"),
    ("XML", [".xml"], r"<\?xml"),
]
_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
_parse = json.JSONDecoder(strict=False).decode


@dataclass
class TextFile:
    path: Path
    encoding: str

    def read(self, characters: int = -1) -> str:
        with open_unpacked(self.path) as stream, io.TextIOWrapper(stream, self.encoding) as text:
            return text.read(characters).removeprefix("\ufeff")

    def lines(self, newline: str | None = None) -> Iterator[str]:
        """Yield the lines without NUL padding, DOS's end mark, or the byte order marks of concatenated files."""
        with open_unpacked(self.path) as stream, io.TextIOWrapper(stream, self.encoding, newline=newline) as text:
            for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_CHARACTERS), ""), start=1):
                if len(line) == MAX_LINE_CHARACTERS:
                    raise InputError(f"Line {number} has over {len(line):,} characters. Split or remove it.")
                yield line.replace("\0", "").strip("\x1a\ufeff")


def unpacked_name(path: Path) -> Path:
    """Return the path without a compression's suffix, such as `.gz`."""
    return path.with_suffix("") if infer_compression(path.name) else path


def format_suffix(path: Path) -> str:
    return unpacked_name(path).suffix.lower()


def read_bytes(path: Path, budget: Budget) -> bytes:
    content = io.BytesIO()
    with open_unpacked(path) as stream:
        for block in iter(lambda: stream.read(2**20), b""):
            budget.spend("unpacked", content.write(block))
    return content.getvalue()


@contextmanager
def explaining_read_errors(path: Path, options: ReadOptions) -> Iterator[None]:
    """Turn an error in unpacking, decoding or parsing into an `InputError` that names the file."""
    try:
        yield
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path} does not decode as {error.encoding} {_locate_bad_byte(path, error)}. Set "
            f"{options.flag('encoding')}, or correct that place and save the file as UTF-8. If it is compressed, its "
            "name must say so."
        ) from error
    except RecursionError:
        raise InputError(f"The JSON of {path} is nested too deeply. Flatten it to one object a row.") from None
    except (ValueError, csv.Error, pa.ArrowException) as error:
        raise InputError(f"Cannot read {path}. {error}") from error
    except (EOFError, OSError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} does not open or unpack ({error}). Check its suffix, or copy it again.") from error


def _locate_bad_byte(path: Path, error: UnicodeDecodeError) -> str:
    with open_unpacked(path) as stream:
        content = stream.read()
    offset = content.find(error.object) + error.start  # The error counts from the start of the decoder's chunk.
    line = content.count(b"\n", 0, offset) + 1
    excerpt = content[max(offset - 40, 0) : offset + 1].decode(errors="replace")
    return f"in line {line:,}, at the byte 0x{error.object[error.start]:02x} that ends {excerpt!r}"


def read_file(path: Path, name: str, options: ReadOptions, budget: Budget) -> SourceTable:
    """Read the file, and print the guesses that each reader adds to `notes`."""
    notes: list[str] = []
    with explaining_read_errors(path, options), open_unpacked(path) as stream:
        signature = stream.read(4)
        if signature == b"\xd0\xcf\x11\xe0":
            raise InputError("It is an old or password-protected Office file. Save it as .xlsx or CSV.")
        if {".tar", ".tgz"} & set(path.suffixes):
            raise InputError("It is an archive of several files. Unpack it, and name the folder.")
        if signature == b"PAR1":
            notes.append("Parquet")
            table = _read_parquet(stream, options, budget)
        elif signature == b"PK\x03\x04":
            table = read_workbook(stream, options, budget, notes)
        else:
            table = _read_text(path, options, budget, notes)
    say(f"{path}: {len(table.data):,} rows; {'; '.join(notes)}")
    return replace(table, file=name)


def _read_parquet(stream: IO[bytes], options: ReadOptions, budget: Budget) -> SourceTable:
    pd.io.parquet.get_engine("pyarrow")  # registers pandas' types with Arrow
    stored = pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
    budget.add_columns(stored.schema_arrow.names)
    sizes = [stored.metadata.row_group(group).total_byte_size for group in range(stored.num_row_groups)]
    budget.spend("unpacked", sum(sizes))
    parts = []
    # A value stored once may fill every row, so allow for each row of a batch to be as large as its row group.
    for batch in stored.iter_batches(min(budget.limit // max([1, *sizes]), BATCH_ROWS)):
        parts.append(plain_types(pa.table(batch), options.verbatim))
        budget.spend("in memory", parts[-1].nbytes)
    return SourceTable.numbered(pa.concat_tables(parts or [stored.schema_arrow.empty_table()]))


def _read_text(path: Path, options: ReadOptions, budget: Budget, notes: list[str]) -> SourceTable:
    content = read_bytes(path, budget)
    file = TextFile(path, options.encoding or detect_encoding(content))
    del content  # so that the bytes and the rows are not in memory together
    notes.append(file.encoding)
    if not file.encoding.lower().startswith("utf"):  # Show a few words, by which the user can judge the code page.
        line = next((line for line in file.lines() if not line.isascii()), "")
        notes[-1] += "".join(f" {word[:20]!r}" for word in re.findall(r"\S*[^\0-\x7f]\S*", line[:10_000])[:3])

    head = file.read(4096).lstrip()
    suffix = format_suffix(path)
    if options.txt_as_lines and suffix == ".txt" and not options.separator:
        return from_records(enumerate(({"text": line.strip()} for line in file.lines()), start=1), budget)
    if re.match(r'\{\s*"|\[\s*[{\["\]]', head) or (head and suffix in (".json", ".jsonl", ".ndjson")):
        if not options.verbatim:
            return from_records(_read_json(file, notes), budget)
        records = list(_read_json(file, notes))
        return replace(from_records(records, budget), objects=[row for _, row in records])
    for name, suffixes, start in _UNREAD_FORMATS:
        if suffix in suffixes or re.match(start, head):
            raise InputError(f"It is in the {name} format, which is not read. Save its rows as CSV or JSON.")
    if re.match(r"(.* )?(__label__[^\s,;]+,?)+(\s|$)", head) and not options.separator:
        notes.append("fastText")
        return from_records(_fasttext_records(file), budget)
    read_lines = partial(file.lines, newline="" if options.verbatim else None)
    return read_delimited(read_lines, suffix, options, budget, notes)


def _fasttext_records(file: TextFile) -> Iterator[Record]:
    label = re.compile(r"(?<![^\s,])__label__(\S+?)(?:,(?=__label__)|,?(?!\S))")
    for number, line in enumerate(file.lines(), start=1):
        if line.strip():
            labels = label.findall(line) or [None]
            yield number, {"text": label.sub("", line).strip(), "label": labels if len(labels) > 1 else labels[0]}


def _read_json(file: TextFile, notes: list[str]) -> Iterator[Record]:
    first, _, rest = file.read(MAX_LINE_CHARACTERS).lstrip().partition("\n")
    may_be_lines = bool(rest.strip()) or format_suffix(file.path) in _JSON_LINES_SUFFIXES
    try:
        is_json_lines = may_be_lines and not isinstance(_parse(first), list)
    except json.JSONDecodeError:
        is_json_lines = False
    notes.append("JSON Lines" if is_json_lines else "JSON")
    rows: Iterable[tuple[int, object]]
    if is_json_lines:
        rows = ((number, _loads(line, number)) for number, line in enumerate(file.lines(), start=1) if line.strip())
    else:
        rows = enumerate(_rows_of(_loads(file.read()), notes), start=1)
    for number, row in rows:
        if not isinstance(row, dict | str):
            raise InputError(f'Row {number} is {json.dumps(row)[:40]}. Each must be an object: {{"text": ...}}.')
        yield number, {"text": row} if isinstance(row, str) else row


def _loads(text: str, line: int | None = None) -> object:
    try:
        return _parse(text)
    except json.JSONDecodeError as error:
        raise InputError(f"Line {line or error.lineno} is not valid JSON ({error.msg}). Fix or remove it.") from None


def _rows_of(document: object, notes: list[str]) -> list:
    """Return the rows of a list, of an object around a list, or of one of pandas' layouts."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    lists = {key: value for key, value in document.items() if isinstance(value, list)}
    if {"columns", "data"} <= lists.keys():  # pandas, orient="split"
        rows = [dict(zip(lists["columns"], row)) for row in lists["data"]]
        keyed = dict(zip(map(str, lists.get("index", [])), rows))
        return _with_keys(keyed) if len(keyed) == len(rows) else rows
    tables = [key for key, rows in lists.items() if rows and isinstance(rows[0], dict)]
    tables = [key for key in tables if _has_text_key(lists[key][0])] or tables
    if len(tables) > 1 or {"train", "test"} <= lists.keys():
        raise InputError(f"It holds several lists of rows ({listing(lists)}). Save each as a file of objects.")
    if tables:
        notes.append(f'rows under "{tables[0]}"')
        return lists[tables[0]]
    inner = [value for value in document.values() if isinstance(value, dict)]
    if len(inner) == 1 and not _has_text_key(document) and _holds_rows(inner[0]):
        return _rows_of(inner[0], notes)
    if (
        lists == document
        and len(lists) > 1
        and not any(map(ReadOptions().is_column_name, lists))
        and all(map(_are_texts, lists.values()))
    ):
        notes.append("a list of texts for each class")
        return [{"text": text, "label": label} for label, texts in lists.items() for text in texts]
    if lists == document and len(set(map(len, lists.values()))) == 1:  # a list for each column
        return [dict(zip(lists, row)) for row in zip(*lists.values())]
    if not document or not all(isinstance(value, dict) for value in document.values()):
        return [document]
    keys = next(iter(document.values()))
    if _has_text_key(document) or all(map(str.isdigit, keys)):  # pandas' default, by column
        document = {key: {name: column.get(key) for name, column in document.items()} for key in keys}
    return _with_keys(document)


def _has_text_key(row: dict) -> bool:
    return not TEXT_NAMES.isdisjoint(map(normalize_name, row))


def _holds_rows(value: object) -> bool:
    """Return whether the value is a list of objects, or an object that has one at any depth and is no row itself."""
    if isinstance(value, dict):
        return not _has_text_key(value) and any(map(_holds_rows, value.values()))
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _are_texts(values: list) -> bool:
    return all(isinstance(value, str) for value in values) and any(" " in value for value in values)


def _with_keys(rows: dict[str, dict]) -> list[dict]:
    """Return the rows, with their keys as a column unless those only count from 0."""
    if list(rows) == [str(index) for index in range(len(rows))]:
        return list(rows.values())
    name = unique_name("key", {name for row in rows.values() for name in row})
    return [row | {name: key} for key, row in rows.items()]
