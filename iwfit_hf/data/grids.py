"""Reads the formats that are a grid of cells, CSV and Excel, and finds the table in one: its header and its titles."""

import csv
import datetime
import re
import zipfile
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import count, islice
from typing import IO, TYPE_CHECKING

import clevercsv

from ..utils.messages import InputError, listing
from .options import (
    MAX_LINE_CHARACTERS,
    MAX_WORKBOOK_BYTES,
    TEXT_NAMES,
    Budget,
    ReadOptions,
    normalize_name,
    unique_name,
)
from .spelling import as_number, label_key
from .tables import Record, SourceTable, from_records

if TYPE_CHECKING:
    from openpyxl.cell.read_only import ReadOnlyCell
    from openpyxl.worksheet._read_only import ReadOnlyWorksheet

SAMPLE_ROWS = 300
NO_SEPARATOR = "\x1f"  # The `csv` module needs one, and no text has this.
_WORD = re.compile("[A-Za-z_]+")
NumberedRows = dict[int, list[str]]  # the rows that are not empty, by the number that a spreadsheet shows


class Grid:
    """Where a grid's table starts and what its columns are called, judged by a sample of its first rows."""

    def __init__(self, sample: list[list[str]], options: ReadOptions) -> None:
        stripped = ([cell.strip() for cell in cells] for cells in sample)
        rows = {number: cells for number, cells in enumerate(stripped, start=1) if any(cells)}
        if not rows:
            raise InputError("It has no rows.")
        if options.header and options.header not in rows:
            raise InputError(f"Row {options.header} is empty or far down. Set {options.flag('header')} to the header.")
        if options.header is None:
            start, has_header = _find_start(rows, options)
        else:
            start = max(options.header, 1)
            has_header = options.header > 0
        self.header = rows[start] if has_header else []
        self.first_row = start + 1 if has_header else start
        self.body = [cells for number, cells in rows.items() if number >= self.first_row]
        self._note = f"header in row {start}" if has_header else "no header"
        if start > min(rows):
            self._note += f", {sum(number < start for number in rows)} title row(s) skipped"
        self._verbatim = options.verbatim

    def read(self, rows: Iterable[list[str]], budget: Budget, notes: list[str]) -> SourceTable:
        """Read all rows below the header, without a last row of totals. The guesses are added to `notes`."""
        notes.append(self._note)
        used = {index for cells in [self.header, *self.body] for index, cell in enumerate(cells) if cell}
        names: dict[str, str] = {}  # from each column's unique name to its name in the header
        for index in range(max(used) + 1):
            name = " ".join(_cell(self.header, index).split()) or f"column_{index + 1}"
            names[unique_name(name, names)] = name
        columns = [name for index, name in enumerate(names) if index in used or self._verbatim]  # without margins
        table = from_records(self._records(rows, list(names)), budget, columns)
        table = replace(table, header=names, unstripped=self._verbatim)

        first, *others = [cell for cell in table.data[-1:].to_pylist()[0].values() if cell] or [""]
        is_total = re.fullmatch(r"(?i)(grand )?(totals?|sum):?", first) and None not in map(as_number, others)
        if is_total and not self._verbatim:
            notes.append(f"the totals in row {table.numbers[-1]} skipped")
            return replace(table, data=table.data[:-1], numbers=table.numbers[:-1])
        return table

    def _records(self, rows: Iterable[list[str]], names: list[str]) -> Iterator[Record]:
        previous = self.first_row - 1
        for number, cells in enumerate(rows, start=1):
            if number < self.first_row or not cells:
                continue
            if self._verbatim:  # Blank lines are rows too, unless they end the file.
                yield from ((blank, {}) for blank in range(previous + 1, number))
                previous = number
            else:
                cells = [cell.strip() for cell in cells]
                if not any(cells) or cells == self.header:  # Joined files repeat their header.
                    continue
            for index in range(len(names), len(cells)):
                names.append(unique_name(f"column_{index + 1}", names))
            yield number, {name: cell for name, cell in zip(names, cells) if cell}


def _cell(cells: list[str], index: int) -> str:
    return cells[index] if index < len(cells) else ""


def _find_start(rows: NumberedRows, options: ReadOptions) -> tuple[int, bool]:
    """Return the number of the table's first row, and whether that row is a header."""
    widths = {number: sum(map(bool, cells)) for number, cells in rows.items()}
    usual_width = Counter(list(widths.values())[len(rows) // 2 :]).most_common(1)[0][0]
    candidates = [number for number in list(rows)[:30] if widths[number] >= min(usual_width, 2)] or [min(rows)]
    first_full = next((number for number in candidates if 2 * widths[number] > usual_width), candidates[0])
    has_header = _looks_like_header(rows, first_full)

    def count_common_names(number: int) -> int:
        names = [index for index, cell in enumerate(rows[number]) if options.is_column_name(cell)]
        if not names or any(as_number(cell) is not None for cell in rows[number]):
            return 0
        return sum(not _is_category(rows, number, index) for index in names)

    name_counts = {number: count_common_names(number) for number in candidates}
    most_named = max(candidates, key=name_counts.__getitem__)
    # Below a row of data, one common name may be a text. Two make a header, and the row above is then a title.
    if name_counts[most_named] >= (2 if most_named > first_full and not has_header else 1):
        for number in candidates:
            is_above = first_full <= number < most_named
            if is_above and any(_is_category(rows, number, index) for index in range(usual_width)):
                raise InputError(
                    f"Row {number} looks like data, but lies above the header in row {most_named}. Move the header "
                    f"to the top, or set {options.flag('header')} {most_named} to skip the rows above it."
                )
        return most_named, True
    # Where no header ends them, titles cannot be told from rows with a cell missing.
    skips_titles = has_header or (usual_width > 2 and not options.verbatim)
    return first_full if skips_titles else 1, has_header


def _is_category(rows: NumberedRows, number: int, index: int) -> bool:
    """Return whether the cell's value recurs below it, in a column whose values repeat as labels do."""
    below = [cells for other, cells in rows.items() if other > number and cells != rows[number]]
    value, *values = (label_key(_cell(cells, index)) for cells in [rows[number], *below])
    return bool(value) and value in values and len(set(values)) < 0.9 * (len(values) + 1)


def _looks_like_header(rows: NumberedRows, number: int) -> bool:
    """Return whether the row holds column names: no numbers or categories, and above numbers or else short."""
    names = {index: cell for index, cell in enumerate(rows[number]) if cell}
    if list(names.values()) == [str(index) for index in range(max(len(names), 2))]:
        return True  # pandas' names for unnamed columns
    if any(as_number(name) is not None for name in names.values()):
        return False
    below = [cells for other, cells in rows.items() if other > number]
    if not rows[number][0] and below and all(cells[0].isdigit() for cells in below):
        return True  # pandas' index, which has no name
    for index, name in names.items():  # The only single word in a column of sentences is its name.
        if _WORD.fullmatch(name) and len(below) >= 10:
            texts = [_cell(cells, index) for cells in below]
            if not any(map(_WORD.fullmatch, texts)) and sum(len(text.split()) > 2 for text in texts) > 0.9 * len(
                texts
            ):
                return True
    if any(_is_category(rows, number, index) for index in names):
        return False
    if any(index in names and None not in map(as_number, column) for index, column in enumerate(zip(*below[:5]))):
        return True
    return len(names) > 1 and all(len(name.split()) <= 3 and name[-1] not in ".!?" for name in names.values())


def read_delimited(
    read_lines: Callable[[], Iterator[str]], suffix: str, options: ReadOptions, budget: Budget, notes: list[str]
) -> SourceTable:
    """Read CSV or TSV. CleverCSV finds the dialect in the first rows, and lines that break it are repaired."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    hint = re.fullmatch(r'"?sep=(.)"?\s*', next(read_lines(), ""))  # Excel's separator line, which is not a row

    def lines() -> Iterator[str]:
        return islice(read_lines(), 1 if hint else 0, None)

    head = [line for line in islice(lines(), SAMPLE_ROWS) if line.strip()] or [""]
    separator = options.separator or (hint[1] if hint else None)
    dialect = _find_dialect(head, separator, suffix, options)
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


def read_workbook(stream: IO[bytes], options: ReadOptions, budget: Budget, notes: list[str]) -> SourceTable:
    """Read the fullest sheet of an Excel workbook, or the one that the options name."""
    import openpyxl  # which is slow to load

    try:
        size = sum(part.file_size for part in zipfile.ZipFile(stream).infolist())
        budget.spend("of unpacked workbooks", size, MAX_WORKBOOK_BYTES)
        book = openpyxl.load_workbook(stream, read_only=True, data_only=True)
    except (zipfile.BadZipFile, KeyError, OSError, SyntaxError) as error:
        raise InputError("It is a zip archive, but no readable .xlsx file. Unpack it, or save it again.") from error
    sheets = [
        sheet
        for sheet in book.worksheets
        if normalize_name(sheet.title) == normalize_name(options.sheet or sheet.title)
    ]
    names = listing(book.sheetnames)
    if not sheets:
        raise InputError(f'It has no sheet "{options.sheet}". Set {options.flag("sheet")} to one of: {names}.')
    sheet = max(sheets, key=_fullness)  # so that a cover sheet is skipped
    notes.append(f'sheet "{sheet.title}" of {names}' if len(book.sheetnames) > 1 else f'sheet "{sheet.title}"')
    grid = Grid(list(islice(_sheet_rows(sheet), SAMPLE_ROWS)), options)
    return grid.read(_sheet_rows(sheet, options.verbatim), budget, notes)


def _fullness(sheet: "ReadOnlyWorksheet") -> tuple[bool, int, int]:
    """Compute a sort key that is highest for a visible sheet with many rows of several cells."""
    filled = [sum(map(bool, cells)) for cells in islice(_sheet_rows(sheet), SAMPLE_ROWS)]
    return sheet.sheet_state == "visible", sum(count > 1 for count in filled), sum(map(bool, filled))


def _sheet_rows(sheet: "ReadOnlyWorksheet", verbatim: bool = False) -> Iterator[list[str]]:
    from openpyxl.utils.escape import unescape

    sheet.reset_dimensions()  # Some writers state wrong ones.
    for row in sheet.iter_rows():
        cells = [unescape(_cell_text(cell, verbatim)) for cell in row]
        if not verbatim:
            cells = [cell.replace("\r\n", "\n") for cell in cells]
        yield cells if any(cells) else []


def _cell_text(cell: "ReadOnlyCell", verbatim: bool) -> str:
    """Return the cell as Excel shows it, ignoring formats that round a number."""
    value = cell.value
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    if isinstance(value, bool):
        return str(value).upper() if verbatim else str(value)
    if isinstance(value, int | float):
        number_format = re.sub(r'[\\"]', "", cell.number_format)
        if verbatim and number_format.endswith("%"):
            return f"{value * 100:.15g}%"
        if re.fullmatch(r"0[0 /-]*0", number_format) and str(value).isdigit():  # a postal code, or an id
            digits = list(str(value).zfill(number_format.count("0")))
            characters = [digits.pop() if mark == "0" else mark for mark in reversed(number_format)]
            return "".join(digits + characters[::-1])
    return "" if value is None else str(value)
