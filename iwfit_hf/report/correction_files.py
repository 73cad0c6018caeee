"""Reads corrections from the page's export, an edited report, or any table with their columns."""

import os
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pandas as pd

from ..data.options import ReadOptions, normalize_name
from ..data.sources import read_source
from ..data.spelling import label_key
from ..data.tables import as_text
from ..utils.messages import InputError, listing, warn

KEEP = "(keep)"
DROP = "(drop)"
SHOWN_CHARACTERS = 2000  # The page cuts a longer text here, and adds an ellipsis.
LABEL_COPY = "label_as_trained"  # the report's copy of `label`, by which an edit of `label` shows
IDENTITY_COLUMNS = ("split", "id", "source_file", "source_row", "file", "text", "text_pair")
CorrectionTable: TypeAlias = str | os.PathLike | pd.DataFrame


@dataclass(frozen=True)
class Correction:
    """One row of a table of corrections."""

    origin: str  # where it stands, for messages
    table: int  # the table's position among those given
    identity: dict[str, str]  # the table's cells in `IDENTITY_COLUMNS`
    shown_label: str  # the label that the person saw, if the table says
    value: str  # a label, KEEP, DROP, or empty

    def __str__(self) -> str:
        if self.identity.get("source_row"):
            return f"{self.origin} corrects row {self.identity['source_row']} of {self.identity['source_file']}"
        return f"{self.origin} corrects the {self.identity.get('split') or 'train'} row with id {self.identity['id']}"

    def fits(self, column: str, text: str) -> bool:
        """Whether the table's cell is that text, or the start of it that the page showed."""
        cell = self.identity[column]
        if len(cell) > SHOWN_CHARACTERS / 2 and cell.endswith("…"):
            return plain_cell(text).startswith(cell[:-1].rstrip())
        return plain_cell(text) == cell


def plain_cell(cell: object) -> str:
    """Return the cell without what a spreadsheet changes: spacing, NULs, and the apostrophe that guards a formula."""
    if isinstance(cell, np.ndarray):
        cell = cell.tolist()
    text = "" if cell is pd.NA else as_text(cell) or ""
    return " ".join(unicodedata.normalize("NFC", text).replace("\0", "").lstrip("' \t\r\n").split())


def read_corrections(tables: Sequence[CorrectionTable]) -> list[Correction]:
    corrections: list[Correction] = []
    for index, table in enumerate(tables):
        if isinstance(table, pd.DataFrame):
            corrections += _corrections_in(table, f"table {index + 1}", index)
        elif Path(table).expanduser().is_file():
            [read] = read_source(table, ReadOptions(text_column="text", label_column="correction"))["train"]
            corrections += _corrections_in(read.data.to_pandas().set_axis(read.numbers), read.file, index)
        else:
            raise InputError(f"There is no file of corrections {table}. Export one from the report's page.")
    return corrections


def _corrections_in(table: pd.DataFrame, name: str, index: int) -> Iterator[Correction]:
    # The report's own columns come first, so they win over a user's column of a like name.
    by_plain_name = {normalize_name(column): column for column in reversed(table.columns)}
    wanted = (*IDENTITY_COLUMNS, "label", LABEL_COPY, "correction")
    columns = {
        column: by_plain_name[normalize_name(column)] for column in wanted if normalize_name(column) in by_plain_name
    }
    by_id = "id" in columns and "source_row" not in columns
    needed = ["correction"] if by_id else ["source_file", "source_row", "text", "correction"]
    missing = [column for column in needed if column not in columns]
    if missing:
        raise InputError(
            f"{name} has no column {listing(missing)}. Export corrections from the report's page, or fill in the "
            "column correction of the report's table."
        )
    count = 0
    for number, *values in table[list(columns.values())].itertuples(name=None):
        cells = dict(zip(columns, values))
        label = plain_cell(cells.get("label"))
        shown = plain_cell(cells.get(LABEL_COPY, label))
        value = plain_cell(cells["correction"])
        origin = f"Row {number} of {name}"
        if label != shown and label_key(label) != label_key(shown) and value.lower() != DROP:
            if not label:
                raise InputError(f"{origin} has lost its label {shown!r}. Restore it, or write {DROP} as correction.")
            if value.lower() not in ("", KEEP) and label_key(value) != label_key(label):
                raise InputError(
                    f"{origin} has its label changed to {label!r}, and the correction {value!r}. Keep one."
                )
            value = label
        count += bool(value)
        # Rows without a correction show whether ids still fit the data. Without the label's copy, they may be edits.
        if value or (label and (by_id or LABEL_COPY not in cells)):
            identity = {column: plain_cell(cells[column]) for column in IDENTITY_COLUMNS if column in cells}
            if identity.get("source_row") or not identity.get("id"):
                row = identity.get("source_row", "")
                identity["source_row"] = label_key(row)
                if not identity["source_row"].isdecimal():
                    raise InputError(f"{origin} has {row!r} as its source_row. Restore the number from the report.")
            yield Correction(origin, index, identity, shown, value.lower() if value.lower() in (KEEP, DROP) else value)
    if not count and (by_id or LABEL_COPY in columns or "label" not in columns):
        warn(f"The column correction of {name} is empty and no label is edited, so it changes nothing.")
