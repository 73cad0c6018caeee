"""Reads one file as a table. Its format is detected from its content, since suffixes are often wrong."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import IO

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from ...utils.files import detect_encoding, open_unpacked
from ...utils.messages import InputError, say
from ..limits import Budget
from ..options import ReadOptions
from ..tables import BATCH_ROWS, Record, SourceTable, from_records, plain_types
from .delimited import read_delimited
from .files import TextFile, explaining_read_errors, format_suffix, read_bytes
from .json_rows import read_json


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
            from .workbooks import read_workbook  # `import iwfit_hf` must not load openpyxl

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
            return from_records(read_json(file, notes), budget)
        records = list(read_json(file, notes))
        return replace(from_records(records, budget), objects=[row for _, row in records])
    if re.match(r"(?i)(%.*\n\s*)*@relation\s", head):
        raise InputError("It is in Weka's ARFF format, which is not read. Save it from Weka as CSV.")
    if re.match(r"(.* )?__label__[^\s,;]+,?(\s|$)", head) and not options.separator:
        notes.append("fastText")
        return from_records(_fasttext_records(file), budget)
    return read_delimited(file, options, budget, notes)


def _fasttext_records(file: TextFile) -> Iterator[Record]:
    label = re.compile(r"(?<!\S)__label__(\S+)")
    for number, line in enumerate(file.lines(), start=1):
        if line.strip():
            labels = [name.rstrip(",") for name in label.findall(line)] or [None]
            yield number, {"text": label.sub("", line).strip(), "label": labels if len(labels) > 1 else labels[0]}
