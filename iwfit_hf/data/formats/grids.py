"""Finds the table in a grid of cells, from a workbook or a delimited file: its header, and the titles above it."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace

from ...utils.messages import InputError
from ..limits import Budget
from ..options import ReadOptions, unique_name
from ..spelling import as_number, label_key
from ..tables import Record, SourceTable, from_records

SAMPLE_ROWS = 300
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
        if any(as_number(cell) is not None for cell in rows[number]):
            return 0
        return sum(not _is_category(rows, number, index) for index in names)

    most_named = max(candidates, key=count_common_names)
    # Below a row of data, one common name may be a text. Two make a header, and the row above is then a title.
    if count_common_names(most_named) >= (2 if most_named > first_full and not has_header else 1):
        for number in candidates:
            looks_like_data = any(_is_category(rows, number, index) for index in range(usual_width))
            if first_full <= number < most_named and looks_like_data:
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
    if any(as_number(name) is not None or _is_category(rows, number, index) for index, name in names.items()):
        return False
    below = [cells for other, cells in rows.items() if other > number][:5]
    if any(index in names and None not in map(as_number, column) for index, column in enumerate(zip(*below))):
        return True
    return len(names) > 1 and all(len(name.split()) <= 3 and name[-1] not in ".!?" for name in names.values())
