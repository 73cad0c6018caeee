"""CSV and TSV through the `csv` module, with a second reading of the lines that break its rules."""

import csv
import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import dropwhile, islice

from . import limits
from .grids import SAMPLE_ROWS, Layout, Row, extent, find_layout
from .labels import as_number, label_key
from .names import LABEL_NAMES, TEXT_NAMES, plain_name
from .options import ReadOptions

NO_SEPARATOR = "\x1f"


def _split(lines: Iterable[str], separator: str, **dialect: object) -> Iterator[list[str]]:
    csv.field_size_limit(max(csv.field_size_limit(), limits.LINE_CHARACTERS))
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=separator != " ", **dialect)  # type: ignore[arg-type]
    return ([cell.strip() for cell in cells] for cells in reader)


def _one_named_column(lines: list[str]) -> bool:
    """A first line such as "Reviews" heads a column of texts, unless it is a title above a real header."""
    below = [re.split(r"[\t;|,]", line) for line in lines[1:5]]
    header_below = any(len(cells) > 1 and {*map(plain_name, cells)} & (TEXT_NAMES | LABEL_NAMES) for cells in below)
    return plain_name(lines[0]) in TEXT_NAMES and lines[0].strip()[-1].isalpha() and not header_below


def guess_separator(head: list[str], suffix: str) -> str:
    """The one that cuts the most rows into equally many cells. `csv.Sniffer` is misled by prose."""
    lines = [line for line in head if line.strip()]
    if not lines or _one_named_column(lines):
        return NO_SEPARATOR
    scores: dict[str, float] = {}
    for separator in "\t;|,":
        for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_NONE):
            widths = [len(cells) for cells in _split(lines, separator, quoting=quoting)]
            table = list(dropwhile(lambda width: width == 1, widths))
            if len(table) >= max(len(widths) - 10, len(widths) / 3) and table.count(1) <= len(table) / 3:
                even = Counter(width for width in table if width > 1).most_common(1)[0][1] / len(widths)
                if suffix != ".txt" or separator == "\t" or even > 0.8:
                    scores[separator] = max(scores.get(separator, 0), even)
    return max(scores, key=scores.__getitem__, default=NO_SEPARATOR)


class _Shape:
    """What the well-formed rows of a file look like, to judge other readings of a line by."""

    def __init__(self, sample: list[Row], layout: Layout) -> None:
        rows = [cells for number, cells in sample if number >= layout.first_row and any(cells)]
        widths = Counter(map(len, rows)).most_common(1)
        self.width = len(layout.header) if layout.header else widths[0][0] if widths else 1
        columns = list(zip(*(cells for cells in rows if len(cells) == self.width))) or [("",)] * self.width
        self.text = max(range(self.width), key=lambda place: sum(map(len, columns[place])))
        self.values = {
            place: {label_key(cell) for cell in column}
            for place, column in enumerate(columns)
            if place != self.text and max(map(len, column)) <= 40
        }

    def fits(self, cells: list[str]) -> bool:
        return len(cells) == self.width and all(
            label_key(cells[place]) in seen or (as_number(cells[place]) is not None and any(map(as_number, seen)))
            for place, seen in self.values.items()
        )

    def reread(self, line: str, separator: str) -> list[str] | None:
        """The line with its quotes, and any separators too many, taken as part of the text."""
        with suppress(csv.Error):
            if '\\"' in line and self.fits(cells := next(_split([line], separator, escapechar="\\", strict=True))):
                return cells
        cells = line.rstrip("\n").split(separator)
        end = self.text + 1 + len(cells) - self.width
        if end <= self.text:
            return None
        text = separator.join(cells[self.text : end]).strip()
        if end > self.text + 1 and len(text) > 1 and text[0] == text[-1] == '"':
            text = text[1:-1]
        others = [re.sub(r'^"(.*)"$', r"\1", cell.strip()) for cell in cells]
        merged = [*others[: self.text], text, *others[end:]]
        return merged if len(cells) == self.width or self.width == 1 or (self.values and self.fits(merged)) else None


def _strict_records(
    lines: Iterator[str], separator: str, back: deque[str]
) -> Iterator[tuple[list[str] | None, list[str]]]:
    """Each record, or None where it is malformed, with the lines that it took. Lines put in `back` are read again."""
    taken: list[str] = []

    def feed() -> Iterator[str]:
        while (line := back.popleft() if back else next(lines, None)) is not None:
            taken.append(line)
            yield line

    reader = _split(feed(), separator, strict=True)
    while True:
        taken = []
        try:
            cells = next(reader, None)
        except csv.Error:
            cells = None
        if not taken:
            return
        yield cells, taken
        if cells is None:
            reader = _split(feed(), separator, strict=True)


def _sample(lines: Iterator[str], separator: str) -> Iterator[Row]:
    back: deque[str] = deque()
    for number, (cells, taken) in enumerate(_strict_records(lines, separator, back), start=1):
        if cells is None:
            back.extendleft(reversed(taken[1:]))
        yield number, [cell.strip() for cell in taken[0].split(separator)] if cells is None else cells


def read_delimited(
    lines: Callable[[], Iterator[str]], suffix: str, options: ReadOptions, notes: list[str]
) -> tuple[list[str], Iterator[tuple[int, dict]]]:
    head = list(islice(lines(), SAMPLE_ROWS))
    declared = re.fullmatch(r'"?sep=(.)"?\s*', head[0]) if head else None  # Excel's hint, which it does not show
    separator = options.separator or (declared[1] if declared else guess_separator(head, suffix))
    sample = list(islice(_sample(islice(lines(), bool(declared), None), separator), SAMPLE_ROWS))
    layout = find_layout(sample, options)
    shape = _Shape(sample, layout)
    notes += ["one column" if separator == NO_SEPARATOR else f"separator {separator!r}", layout.note]

    def rows() -> Iterator[Row]:
        back: deque[str] = deque()
        mended = []
        records = _strict_records(islice(lines(), bool(declared), None), separator, back)
        for number, (cells, taken) in enumerate(records, start=1):
            if number < layout.first_row:
                back.extendleft(reversed(taken[1:] if cells is None else []))
                continue
            # Two stray quotes can enclose whole rows and still be valid CSV.
            swallowed = (
                len(taken) > 1
                and shape.values
                and all(shape.fits(shape.reread(line, separator) or []) for line in taken if line.strip())
            )
            if cells is None or swallowed or (len(cells) > shape.width and extent(cells) > shape.width):
                back.extendleft(reversed(taken[1:]))
                cells = shape.reread(taken[0], separator)
                if cells is None:
                    raise ValueError(
                        f"Row {number} does not have the {shape.width} cells of the others: {taken[0][:80]!r}. Put "
                        f"its text in double quotes, or set {options.flag('separator')} or {options.flag('header')}."
                    )
                mended.append(number)
            yield number, cells
        if mended:
            notes.append(f"stray quotes or separators kept as text in {len(mended):,} rows, from row {mended[0]}")

    return layout.names, layout.records(rows())
