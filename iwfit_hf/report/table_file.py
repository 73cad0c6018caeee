"""Writes the report's table, and never over one that a person has edited."""

import hashlib
from itertools import count
from pathlib import Path

import pyarrow as pa

from ..data.writing import write_table
from ..utils.files import read_versioned, versioned_json, write_text
from ..utils.messages import warn

FORMAT_VERSION = 1  # of `report.json`, which has the checksum of each table as we wrote it


def write_keeping_edits(table: pa.Table, default_path: Path) -> Path:
    """Write to the first of `default_path`, `report-2.csv` and so on that is absent or still as we wrote it."""
    record = default_path.with_suffix(".json")
    checksums = read_versioned(record, FORMAT_VERSION)["sha256"] if record.exists() else {}
    path = default_path
    for number in count(2):
        if not path.exists() or _checksum(path) == checksums.get(path.name):
            break
        path = default_path.with_stem(f"{default_path.stem}-{number}")
    if path != default_path:
        warn(f"{default_path} may hold corrections or other edits, so it is kept. The new table is {path.name}.")
    write_table(table, path)
    write_text(record, versioned_json({"sha256": checksums | {path.name: _checksum(path)}}, FORMAT_VERSION))
    return path


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
