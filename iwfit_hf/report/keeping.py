"""Chooses the table's file, so that nobody's corrections are overwritten."""

from itertools import count
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from ..data.names import plain_name
from ..messages import warn


def _is_unedited(path: Path) -> bool:
    """A table that no longer reads as it was written has been through a spreadsheet, and counts as edited."""
    lines = pa.csv.ParseOptions(newlines_in_values=True)
    blocks = pa.csv.ReadOptions(block_size=2**24)
    try:
        names = (
            pq.read_schema(path) if path.suffix == ".parquet" else pa.csv.open_csv(path, blocks, lines).schema
        ).names
        if "split" not in names:
            return False
        if not (own := [name for name in names if plain_name(name) in ("correction", "corrections")][:1]):
            return True
        only = pa.csv.ConvertOptions(include_columns=own, column_types=dict.fromkeys(own, pa.string()))
        table = (
            pq.read_table(path, columns=own)
            if path.suffix == ".parquet"
            else pa.csv.read_csv(path, blocks, lines, only)
        )
        return not pc.any(pc.not_equal(pc.utf8_trim_whitespace(table[0].cast(pa.string())), "")).as_py()
    except (pa.ArrowException, UnicodeError):
        return False


def free_path(usual: Path) -> Path:
    path = usual
    for number in count(2):
        if not path.exists() or _is_unedited(path):
            break
        path = usual.with_stem(f"{usual.stem}-{number}")
    if path != usual:
        warn(f"{usual} holds corrections or other edits, so it is kept. The new table is {path.name}.")
    return path
