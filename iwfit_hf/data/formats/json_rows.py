"""JSON and JSON Lines, whichever of the two a file turns out to be."""

import json
from collections.abc import Iterable, Iterator

from ...utils.messages import InputError, listing
from .. import limits
from ..options import TEXT_NAMES, normalize_name, unique_name
from ..tables import Record
from .files import TextFile, format_suffix

_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
_parse = json.JSONDecoder(strict=False).decode


def read_json(file: TextFile, notes: list[str]) -> Iterator[Record]:
    first, _, rest = file.read(limits.LINE_CHARACTERS).lstrip().partition("\n")
    may_be_lines = bool(rest.strip()) or format_suffix(file.path) in _JSON_LINES_SUFFIXES
    try:
        is_json_lines = may_be_lines and not isinstance(_parse(first), list)
    except json.JSONDecodeError:
        is_json_lines = False
    notes.append("JSON Lines" if is_json_lines else "JSON")
    rows: Iterable[tuple[int, object]]
    if is_json_lines:
        rows = ((number, _loads(line, number)) for number, line in enumerate(file.lines(), start=1) if line.strip())
    else:
        rows = enumerate(_rows_of(_loads(file.read()), notes), start=1)
    for number, row in rows:
        if not isinstance(row, dict | str):
            raise InputError(f'Row {number} is {json.dumps(row)[:40]}. Each must be an object: {{"text": ...}}.')
        yield number, {"text": row} if isinstance(row, str) else row


def _loads(text: str, line: int | None = None) -> object:
    try:
        return _parse(text)
    except json.JSONDecodeError as error:
        raise InputError(f"Line {line or error.lineno} is not valid JSON ({error.msg}). Fix or remove it.") from None


def _rows_of(document: object, notes: list[str]) -> list:
    """Return the rows of a list, of an object around a list, or of one of pandas' layouts."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    lists = {key: value for key, value in document.items() if isinstance(value, list)}
    if {"columns", "data"} <= lists.keys():  # pandas, orient="split"
        rows = [dict(zip(lists["columns"], row)) for row in lists["data"]]
        keyed = dict(zip(map(str, lists.get("index", [])), rows))
        return _with_keys(keyed) if len(keyed) == len(rows) else rows
    tables = [key for key, rows in lists.items() if rows and isinstance(rows[0], dict)]
    if len(tables) > 1 or {"train", "test"} <= lists.keys():
        raise InputError(f"It holds several lists of rows ({listing(lists)}). Save each as a file of objects.")
    if tables:
        notes.append(f'rows under "{tables[0]}"')
        return lists[tables[0]]
    if lists == document and len(set(map(len, lists.values()))) == 1:  # a list for each column
        return [dict(zip(lists, row)) for row in zip(*lists.values())]
    if not document or not all(isinstance(value, dict) for value in document.values()):
        return [document]
    keys = next(iter(document.values()))
    if TEXT_NAMES & set(map(normalize_name, document)) or all(map(str.isdigit, keys)):  # pandas' default, by column
        document = {key: {name: column.get(key) for name, column in document.items()} for key in keys}
    return _with_keys(document)


def _with_keys(rows: dict[str, dict]) -> list[dict]:
    """Return the rows, with their keys as a column unless those only count from 0."""
    if list(rows) == [str(index) for index in range(len(rows))]:
        return list(rows.values())
    name = unique_name("key", {name for row in rows.values() for name in row})
    return [row | {name: key} for key, row in rows.items()]
