"""From the label columns of all a source's tables to one list of classes, and each row's ids or score."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..messages import listing, say
from . import limits
from .columns import match_column, named_column
from .label_lists import label_lists
from .labels import class_names, label_key, spelling
from .options import ReadOptions
from .problems import SCORES, SEVERAL, SINGLE
from .scores import are_scores, as_score, is_missing
from .tables import Table, as_text, text_array


@dataclass
class LabelColumn:
    """A table's distinct label cells, as text or as stored classes' names, and which of them each row has."""

    table: Table
    cells: list[str | list[str] | None]
    codes: np.ndarray

    def first_row(self, place: int) -> str:
        return f"Row {self.table.numbers[(self.codes == place).argmax()]} of {self.table.file}"


def _accepted(table: Table, label: str) -> np.ndarray | bool:
    """Prodigy leaves the proposed label on a row that was turned down."""
    if label == "answer" or "answer" not in table.data.column_names:
        return True
    answers = text_array(table.data["answer"])
    refused = pc.is_in(answers, pa.array(["reject", "ignore"])).to_numpy(zero_copy_only=False)
    if not refused.any() or not {*answers.unique().to_pylist()} <= {"accept", "reject", "ignore", None}:
        return True
    say(f'{table.file}: {refused.sum():,} rows have "reject" or "ignore" as their "answer", and so no label')
    return ~refused


def read_labels(table: Table, split: str, options: ReadOptions, with_text: np.ndarray) -> LabelColumn:
    wanted, flag = str(options.label_column), options.flag("label_column")
    name = named_column(table, wanted, flag) if split == "train" else match_column(table, wanted)
    if name is None or split == "unlabelled" or pa.types.is_null((column := table.data[name]).type):
        return LabelColumn(table, [None], np.zeros(len(table.data), int))
    column = pa.chunked_array([text_array(column)]) if pa.types.is_nested(column.type) else column
    distinct = column.unique()
    codes = np.where(with_text & _accepted(table, name), pc.index_in(column, distinct).to_numpy(), len(distinct))
    labels = LabelColumn(table, [*map(as_text, distinct.to_pylist()), None], codes)
    if names := table.class_names(name):
        for place, cell in enumerate(labels.cells):
            ids = [int(number) for number in str(cell or "").strip("[]").split(",") if number]
            if not all(-1 <= number < len(names) for number in ids):
                raise ValueError(
                    f"{labels.first_row(place)} has the label {cell}, out of range for its {len(names)} classes. "
                    "Correct it, or add the class to the ClassLabel."
                )
            labels.cells[place] = None if cell in (None, "-1") else [names[number] for number in ids if number >= 0]
    elif split != "train" and {*map(label_key, labels.cells[:-1])} == {"-1"}:  # beside other labels, -1 is a class
        labels.cells = [None] * len(labels.cells)
    return labels


@dataclass(frozen=True)
class Labels:
    problem: str
    names: list[str]
    arrays: list[pa.Array]  # for each column, a row's id, list of ids or score. Null is no label


def _counts(columns: list[LabelColumn], lists: list[list[list[str] | None]]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for column, cells in zip(columns, lists):
        for labels, count in zip(cells, np.bincount(column.codes).tolist()):
            counts.update(dict.fromkeys(labels or [] if count else [], count))
    return counts


def _scores(column: LabelColumn, lists: list[list[str] | None], options: ReadOptions) -> pa.Array:
    values = [as_score(one[0]) if one and len(one) == 1 else None for one in lists]
    for place in np.unique(column.codes):
        if values[place] is None and not all(map(is_missing, lists[place] or [])):
            raise ValueError(
                f'{column.first_row(place)} has {column.cells[place]!r} in "{options.label_column}", which is read as '
                f"scores. Write a plain number such as 1234.5, or pass {options.flag('problem_type')} {SINGLE}."
            )
    return pa.array(values, pa.float64()).take(column.codes)


def number_labels(columns: list[LabelColumn], declared: list[str], options: ReadOptions, guess_scores: bool) -> Labels:
    where = f'The column "{options.label_column}" of {columns[0].table.file}'
    remedy, problem = f"Name the label column with {options.flag('label_column')}.", options.problem_type
    try:
        distinct = {cell for column in columns for cell in column.cells if isinstance(cell, str)}
        parts = label_lists(distinct, problem == SEVERAL if problem else None)
    except ValueError as error:
        raise ValueError(f"{where} holds no classes: {error}. {remedy}") from None
    lists = [[parts[cell] if isinstance(cell, str) else cell for cell in column.cells] for column in columns]
    counts, single = _counts(columns, lists), all(len(one or []) < 2 for cells in lists for one in cells)
    guessing = guess_scores and single and not declared and not problem
    if problem == SCORES or (guessing and are_scores(counts, str(options.label_column))):
        return Labels(SCORES, [], [_scores(column, cells, options) for column, cells in zip(columns, lists)])
    if len(counts) > limits.CLASSES:
        raise ValueError(f"{where} has {len(counts):,} values, and the limit is {limits.CLASSES:,} classes. {remedy}")
    known = set(map(label_key, declared))
    names = [*declared, *(name for name in class_names(counts) if label_key(name) not in known)]
    keys = {label_key(name): number for number, name in enumerate(names)}
    exact = {name: number for number, name in enumerate(names)}  # stored classes that differ only in case stay apart
    ids = {label: exact.get(label, keys[key]) for label in counts if (key := label_key(label)) in keys}
    if merged := sorted({*map(spelling, ids)} - {*map(spelling, names)}):
        say(f"Read as another spelling of a class: {listing(map(repr, merged), most=8)}")

    def numbers(labels: list[str] | None) -> list[int] | None:
        return [] if labels == [] else sorted({ids[label] for label in labels or [] if label in ids}) or None

    rows = [list(map(numbers, cells)) for cells in lists]
    several = (one.first_row(n) for one, cells in zip(columns, rows) for n, x in enumerate(cells) if x and x[1:])
    example = next(several, None)
    if example and problem == SINGLE:
        raise ValueError(f'{example} has several labels in "{options.label_column}", where one is needed. Keep one.')
    if example and not problem:
        say(f"{example} has several labels, so each row gets a list")
    if (problem := problem or (SEVERAL if example else SINGLE)) == SEVERAL:
        arrays = [pa.array(cells, pa.list_(pa.int64())) for cells in rows]
    else:
        arrays = [pa.array([one[0] if one else None for one in cells], pa.int64()) for cells in rows]
    return Labels(problem, names, [array.take(column.codes) for array, column in zip(arrays, columns)])
