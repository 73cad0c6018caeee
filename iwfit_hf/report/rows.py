"""A run's rows, with the final model's view of them. A job saves its own, so that they point to the user's file."""

import json
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch
from torch.utils.data import IterableDataset

from ..data.labels import LABEL_FORMATS, MULTI_LABEL, REGRESSION, SINGLE_LABEL, label_names
from ..data.options import normalize_name
from ..data.splits import CLUSTER
from ..data.tables import arrow_column, as_dataset, stack
from ..evaluation.passes import predict_batches, predict_with_trainer
from ..evaluation.problems import Problem, problem_for
from ..history.callback import find_rows
from ..history.columns import AnyDataset, has_column, read_groups, row_ids
from ..history.history import LossHistory
from ..history.storage import PRIVATE_FOLDER
from ..hub.upload import hide_private_files
from ..trainer import InstanceWeightedTrainer
from ..utils.files import atomically
from ..utils.messages import InputError, refuse_newer_format
from ..utils.workarounds import model_of, tokenizer_of
from ..weighting.fixed import REVIEWED
from .groups import may_hold_groups
from .sections import SECTIONS, RowDecoder, Section
from .table import LOGITS, PREFIX, Columns, is_held_out, join_history

FORMAT_VERSION = 3
ROWS_FILE = "rows.parquet"
TEST_AS_GIVEN_FILE = "test_as_given.parquet"  # the scored rows before corrections, if those changed any


def run_id(history: LossHistory) -> str:
    """Return a checksum of the run's losses, which tells it from another run in the same folder."""
    return str(zlib.crc32(history.table.column("mean_loss").tobytes()))


# A job's rows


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
    class_ids = problem.class_ids(label_names(split))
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
    trainer: InstanceWeightedTrainer,
    splits: Mapping[str, datasets.Dataset],
    logits: Mapping[str, np.ndarray],
    corrections: Sequence[str],
    uncorrected: datasets.Dataset | None = None,
) -> pa.Table | None:
    """Save a job's rows with the final model's view of them. Call it in all processes; the main one gets the rows.

    `splits` has the training rows first. `logits` are those of each held-out split, or with folds of "train" and
    "uncorrected". `uncorrected` has the scored rows as they were before the files of `corrections` changed any.
    """
    problem = problem_for(model_of(trainer).config)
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
    feature = LABEL_FORMATS[saved_problem(rows)].feature(history.notes.labels)
    return as_dataset(rows.replace_schema_metadata(), feature)


# Any other run's rows, from its trainer


def section_for_history(history: LossHistory) -> Section:
    """Return the section that can report on a loss history alone, without a pass of the final model."""
    has_classes = (history.table.column("label") >= 0).any()
    return SECTIONS[SINGLE_LABEL] if has_classes else Section()


def gather_rows(trainer: InstanceWeightedTrainer, texts: Sequence[str] | None) -> tuple[pa.Table, Section]:
    """Return the trainer's training and validation rows in one table, and the section that reports on them."""
    history = trainer.loss_history
    weighting = trainer.weighting
    # TRL filters, shuffles and packs its own data sets, so its trainer keeps the rows as they were before that.
    sft_rows = getattr(trainer, "tokenized_rows", None)
    dataset = trainer.train_dataset if sft_rows is None else sft_rows
    if dataset is None:
        raise InputError("The trainer has no train_dataset. Give it the rows that the loss history was made with.")
    is_stream = isinstance(dataset, IterableDataset)
    order = None if is_stream else find_rows(history, dataset, weighting.id_column)
    carried = _carried_columns(dataset, weighting.group_column)
    if texts is None and "text" not in carried:
        texts = _decode_texts(trainer, dataset)
    section = _section_for_trainer(trainer)
    columns = _predict_columns(trainer, dataset, section)
    if not columns:
        section = section_for_history(history)
    if not is_stream:
        columns |= _id_columns(dataset, weighting.id_column)
    train = _as_table("train", columns) if columns else None
    parts = [_add_columns(join_history(train, history, texts, order), carried)]
    if sft_rows is not None:
        return stack(parts), section

    eval_sets = (
        trainer.eval_dataset if isinstance(trainer.eval_dataset, dict) else {"validation": trainer.eval_dataset}
    )
    for name, dataset in eval_sets.items():
        columns = _predict_columns(trainer, dataset, section)
        if not columns:
            continue
        columns |= _id_columns(dataset, weighting.id_column)
        rows = _as_table("eval_train" if name == "train" else name, columns)
        rows = _add_columns(rows, _carried_columns(dataset, weighting.group_column))
        if "text" not in rows.column_names:
            rows = _add_columns(rows, {"text": _decode_texts(trainer, dataset)})
        if "label" in columns and pa.types.is_integer(rows["label"].type):
            rows = rows.filter(pc.field("label") >= 0)  # -100 is no label
        parts.append(rows)
    return stack(parts), section


def _section_for_trainer(trainer: InstanceWeightedTrainer) -> Section:
    task = trainer.loss_history.notes.task
    model = model_of(trainer)
    if task == "tokens" and "MaskedLM" in type(model).__name__:  # Another pass would mask other tokens.
        return Section()
    if task == "tokens" and getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        return SECTIONS["sequence_to_sequence"]
    if task in SECTIONS:
        return SECTIONS[task]
    return section_for_history(trainer.loss_history)


def _predict_columns(trainer: InstanceWeightedTrainer, dataset: AnyDataset | None, section: Section) -> Columns:
    """Run the final model over the rows. There are no columns if they cannot be read again, or have no labels."""
    if dataset is None or isinstance(dataset, IterableDataset) or type(section) is Section:
        return {}
    with trainer.reporting():
        output = predict_batches(trainer, dataset, section.reduce_outputs)
    if output.label_ids is None or sum(map(len, output.predictions)) != len(dataset):
        return {}
    decoder = RowDecoder(dataset, tokenizer_of(trainer), trainer.loss_history.notes.labels)
    return section.to_columns(output.predictions, output.label_ids, decoder)


def _id_columns(dataset: AnyDataset, id_column: str | None) -> Columns:
    ids = row_ids(dataset, id_column)
    return {"id": pa.array(ids), "own_id": pa.repeat(ids.name is not None, len(ids))}


def _as_table(split: str, columns: Columns) -> pa.Table:
    table = pa.table({name if name == "label" else PREFIX + name: values for name, values in columns.items()})
    return table.append_column(PREFIX + "split", pa.repeat(split, len(table)))


def _decode_texts(trainer: InstanceWeightedTrainer, dataset: AnyDataset) -> list[str] | None:
    if isinstance(dataset, IterableDataset) or not isinstance(dataset[0], Mapping):
        return None
    tokenizer = tokenizer_of(trainer)
    rows = (dataset[index] for index in range(len(dataset)))
    if "input_ids" in dataset[0] and tokenizer is not None and hasattr(tokenizer, "decode"):
        texts = (tokenizer.decode(row["input_ids"], skip_special_tokens=True) for row in rows)
        return [text if isinstance(text, str) else "\n".join(text) for text in texts]  # a list for multiple choice
    if "text" in dataset[0]:
        return [str(row["text"]) for row in rows]
    return None


def _carried_columns(dataset: AnyDataset, group_column: str | None) -> dict[str, pa.ChunkedArray]:
    """Return the columns that `load_text_dataset` and `apply_corrections` made, and any that may name groups."""
    if not isinstance(dataset, datasets.Dataset):
        if group_column and has_column(dataset, group_column):
            return {group_column: pa.array(read_groups(dataset, group_column))}
        return {}
    has_source = {"source_file", "source_row", "text"} <= set(dataset.column_names)
    wanted = ["source_file", "source_row", "text", "text_pair", "file"] if has_source else []
    names = [name for name in [*wanted, "id", REVIEWED] if name in dataset.column_names]
    columns = {name: arrow_column(dataset, name) for name in names}
    for name, feature in dataset.features.items():
        if name not in ("label", "labels", *columns) and isinstance(feature, datasets.Value | datasets.ClassLabel):
            values = arrow_column(dataset, name)
            if name == group_column or may_hold_groups(values):
                columns[name] = values
    return columns


def _add_columns(rows: pa.Table, columns: Mapping[str, Sequence | None]) -> pa.Table:
    for name, values in columns.items():
        if values is not None and name not in rows.column_names and len(values) == len(rows):
            rows = rows.append_column(name, pa.array(values))
    return rows
