"""The labels in a cell that may hold several: a list, a one-hot object, or names joined by a mark."""

import ast
import json
import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from .labels import as_number, label_key


def _literal(cell: str) -> Any:
    """A list or an object, as JSON, Python or NumPy writes it. Anything else stays text."""
    if cell.startswith(("[", "{")):
        for parse in (json.loads, lambda text: ast.literal_eval(re.sub(r"'\s+'", "', '", text))):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(cell)
    return cell


def _joins_labels(mark: str, cells: list[str]) -> bool:
    """Whether the parts are classes, which shows in their standing alone too, or in their many combinations."""
    rows = [[part.strip() for part in cell.split(mark)] for cell in cells]
    joined, alone = [row for row in rows if len(row) > 1], {label_key(row[0]) for row in rows if len(row) == 1}
    if not joined or any(re.fullmatch(r"0\d+", part) for row in joined for part in row[1:]):  # 1,05 or 1,000
        return False
    parts = {label_key(part) for row in joined for part in row}
    mostly_alone = 2 * len(parts & alone) > len(parts)
    if all(as_number(mark.join(row)) is not None for row in joined):  # which might have decimal commas
        halves = all(row[1] in ("0", "5", "25", "50", "75") for row in joined)
        return mostly_alone and not halves and all(row[0] != row[1] for row in joined)
    return mostly_alone or (len(parts) < len(joined) and len({*map(len, rows)}) > 1)


def label_lists(cells: Collection[str], joined: bool | None = None) -> dict[str, list[str]]:
    """For each distinct cell of a column, since one cell alone cannot tell `1,2` from `4,5`.

    `joined` says whether a mark joins labels, where the user has settled that.
    """
    found = {cell: _literal(cell) for cell in cells}
    plain = [one for one in found.values() if isinstance(one, str)]
    marks = [] if joined is False else [mark for mark in ";|," if any(mark in cell for cell in plain)]
    mark = next((mark for mark in marks if _joins_labels(mark, plain)), marks[0] if joined and marks else None)
    lists = [one for one in found.values() if isinstance(one, list)]
    one_hot = len({*map(len, lists)}) == 1 and len(lists[0]) > 1 and all(x in (0, 1) for one in lists for x in one)
    for cell, one in found.items():
        if one_hot and isinstance(one, list):
            one = dict(enumerate(one))
        if isinstance(one, dict) and all(value in (0, 1, None) for value in one.values()):
            one = [name for name, value in one.items() if value]
        if isinstance(one, str):
            one = one.split(mark) if mark else [one]
        if isinstance(one, dict) or any(isinstance(label, dict | list) for label in one):
            raise ValueError(f"{cell[:60]} is no label, list of labels, or object of zeros and ones")
        found[cell] = [str(label) for label in one if label is not None]
    return found
