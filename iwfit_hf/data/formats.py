"""Reads one file, whose format is told from its content, since names lie."""

import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from ..messages import say
from .delimited import read_delimited
from .files import OLD_OFFICE, PARQUET, ZIP, File, blamed
from .grids import Layout
from .json_files import read_json
from .labels import as_number
from .limits import Budget
from .options import ReadOptions
from .tables import BATCH_ROWS, Table, from_records, plain_types


def _parquet(file: File, name: str, options: ReadOptions, budget: Budget) -> Table:
    pd.io.parquet.get_engine("pyarrow")  # which teaches Arrow the types of pandas
    with pq.ParquetFile(file.plain, buffer_size=2**20, pre_buffer=False) as stored:
        budget.add_columns(stored.schema_arrow.names)
        sizes = [stored.metadata.row_group(n).total_byte_size for n in range(stored.num_row_groups)]
        budget.spend("unpacked", sum(sizes))
        # A value stored once may fill every row, so a batch is only as long as is safe if it fills its row group.
        rows, parts = min(budget.most // max([1, *sizes]), BATCH_ROWS), []
        for batch in stored.iter_batches(rows):
            parts.append(plain_types(pa.table(batch), options.verbatim))
            budget.spend("in memory", parts[-1].nbytes)
    data = pa.concat_tables(parts or [stored.schema_arrow.empty_table()])
    return Table(data, name, np.arange(1, len(data) + 1))


def _fasttext(file: File) -> Iterator[tuple[int, dict]]:
    for number, line in enumerate(file.lines(), start=1):
        if line.strip():
            labels = re.findall(r"(?<!\S)__label__(\S+)", line)
            text = re.sub(r"(?<!\S)__label__\S+", "", line).strip()
            yield number, {"text": text, "label": labels if len(labels) > 1 else next(iter(labels), None)}


def _grid(
    grid: tuple[Layout, Iterator[list[str]]], name: str, options: ReadOptions, budget: Budget, notes: list[str]
) -> Table:
    layout, rows = grid
    notes.append(layout.note)
    table = from_records(layout.records(rows), name, budget, layout.columns)
    first, *others = [*filter(None, table.data.slice(len(table.data) - 1).to_pylist()[0].values())] or [""]
    is_total = re.fullmatch(r"(?i)(grand )?(totals?|sum):?", first) and None not in map(as_number, others)
    if is_total and not options.verbatim:
        notes.append(f"the totals in row {table.numbers[-1]} passed over")
        return Table(table.data[:-1], name, table.numbers[:-1])
    return replace(table, padded=options.verbatim)


def _read(file: File, name: str, options: ReadOptions, budget: Budget, notes: list[str]) -> Table:
    if file.magic == PARQUET:
        notes.append("Parquet")
        return _parquet(file, name, options, budget)
    if file.magic == OLD_OFFICE:
        raise ValueError("It is an old or password-protected Office file. Save it as .xlsx or CSV.")
    if file.magic == ZIP:
        from .workbooks import read_workbook  # `import iwfit_hf` must not load openpyxl

        with file.plain.open("rb") as stream:  # given a path, openpyxl would judge it by its suffix
            return _grid(read_workbook(stream, options, budget, notes), name, options, budget, notes)
    notes.append(file.encoding)
    head = file.read(4096).lstrip()
    if options.prose and file.suffix == ".txt" and not options.separator:
        return from_records(enumerate(({"text": line.strip()} for line in file.lines()), start=1), name, budget)
    if re.match(r'\{\s*"|\[\s*[{\["\]]', head) or (head and file.suffix in (".json", ".jsonl", ".ndjson")):
        if not options.verbatim:
            return from_records(read_json(file, notes), name, budget)
        records = list(read_json(file, notes))
        return replace(from_records(records, name, budget), objects=[row for _, row in records])
    if re.search(r"(^| )__label__[^\s,;]+( |\t|$)", head.partition("\n")[0]) and not options.separator:
        notes.append("fastText")
        return from_records(_fasttext(file), name, budget)
    return _grid(read_delimited(file, options, notes), name, options, budget, notes)


def read_file(file: File, name: str, options: ReadOptions, budget: Budget) -> Table:
    notes: list[str] = []
    with blamed(file.path, options):
        table = _read(file, name, options, budget, notes)
    say(f"{file.path}: {len(table.data):,} rows; {'; '.join(notes)}")
    return table
