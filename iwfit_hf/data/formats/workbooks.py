"""Excel workbooks, through openpyxl."""

import datetime
import re
import zipfile
from collections.abc import Iterator
from itertools import islice
from typing import IO

import openpyxl
from openpyxl.cell.read_only import ReadOnlyCell
from openpyxl.utils.escape import unescape
from openpyxl.worksheet._read_only import ReadOnlyWorksheet

from ...utils.messages import InputError, listing
from .. import limits
from ..options import ReadOptions, normalize_name
from ..tables import SourceTable
from .grids import SAMPLE_ROWS, Grid


def read_workbook(stream: IO[bytes], options: ReadOptions, budget: limits.Budget, notes: list[str]) -> SourceTable:
    try:
        size = sum(part.file_size for part in zipfile.ZipFile(stream).infolist())
        budget.spend("of unpacked workbooks", size, limits.WORKBOOK_BYTES)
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
    grid = Grid(list(islice(_rows(sheet), SAMPLE_ROWS)), options)
    return grid.read(_rows(sheet, options.verbatim), budget, notes)


def _fullness(sheet: ReadOnlyWorksheet) -> tuple[bool, int, int]:
    """Compute a sort key that is highest for a visible sheet with many rows of several cells."""
    filled = [sum(map(bool, cells)) for cells in islice(_rows(sheet), SAMPLE_ROWS)]
    return sheet.sheet_state == "visible", sum(count > 1 for count in filled), sum(map(bool, filled))


def _rows(sheet: ReadOnlyWorksheet, verbatim: bool = False) -> Iterator[list[str]]:
    sheet.reset_dimensions()  # Some writers state wrong ones.
    for row in sheet.iter_rows():
        cells = [_cell_text(cell, verbatim) for cell in row]
        yield cells if any(cells) else []


def _cell_text(cell: ReadOnlyCell, verbatim: bool) -> str:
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
    text = "" if value is None else unescape(str(value))
    return text if verbatim else text.replace("\r\n", "\n")
