"""Reads a table of corrections, and applies it to rows that have their splits already."""

import json
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow as pa

from ..messages import listing, say, suggestion, warn
from .columns import match_column
from .labels import label_key
from .options import ReadOptions
from .problems import SCORES, SINGLE, label_names, problem_of
from .repeats import column_values
from .scores import as_score
from .sources import read_source
from .tables import Table, as_dataset, as_text

KEEP, DROP = "(keep)", "(drop)"
COLUMNS = ("source_file", "source_row", "text", "correction")
SHOWN_CHARACTERS = 2000  # the page cuts a longer text here, and adds an ellipsis


@dataclass(frozen=True)
class Correction:
    origin: str  # its place in the table of corrections
    table: int  # which of the tables that is
    file: str
    row: int
    text: str
    value: str

    def fits(self, text: str) -> bool:
        if len(self.text) > SHOWN_CHARACTERS / 2 and self.text.endswith("…"):
            return _plain(text).startswith(_plain(self.text[:-1]))
        return _plain(text) == _plain(self.text)

    def __str__(self) -> str:
        return f"{self.origin} corrects row {self.row} of {self.file}"


def _plain(cell: str) -> str:
    """Without what a way through a spreadsheet changes: spacing, and the apostrophe that guards a formula."""
    return " ".join(unicodedata.normalize("NFC", cell).replace("\0", "").lstrip("' \t\r\n").split())


def _corrections(table: Table, number: int) -> Iterator[Correction]:
    names = [match_column(table, name) for name in COLUMNS]
    if missing := [wanted for wanted, name in zip(COLUMNS, names) if name is None]:
        raise ValueError(
            f"{table.file} has no column {listing(missing)}. Corrections need {listing(COLUMNS)}: export them from "
            "the report's page, or fill in the column correction of report.csv."
        )
    filled = np.flatnonzero([bool((as_text(cell) or "").strip()) for cell in table.data[names[-1]].to_pylist()])
    for place, cells in zip(table.numbers[filled], table.data.select(names).take(filled).to_pylist()):
        file, row, text, value = (as_text(cell) or "" for cell in cells.values())
        origin = f"Row {place} of {table.file}"
        if not label_key(row).isdecimal():
            raise ValueError(f"{origin} has {row!r} as its source_row. Restore the row's number from the report.")
        yield Correction(origin, number, _plain(file), int(label_key(row)), text, value.strip())
    if not len(filled):
        warn(f"The column correction of {table.file} is empty, so it changes nothing. Edits elsewhere are not read.")


def read_corrections(paths: Sequence[str]) -> list[Correction]:
    if missing := [path for path in paths if not Path(path).expanduser().is_file()]:
        raise FileNotFoundError(f"--corrections {missing[0]} is no file. Export one from the report's page.")
    tables = [read_source(path, ReadOptions("text", "correction"))["train"][0] for path in paths]
    return [one for number, table in enumerate(tables) for one in _corrections(table, number)]


class _Reader:
    """From a correction's value to KEEP, DROP, or what the label column would hold."""

    def __init__(self, split: datasets.Dataset) -> None:
        self.problem, self.names = problem_of(split), label_names(split)
        self.ids = {key(name): number for key in (label_key, str) for number, name in enumerate(self.names)}

    def _id(self, name: str) -> int | None:
        return next(
            (self.ids[key] for key in (name, label_key(name), label_key(_plain(name))) if key in self.ids), None
        )

    def _parts(self, value: str) -> list[str]:
        if self.problem == SINGLE or self._id(value) is not None:
            return [value]
        try:
            return [str(one) for one in json.loads(value)] if value.startswith("[") else value.split(";")
        except ValueError:
            return [value]

    def read(self, one: Correction) -> Any:
        if one.value.lower() in (KEEP, DROP):
            return one.value.lower()
        if self.problem == SCORES:
            if (score := as_score(_plain(one.value))) is None:
                raise ValueError(f"{one} to {one.value!r}. Write a number, {KEEP} or {DROP}.")
            return score
        ids = {part: self._id(part) for part in self._parts(one.value)}
        if unknown := [part for part, found in ids.items() if found is None]:
            raise ValueError(
                f"{one} to the unknown label {unknown[0].strip()!r}. Write {KEEP}, {DROP}, or one of "
                f"{listing(self.names)}.{suggestion(unknown[0], [*self.names, KEEP, DROP])}"
            )
        return ids[one.value] if self.problem == SINGLE else sorted({int(found or 0) for found in ids.values()})


def _candidates(split: datasets.Dataset, corrections: Sequence[Correction]) -> Iterator[tuple[int, tuple]]:
    """The rows that may be meant, each with its file, number and text. Texts from a class's folder share a number."""
    places = np.flatnonzero(np.isin(column_values(split, "source_row"), [one.row for one in corrections]))
    rows = split.with_format("arrow", columns=list(COLUMNS[:3]))[places].to_pylist() if len(places) else []
    return (
        (int(place), (_plain(row["source_file"]), row["source_row"], row["text"])) for place, row in zip(places, rows)
    )


def decide(whole: Mapping[str, datasets.Dataset], corrections: Sequence[Correction]) -> dict[tuple, Any]:
    """What becomes of each corrected row. A later table overrides an earlier one."""
    texts, reader = defaultdict(set), _Reader(whole["train"])
    for split in whole.values():
        for _, (file, row, text) in _candidates(split, corrections):
            texts[file, row].add(text)
    decided: dict[tuple, tuple[Correction, Any]] = {}
    for one in corrections:
        if not (there := texts.get((one.file, one.row))):
            raise ValueError(
                f"{one}, which is no labelled row of the data. Use the files that the report was made from."
            )
        if not (fitting := list(filter(one.fits, there))):
            raise ValueError(
                f"{one}, but the text there is {min(there)[:60]!r} and not {one.text[:60]!r}. If the data has "
                "changed, make a new report, or remove that correction."
            )
        value = reader.read(one)
        for key in ((one.file, one.row, text) for text in fitting):
            earlier, was = decided.get(key, (one, value))
            if earlier.table == one.table and was != value:
                raise ValueError(f"{one} to {one.value!r}, and {earlier.origin} to {earlier.value!r}. Keep one.")
            decided[key] = one, value
    return {key: value for key, (_, value) in decided.items()}


def corrected(
    splits: Mapping[str, datasets.Dataset], corrections: Sequence[Correction], decided: Mapping[tuple, Any], tell: bool
) -> datasets.DatasetDict:
    result = datasets.DatasetDict(splits)
    for name, split in splits.items():
        if not (own := {place: decided[key] for place, key in _candidates(split, corrections) if key in decided}):
            continue
        rows = split.with_format("arrow")[:]
        labels, kept = rows["label"].to_pylist(), np.array([own.get(place) != DROP for place in range(len(rows))])
        changed = {place: value for place, value in own.items() if value not in (KEEP, DROP, labels[place])}
        if not kept.any():
            raise ValueError(f"The corrections drop every {name} row. Keep some.")
        column = pa.array([changed.get(place, label) for place, label in enumerate(labels)], rows["label"].type)
        rows = rows.set_column(rows.column_names.index("label"), "label", column).filter(kept)
        result[name] = as_dataset(rows, split.features["label"])
        if tell:
            dropped = len(kept) - kept.sum()
            counts = f"{len(changed):,} relabelled, {dropped:,} dropped, {len(own) - len(changed) - dropped:,} kept"
            say(f"Corrected {name} rows: {counts}")
    return result
