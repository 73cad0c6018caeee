"""CSV and TSV through the `csv` module, with a second reading of the lines that break its rules."""

import csv
import re
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from . import limits
from .dialects import NO_SEPARATOR, find_dialect
from .files import File
from .grids import SAMPLE_ROWS, Layout, extent
from .labels import as_number, label_key
from .options import ReadOptions

_QUOTED = re.compile(r'\s*"((?:[^"]++|"")*+)"\s*')


class _Shape:
    """What the well-formed rows of a file look like, to judge other readings of a line by."""

    def __init__(self, layout: Layout, dialect: dict[str, Any]) -> None:
        self.width = len(layout.header) or Counter(map(len, layout.body)).most_common(1)[0][0]
        columns = list(zip(*(cells for cells in layout.body if len(cells) == self.width))) or [("",)] * self.width
        self._dialect, self._text = dialect, max(range(self.width), key=lambda place: sum(map(len, columns[place])))
        self._values = {
            place: {label_key(cell) for cell in column}
            for place, column in enumerate(columns)
            if place != self._text and max(map(len, column)) <= 40
        }

    def _fits(self, cells: list[str]) -> bool:
        return len(cells) == self.width and all(
            (key := label_key(cells[place])) in seen or (as_number(key) is not None and any(map(as_number, seen)))
            for place, seen in self._values.items()
        )

    def doubts(self, cells: list[str], lines: list[str]) -> bool:
        """Two stray quotes can enclose whole rows and still be valid CSV."""
        mark = self._dialect["delimiter"]
        may_be_rows = len(lines) > 1 and self._values and mark in lines[0] and mark in lines[-1]
        swallowed = may_be_rows and all(self._fits(self.reread(line)) for line in lines if line.strip())
        return bool(swallowed) or (len(cells) > self.width and extent(cells) > self.width)

    def reread(self, line: str) -> list[str]:
        """The line with its quotes, and any separators too many, taken as part of the text; else no cells."""
        with suppress(csv.Error):
            escaped = csv.reader([line], **self._dialect, escapechar="\\", strict=True)
            if '\\"' in line and self._fits(cells := next(escaped)):
                return cells
        cells = line.rstrip("\r\n").split(self._dialect["delimiter"])
        if (end := self._text + 1 + len(cells) - self.width) <= self._text:
            return []
        text = self._dialect["delimiter"].join(cells[self._text : end])
        merged = [*cells[: self._text], text, *cells[end:]]
        merged = [m[1].replace('""', '"') if (m := _QUOTED.fullmatch(cell)) else cell for cell in merged]
        return merged if self.width in (1, len(cells)) or (self._values and self._fits(merged)) else []


def _rows(
    lines: Iterator[str],
    dialect: dict[str, Any],
    doubts: Callable[[int, list[str], list[str]], bool],
    reread: Callable[[int, str], list[str]],
) -> Iterator[list[str]]:
    """Of a record that is malformed or in doubt, the first line is read alone, and the others are read again."""
    back, taken, number = deque[str](), list[str](), 0

    def feed() -> Iterator[str]:
        while (line := back.popleft() if back else next(lines, None)) is not None:
            taken.append(line)
            yield line

    while True:
        with suppress(csv.Error):
            for cells in csv.reader(feed(), **dialect, strict=True):
                if doubts(number + 1, cells, taken):
                    break
                number += 1
                taken.clear()
                yield cells
        if not taken:
            return
        back.extendleft(reversed(taken[1:]))
        yield reread(number := number + 1, taken[0])
        taken.clear()


def read_delimited(file: File, options: ReadOptions, notes: list[str]) -> tuple[Layout, Iterator[list[str]]]:
    csv.field_size_limit(max(csv.field_size_limit(), limits.LINE_CHARACTERS))
    hint = re.match(r'"?sep=(.)"?\s*?\n', file.read(20))  # Excel's, which it does not show as a row

    def lines() -> Iterator[str]:
        return islice(file.lines("" if options.verbatim else None), bool(hint), None)

    separator = options.separator or (hint and hint[1])
    dialect = find_dialect(list(islice(lines(), SAMPLE_ROWS)), separator, file.suffix, options)
    mark, mended = dialect["delimiter"], []
    notes.append("one column" if mark == NO_SEPARATOR else f"separator {mark!r}")
    if dialect.get("quoting") == csv.QUOTE_NONE or dialect["quotechar"] == "'":
        notes.append("no quoting" if dialect.get("quoting") else "single quotes")
    sample = _rows(lines(), dialect, lambda *_: False, lambda _, line: line.split(mark))
    shape = _Shape(layout := Layout(list(islice(sample, SAMPLE_ROWS)), options), dialect)

    def reread(number: int, line: str) -> list[str]:
        if number < layout.first_row:
            return []
        if not (cells := shape.reread(line)):
            raise ValueError(
                f"Row {number} does not have the {shape.width} cells of the others: {line[:80]!r}. Put its text in "
                f"double quotes, or set {options.flag('separator')} or {options.flag('header')}."
            )
        mended.append(number)
        return cells

    def rows() -> Iterator[list[str]]:
        yield from _rows(lines(), dialect, lambda n, *read: n >= layout.first_row and shape.doubts(*read), reread)
        if mended:
            notes.append(f"stray quotes or separators kept as text in {len(mended):,} rows, from row {mended[0]}")

    return layout, rows()
