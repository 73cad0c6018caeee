"""The rows of a job, kept beside its history so that a report can point back to the user's file."""

import json
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ..data.problems import SCORES, SEVERAL, SINGLE, feature, label_names, problem_of
from ..data.tables import as_dataset, stack
from ..files import atomically
from ..history.history import LossHistory
from ..history.storage import PRIVATE_FOLDER
from ..messages import refuse_newer_format
from .sections.base import PREFIX

FORMAT_VERSION = 2  # which adds lists of labels, and scores. Rows of one class each are still written as version 1


def stamp(history: LossHistory) -> str:
    return str(zlib.crc32(history.table.column("mean_loss").tobytes()))


def _model_labels(split: datasets.Dataset, labels: pa.Array, label2id: Mapping[str, int]) -> pa.Array:
    if problem_of(split) == SCORES:
        return labels
    ids = pa.array([label2id[label] for label in label_names(split)], pa.int64())
    if problem_of(split) == SINGLE:
        return ids.take(labels)
    return pa.ListArray.from_arrays(np.r_[0, np.cumsum(labels.value_lengths())], ids.take(labels.flatten()))


def save_rows(
    folder: Path,
    history: LossHistory,
    splits: datasets.DatasetDict,
    label2id: Mapping[str, int],
    standings: Mapping[str, Mapping[str, Any]],
    corrections: Sequence[str],
) -> None:
    parts = []
    for name, split in splits.items():
        rows = split.with_format("arrow")[:].replace_schema_metadata()
        labels = _model_labels(split, rows["label"].combine_chunks(), label2id)
        rows = rows.set_column(rows.column_names.index("label"), "label", labels)
        for column, values in {"split": pa.repeat(name, len(rows)), **standings[name]}.items():
            rows = rows if column == "label" else rows.append_column(PREFIX + column, pa.array(values))
        parts.append(rows)
    version = 1 if problem_of(splits["train"]) == SINGLE else FORMAT_VERSION
    notes = {"format_version": str(version), "run": stamp(history), "corrections": json.dumps(corrections)}
    with atomically(folder / PRIVATE_FOLDER / "rows.parquet") as partial:
        pq.write_table(stack(parts).replace_schema_metadata(notes), partial, write_page_checksum=True)


def load_rows(folder: Path, history: LossHistory) -> pa.Table | None:
    """None if no job saved rows with this very history: a later run may have used the folder again."""
    path = folder / PRIVATE_FOLDER / "rows.parquet"
    if not path.exists():
        return None
    try:
        table = pq.read_table(path, page_checksum_verification=True)
        version = int(table.schema.metadata[b"format_version"])
    except (pa.ArrowException, OSError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged ({error}). Delete it for a report without the texts.") from None
    refuse_newer_format(path, version, FORMAT_VERSION)
    return table if table.schema.metadata[b"run"].decode() == stamp(history) else None


def corrections_of(rows: pa.Table | None) -> list[str]:
    """The tables of corrections that the job was given."""
    return [] if rows is None else json.loads(rows.schema.metadata.get(b"corrections", "[]"))


def saved_problem(rows: pa.Table) -> str:
    kind = rows["label"].type
    return SINGLE if pa.types.is_integer(kind) else SEVERAL if pa.types.is_list(kind) else SCORES


def saved_split(folder: Path, name: str) -> datasets.Dataset | None:
    """That split of the job in the folder, as it was after any corrections."""
    if not (folder / PRIVATE_FOLDER / "rows.parquet").exists():
        return None
    if (rows := load_rows(folder, history := LossHistory.load(folder))) is None:
        return None
    wanted = [one for one in ("text", "text_pair", "label", "source_file", "source_row") if one in rows.column_names]
    rows = rows.filter(pc.equal(rows[PREFIX + "split"], name)).select(wanted).replace_schema_metadata()
    return as_dataset(rows, feature(saved_problem(rows), history.notes["labels"]))
