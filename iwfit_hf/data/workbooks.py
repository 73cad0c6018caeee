"""Excel workbooks, through openpyxl."""

import datetime
import re
import zipfile
from collections.abc import Iterator
from itertools import islice
from typing import IO, Any

import openpyxl
from openpyxl.utils.escape import unescape

from ..messages import listing
from . import limits
from .grids import SAMPLE_ROWS, Layout
from .names import plain_name
from .options import ReadOptions


def _text(cell: Any, verbatim: bool) -> str:
    value = cell.value
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        value = value.date()
    elif verbatim and isinstance(value, bool):
        value = str(value).upper()
    elif verbatim and isinstance(value, int | float):  # formats that only round are left aside, to lose no digit
        form = re.sub(r'[\\"]', "", cell.number_format)
        if form.endswith("%"):
            value = f"{value * 100:.15g}%"
        elif re.fullmatch(r"0[0 /-]*0", form) and str(value).isdigit():  # a postal code, or an id
            digits = list(str(value).zfill(form.count("0")))
            shown = [digits.pop() if mark == "0" else mark for mark in reversed(form)]
            value = "".join(digits + shown[::-1])
    text = "" if value is None else unescape(str(value))
    return text if verbatim else text.replace("\r\n", "\n")


def _rows(sheet: Any, verbatim: bool = False) -> Iterator[list[str]]:
    sheet.reset_dimensions()  # some writers state wrong ones
    for row in sheet.iter_rows():
        yield cells if any(cells := [_text(cell, verbatim) for cell in row]) else []


def read_workbook(
    stream: IO[bytes], options: ReadOptions, budget: limits.Budget, notes: list[str]
) -> tuple[Layout, Iterator[list[str]]]:
    try:
        size = sum(part.file_size for part in zipfile.ZipFile(stream).infolist())
        budget.spend("of unpacked workbooks", size, limits.WORKBOOK_BYTES)
        book = openpyxl.load_workbook(stream, read_only=True, data_only=True)
    except (zipfile.BadZipFile, KeyError, OSError, SyntaxError) as error:
        raise ValueError(
            "It is a zip archive, but no readable .xlsx workbook. Unpack it, or save it again."
        ) from error

    def fullness(sheet: Any) -> tuple[bool, int, int]:
        filled = [sum(map(bool, cells)) for cells in islice(_rows(sheet), SAMPLE_ROWS)]
        return sheet.sheet_state == "visible", sum(count > 1 for count in filled), sum(map(bool, filled))

    sheets = [one for one in book.worksheets if plain_name(one.title) == plain_name(options.sheet or one.title)]
    names = listing(book.sheetnames)
    if not sheets:
        raise ValueError(f'It has no sheet "{options.sheet}". Set {options.flag("sheet")} to one of: {names}.')
    sheet = max(sheets, key=fullness)  # so that a cover sheet is passed over
    notes.append(f'sheet "{sheet.title}"' + f" of {names}" * (len(book.sheetnames) > 1))
    return Layout(list(islice(_rows(sheet), SAMPLE_ROWS)), options), _rows(sheet, options.verbatim)
