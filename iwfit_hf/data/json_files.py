"""JSON and JSON Lines, whichever of the two a file turns out to be."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from ..messages import listing
from . import limits
from .files import File
from .names import TEXT_NAMES, plain_name, unique_name

_parse = json.JSONDecoder(strict=False).decode


def _keyed(rows: dict[str, dict]) -> list[dict]:
    """Keys that are more than the rows' places become a column."""
    if list(rows) == [str(place) for place in range(len(rows))]:
        return list(rows.values())
    name = unique_name("key", {name for row in rows.values() for name in row})
    return [row | {name: key} for key, row in rows.items()]


def _rows_of(document: Any, notes: list[str]) -> list:
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    if isinstance(document.get("columns"), list) and isinstance(document.get("data"), list):  # pandas, orient="split"
        rows = [dict(zip(document["columns"], row)) for row in document["data"]]
        keyed = dict(zip(map(str, document.get("index", [])), rows))
        return _keyed(keyed) if len(keyed) == len(rows) else rows
    tables = [key for key, one in document.items() if one and isinstance(one, list) and isinstance(one[0], dict)]
    if len(tables) > 1:
        raise ValueError(f"It holds several lists of rows ({listing(tables)}). Save each in a file of its own.")
    if tables:
        notes.append(f'rows under "{tables[0]}"')
        return document[tables[0]]
    values = list(document.values())
    if values and all(isinstance(value, list) and len(value) == len(values[0]) for value in values):
        return [dict(zip(document, row)) for row in zip(*values)]
    if not values or not all(isinstance(value, dict) for value in values):
        return [document]
    if TEXT_NAMES & {*map(plain_name, document)} or all(map(str.isdigit, values[0])):  # pandas' default, by column
        document = {key: {name: column.get(key) for name, column in document.items()} for key in values[0]}
    return _keyed(document)


def read_json(file: File, notes: list[str]) -> Iterator[tuple[int, dict]]:
    first, _, rest = file.read(limits.LINE_CHARACTERS).lstrip().partition("\n")
    try:
        by_line = not isinstance(_parse(first), list) and (bool(rest.strip()) or file.suffix in (".jsonl", ".ndjson"))
    except json.JSONDecodeError:
        by_line = False
    notes.append("JSON Lines" if by_line else "JSON")
    number = 0
    try:
        rows: Iterable = file.lines() if by_line else _rows_of(_parse(file.read()), notes)
        for number, row in enumerate(rows, start=1):
            if by_line and not row.strip():
                continue
            if not isinstance(row := _parse(row) if by_line else row, dict | str):
                raise ValueError(f'Row {number} is {json.dumps(row)[:40]}. Each must be an object: {{"text": ...}}.')
            yield number, {"text": row} if isinstance(row, str) else row
    except json.JSONDecodeError as error:
        line = number or error.lineno
        raise ValueError(f"Line {line} is not valid JSON ({error.msg}). Mend or remove it.") from None
