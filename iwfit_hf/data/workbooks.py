"""Excel workbooks, through openpyxl."""

import datetime
import zipfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from ..messages import listing
from . import limits
from .grids import SAMPLE_ROWS, Row, find_layout
from .names import plain_name
from .options import ReadOptions


def _shown(value: Any) -> str:
    from openpyxl.utils.escape import unescape

    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        value = value.date()
    return "" if value is None else unescape(str(value)).replace("\r\n", "\n").strip()


def _rows(sheet: Any) -> Iterator[Row]:
    sheet.reset_dimensions()  # some writers state wrong ones
    for number, values in enumerate(sheet.iter_rows(values_only=True), start=1):
        yield number, [_shown(value) for value in values]


def read_workbook(path: Path, options: ReadOptions, notes: list[str]) -> tuple[list[str], Iterator[tuple[int, dict]]]:
    import openpyxl

    file = path.open("rb")  # given a path, openpyxl would judge it by its suffix
    try:
        if sum(part.file_size for part in zipfile.ZipFile(file).infolist()) > limits.WORKBOOK_BYTES:
            raise ValueError(f"It unpacks to over {limits.WORKBOOK_BYTES // 2**30} GiB. Export the sheet as CSV.")
        book = openpyxl.load_workbook(file, read_only=True, data_only=True)
    except (zipfile.BadZipFile, KeyError, OSError, SyntaxError) as error:
        raise ValueError(
            "It is a zip archive, but no readable .xlsx workbook. Unpack it, or save it again."
        ) from error
    samples = {sheet.title: list(islice(_rows(sheet), SAMPLE_ROWS)) for sheet in book.worksheets}
    if options.sheet is None:  # the fullest, so that a cover sheet is passed over
        title = max(
            samples,
            key=lambda name: (
                sum(sum(map(bool, cells)) > 1 for _, cells in samples[name]) + any(any(c) for _, c in samples[name])
            ),
        )
    elif not (title := next((name for name in samples if plain_name(name) == plain_name(options.sheet)), "")):
        raise ValueError(
            f'It has no sheet "{options.sheet}". Set {options.flag("sheet")} to one of: {listing(samples)}.'
        )
    layout = find_layout(samples[title], options)
    notes += [f'sheet "{title}"' + (f" of {listing(samples)}" if len(samples) > 1 else ""), layout.note]

    def records() -> Iterator[tuple[int, dict]]:
        with file:
            yield from layout.records(_rows(book[title]))

    return layout.names, records()
