"""Finds the table in a grid of cells, from a workbook or a delimited file: its header, and the titles above it."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator

from .labels import as_number, label_key
from .names import LABEL_NAMES, TEXT_NAMES, plain_name, unique_name
from .options import ReadOptions

SAMPLE_ROWS = 300


def extent(cells: list[str]) -> int:
    """The number of cells up to the last that is filled."""
    return max((place for place, cell in enumerate(cells, start=1) if cell.strip()), default=0)


def _filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _recurs(cells: list[str], below: list[list[str]]) -> bool:
    keys = {place: label_key(cell) for place, cell in enumerate(cells) if cell}
    return any(keys.get(place) == label_key(x) for row in below if row != cells for place, x in enumerate(row))


def _is_header(cells: list[str], below: list[list[str]]) -> bool:
    """Names are short, are no numbers or sentences, and do not come up again in their column."""
    if [cell for cell in cells if cell] == [str(n) for n in range(max(_filled(cells), 2))]:
        return True  # pandas' names for unnamed columns
    if any(as_number(cell) is not None for cell in cells) or _recurs(cells, below):
        return False
    named = any(plain_name(cell) in TEXT_NAMES | LABEL_NAMES for cell in cells)
    numbers_below = any(
        cell and below and all(len(row) > place and as_number(row[place]) is not None for row in below[:5])
        for place, cell in enumerate(cells)
    )
    short = all(len(cell.split()) <= 3 and not re.search(r"[.!?]$", cell) for cell in cells)
    return named or numbers_below or (short and _filled(cells) > 1)


def _find_start(rows: dict[int, list[str]], options: ReadOptions) -> tuple[int, bool]:
    """The number of the table's first row, and whether that is a header."""
    if options.header and options.header not in rows:
        raise ValueError(f"Row {options.header} is empty or far down. Set {options.flag('header')} to the header.")
    if options.header is not None:
        return options.header or 1, options.header > 0
    usual = Counter(map(_filled, [*rows.values()][len(rows) // 2 :])).most_common(1)[0][0]
    top = [number for number in [*rows][:30] if _filled(rows[number]) >= min(usual, 2)] or [min(rows)]

    def below(start: int) -> list[list[str]]:
        return [cells for number, cells in rows.items() if number > start]

    start = next((number for number in top if 2 * _filled(rows[number]) > usual), top[0])
    best = max(top, key=lambda number: options.known_names(rows[number]))
    has_header = _is_header(rows[start], below(start))
    # Below the first full row, one familiar word may be a text, and two are a header under a title of several cells.
    if options.known_names(rows[best]) > (best > start and not has_header) and _is_header(rows[best], below(best)):
        if stray := next((n for n in top if start <= n < best and _recurs(rows[n], below(best))), None):
            raise ValueError(
                f"Row {stray} looks like data, but lies above the header in row {best}. Move the header to the top, "
                f"or set {options.flag('header')} {best} to pass over the rows above it."
            )
        return best, True
    # Where no header ends them, titles cannot be told from rows with a cell missing.
    return start if has_header or (usual > 2 and not options.verbatim) else 1, has_header


class Layout:
    """Where a grid's table starts and what its columns are called, judged by its first rows."""

    def __init__(self, sample: list[list[str]], options: ReadOptions) -> None:
        rows = {n: [cell.strip() for cell in cells] for n, cells in enumerate(sample, start=1) if extent(cells)}
        if not rows:
            raise ValueError("It has no rows.")
        start, has_header = _find_start(rows, options)
        self.header, self.first_row = rows[start] if has_header else [], start + has_header
        self.body = [cells for number, cells in rows.items() if number >= self.first_row]
        self.note = f"header in row {start}" if has_header else "no header"
        if titles := sum(number < start for number in rows):
            self.note += f", {titles} title row{'s' * (titles > 1)} passed over"
        self._verbatim, self._names = options.verbatim, dict[str, None]()
        width = max(map(extent, [self.header, *self.body]))
        for place, cell in enumerate([*self.header, *[""] * width][:width]):
            self._names[unique_name(" ".join(cell.split()) or f"column_{place + 1}", self._names)] = None
        # A column with neither a name nor a value is a margin.
        used = {place for cells in [self.header, *self.body] for place, cell in enumerate(cells) if cell}
        self.columns = [name for place, name in enumerate(self._names) if place in used or options.verbatim]

    def records(self, rows: Iterable[list[str]]) -> Iterator[tuple[int, dict]]:
        """Each row under the number that a spreadsheet shows."""
        names, last = list(self._names), self.first_row - 1
        for number, cells in enumerate(rows, start=1):
            if number < self.first_row or not cells:
                continue
            if self._verbatim:  # blank lines are rows too, unless they end the file
                yield from ((blank, {}) for blank in range(last + 1, number))
                last = number
            elif not any(cells := [cell.strip() for cell in cells]) or cells == self.header:  # as joined files have it
                continue
            if len(cells) > len(names):
                names += [unique_name(f"column_{place + 1}", self._names) for place in range(len(names), len(cells))]
            yield number, {name: cell for name, cell in zip(names, cells) if cell}
