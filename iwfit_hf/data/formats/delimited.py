"""CSV and TSV: CleverCSV finds the dialect, the `csv` module reads it, and lines that break it are repaired."""

import csv
import re
from collections import Counter, deque
from collections.abc import Iterator
from itertools import count, islice

import clevercsv

from ...utils.messages import InputError, listing
from .. import limits
from ..options import TEXT_NAMES, ReadOptions, normalize_name
from ..spelling import as_number, label_key
from ..tables import SourceTable
from .files import TextFile, format_suffix
from .grids import SAMPLE_ROWS, Grid

NO_SEPARATOR = "\x1f"  # The `csv` module needs one, and no text has this.


def read_delimited(file: TextFile, options: ReadOptions, budget: limits.Budget, notes: list[str]) -> SourceTable:
    """Find the dialect and the header in the first rows, and then read the whole file."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.LINE_CHARACTERS))
    hint = re.match(r'"?sep=(.)"?\s*?\n', file.read(20))  # Excel's separator line, which is not a row

    def lines() -> Iterator[str]:
        return islice(file.lines(newline="" if options.verbatim else None), 1 if hint else 0, None)

    head = [line for line in islice(lines(), SAMPLE_ROWS) if line.strip()] or [""]
    separator = options.separator or (hint[1] if hint else None)
    dialect = _find_dialect(head, separator, format_suffix(file.path), options)
    notes.append("one column" if dialect.delimiter == NO_SEPARATOR else f"separator {dialect.delimiter!r}")
    grid = Grid(list(islice(_rows(lines(), dialect), SAMPLE_ROWS)), options)
    repair = _RowRepair(grid, dialect.delimiter, options)
    table = grid.read(_rows(lines(), dialect, repair), budget, notes)
    if repair.repaired_rows:
        notes.append(f"stray quotes or separators kept as text in rows {listing(repair.repaired_rows, max_items=3)}")
    return table


def _find_dialect(lines: list[str], separator: str | None, suffix: str, options: ReadOptions) -> csv.Dialect:
    sample = "".join(lines)[:20_000]
    candidates = separator or ("\t" if suffix in (".tsv", ".tab") and "\t" in lines[-1] else "\t;|,")
    detected = clevercsv.Detector().detect(sample, delimiters=list(candidates))
    dialect = csv.excel()
    # CleverCSV gives up on a tie.
    guess = detected.delimiter if detected else max(candidates, key=lines[0].count)
    dialect.delimiter = separator or guess or NO_SEPARATOR
    # Where CleverCSV saw no quotes, later rows may still have them.
    dialect.quotechar = "'" if detected and detected.quotechar == "'" else '"'
    if not separator and _is_one_column(lines, dialect, suffix, options):
        dialect = csv.excel()
        dialect.delimiter = NO_SEPARATOR
    if dialect.delimiter == NO_SEPARATOR and suffix == ".txt" and normalize_name(lines[0]) not in TEXT_NAMES:
        dialect.quoting = csv.QUOTE_NONE
    padded_quotes = any(re.match(' +"', cell) for cells in csv.reader(lines, dialect) for cell in cells)
    dialect.skipinitialspace = dialect.delimiter != " " and (padded_quotes or not options.verbatim)
    return dialect


def _is_one_column(lines: list[str], dialect: csv.Dialect, suffix: str, options: ReadOptions) -> bool:
    """Return whether the file has one text a line, so that any separator in it is only punctuation."""
    rows = list(csv.reader(lines, dialect))
    if any(len(cells) > 1 and any(map(options.is_column_name, cells)) for cells in rows[:5]):
        return False
    widths = Counter(map(len, rows))
    may_be_titles = widths[1] <= 10 and len(rows[-1]) > 1
    if normalize_name(lines[0]) in TEXT_NAMES or (widths[1] > len(rows) / 2 and not may_be_titles):
        return True
    space_follows = [bool(re.match(' [^"]', cell)) for cells in rows for cell in cells[1:]]
    is_punctuation = sum(space_follows) > len(space_follows) / 2 and options.verbatim and not options.text_columns
    is_ragged = suffix == ".txt" and max(widths.values()) <= 0.8 * len(rows)
    return dialect.delimiter != "\t" and (is_ragged or is_punctuation)


class _RowRepair:
    """Reads a line with stray quotes or separators as one row, if its other cells then look like their columns."""

    def __init__(self, grid: Grid, delimiter: str, options: ReadOptions) -> None:
        self.repaired_rows: list[int] = []
        self.first_row = grid.first_row
        self._delimiter = delimiter
        self._options = options
        self._width = len(grid.header) or Counter(map(len, grid.body)).most_common(1)[0][0]
        columns = list(zip(*(cells for cells in grid.body if len(cells) == self._width))) or [("",)] * self._width
        self._text_index = max(range(self._width), key=lambda index: sum(map(len, columns[index])))
        self._short_values = {
            index: set(map(label_key, column))
            for index, column in enumerate(columns)
            if index != self._text_index and max(map(len, column)) <= 40
        }

    def is_needed(self, cells: list[str], lines: list[str]) -> bool:
        """Return whether a row that is valid CSV has too many cells, or two stray quotes that enclose whole rows."""
        if len(lines) > 1 and all(self._fits(self._split(line)) for line in lines if line.strip()):
            return True
        return any(map(str.strip, cells[self._width :]))

    def repair(self, number: int, line: str) -> list[str]:
        cells = self._split(line)
        if not (self._width in (1, line.count(self._delimiter) + 1) or self._fits(cells)):
            raise InputError(
                f"Row {number} does not have the {self._width} cells of the others: {line[:80]!r}. Put its text in "
                f"double quotes, or set {self._options.flag('separator')} or {self._options.flag('header')}."
            )
        self.repaired_rows.append(number)
        return cells

    def _split(self, line: str) -> list[str]:
        """Split at every separator, and give the surplus ones back to the text."""
        cells = line.rstrip("\r\n").split(self._delimiter)
        text = slice(self._text_index, self._text_index + 1 + max(len(cells) - self._width, 0))
        cells[text] = [self._delimiter.join(cells[text])] if cells[text] else []
        for index, cell in enumerate(cells):
            quoted = re.fullmatch(r'\s*"((?:[\\"]"|[^"])*+)"\s*', cell)
            cells[index] = re.sub(r'[\\"]"', '"', quoted[1]) if quoted else cell
        return cells

    def _fits(self, cells: list[str]) -> bool:
        """Return whether every short cell is a value that its column has elsewhere, or a number among numbers."""
        if len(cells) != self._width or not self._short_values:
            return False
        return all(
            label_key(cells[index]) in seen or (as_number(cells[index]) is not None and any(map(as_number, seen)))
            for index, seen in self._short_values.items()
        )


def _rows(lines: Iterator[str], dialect: csv.Dialect, repair: _RowRepair | None = None) -> Iterator[list[str]]:
    """Yield each row's cells. Of a malformed row, the first line is taken alone and the others are read again."""
    put_back: deque[str] = deque()
    row_lines: list[str] = []

    def next_line() -> str:
        row_lines.append(put_back.popleft() if put_back else next(lines, ""))
        return row_lines[-1]

    reader = csv.reader(iter(next_line, ""), dialect, strict=True)
    for number in count(1):
        row_lines.clear()
        row_repair = repair if repair and number >= repair.first_row else None
        try:
            cells = next(reader)
            if not (row_repair and row_repair.is_needed(cells, row_lines)):
                yield cells
                continue
        except StopIteration:
            return
        except csv.Error:
            pass
        yield row_repair.repair(number, row_lines[0]) if row_repair else row_lines[0].split(dialect.delimiter)
        put_back.extendleft(reversed(row_lines[1:]))
        reader = csv.reader(iter(next_line, ""), dialect, strict=True)
