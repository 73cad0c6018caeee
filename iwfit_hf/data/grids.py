"""Finds the table in a grid of cells, from a workbook or a delimited file: its header, and the titles above it."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from . import limits
from .labels import as_number, label_key
from .names import LABEL_NAMES, TEXT_NAMES, plain_name, unique_name
from .options import ReadOptions

SAMPLE_ROWS = 300
Row = tuple[int, list[str]]  # its number as a spreadsheet shows it, and its cells


def extent(cells: list[str]) -> int:
    """The number of cells up to the last that is filled."""
    return max((place for place, cell in enumerate(cells, start=1) if cell), default=0)


def _filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


@dataclass
class Layout:
    names: list[str]
    header: list[str] | None
    first_row: int
    note: str

    def records(self, rows: Iterable[Row]) -> Iterator[tuple[int, dict]]:
        names = list(self.names)
        for number, cells in rows:
            if number >= self.first_row and any(cells) and cells != self.header:  # joined files repeat the header
                names += [f"column_{place + 1}" for place in range(len(names), len(cells))]
                # A column with neither a name nor a value is a margin, and stays out.
                yield number, {name: cell for name, cell in zip(names, cells) if cell}


def _is_header(cells: list[str], below: list[list[str]]) -> bool:
    """Names are short, are no numbers or sentences, and do not come up again in their column."""
    if len(cells) > 1 and [cell for cell in cells if cell] == [str(n) for n in range(max(_filled(cells), 2))]:
        return True  # pandas' names for unnamed columns
    for place, cell in enumerate(cells):
        column = {label_key(row[place]) for row in below if len(row) > place and row != cells}
        if cell and (as_number(cell) is not None or label_key(cell) in column):
            return False
    named = any(plain_name(cell) in TEXT_NAMES | LABEL_NAMES for cell in cells)
    numbers_below = any(
        cell and below and all(len(row) > place and as_number(row[place]) is not None for row in below[:5])
        for place, cell in enumerate(cells)
    )
    short = all(len(cell.split()) <= 3 and not re.search(r"[.!?]$", cell) for cell in cells)
    return named or numbers_below or (short and _filled(cells) > 1)


def find_layout(sample: list[Row], options: ReadOptions) -> Layout:
    rows = [(number, cells) for number, cells in sample if any(cells)]
    if not rows:
        raise ValueError("It has no rows.")
    if max(extent(cells) for _, cells in rows) > limits.COLUMNS:
        raise ValueError(f"It has over {limits.COLUMNS:,} columns. Keep the ones that are needed.")
    usual = Counter(_filled(cells) for _, cells in rows[len(rows) // 2 :]).most_common(1)[0][0]
    known = TEXT_NAMES | LABEL_NAMES | {plain_name(n) for n in [*options.text_columns, options.label_column] if n}
    known = {name for name in known if not name.isdigit()}
    top = [place for place, (_, cells) in enumerate(rows[:30]) if _filled(cells) >= min(usual, 2)] or [0]

    def heads(place: int) -> bool:
        return _is_header(rows[place][1], [cells for _, cells in rows[place + 1 :]])

    def known_names(place: int) -> int:
        return sum(plain_name(cell) in known for cell in rows[place][1])

    start = next((place for place in top if 2 * _filled(rows[place][1]) > usual), top[0])
    has_header = options.header != 0 and heads(start)
    best = max(top, key=known_names)
    # Below the first full row, one familiar word may be a text, and two are a header under a title of several cells.
    if options.header is None and known_names(best) > (best > start and not has_header) and heads(best):
        start, has_header = best, True
    if options.header:
        start = next((place for place, row in enumerate(rows) if row[0] == options.header), -1)
        if start < 0:
            raise ValueError(f"Row {options.header} is empty or far down. Set {options.flag('header')} to the header.")
        has_header = True
    if not has_header and (
        options.header == 0 or (start and usual <= 2 and rows[start][0] == start + 1 and _prose(rows[0][1]))
    ):
        start = 0  # rows that lack a label, rather than titles

    number, cells = rows[start]
    names: list[str] = []
    for place, cell in enumerate(cells[: extent(cells)] if has_header else []):
        names.append(unique_name(" ".join(cell.split()) or f"column_{place + 1}", names))
    note = f"header in row {number}" if has_header else "no header"
    if start:
        note += f", {start} title row{'s' * (start > 1)} passed over"
    return Layout(names, cells if has_header else None, number + has_header, note)


def _prose(cells: list[str]) -> bool:
    return any(re.search(r"[.!?]$", cell) for cell in cells)
