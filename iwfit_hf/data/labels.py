"""The three problem types, and how a source's cells become labels: a class id, a list of ids or a score."""

import ast
import json
import re
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass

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

SINGLE_LABEL = "single_label_classification"
MULTI_LABEL = "multi_label_classification"
REGRESSION = "regression"
PROBLEM_DESCRIPTIONS = {
    SINGLE_LABEL: "one class a row",
    MULTI_LABEL: "several labels a row",
    REGRESSION: "numeric scores",
}

MAX_STAR_VALUES = 11  # from 0 to 5 in half steps
MAX_GRADE_VALUES = 21  # from 0 to 20 in whole steps
_CLASS_COLUMN_NAME = re.compile(r"(?i:class|categor|intent|topic|code)|(^|[\W_])(?i:id)$|[a-z]I[Dd]$")
_SCORE_COLUMN_NAME = re.compile(r"(?i)score|rating|point|price|amount|percent|similarity|(^|[\W_])age$")


def label_feature(problem: str, names: list[str]) -> FeatureType:
    """Return the `datasets` feature of a `label` column."""
    if problem == REGRESSION:
        return datasets.Value("float64")
    classes = datasets.ClassLabel(names=names)
    return classes if problem == SINGLE_LABEL else datasets.List(classes)


def dataset_problem_type(split: datasets.Dataset) -> str:
    """Return the problem type of a split, from its `label` feature."""
    label = split.features["label"]
    if hasattr(label, "names"):
        return SINGLE_LABEL
    return MULTI_LABEL if hasattr(label, "feature") else REGRESSION


def model_problem_type(config: PreTrainedConfig) -> str:
    return config.problem_type or (REGRESSION if config.num_labels == 1 else SINGLE_LABEL)


def label_names(split: datasets.Dataset) -> list[str]:
    """Return one name for each output that a model needs."""
    label = split.features["label"]
    return list(getattr(getattr(label, "feature", label), "names", ["score"]))


def strata(split: datasets.Dataset) -> np.ndarray:
    """Return each row's stratum: its class, its rarest label, or the quintile of its score."""
    labels = split.with_format("arrow", columns=["label"])[:]["label"]
    if dataset_problem_type(split) == SINGLE_LABEL:
        return labels.to_numpy()
    if dataset_problem_type(split) == REGRESSION:
        return np.ceil(5 * pd.Series(labels.to_numpy()).rank(pct=True)).to_numpy(int)
    ids = pc.list_flatten(labels).to_numpy()
    rarity = np.bincount(ids).argsort(kind="stable").argsort()
    rarest = np.full(len(labels), len(rarity))
    np.minimum.at(rarest, pc.list_parent_indices(labels).to_numpy(), rarity[ids])
    return rarest


def as_score(cell: str) -> float | None:
    number = as_number(cell)
    return None if number is None or abs(number) > 1e30 else float(number)


def are_scores(counts: Counter[str], column: str) -> bool:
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


def split_labels(cells: Collection[str], is_multi_label: bool | None = None) -> dict[str, list[str]]:
    """Map each distinct cell of a column to its labels. One cell alone cannot tell `1,2` from `4,5`.

    `is_multi_label` is None unless the user has set the problem type.
    """
    parsed = {cell: _parse(cell) for cell in cells}
    texts = [value for value in parsed.values() if isinstance(value, str)]
    if all(re.fullmatch(r"\[[^][]*\]", cell) for cell in texts):  # lists without quotes: [billing, login]
        parsed |= {cell: cell[1:-1].split(",") for cell in texts}
    delimiters = (
        [] if is_multi_label is False else [delimiter for delimiter in ";|,#" if _joins_labels(delimiter, texts)]
    )
    if is_multi_label:
        delimiters += [delimiter for delimiter in ";|," if any(delimiter in cell for cell in texts)]
    lists = [value for value in parsed.values() if isinstance(value, list)]
    is_binary = all(item in (0, 1) for items in lists for item in items)
    is_one_hot = is_binary and len(set(map(len, lists))) == 1 and len(lists[0]) > 1

    labels = {}
    for cell, value in parsed.items():
        if isinstance(value, str):
            value = value.split(delimiters[0]) if delimiters else [value]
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


@dataclass(frozen=True)
class EncodedLabels:
    problem: str
    names: list[str]
    values: pa.Array  # each row's id, list of ids or score, or null where it has no label


def encode_labels(rows: pa.Table, declared: list[str], options: ReadOptions, guess_scores: bool) -> EncodedLabels:
    """Encode the `label` cells of all splits together. `declared` are the names of a stored `ClassLabel`."""
    column = ", ".join(options.label_columns)
    subject = f'The column "{column}" of {rows["source_file"][0]}'
    remedy = f"Name the label column with {options.flag('label_column')}."
    problem = options.problem_type
    cells = {item["values"]: item["counts"] for item in pc.value_counts(rows["label"].drop_null()).to_pylist()}
    try:
        labels_by_cell = split_labels(cells, problem == MULTI_LABEL if problem else None)
    except InputError as error:
        raise InputError(f"{subject} holds no classes: {error}. {remedy}") from None
    counts: Counter[str] = Counter()
    for cell, labels in labels_by_cell.items():
        counts.update(dict.fromkeys(labels, cells[cell]))
    cell_indices = pc.index_in(rows["label"], pa.array(cells, pa.string())).combine_chunks()

    def first_row(cell: str) -> str:
        index = pc.index(rows["label"], cell).as_py()
        return f"Row {rows['source_row'][index]} of {rows['source_file'][index]}"

    has_one_label_a_row = all(len(labels) < 2 for labels in labels_by_cell.values())
    may_be_scores = guess_scores and not problem and not declared and has_one_label_a_row
    if problem == REGRESSION or (may_be_scores and are_scores(counts, column)):
        scores = [as_score(labels[0]) if len(labels) == 1 else None for labels in labels_by_cell.values()]
        for (cell, labels), score in zip(labels_by_cell.items(), scores):
            if score is None and not set(map(label_key, labels)) <= MISSING_NUMBER:
                raise InputError(
                    f'{first_row(cell)} has {cell!r} in "{column}", which is read as scores. Write a plain number '
                    f"such as 1234.5, or pass {options.flag('problem_type')} {SINGLE_LABEL}."
                )
        return EncodedLabels(REGRESSION, [], pa.array(scores, pa.float64()).take(cell_indices))

    if len(counts) > MAX_CLASSES:
        raise InputError(f"{subject} has {len(counts):,} values, and the limit is {MAX_CLASSES:,} classes. {remedy}")
    names, ids = _number_classes(counts, declared)
    ids_by_cell = {
        cell: sorted({ids[label] for label in labels if label in ids}) for cell, labels in labels_by_cell.items()
    }
    multi_label_row = next((first_row(cell) for cell, row_ids in ids_by_cell.items() if len(row_ids) > 1), None)
    if multi_label_row and problem == SINGLE_LABEL:
        raise InputError(f'{multi_label_row} has several labels in "{column}", where one is needed. Keep one.')
    if multi_label_row and not problem:
        say(f"{multi_label_row} has several labels, so each row gets a list")
    if multi_label_row or problem == MULTI_LABEL:
        # `[]` has none of the labels, whereas `NULL` is unlabelled.
        lists = [row_ids if row_ids or not labels_by_cell[cell] else None for cell, row_ids in ids_by_cell.items()]
        return EncodedLabels(MULTI_LABEL, names, pa.array(lists, pa.list_(pa.int64())).take(cell_indices))
    class_ids = [row_ids[0] if row_ids else None for row_ids in ids_by_cell.values()]
    return EncodedLabels(SINGLE_LABEL, names, pa.array(class_ids, pa.int64()).take(cell_indices))


def _number_classes(counts: Counter[str], declared: list[str]) -> tuple[list[str], dict[str, int]]:
    """Return the class names, and the id of each label. Stored classes keep their names and come first."""
    declared_by_key = {label_key(name): name for name in declared}
    classes = {label: declared_by_key.get(label_key(name), name) for label, name in name_classes(counts).items()}
    classes |= {name: name for name in declared}
    merged = [f"{label!r} as {name!r}" for label, name in classes.items() if label != name]
    if merged:
        say(f"Labels read under another spelling: {listing(merged, max_items=len(merged))}")
    names = declared + sort_labels(sorted(set(classes.values()) - set(declared)))
    ids = {name: number for number, name in enumerate(names)}
    return names, {label: ids[name] for label, name in classes.items()}
