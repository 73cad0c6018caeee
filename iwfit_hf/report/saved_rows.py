"""The rows of a job, kept beside its history so that a report can point back to the user's file."""

import json
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch
from transformers.trainer_utils import unwrap_peft_model

from ..data.labels import MULTI_LABEL, REGRESSION, SINGLE_LABEL, label_feature, label_names
from ..data.options import normalize_name
from ..data.splits import CLUSTER
from ..data.tables import as_dataset, stack
from ..evaluation.passes import predict_with_trainer
from ..evaluation.problems import Problem, problem_for
from ..history.history import LossHistory
from ..history.storage import PRIVATE_FOLDER
from ..hub.upload import hide_private_files
from ..utils.files import atomically
from ..utils.messages import InputError, refuse_newer_format
from .sections import SECTIONS, RowDecoder
from .table import LOGITS, PREFIX, Columns, is_held_out

if TYPE_CHECKING:
    from ..trainer import InstanceWeightedTrainer

FORMAT_VERSION = 3
ROWS_FILE = "rows.parquet"
TEST_AS_GIVEN_FILE = "test_as_given.parquet"  # the scored rows before corrections, if those changed any


def run_id(history: LossHistory) -> str:
    """Return a checksum of the run's losses, which tells it from another run in the same folder."""
    return str(zlib.crc32(history.table.column("mean_loss").tobytes()))


def _model_labels(labels: pa.Array, class_ids: list[int]) -> pa.Array:
    """Renumber the classes as the model numbers them. Scores have no classes."""
    ids = pa.array(class_ids, pa.int64())
    if pa.types.is_nested(labels.type):
        return pa.ListArray.from_arrays(np.r_[0, np.cumsum(labels.value_lengths())], ids.take(labels.flatten()))
    return ids.take(labels) if class_ids else labels


def _report_columns(labels: list, class_ids: list[int], logits: np.ndarray, problem: Problem) -> Columns:
    section = SECTIONS[problem.name]
    encoded = np.array([problem.encode(label, class_ids) for label in labels])
    batches = zip(torch.tensor(problem.calibrated_logits(logits)).split(1000), torch.tensor(encoded).split(1000))
    reduced = [section.reduce_outputs(*batch).numpy() for batch in batches]
    columns = section.to_columns(reduced, [encoded], RowDecoder())
    if "prediction" in columns:
        columns["prediction"] = problem.decode_logits(logits)  # in the data's units
    return columns


def _with_ids(rows: pa.Table, id_column: str = "id") -> pa.Table:
    """Give each row its value in the user's column of ids, or else its position within its split."""
    own = next((name for name in rows.column_names if normalize_name(name) == normalize_name(id_column)), None)
    splits = rows[PREFIX + "split"].to_pandas()
    return rows.append_column(PREFIX + "id", rows[own] if own else pa.array(splits.groupby(splits).cumcount()))


def _split_table(name: str, split: datasets.Dataset, problem: Problem, logits: np.ndarray | None = None) -> pa.Table:
    """Return the split's rows, with the classes as the model numbers them, and the report's columns for the logits."""
    # A selection of rows has a chunk for each, and Arrow compiles a regular expression anew for each chunk.
    rows = split.with_format("arrow")[:].replace_schema_metadata().combine_chunks()
    model_ids = {label: number for number, label in enumerate(problem.output_names)}
    class_ids = [model_ids[label] for label in label_names(split)] if problem.has_classes else []
    columns = {} if logits is None else _report_columns(rows["label"].to_pylist(), class_ids, logits, problem)
    labels = _model_labels(rows["label"].combine_chunks(), class_ids)
    rows = rows.set_column(rows.column_names.index("label"), "label", labels)
    for column, values in {"split": pa.repeat(name, len(rows)), **columns}.items():
        if column != "label":
            rows = rows.append_column(PREFIX + column, pa.array(values))
    return rows


def _with_logits(rows: pa.Table, logits: np.ndarray, problem: Problem) -> pa.Table:
    """Add the logits as the saved model would give them, which for scores is in the data's units."""
    logits = problem.scale.centre + problem.scale.spread * logits.reshape(len(rows), -1).astype(float)
    return rows.append_column(LOGITS, pa.FixedSizeListArray.from_arrays(logits.ravel(), logits.shape[1]))


def _write(rows: pa.Table, path: Path, history: LossHistory, corrections: Sequence[str]) -> None:
    metadata = {"format_version": str(FORMAT_VERSION), "run": run_id(history), "corrections": json.dumps(corrections)}
    with atomically(path) as partial:
        pq.write_table(rows.replace_schema_metadata(metadata), partial, write_page_checksum=True)


def save_job_rows(
    trainer: "InstanceWeightedTrainer",
    splits: Mapping[str, datasets.Dataset],
    logits: Mapping[str, np.ndarray],
    corrections: Sequence[str],
    uncorrected: datasets.Dataset | None = None,
) -> pa.Table | None:
    """Save a job's rows with the final model's view of them. Call it in all processes; the main one gets the rows.

    Args:
        trainer: The job's trainer, after training and calibration.
        splits: The rows, with the training rows first and in the trainer's order.
        logits: The logits of each held-out split. With folds, the out-of-fold ones of "train" and "uncorrected".
        corrections: The files of corrections that the job was given.
        uncorrected: The scored rows before corrections, if those changed any.
    """
    problem = problem_for(unwrap_peft_model(trainer.accelerator.unwrap_model(trainer.model)).config)
    is_out_of_fold = "train" in logits
    if not is_out_of_fold:
        logits = {**logits, "train": predict_with_trainer(trainer, trainer.train_dataset)}
    if not trainer.is_world_process_zero():
        return None

    folder = Path(trainer.args.output_dir)
    hide_private_files(folder)
    parts = {name: _split_table(name, split, problem, logits[name]) for name, split in splits.items()}
    if is_out_of_fold:
        parts["train"] = _with_logits(parts["train"], logits["train"], problem)
    rows = _with_ids(stack(list(parts.values())), trainer.weighting.id_column or "id")
    _write(rows, folder / PRIVATE_FOLDER / ROWS_FILE, trainer.loss_history, corrections)
    if uncorrected is not None:
        as_given = _split_table("test", uncorrected, problem)
        if is_out_of_fold:
            as_given = _with_logits(as_given, logits["uncorrected"], problem)
        _write(as_given, folder / PRIVATE_FOLDER / TEST_AS_GIVEN_FILE, trainer.loss_history, [])
    return rows


def load_rows(folder: Path, history: LossHistory, file_name: str = ROWS_FILE) -> pa.Table | None:
    """Return the rows that were saved with this history, or None. A later run may have used the folder again."""
    path = folder / PRIVATE_FOLDER / file_name
    if not path.exists():
        return None
    try:
        rows = pq.read_table(path, page_checksum_verification=True)
        version = int(rows.schema.metadata[b"format_version"])
    except (pa.ArrowException, OSError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged ({error}). Delete it for a report without the texts.") from None
    refuse_newer_format(path, version, FORMAT_VERSION)
    if rows.schema.metadata[b"run"].decode() != run_id(history):
        return None
    return _with_ids(rows) if version < 3 else rows  # Versions 1 and 2 lack the ids, and never have folds.


def saved_corrections(rows: pa.Table) -> list[str]:
    """Return the files of corrections that the job was given."""
    return json.loads(rows.schema.metadata.get(b"corrections", "[]"))


def saved_problem(rows: pa.Table) -> str:
    label_type = rows["label"].type
    if pa.types.is_integer(label_type):
        return SINGLE_LABEL
    return MULTI_LABEL if pa.types.is_list(label_type) else REGRESSION


def saved_split(folder: Path, name: str, file_name: str = ROWS_FILE) -> datasets.Dataset | None:
    """Return that split of the job in the folder, as it was after any corrections, and with `CLUSTER` if known.

    With folds, the "test" rows are all that were scored, and their column `LOGITS` has the out-of-fold logits.
    """
    if not (folder / PRIVATE_FOLDER / file_name).exists():
        return None
    history = LossHistory.load(folder)
    rows = load_rows(folder, history, file_name)
    if rows is None:
        return None
    wanted = [column for column in rows.column_names if column == CLUSTER or not column.startswith(PREFIX)]
    if name == "test" and LOGITS in rows.column_names:
        rows = rows.filter(is_held_out(rows)).select([*wanted, LOGITS])
    else:
        rows = rows.filter(pc.equal(rows[PREFIX + "split"], name)).select(wanted)
    return as_dataset(rows.replace_schema_metadata(), label_feature(saved_problem(rows), history.notes.labels))
