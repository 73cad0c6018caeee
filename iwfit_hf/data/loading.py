"""From any source to a `DatasetDict` of texts and class ids."""

import os
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ..messages import listing, say, warn
from .classes import number_labels, read_labels
from .columns import (
    adopt_columns,
    find_label_column,
    find_text_columns,
    has_text,
    match_column,
    named_column,
    read_texts,
)
from .labels import spelling
from .names import plain_name, unique_name
from .options import ReadOptions
from .problems import IN_WORDS, SCORES, SINGLE, feature, label_names, problem_of
from .repeats import warn_of_repeats
from .sources import Splits, read_source
from .tables import Table, as_dataset, stack

OWN_COLUMNS = ["text", "text_pair", "label", "weight", "source_file", "source_row"]


@dataclass
class TextData:
    splits: datasets.DatasetDict
    unlabelled: list[pa.ChunkedArray]  # texts without a label, outside the validation and test sets
    options: ReadOptions  # with the columns that were found


def load_text_dataset(
    source: str | os.PathLike,
    text_column: str | Sequence[str] | None = None,
    label_column: str | None = None,
    *,
    text_pair_column: str | None = None,
    weight_column: str | None = None,
    encoding: str | None = None,
    separator: str | None = None,
    header: int | None = None,
    sheet: str | None = None,
    config_name: str | None = None,
) -> datasets.DatasetDict:
    """Read a file, a folder or a Hub data set for text classification, printing each guess that it makes.

    Every split has `text`, `label` (a `ClassLabel`), `source_file` and `source_row`, and the source's other columns.
    A single file is all `train`. Rows without a text or a label are counted aloud and left out. If any row has several
    labels, `label` is a `List` of the `ClassLabel`.

    Args:
        text_column: A name or a place counted from 1. Several are joined.
        text_pair_column: The second text of a pair, returned as `text_pair`.
        weight_column: A column of numbers, returned as `weight`.
        header: The header's row number, or 0 if there is none.
        config_name: The configuration of a Hub data set.
    """
    columns = (text_column, label_column, text_pair_column, weight_column)
    options = ReadOptions(*columns, encoding, separator, header, sheet, config_name)
    return load_text_data(source, options, guess_scores=False).splits


def load_text_data(
    source: str | os.PathLike, options: ReadOptions, fallback: ReadOptions | None = None, guess_scores: bool = True
) -> TextData:
    """`fallback` names columns to use where `options` names none and the source has them."""
    found = read_source(source, options)
    if "train" not in found and len(found) == 1 and not options.split_column:
        found = {"train": found.popitem()[1]}
    if not sum(len(table.data) for table in found.get("train", [])):
        raise ValueError(
            f"{source} has no training rows (splits: {listing(found)}). Add some, or name a file train.*."
        )
    data = _labelled(source, found, "train", options, fallback, guess_scores)
    train = data.splits["train"]
    if not options.split_column and guess_scores and "split" in map(plain_name, train.column_names) and len(found) < 2:
        say(f"{source}: the column 'split' is not used. {options.flag('split_column')} split would take its splits.")
    if (problem := problem_of(train)) != SCORES:
        ids, names = train.with_format("arrow", columns=["label"])[:]["label"], label_names(train)
        sizes = np.bincount(ids if problem == SINGLE else pc.list_flatten(ids), minlength=len(names))
        say(f"{source}: training rows by class: {listing(f'{name!r} {size:,}' for name, size in zip(names, sizes))}")
        if guess_scores and (lone := (sizes == 1).sum()) > max(len(names) / 2, 20):
            warn(f"{lone:,} of the {len(names):,} classes have one row. Write scores as plain numbers, without units.")
    warn_of_repeats(data.splits)
    return data


def load_test_rows(source: str | os.PathLike, options: ReadOptions, fallback: ReadOptions) -> datasets.Dataset:
    """The test split if there is one, else the validation split, and else all rows."""
    found = read_source(source, options)
    name = next((name for name in ("test", "validation", *found) if name in found), None)
    if name is None or not sum(len(table.data) for table in found[name]):
        raise ValueError(f"{source} has no rows. Give a file with texts and labels.")
    if len(found) > 1:
        say(f"{source}: scoring its {name} split")
    return _labelled(source, {"test": found[name]}, "test", options, fallback, False).splits["test"]


def _labelled(
    source: str | os.PathLike,
    found: Splits,
    main: str,
    options: ReadOptions,
    fallback: ReadOptions | None,
    guess_scores: bool,
) -> TextData:
    first = found[main][0]
    options = adopt_columns(first, options, fallback)
    texts = find_text_columns(first, options)
    extra = [
        named_column(first, name, options.flag(flag))
        for flag in ("text_pair_column", "weight_column")
        if (name := getattr(options, flag))
    ]
    options = replace(options, text_column=texts, label_column=find_label_column(first, options, texts + extra))

    tables = [(split, table, _standard_columns(table, split, options)) for split in found for table in found[split]]
    columns = [read_labels(table, split, options, has_text(rows["text"])) for split, table, rows in tables]
    labels = number_labels(columns, first.class_names(str(options.label_column)) or [], options, guess_scores)
    guess = f", as {IN_WORDS[labels.problem]} ({options.flag('problem_type')} {labels.problem})" * guess_scores
    say(f"{source}: text from {listing(map(repr, texts))}, labels from {options.label_column!r}{guess}")
    data = TextData(datasets.DatasetDict(), [], options)
    for split in found:
        own = [
            rows.add_column(1, "label", ids) for (name, _, rows), ids in zip(tables, labels.arrays) if name == split
        ]
        _add_split(data, split, stack(own), feature(labels.problem, labels.names))
    if main not in data.splits:
        kind = main.replace("train", "training")
        raise ValueError(f"No {kind} row of {source} has both a text and a label. Check the two columns.")
    return data


def _weights(table: Table, name: str) -> np.ndarray:
    written = table.data[name].to_pylist()
    weights = pd.to_numeric(pd.Series(map(spelling, written)), errors="coerce").to_numpy(float)
    bad = np.flatnonzero(~((weights >= 0) & np.isfinite(weights)))
    if len(bad):
        raise ValueError(
            f'Row {table.numbers[bad[0]]} of {table.file} has {written[bad[0]]!r} in "{name}". A weight must be a '
            "number of at least 0."
        )
    return weights


def _standard_columns(table: Table, split: str, options: ReadOptions) -> pa.Table:
    texts = find_text_columns(table, options)
    own = {"text": read_texts(table, texts)}
    used = [match_column(table, str(options.label_column)), *(texts if len(texts) == 1 else [])]
    if options.text_pair_column:
        used.append(name := named_column(table, options.text_pair_column, options.flag("text_pair_column")))
        own["text_pair"] = read_texts(table, [name]).fill_null("")
    if options.weight_column and split == "train":
        used.append(name := named_column(table, options.weight_column, options.flag("weight_column")))
        own["weight"] = pa.array(_weights(table, name))
    own |= {"source_file": pa.repeat(table.file, len(table.data)), "source_row": pa.array(table.numbers)}
    for name in table.data.column_names:
        if name not in used:
            own[unique_name(name, {*OWN_COLUMNS, *own})] = table.data[name]
    return pa.table(own)


def _add_split(data: TextData, split: str, rows: pa.Table, label: Any) -> None:
    with_text, with_label = has_text(rows["text"]), rows["label"].is_valid().to_numpy()
    for lacking, what in [(~with_text, "text"), (with_text & ~with_label, "label")]:
        if lacking.any():
            where = listing(rows["source_row"].filter(lacking).to_pylist(), most=5)
            say(f"{split}: left out {lacking.sum():,} of {len(rows):,} rows without a {what} (rows {where})")
    if split in ("train", "unlabelled"):
        data.unlabelled.append(rows["text"].filter(with_text & ~with_label))
    usable = np.flatnonzero(with_text & with_label)
    if len(usable):
        whole = as_dataset(rows, label)  # of which `select` copies nothing
        data.splits[split] = (
            whole if len(usable) == len(rows) else whole.select(usable, new_fingerprint=uuid.uuid4().hex)
        )


def load_corpus(source: str | os.PathLike, options: ReadOptions) -> tuple[list[str], list[str]]:
    """Training and validation texts in their order. Without a validation split, the last twentieth is one."""
    texts: dict[str, list[str]] = {}
    for split, tables in read_source(source, replace(options, prose=True)).items():
        for table in tables:
            found = read_texts(table, find_text_columns(table, options))
            texts.setdefault("train" if split == "unlabelled" else split, []).extend(
                found.filter(has_text(found)).to_pylist()
            )
    train = texts.get("train", [])
    if len(train) < 2:
        raise ValueError(f"{source} has {len(train)} training texts. A corpus needs many: one a row or a line.")
    cut = len(train) - max(len(train) // 20, 1)
    return (train, texts["validation"]) if texts.get("validation") else (train[:cut], train[cut:])
