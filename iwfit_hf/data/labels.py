"""The three problem types, and how a source's cells become labels: a class id, a list of ids or a score."""

import ast
import json
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cached_property
from typing import ClassVar

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from datasets.features.features import FeatureType
from transformers import PreTrainedConfig

from ..utils.messages import InputError, listing, say
from .options import MAX_CLASSES, ReadOptions
from .spelling import (
    MISSING_NUMBER,
    ZERO_PADDED,
    as_number,
    label_key,
    name_classes,
    sort_labels,
)
from .tables import arrow_column

SINGLE_LABEL = "single_label_classification"
MULTI_LABEL = "multi_label_classification"
REGRESSION = "regression"

MAX_STAR_VALUES = 11  # from 0 to 5 in half steps
MAX_GRADE_VALUES = 21  # from 0 to 20 in whole steps
_CLASS_COLUMN_NAME = re.compile(r"(?i:class|categor|intent|topic|code)|(^|[\W_])(?i:id)$|[a-z]I[Dd]$")
_SCORE_COLUMN_NAME = re.compile(r"(?i)score|rating|point|price|amount|percent|similarity|(^|[\W_])age$")


class LabelFormat(ABC):
    """How a data set holds the labels of one problem type."""

    problem_type: ClassVar[str]
    description: ClassVar[str]

    @abstractmethod
    def feature(self, names: list[str]) -> FeatureType:
        """Return the `datasets` feature of the `label` column."""

    @abstractmethod
    def encode(self, column: "LabelColumn") -> tuple[pa.Array, FeatureType]:
        """Return each row's label, which is null where it has none, and the feature."""

    @abstractmethod
    def strata(self, labels: pa.ChunkedArray) -> np.ndarray:
        """Return each row's stratum, for splits and samples."""

    @abstractmethod
    def class_ids(self, labels: pa.ChunkedArray) -> pa.ChunkedArray | None:
        """Return the ids of all rows in one flat array, or None if the labels are no classes."""

    def hashable(self, labels: pa.ChunkedArray) -> pd.Series:
        return pd.Series(labels.to_numpy())

    def delimiter(self, cells: list[str]) -> str | None:
        """Return the character that joins the labels in these cells, if any does."""
        return None


class SingleLabelFormat(LabelFormat):
    """A class id for each row. The class is also the row's stratum."""

    problem_type = SINGLE_LABEL
    description = "one class a row"

    def feature(self, names: list[str]) -> FeatureType:
        return datasets.ClassLabel(names=names)

    def encode(self, column: "LabelColumn") -> tuple[pa.Array, FeatureType]:
        names, ids_by_cell = column.classes
        if row := column.first_multi_label_row():
            raise InputError(f'{row} has several labels in "{column.name}", where one is needed. Keep one.')
        class_ids = [ids[0] if ids else None for ids in ids_by_cell.values()]
        return column.by_row(pa.array(class_ids, pa.int64())), self.feature(names)

    def strata(self, labels: pa.ChunkedArray) -> np.ndarray:
        return labels.to_numpy()

    def class_ids(self, labels: pa.ChunkedArray) -> pa.ChunkedArray:
        return labels


class MultiLabelFormat(LabelFormat):
    """A list of class ids for each row. A row's stratum is its rarest label."""

    problem_type = MULTI_LABEL
    description = "several labels a row"

    def feature(self, names: list[str]) -> FeatureType:
        return datasets.List(datasets.ClassLabel(names=names))

    def encode(self, column: "LabelColumn") -> tuple[pa.Array, FeatureType]:
        names, ids_by_cell = column.classes
        # `[]` has none of the labels, whereas `NULL` is unlabelled.
        lists = [ids if ids or not column.labels_by_cell[cell] else None for cell, ids in ids_by_cell.items()]
        return column.by_row(pa.array(lists, pa.list_(pa.int64()))), self.feature(names)

    def strata(self, labels: pa.ChunkedArray) -> np.ndarray:
        ids = self.class_ids(labels).to_numpy()
        rarity = np.bincount(ids).argsort(kind="stable").argsort()
        rarest = np.full(len(labels), len(rarity))
        np.minimum.at(rarest, pc.list_parent_indices(labels).to_numpy(), rarity[ids])
        return rarest

    def class_ids(self, labels: pa.ChunkedArray) -> pa.ChunkedArray:
        return pc.list_flatten(labels)

    def hashable(self, labels: pa.ChunkedArray) -> pd.Series:
        return super().hashable(labels).map(tuple)

    def delimiter(self, cells: list[str]) -> str | None:
        present = (delimiter for delimiter in ";|," if any(delimiter in cell for cell in cells))
        return _guess_delimiter(cells) or next(present, None)


class RegressionFormat(LabelFormat):
    """A score for each row. A row's stratum is the quintile of its score."""

    problem_type = REGRESSION
    description = "numeric scores"

    def feature(self, names: list[str]) -> FeatureType:
        return datasets.Value("float64")

    def encode(self, column: "LabelColumn") -> tuple[pa.Array, FeatureType]:
        scores = []
        for cell, labels in column.labels_by_cell.items():
            score = as_score(labels[0]) if len(labels) == 1 else None
            if score is None and not set(map(label_key, labels)) <= MISSING_NUMBER:
                raise InputError(
                    f'{column.first_row(cell)} has {cell!r} in "{column.name}", which is read as scores. Write a '
                    f"plain number such as 1234.5, or pass {column.options.flag('problem_type')} {SINGLE_LABEL}."
                )
            scores.append(score)
        return column.by_row(pa.array(scores, pa.float64())), self.feature([])

    def strata(self, labels: pa.ChunkedArray) -> np.ndarray:
        return np.ceil(5 * pd.Series(labels.to_numpy()).rank(pct=True)).to_numpy(int)

    def class_ids(self, labels: pa.ChunkedArray) -> None:
        return None


LABEL_FORMATS = {each.problem_type: each for each in (SingleLabelFormat(), MultiLabelFormat(), RegressionFormat())}


def dataset_problem_type(split: datasets.Dataset) -> str:
    """Return the problem type of a split, from its `label` feature."""
    label = split.features["label"]
    if hasattr(label, "names"):
        return SINGLE_LABEL
    return MULTI_LABEL if hasattr(label, "feature") else REGRESSION


def model_problem_type(config: PreTrainedConfig) -> str:
    return config.problem_type or (REGRESSION if config.num_labels == 1 else SINGLE_LABEL)


def label_format_of(split: datasets.Dataset) -> LabelFormat:
    return LABEL_FORMATS[dataset_problem_type(split)]


def label_names(split: datasets.Dataset) -> list[str]:
    """Return one name for each output that a model needs."""
    label = split.features["label"]
    return list(getattr(getattr(label, "feature", label), "names", ["score"]))


def strata(split: datasets.Dataset) -> np.ndarray:
    """Return each row's stratum: its class, its rarest label, or the quintile of its score."""
    return label_format_of(split).strata(arrow_column(split, "label"))


class LabelColumn:
    """The `label` cells of all splits, of which each distinct one is read once.

    `declared` are the names of a stored `ClassLabel`.
    """

    def __init__(self, rows: pa.Table, declared: list[str], options: ReadOptions) -> None:
        self.name = ", ".join(options.label_columns)
        self.options = options
        self._rows = rows
        self._declared = declared
        self._requested = LABEL_FORMATS[options.problem_type] if options.problem_type else None
        cells = {item["values"]: item["counts"] for item in pc.value_counts(rows["label"].drop_null()).to_pylist()}
        find_delimiter = self._requested.delimiter if self._requested else _guess_delimiter
        try:
            self.labels_by_cell = _split_labels(cells, find_delimiter)
        except InputError as error:
            raise self._wrong_column(f"holds no classes: {error}") from None
        self._counts: Counter[str] = Counter()
        for cell, labels in self.labels_by_cell.items():
            self._counts.update(dict.fromkeys(labels, cells[cell]))

    def choose_format(self, guess_scores: bool) -> LabelFormat:
        """Return the format of the problem type that the user has set, or else guess it."""
        if self._requested:
            return self._requested
        is_single = all(len(labels) < 2 for labels in self.labels_by_cell.values())
        if guess_scores and is_single and not self._declared and _are_scores(self._counts, self.name):
            return RegressionFormat()
        if row := self.first_multi_label_row():
            say(f"{row} has several labels, so each row gets a list")
            return MultiLabelFormat()
        return SingleLabelFormat()

    @cached_property
    def classes(self) -> tuple[list[str], dict[str, list[int]]]:
        """The class names, and each distinct cell's ids. Stored classes keep their names and come first."""
        if len(self._counts) > MAX_CLASSES:
            raise self._wrong_column(f"has {len(self._counts):,} values, and the limit is {MAX_CLASSES:,} classes")
        declared_by_key = {label_key(name): name for name in self._declared}
        class_of = {
            label: declared_by_key.get(label_key(name), name) for label, name in name_classes(self._counts).items()
        }
        class_of |= {name: name for name in self._declared}
        merged = [f"{label!r} as {name!r}" for label, name in class_of.items() if label != name]
        if merged:
            say(f"Labels read under another spelling: {listing(merged, max_items=len(merged))}")
        names = self._declared + sort_labels(sorted(set(class_of.values()) - set(self._declared)))
        ids = {name: number for number, name in enumerate(names)}
        return names, {
            cell: sorted({ids[class_of[label]] for label in labels if label in class_of})
            for cell, labels in self.labels_by_cell.items()
        }

    def by_row(self, values: pa.Array) -> pa.Array:
        """Convert one value for each distinct cell to one for each row."""
        cells = pa.array(self.labels_by_cell, pa.string())
        return values.take(pc.index_in(self._rows["label"], cells).combine_chunks())

    def first_row(self, cell: str) -> str:
        index = pc.index(self._rows["label"], cell).as_py()
        return f"Row {self._rows['source_row'][index]} of {self._rows['source_file'][index]}"

    def first_multi_label_row(self) -> str | None:
        _, ids_by_cell = self.classes
        return next((self.first_row(cell) for cell, ids in ids_by_cell.items() if len(ids) > 1), None)

    def _wrong_column(self, finding: str) -> InputError:
        return InputError(
            f'The column "{self.name}" of {self._rows["source_file"][0]} {finding}. Name the label column with '
            f"{self.options.flag('label_column')}."
        )


def as_score(cell: str) -> float | None:
    number = as_number(cell)
    return None if number is None or abs(number) > 1e30 else float(number)


def _are_scores(counts: Counter[str], column: str) -> bool:
    """Guess whether a column holds scores, from its name and its cells' counts. A few non-numbers may be typos."""
    values: Counter[float | None] = Counter()
    for cell, count in counts.items():
        if label_key(cell) not in MISSING_NUMBER:
            values[as_score(cell)] += count
    non_numbers = values.pop(None, 0)
    if non_numbers > values.total() / 4 or len(values) <= MAX_STAR_VALUES:
        return False
    has_score_name = bool(_SCORE_COLUMN_NAME.search(column))
    if not has_score_name and (_CLASS_COLUMN_NAME.search(column) or any(map(ZERO_PADDED.match, counts))):
        return False
    numbers = [value for value in values if value is not None]
    if not all(number.is_integer() for number in numbers):
        return True
    is_consecutive = min(numbers) in (0, 1) and max(numbers) - min(numbers) < len(values)
    is_sparse = 5 * len(values) > values.total() and not is_consecutive
    return len(values) > MAX_GRADE_VALUES and (has_score_name or is_sparse)


def _split_labels(cells: Collection[str], find_delimiter: Callable[[list[str]], str | None]) -> dict[str, list[str]]:
    """Map each distinct cell of a column to its labels. One cell alone cannot tell `1,2` from `4,5`."""
    parsed = {cell: _parse(cell) for cell in cells}
    texts = [value for value in parsed.values() if isinstance(value, str)]
    if all(re.fullmatch(r"\[[^][]*\]", cell) for cell in texts):  # lists without quotes: [billing, login]
        parsed |= {cell: cell[1:-1].split(",") for cell in texts}
    delimiter = find_delimiter(texts)
    lists = [value for value in parsed.values() if isinstance(value, list)]
    is_binary = all(item in (0, 1) for items in lists for item in items)
    is_one_hot = is_binary and len(set(map(len, lists))) == 1 and len(lists[0]) > 1

    labels = {}
    for cell, value in parsed.items():
        if isinstance(value, str):
            value = value.split(delimiter) if delimiter else [value]
        elif isinstance(value, list) and is_one_hot:
            value = [index for index, item in enumerate(value) if item]
        elif isinstance(value, dict) and list(value) == ["choices"]:  # Label Studio's
            value = value["choices"]
        elif isinstance(value, dict) and all(item in (0, 1, None) for item in value.values()):
            value = [name for name, item in value.items() if item]
        if not isinstance(value, list) or any(isinstance(item, dict | list | tuple) for item in value):
            raise InputError(f"{cell[:60]} is no label, list of labels, or object of zeros and ones")
        labels[cell] = [str(item).strip() for item in value if item is not None]
    return labels


def _parse(cell: str) -> str | list | dict:
    """Parse a list or an object as JSON, Python or NumPy writes it. Anything else stays text."""
    if not cell.startswith(("[", "(", "{")):
        return cell
    with suppress(ValueError, RecursionError):
        return json.loads(cell)
    if re.fullmatch(r"\[(True|False|[\d.\s])+\]", cell):  # NumPy writes no commas.
        literal = f"[{', '.join(cell[1:-1].split())}]"
    else:
        literal = re.sub(r"'\s+'", "', '", cell)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        value = ast.literal_eval(literal)
        if isinstance(value, list | tuple | set | dict):
            return value if isinstance(value, dict) else list(value)
    return cell


def _guess_delimiter(cells: list[str]) -> str | None:
    return next((delimiter for delimiter in ";|,#" if _joins_labels(delimiter, cells)), None)


def _joins_labels(delimiter: str, cells: list[str]) -> bool:
    """Return whether the delimiter joins classes: the parts mostly stand alone too, or combine in many ways."""
    rows = [[part.strip() for part in cell.split(delimiter) if part.strip()] for cell in cells]
    joined = [row for row in rows if len(row) > 1]
    if not joined:
        return False
    if delimiter == "," and any(ZERO_PADDED.match(row[1]) and len(row[0]) < 4 for row in joined):  # 1,05
        return False
    alone = {label_key(row[0]) for row in rows if len(row) == 1}
    parts = {label_key(part) for row in joined for part in row}
    mostly_alone = 2 * len(parts & alone) > len(parts)
    if all(as_number(delimiter.join(row)) is not None for row in joined):  # These might have decimal commas.
        halves = all(row[1] in ("0", "5", "25", "50", "75") for row in joined)
        return mostly_alone and not halves and all(row[0] != row[1] for row in joined)
    return mostly_alone or (len(parts) < len(joined) and len(set(map(len, rows))) > 1)
