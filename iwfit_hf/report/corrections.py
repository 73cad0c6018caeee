"""Reads corrections, finds the row that each means, and relabels or drops it."""

import json
import math
import os
import unicodedata
import uuid
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeAlias, TypeVar

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa

from ..data.labels import as_score
from ..data.options import ReadOptions, normalize_name
from ..data.sources import read_source
from ..data.spelling import label_key, sort_labels
from ..data.tables import as_text
from ..history.columns import row_ids
from ..utils.messages import InputError, listing, say, suggestion, warn
from ..weighting.fixed import REVIEWED

KEEP = "(keep)"
DROP = "(drop)"
SHOWN_CHARACTERS = 2000  # The page cuts a longer text here, and adds an ellipsis.
LABEL_COPY = "label_as_trained"  # the report's copy of `label`, by which an edit of `label` shows
IDENTITY_COLUMNS = ("split", "id", "own_id", "source_file", "source_row", "file", "text", "text_pair")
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
        elif not Path(table).expanduser().is_file():
            raise InputError(f"There is no file of corrections {table}. Export one from the report's page.")
        elif _is_export_without_rows(Path(table).expanduser()):
            warn(f"{table} holds no corrections, so it changes nothing.")
        else:
            [read] = read_source(table, ReadOptions(text_column="text", label_column="correction"))["train"]
            corrections += _corrections_in(read.data.to_pandas().set_axis(read.numbers), read.file, index)
    return corrections


def _is_export_without_rows(path: Path) -> bool:
    """Whether the file is a header alone, as the page exports it before any decision. The readers refuse that."""
    with path.open("rb") as file:
        lines = file.read(4096).strip().splitlines()
    return len(lines) == 1 and lines[0].rstrip(b'"').endswith(b"correction")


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


StoredLabel = int | float | str | list | None


def _label_name(split: datasets.Dataset) -> str:
    return "label" if "label" in split.column_names else "labels"


def _stored_labels(split: datasets.Dataset) -> list[StoredLabel]:
    return _columns(split, [_label_name(split)]).get(_label_name(split), [None] * len(split))


class LabelCells:
    """Reads the labels that are written in a table's cells. This base is for those that cannot be, such as tags."""

    def parse(self, written: str) -> StoredLabel:
        """Return the value to store. An error's message continues `str(correction)`."""
        raise InputError(f"to {written!r}, but this task's labels cannot be corrected. Write {KEEP} or {DROP}.")

    def matches(self, written: str, stored: StoredLabel) -> bool:
        """Whether it is the stored label, allowing for the rounding of the page and of a spreadsheet."""
        try:
            value = self.parse(written)
        except InputError:
            return False
        if isinstance(value, float) and isinstance(stored, float):
            return math.isclose(value, stored, rel_tol=1e-5)
        return value == stored


class ScoreCells(LabelCells):
    def parse(self, written: str) -> StoredLabel:
        if as_score(written) is None:
            raise InputError(f"to {written!r}. Write a number, {KEEP} or {DROP}.")
        return as_score(written)


class ClassCells(LabelCells):
    """`classes` has what is stored for each class, by its name. `names` adds other names, each with its id."""

    def __init__(self, classes: Mapping[str, int | str], names: Mapping[str, int]) -> None:
        self.classes = classes
        # A model without names of its own calls its classes LABEL_0 and so on.
        unnamed = {f"LABEL_{number}": number for number in classes.values() if not isinstance(number, str)}
        spellings = {**unnamed, **names, **classes}
        self.by_key = {label_key(plain_cell(name)): value for name, value in spellings.items()}
        self.by_name = {plain_cell(name): value for name, value in spellings.items()}

    def parse(self, written: str) -> StoredLabel:
        return self.find(written)

    def find(self, written: str) -> int | str:
        label = self.by_name.get(written, self.by_key.get(label_key(written)))
        if label is None:
            raise InputError(
                f"to the unknown label {written!r}. Write {KEEP}, {DROP}, or one of {listing(self.classes)}."
                f"{suggestion(written, [*self.classes, KEEP, DROP])}"
            )
        return label


class LabelSetCells(ClassCells):
    width = 0  # of a row of zeros and ones, where labels are stored so

    def parse(self, written: str) -> StoredLabel:
        parts = [written] if label_key(written) in self.by_key else written.split(";")
        if written.startswith("["):
            with suppress(ValueError):
                parts = json.loads(written)
        ids = sorted({self.find(plain_cell(part)) for part in parts})
        return [float(number in ids) for number in range(self.width)] if self.width else ids


def _is_multi_hot(label: StoredLabel) -> bool:
    return isinstance(label, list) and set(label) <= {0, 1}


def _label_cells(split: datasets.Dataset, names: Mapping[str, int]) -> LabelCells:
    """Return the reader for the split's kind of label. `names` are those of bare class ids."""
    feature = split.features.get(_label_name(split))
    named = {name: number for number, name in enumerate(getattr(getattr(feature, "feature", feature), "names", []))}
    stored = _stored_labels(split)
    example = next((label for label in stored if label is not None and label != []), None)
    if isinstance(example, float):
        return ScoreCells()
    if isinstance(example, int | str):
        present: dict[str, int | str] = {str(label): label for label in stored if isinstance(label, int | str)}
        classes = {name: present[name] for name in sort_labels(present)} | dict(names)
        return ClassCells(named or classes, names)
    if named and "source_row" in split.column_names:  # Other lists of classes may be tags.
        return LabelSetCells(named, names)
    if isinstance(example, list) and isinstance(example[0], float) and all(map(_is_multi_hot, stored)):
        cells = LabelSetCells({**{str(number): number for number in range(len(example))}, **names}, names)
        cells.width = len(example)
        return cells
    return LabelCells()


Data = TypeVar("Data", datasets.Dataset, datasets.DatasetDict)
Splits = Mapping[str, datasets.Dataset]
Row = tuple[str, int]  # a split, and an index in it


def apply_corrections(
    dataset: Data,
    *corrections: CorrectionTable,
    split: str = "train",
    id_column: str | None = None,
    label_names: Sequence[str] = (),
) -> Data:
    """Return a copy of the data with a report's corrections applied: rows relabelled, and rows dropped.

    Rows from `load_text_dataset` are found by `source_file` and `source_row`, and others by their own ids. Rows
    without ids are found by position, so give the data set that the report was made from, before or after tokenizing.

    Args:
        dataset: A `Dataset` or a `DatasetDict`, whose labels are in `label` or `labels`.
        corrections: Files exported from the page, edited report files, or `report_table`'s `DataFrame`. A later one
            overrides an earlier one.
        split: Which of the report's splits a single `Dataset` is.
        id_column: The column of ids, if it is not called `id`.
        label_names: The model's class names in the order of their ids, if the labels are bare ids.

    Example:
        ```python
        table = report_table(trainer)
        table.loc[7, "correction"] = "positive"  # or "(keep)" or "(drop)"
        corrected = apply_corrections(train_dataset, table)
        ```
    """
    if not isinstance(dataset, datasets.Dataset | datasets.DatasetDict):
        raise InputError(f"Corrections apply to a Dataset or a DatasetDict, and this is a {type(dataset).__name__}.")
    splits = dataset if isinstance(dataset, datasets.DatasetDict) else {split: dataset}
    corrected = Decisions(splits, read_corrections(corrections), id_column, label_names).apply(splits)
    return corrected if isinstance(dataset, datasets.DatasetDict) else corrected[split]


class _Decision(NamedTuple):
    correction: Correction
    label: StoredLabel
    dropped: bool


class Decisions:
    """Matches corrections to the rows of some splits. One that does not fit the data is an error that names it."""

    def __init__(
        self,
        splits: Splits,
        corrections: Sequence[Correction],
        id_column: str | None = None,
        label_names: Sequence[str] = (),
    ) -> None:
        self._splits = splits
        self._id_column = id_column
        self._by_source = all("source_row" in rows.column_names for rows in splits.values()) and all(
            correction.identity.get("source_row") for correction in corrections
        )
        self._texts = {name: _columns(rows, ["text", "text_pair"]) for name, rows in splits.items()}
        self._keys = {name: self._row_keys(name, rows) for name, rows in splits.items()}
        self._rows_by_id: dict[str, dict[str, int]] = {}
        self._rows: dict[tuple, list[Row]] = defaultdict(list)
        for name, keys in self._keys.items():
            for index, key in enumerate(keys):
                self._rows[key[:2]].append((name, index))
        self._plain_texts: dict[tuple[str, str], set[str]] = {}
        self._skipped: Counter[str] = Counter()
        matches = [(correction, row) for correction in corrections for row in self._find(correction)]
        for name, count in self._skipped.items():
            say(f"{count:,} corrections are for {name} rows, which were not given")

        first = next(iter(splits.values()))
        self._original_labels = {name: _stored_labels(rows) for name, rows in splits.items()}
        names = {name: number for number, name in enumerate(label_names)}
        self._labels = _label_cells(first, names or self._names_from_tables(matches, _label_cells(first, {})))
        self._decided: dict[tuple, _Decision] = {}
        for correction, row in matches:
            try:
                self._decide(correction, row)
            except InputError as error:
                raise InputError(f"{correction} {error}") from None

    def apply(self, splits: Splits, quiet: bool = False) -> datasets.DatasetDict:
        """Correct the splits that were decided on, or samples of them if their rows have a `source_row`."""
        return datasets.DatasetDict({name: self._corrected(name, rows, quiet) for name, rows in splits.items()})

    def _row_keys(self, name: str, rows: datasets.Dataset) -> list[tuple]:
        """Return a key that identifies each row. The texts in class folders share a file and row, so add a name."""
        if self._by_source:
            cells = _columns(rows, ["source_file", "source_row", "file"])
            files = {file: plain_cell(file) for file in set(cells["source_file"])}
            inner = map(plain_cell, cells["file"]) if "file" in cells else [""] * len(rows)
            return list(zip(map(files.get, cells["source_file"]), map(str, cells["source_row"]), inner))
        return [(name, str(index)) for index in range(len(rows))]

    def _has_own_id(self, correction: Correction) -> bool:
        """Whether the correction's id is the user's own, and no position. A table from elsewhere may not say."""
        return correction.identity.get("own_id", str(bool(self._id_column))).lower() in ("true", "1")

    def _find_by_id(self, split: str, row_id: str) -> list[Row]:
        if split not in self._rows_by_id:
            rows = self._splits[split]
            column = self._id_column or "id"
            if column not in rows.column_names:
                raise InputError(
                    f'The corrections name rows by their ids, and the {split} rows have no column "{column}", only '
                    f"{listing(rows.column_names)}. Give the data with its ids, and name their column as id_column."
                )
            ids = row_ids(rows, column)
            self._rows_by_id[split] = {plain_cell(value): index for index, value in enumerate(ids.tolist())}
        index = self._rows_by_id[split].get(row_id, self._rows_by_id[split].get(label_key(row_id)))
        return [] if index is None else [(split, index)]

    def _find(self, correction: Correction) -> list[Row]:
        """Return the rows that the correction means."""
        identity = correction.identity
        split = identity.get("split") or "train"
        if self._by_source:
            rows = self._rows.get((identity["source_file"], identity["source_row"]), [])
            rows = [row for row in rows if self._keys[row[0]][row[1]][2] == identity.get("file")] or rows
        elif split in self._splits and self._has_own_id(correction):
            rows = self._find_by_id(split, identity.get("id", ""))
        else:
            rows = self._rows.get((split, label_key(identity.get("id", ""))), [])
        if not rows and not correction.value:
            return []
        if not rows and split not in self._splits:
            self._skipped[split] += 1
            return []
        if not rows:
            remedy = "Use the data that the report was made from" + ("" if self._by_source else ", and its id_column")
            raise InputError(f"{correction}, which is no labelled row of the data. {remedy}.")
        for column in ("text", "text_pair"):
            if column in identity and column in self._texts[rows[0][0]]:
                fitting = [row for row in rows if self._fits(correction, column, row)]
                if not fitting and correction.value:
                    name, index = rows[0]
                    raise InputError(
                        f"{correction}, but the {column} there is {self._texts[name][column][index][:60]!r} and not "
                        f"{identity[column][:60]!r}. If the data has changed, make a new report, or remove that row."
                    )
                if not fitting:
                    return []
                rows = fitting
        return rows

    def _fits(self, correction: Correction, column: str, row: Row) -> bool:
        """Whether the text that the correction shows can be that row's."""
        texts = self._texts[row[0]][column]
        if self._by_source:
            return correction.fits(column, texts[row[1]])
        # A trainer's report shows decoded tokens, which need not be the text. They must not be another row's.
        shown = normalize_name(correction.identity[column])
        if not shown or not correction.value or normalize_name(texts[row[1]]).startswith(shown):
            return True
        if (row[0], column) not in self._plain_texts:
            self._plain_texts[row[0], column] = set(map(normalize_name, texts))
        return shown not in self._plain_texts[row[0], column]

    def _names_from_tables(self, matches: list[tuple[Correction, Row]], labels: LabelCells) -> dict[str, int]:
        """Infer the names of bare class ids from the labels that the tables show for the same rows."""
        pairs = Counter(
            (correction.shown_label, self._original_labels[name][index])
            for correction, (name, index) in matches
            if correction.shown_label and isinstance(self._original_labels[name][index], int)
        )
        names: dict[str, int] = {}
        for (shown, stored), _ in pairs.most_common():
            with suppress(InputError):
                labels.parse(shown)
                continue
            if isinstance(stored, int) and stored not in names.values():
                names.setdefault(shown, stored)
        return names

    def _decide(self, correction: Correction, row: Row) -> None:
        """Record what the correction does to the row. An error's message continues `str(correction)`."""
        name, index = row
        key = self._keys[name][index]
        original = self._original_labels[name][index]
        earlier = self._decided.get(key)
        current = earlier.label if earlier else original
        shown = "" if type(self._labels) is LabelCells else correction.shown_label
        is_as_shown = not shown or self._labels.matches(shown, current) or self._labels.matches(shown, original)
        is_certain = self._by_source or (self._id_column and (name == "train" or "own_id" in correction.identity))
        if not is_as_shown and not is_certain:
            raise InputError(
                f"from the label {shown!r}, but that row's label is {original!r}. The id may mean another row, so "
                "use the data that the report was made from, without sorting it or applying these corrections twice."
            )
        if not correction.value and (is_as_shown or not self._by_source):
            return
        if correction.value not in ("", KEEP, DROP):
            label = self._labels.parse(correction.value)
        elif not shown or correction.value == DROP or self._labels.matches(shown, current):
            label = current
        else:  # The person saw another label, as after a round of corrections that is not given again.
            label = original if is_as_shown else self._labels.parse(shown)
        decision = _Decision(correction, label, dropped=correction.value == DROP)
        if (
            earlier
            and earlier.correction.table == correction.table
            and (earlier.label, earlier.dropped) != (label, decision.dropped)
        ):
            other = earlier.correction
            raise InputError(f"to {correction.value!r}, and {other.origin} to {other.value!r}. Keep one.")
        self._decided[key] = decision

    def _corrected(self, name: str, split: datasets.Dataset, quiet: bool) -> datasets.Dataset:
        labels = _stored_labels(split)
        marks = _columns(split, [REVIEWED]).get(REVIEWED, [None] * len(split))
        kept = [True] * len(split)
        counts: Counter[str] = Counter()
        for index, key in enumerate(self._row_keys(name, split)):
            decision = self._decided.get(key)
            if decision and decision.dropped:
                kept[index] = False
                counts["dropped"] += 1
            elif decision and decision.label != labels[index]:
                labels[index] = decision.label
                marks[index] = "changed"
                counts["relabelled"] += 1
            elif decision:
                marks[index] = marks[index] or "kept"
                counts["kept"] += 1
        if kept and not any(kept):
            raise InputError(f"The corrections drop every {name} row. Keep some.")
        if counts and not quiet:
            summary = ", ".join(f"{counts[kind]:,} {kind}" for kind in ("relabelled", "dropped", "kept"))
            say(f"Corrected {name} rows: {summary}")

        rows = split.with_format("arrow")[:]
        columns = dict(zip(rows.column_names, rows.columns))
        features = split.features.copy()
        if counts["relabelled"]:
            columns[_label_name(split)] = pa.array(labels, rows[_label_name(split)].type)
        if "text" in columns:  # Where every column is a tensor, a collator might choke on one that is not.
            columns[REVIEWED] = pa.array(marks, pa.string())
            features[REVIEWED] = datasets.Value("string")
        info = datasets.DatasetInfo(features=features)
        result = datasets.Dataset(pa.table(columns).filter(kept), info=info, fingerprint=uuid.uuid4().hex)
        if split.format["type"]:
            form = split.format
            result.set_format(form["type"], form["columns"], form["output_all_columns"], **form["format_kwargs"])
        return result


def _columns(split: datasets.Dataset, names: list[str]) -> dict[str, list]:
    """Return those of the columns that the split has, whatever its format."""
    present = [name for name in names if name in split.column_names]
    return split.with_format("arrow", columns=present)[:].select(present).to_pydict() if present else {}
