"""The rows of a job, kept beside its history so that a report can point back to the user's file."""

import json
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ..data.problems import MULTI_LABEL, REGRESSION, SINGLE_LABEL, dataset_problem_type, label_feature, label_names
from ..data.tables import as_dataset, stack
from ..history.history import LossHistory
from ..history.storage import PRIVATE_FOLDER
from ..utils.files import atomically
from ..utils.messages import InputError, refuse_newer_format
from .sections.base import PREFIX, Columns

FORMAT_VERSION = 2  # Version 1 differs only in that `label` is always a class id, so it reads as it is.
ROWS_FILE = "rows.parquet"
TEST_AS_GIVEN_FILE = "test_as_given.parquet"  # the test rows before corrections, if those changed any


def run_id(history: LossHistory) -> str:
    """Return a checksum of the run's losses, which tells it from another run in the same folder."""
    return str(zlib.crc32(history.table.column("mean_loss").tobytes()))


def _model_labels(split: datasets.Dataset, labels: pa.Array, label2id: Mapping[str, int]) -> pa.Array:
    """Renumber the split's classes as the model numbers them."""
    if dataset_problem_type(split) == REGRESSION:
        return labels
    ids = pa.array([label2id[label] for label in label_names(split)], pa.int64())
    if dataset_problem_type(split) == SINGLE_LABEL:
        return ids.take(labels)
    return pa.ListArray.from_arrays(np.r_[0, np.cumsum(labels.value_lengths())], ids.take(labels.flatten()))


def save_rows(
    folder: Path,
    history: LossHistory,
    splits: datasets.DatasetDict,
    label2id: Mapping[str, int],
    scores: Mapping[str, Columns],
    corrections: Sequence[str],
    file_name: str = ROWS_FILE,
) -> None:
    """Save all splits in one file, with each split's `scores` under the final model."""
    parts = []
    for name, split in splits.items():
        rows = split.with_format("arrow")[:].replace_schema_metadata()
        labels = _model_labels(split, rows["label"].combine_chunks(), label2id)
        rows = rows.set_column(rows.column_names.index("label"), "label", labels)
        for column, values in {"split": pa.repeat(name, len(rows)), **scores[name]}.items():
            if column != "label":
                rows = rows.append_column(PREFIX + column, pa.array(values))
        parts.append(rows)
    metadata = {"format_version": str(FORMAT_VERSION), "run": run_id(history), "corrections": json.dumps(corrections)}
    with atomically(folder / PRIVATE_FOLDER / file_name) as partial:
        pq.write_table(stack(parts).replace_schema_metadata(metadata), partial, write_page_checksum=True)


def load_rows(folder: Path, history: LossHistory, file_name: str = ROWS_FILE) -> pa.Table | None:
    """Return the rows that were saved with this history, or None. A later run may have used the folder again."""
    path = folder / PRIVATE_FOLDER / file_name
    if not path.exists():
        return None
    try:
        table = pq.read_table(path, page_checksum_verification=True)
        version = int(table.schema.metadata[b"format_version"])
    except (pa.ArrowException, OSError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged ({error}). Delete it for a report without the texts.") from None
    refuse_newer_format(path, version, FORMAT_VERSION)
    return table if table.schema.metadata[b"run"].decode() == run_id(history) else None


def saved_corrections(rows: pa.Table) -> list[str]:
    """Return the files of corrections that the job was given."""
    return json.loads(rows.schema.metadata.get(b"corrections", "[]"))


def saved_problem(rows: pa.Table) -> str:
    label_type = rows["label"].type
    if pa.types.is_integer(label_type):
        return SINGLE_LABEL
    return MULTI_LABEL if pa.types.is_list(label_type) else REGRESSION


def saved_split(folder: Path, name: str, file_name: str = ROWS_FILE) -> datasets.Dataset | None:
    """Return that split of the job in the folder, as it was after any corrections."""
    if not (folder / PRIVATE_FOLDER / file_name).exists():
        return None
    history = LossHistory.load(folder)
    rows = load_rows(folder, history, file_name)
    if rows is None:
        return None
    wanted = [column for column in rows.column_names if not column.startswith(PREFIX)]
    rows = rows.filter(pc.equal(rows[PREFIX + "split"], name)).select(wanted).replace_schema_metadata()
    return as_dataset(rows, label_feature(saved_problem(rows), history.notes.labels))
