"""JSON and JSON Lines, whichever of the two a file turns out to be."""

import json
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

import ijson

from ..messages import listing
from . import limits
from .decoding import open_text, read_lines
from .options import ReadOptions

_TOO_DEEP = f"Its JSON is nested over {limits.JSON_DEPTH} levels deep. Flatten it to one object a row."


def _parse(text: str) -> Any:
    try:
        value = json.loads(text, strict=False)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    level = [value] if text.count("[") + text.count("{") > limits.JSON_DEPTH else []
    for _ in range(limits.JSON_DEPTH):
        inside = (part for one in level for part in (one.values() if isinstance(one, dict) else one))
        if not (level := [part for part in inside if isinstance(part, dict | list)]):
            return value
    raise ValueError(_TOO_DEEP)


def _as_bytes(file: IO[str]) -> Any:
    return SimpleNamespace(read=lambda size: file.read(size).encode())


def _streams(path: Path, encoding: str) -> bool:
    """Whether ijson can read the file. It takes no NaN, which Python and pandas write."""
    depth, steps = 0, {"start_map": 1, "start_array": 1, "end_map": -1, "end_array": -1}
    with open_text(path, encoding) as file:
        try:
            for event, _ in ijson.basic_parse(_as_bytes(file), use_float=True):
                depth += steps.get(event, 0)
                if depth > limits.JSON_DEPTH:
                    raise ValueError(_TOO_DEEP)
        except (ijson.JSONError, UnicodeError):
            return False
    return True


def _rows_of(document: Any, notes: list[str]) -> list:
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    if isinstance(document.get("columns"), list) and isinstance(document.get("data"), list):  # pandas, orient="split"
        return [dict(zip(document["columns"], row)) for row in document["data"]]
    tables = [
        key for key, value in document.items() if value and isinstance(value, list) and isinstance(value[0], dict)
    ]
    if len(tables) > 1:
        raise ValueError(f"It holds several lists of rows ({listing(tables)}). Save each in a file of its own.")
    if tables:
        notes.append(f'rows under "{tables[0]}"')
        return document[tables[0]]
    values = list(document.values())
    if values and all(isinstance(value, list) and len(value) == len(values[0]) for value in values):
        return [dict(zip(document, row)) for row in zip(*values)]
    if values and all(isinstance(value, dict) for value in values):
        if all(key.isdigit() for key in values[0]):  # pandas' default, column by column
            return [{name: column.get(key) for name, column in document.items()} for key in values[0]]
        return values
    return [document]


def _values(path: Path, encoding: str, options: ReadOptions, notes: list[str]) -> Iterator[tuple[int, Any]]:
    with open_text(path, encoding) as file:
        head = file.read(limits.LINE_CHARACTERS).lstrip()
    first, _, rest = head.partition("\n")
    try:
        by_line = bool(rest.strip()) and isinstance(_parse(first), dict)
    except json.JSONDecodeError:
        by_line = path.suffix in (".jsonl", ".ndjson") and len(first.strip()) > 1
    notes.append("JSON Lines" if by_line else "JSON")
    number = 0
    try:
        if by_line:
            for number, line in enumerate(read_lines(path, encoding, options), start=1):
                if line.strip():
                    yield number, _parse(line)
            return
        with open_text(path, encoding) as file:
            if head.startswith("[") and _streams(path, encoding):
                yield from enumerate(ijson.items(_as_bytes(file), "item", use_float=True), start=1)
            else:
                yield from enumerate(_rows_of(_parse(file.read()), notes), start=1)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"Line {number or error.lineno} is not valid JSON ({error.msg}). Mend or remove it."
        ) from None


def read_json(path: Path, encoding: str, options: ReadOptions, notes: list[str]) -> Iterator[tuple[int, dict]]:
    for number, value in _values(path, encoding, options, notes):
        if not isinstance(value, dict | str):
            raise ValueError(f'Row {number} is {json.dumps(value)[:40]}. Each row must be an object: {{"text": ...}}.')
        yield number, {"text": value} if isinstance(value, str) else value
