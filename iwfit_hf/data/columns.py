"""Chooses the text and label columns, and reads the texts."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..messages import suggestion
from . import limits
from .labels import ERROR_CELL, label_key
from .names import LABEL_NAMES, TEXT_NAMES, plain_name
from .options import ReadOptions
from .tables import Table, as_text


def _sample(table: Table, name: str) -> list[str]:
    column = table.data[name]
    values = (column[row].as_py() for row in range(0, len(column), max(len(column) // 200, 1)))
    return [text for value in values if (text := as_text(value))]


def _overview(table: Table) -> str:
    names = table.data.column_names[:30]
    return "".join(f"\n  {name}: {', '.join(repr(x[:40]) for x in _sample(table, name)[:3])}" for name in names)


def match_column(table: Table, wanted: str) -> str | None:
    """By its name, in any case and spacing, or by its place counted from 1."""
    names, wanted = table.data.column_names, str(wanted)
    if wanted in names:
        return wanted
    alike = [name for name in names if plain_name(name) in (plain_name(wanted), f"column{wanted}")]
    if not alike and wanted.isdigit() and 1 <= int(wanted) <= len(names):
        return names[int(wanted) - 1]
    return alike[0] if len(alike) == 1 else None


def named_column(table: Table, wanted: str, flag: str) -> str:
    name = match_column(table, wanted)
    if name is None:
        hint = suggestion(wanted, table.data.column_names)
        raise ValueError(f'{flag} "{wanted}" is not in {table.file}.{hint} Its columns are:{_overview(table)}')
    return name


def adopt_columns(table: Table, options: ReadOptions, fallback: ReadOptions | None) -> ReadOptions:
    """Fill the columns that `options` leaves open with those of `fallback` that the table has."""
    for role in ("text_column", "text_pair_column", "label_column"):
        offered: Any = getattr(fallback, role, None)
        names = [offered] if isinstance(offered, str) else offered
        if names and getattr(options, role) is None and all(match_column(table, name) for name in names):
            options = replace(options, **{role: offered})
    return options


def _guess(table: Table, free: list[str], role: str, familiar: set[str], looks: Callable, flag: str) -> str:
    for test in (lambda name: plain_name(name) == role, lambda name: plain_name(name) in familiar, looks):
        if fitting := list(filter(test, free)):
            break
    if len(fitting) != 1:
        doubt = f"could be {' or '.join(fitting)}" if fitting else "was not found"
        raise ValueError(
            f"The {role} column of {table.file} {doubt}. Name it with {flag}. The columns are:{_overview(table)}"
        )
    return fitting[0]


def _wordy(texts: list[str]) -> bool:
    wordy = sum(len(text.split()) > 1 or not text.isascii() for text in texts) > len(texts) / 2
    return wordy and not texts[0].startswith(("{", "["))


def holds_text(table: Table, options: ReadOptions) -> bool:
    known = TEXT_NAMES | {plain_name(name) for name in options.text_columns}
    return any(plain_name(name) in known or _wordy(_sample(table, name)) for name in table.data.column_names)


def find_text_columns(table: Table, options: ReadOptions) -> list[str]:
    flag = options.flag("text_column")
    if options.text_columns:
        return [named_column(table, name, flag) for name in options.text_columns]
    others = [match_column(table, name) for name in (options.label_column, options.text_pair_column) if name]
    free = [name for name in table.data.column_names if name not in others]

    def prose(name: str) -> bool:
        texts = _sample(table, name)
        return len(free) == 1 or (_wordy(texts) and len(set(texts)) > len(texts) / 2)

    return [_guess(table, free, "text", TEXT_NAMES, prose, flag)]


def find_label_column(table: Table, options: ReadOptions, taken: list[str]) -> str:
    flag = options.flag("label_column")
    if options.label_column is not None:
        name = named_column(table, options.label_column, flag)
        if name in taken:
            raise ValueError(f'{flag} "{name}" is also read as the text or the weight. Choose another column.')
        return name
    free = [name for name in table.data.column_names if name not in taken]

    def few_values(name: str) -> bool:
        values = list(map(label_key, _sample(table, name)))
        return len(set(values)) > 1 and (len(set(values)) <= len(values) / 2 or (len(free) == 1 and len(values) < 20))

    return _guess(table, free, "label", LABEL_NAMES, few_values, flag)


def read_texts(table: Table, names: list[str]) -> pa.ChunkedArray:
    """Several columns, such as a title and a body, are joined by a line break."""
    parts = []
    for name in names:
        column = table.data[name]
        if pa.types.is_nested(column.type):
            raise ValueError(f'The column "{name}" of {table.file} holds lists or objects. Choose a column of text.')
        parts.append(column if column.type in (pa.string(), pa.large_string()) else column.cast(pa.string()))
    if len(parts) > 1:
        joined = pc.binary_join_element_wise(*(part.cast(pa.string()).fill_null("") for part in parts), "\n")
        parts = [pc.utf8_trim_whitespace(joined)]
    if table.padded:
        parts = [pc.utf8_trim_whitespace(pc.replace_substring_regex(parts[0], "\r\n?", "\n"))]
    too_long = pc.index(pc.greater(pc.utf8_length(parts[0]), limits.TEXT_CHARACTERS), True).as_py()
    if too_long >= 0:
        raise ValueError(
            f"Row {table.numbers[too_long]} of {table.file} has a text of over {limits.TEXT_CHARACTERS:,} characters. "
            "Shorten it, or look for a quote that is never closed."
        )
    return parts[0]


def has_text(texts: pa.ChunkedArray) -> np.ndarray:
    return ~pc.match_substring_regex(texts, rf"^([\s\p{{Z}}]*|{ERROR_CELL})$").fill_null(True).to_numpy()
