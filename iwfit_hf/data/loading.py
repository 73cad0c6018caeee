"""Loads any source as a `DatasetDict` of texts and labels."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..utils.messages import InputError, listing, say, warn
from .columns import (
    fill_columns_from,
    find_label_columns,
    find_text_columns,
    has_text,
    label_columns_of,
    read_label_cells,
    read_texts,
    resolve_column,
    with_one_text_a_row,
)
from .labels import LabelColumn, as_score, label_format_of, label_names
from .options import ReadOptions, normalize_name, unique_name
from .repeats import text_keys, warn_of_conflicting_labels, warn_of_overlap
from .sources import Source, TablesBySplit, read_source, source_name
from .tables import STANDARD_COLUMNS, SourceTable, arrow_column, as_dataset, stack


@dataclass
class TextData:
    splits: datasets.DatasetDict
    unlabelled: list[pa.ChunkedArray]  # texts without a label, outside the validation and test sets
    options: ReadOptions  # with the guessed columns filled in
    revision: str | None  # the commit of a Hub data set
    left_out: Counter[str]  # each split's rows without a text or a label


def load_text_dataset(
    source: Source,
    text_column: str | Sequence[str] | None = None,
    label_column: str | list[str] | None = None,
    *,
    text_pair_column: str | None = None,
    weight_column: str | None = None,
    encoding: str | None = None,
    separator: str | None = None,
    header: int | None = None,
    sheet: str | None = None,
    config_name: str | None = None,
) -> datasets.DatasetDict:
    """Read a file, a folder, a `DataFrame` or a Hub data set for text classification, printing each guess.

    Every split has `text`, `label` (a `ClassLabel`), `source_file` and `source_row`, and the source's other columns.
    A single file is all `train`. Rows without a text or a label are counted and left out. If any row has several
    labels, `label` is a `List` of the `ClassLabel`.

    Args:
        source: A file, a folder, a pandas `DataFrame`, the id of a Hub data set, or a mapping from `train`,
            `validation` and `test` to files or frames. A frame's `source_row` is its position, counted from 1.
        text_column: A name, a position counted from 1, or a dotted path into JSON. Several columns are joined.
        label_column: The same. Several columns each hold a label, or zeros and ones for the label that they name.
        text_pair_column: The second text of a pair, returned as `text_pair`.
        weight_column: A column of numbers, returned as `weight`.
        encoding: The files' encoding, such as "utf-8" or "cp1252".
        separator: The character between a row's cells, or "tab".
        header: The header's row number, or 0 if there is none.
        sheet: The sheet of a workbook.
        config_name: The configuration of a Hub data set.

    Raises:
        InputError: If the source cannot be read, or a guess would be ambiguous.

    Example:
        ```python
        data = load_text_dataset("reviews.xlsx", text_column=["title", "body"], label_column="stars")
        print(data["train"].features["label"].names)
        ```
    """
    options = ReadOptions(
        text_column=text_column,
        label_column=label_column,
        text_pair_column=text_pair_column,
        weight_column=weight_column,
        encoding=encoding,
        separator=separator,
        header=header,
        sheet=sheet,
        config_name=config_name,
    )
    splits = load_text_data(source, options, guess_scores=False).splits
    for name in splits.keys() & {"validation", "test"}:
        warn_of_overlap(text_keys(splits["train"]), splits[name], name)
    return splits


def load_text_data(
    source: Source, options: ReadOptions, fallback: ReadOptions | None = None, guess_scores: bool = True
) -> TextData:
    """Read a source to train on.

    Columns that `options` does not set are those of `fallback`, if they exist. With `guess_scores`, a column of
    numbers may be read as scores for a regression.
    """
    origin = source_name(source)
    tables = read_source(source, options)
    if len(tables) == 1 and not options.split_column:
        tables = {"train": tables.popitem()[1]}
    if not any(len(table.data) for table in tables.get("train", [])):
        raise InputError(f"{origin} has no training rows, only {listing(tables)}. Add some, or name a file train.*.")
    options = fill_columns_from(tables["train"][0], options, fallback)
    data = _build_text_data(origin, tables, "train", options, guess_scores)
    train = data.splits["train"]
    has_split_column = "split" in map(normalize_name, train.column_names)
    if has_split_column and guess_scores and not options.split_column and len(tables) == 1:
        say(f"{origin}: the column 'split' is not used. {options.flag('split_column')} split would take its splits.")
    class_ids = label_format_of(train).class_ids(arrow_column(train, "label"))
    if class_ids is not None:
        names = label_names(train)
        sizes = np.bincount(class_ids, minlength=len(names))
        say(f"{origin}: training rows by class: {listing(f'{name!r} {size:,}' for name, size in zip(names, sizes))}")
        rare = (sizes == 1).sum()
        if guess_scores and rare > max(len(names) / 2, 20):
            warn(f"{rare:,} of the {len(names):,} classes have one row. Write scores as plain numbers, without units.")
    warn_of_conflicting_labels(train)
    return data


def load_test_rows(source: Source, options: ReadOptions, fallback: ReadOptions) -> datasets.Dataset:
    """Read the test split if there is one, else the validation split, and else all rows."""
    origin = source_name(source)
    tables = read_source(source, options)
    split = next((name for name in ("test", "validation", *tables) if name in tables), None)
    if split is None or not any(len(table.data) for table in tables[split]):
        raise InputError(f"{origin} has no rows. Give a file with texts and labels.")
    if len(tables) > 1:
        say(f"{origin}: scoring its {split} split")
    options = fill_columns_from(tables[split][0], options, fallback)
    return _build_text_data(origin, {"test": tables[split]}, "test", options, guess_scores=False).splits["test"]


def load_corpus(source: Source, options: ReadOptions) -> tuple[list[str], list[str]]:
    """Read training and validation texts in their order. Without a validation split, the last twentieth is one."""
    origin = source_name(source)
    texts: dict[str, list[str]] = defaultdict(list)
    for split, tables in read_source(source, replace(options, txt_as_lines=True)).items():
        for table in tables:
            column = read_texts(table, find_text_columns(table, options))
            texts["train" if split == "unlabelled" else split] += column.filter(has_text(column)).to_pylist()
    train = texts["train"]
    if len(train) < 2:
        raise InputError(f"{origin} has {len(train)} training texts. A corpus needs many: one a row or a line.")
    cut = len(train) - max(len(train) // 20, 1)
    return (train, texts["validation"]) if texts["validation"] else (train[:cut], train[cut:])


def _build_text_data(
    origin: str, tables: TablesBySplit, main_split: str, options: ReadOptions, guess_scores: bool
) -> TextData:
    """Choose the columns by the first table of `main_split`, and encode the labels of all splits together."""
    first = tables[main_split][0]
    text_columns = find_text_columns(first, options)
    roles = [role for role in ("text_pair_column", "weight_column") if getattr(options, role)]
    other_columns = [resolve_column(first, getattr(options, role), options.flag(role)) for role in roles]
    columns = find_label_columns(first, options, taken=text_columns + other_columns)
    options = replace(options, text_column=text_columns, label_column=columns if len(columns) > 1 else columns[0])

    splits = {split: stack([_standardize(table, split, options) for table in tables[split]]) for split in tables}
    cells = pa.concat_tables(rows.select(["label", "source_file", "source_row"]) for rows in splits.values())
    label_column = LabelColumn(cells, first.class_names(columns[0]) if len(columns) == 1 else [], options)
    label_format = label_column.choose_format(guess_scores)
    labels, feature = label_format.encode(label_column)
    message = f"{origin}: text from {listing(map(repr, text_columns))}"
    message += f", labels from {listing(map(repr, label_columns_of(first, options)))}"
    if guess_scores:
        message += f", as {label_format.description} ({options.flag('problem_type')} {label_format.problem_type})"
    say(message)

    data = TextData(datasets.DatasetDict(), [], options, first.revision, Counter())
    start = 0
    for split, rows in splits.items():
        rows = rows.set_column(1, "label", labels.slice(start, len(rows)))
        start += len(rows)
        with_text = has_text(rows["text"])
        with_label = rows["label"].is_valid().to_numpy()
        for missing, kind in [(~with_text, "text"), (with_text & ~with_label, "label")]:
            if missing.any():
                numbers = listing(rows["source_row"].filter(missing).to_pylist(), max_items=5)
                say(f"{split}: left out {missing.sum():,} of {len(rows):,} rows without a {kind} (rows {numbers})")
        data.left_out[split] = int((~with_label).sum())
        if split in ("train", "unlabelled"):
            data.unlabelled.append(rows["text"].filter(with_text & ~with_label))
        if with_label.any():  # Filtering copies the rows. `select` would not, but makes every later read slow.
            rows = rows if with_label.all() else rows.filter(with_label)
            data.splits[split] = as_dataset(rows, feature)
    if main_split not in data.splits:
        raise InputError(f"No {main_split} row of {origin} has both a text and a label. Check the two columns.")
    return data


def _standardize(table: SourceTable, split: str, options: ReadOptions) -> pa.Table:
    """Return the `STANDARD_COLUMNS`, followed by the table's other columns. A row without text gets no label."""
    text_columns = find_text_columns(table, options)
    table = with_one_text_a_row(table, text_columns)
    texts = read_texts(table, text_columns)
    columns = {"text": texts, "label": pc.if_else(has_text(texts), read_label_cells(table, split, options), None)}
    used = label_columns_of(table, options) + (text_columns if len(text_columns) == 1 else [])
    if options.text_pair_column:
        used.append(resolve_column(table, options.text_pair_column, options.flag("text_pair_column")))
        columns["text_pair"] = read_texts(table, used[-1:]).fill_null("")
    if options.weight_column and split == "train":
        used.append(resolve_column(table, options.weight_column, options.flag("weight_column")))
        columns["weight"] = _read_weights(table, used[-1])
    columns["source_file"] = pa.repeat(table.file, len(table.data))
    columns["source_row"] = pa.array(table.numbers)
    for name in table.data.column_names:
        if name not in used:
            columns[unique_name(name, {*STANDARD_COLUMNS, *columns})] = table.data[name]
    return pa.table(columns)


def _read_weights(table: SourceTable, name: str) -> pa.Array:
    weights = []
    for number, cell in zip(table.numbers, table.column(name).to_pylist()):
        weight = as_score(str(cell))
        if weight is None or weight < 0:
            raise InputError(f'Row {number} of {table.file} has {cell!r} in "{name}". Write a weight of 0 or more.')
        weights.append(weight)
    return pa.array(weights, pa.float64())
