"""Gathers a run's rows from its trainer: their ids and texts, their loss history, and the final model's view."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import datasets
import pyarrow as pa
import pyarrow.compute as pc
from torch.utils.data import IterableDataset
from transformers import Trainer
from transformers.trainer_utils import unwrap_peft_model

from ..data.labels import SINGLE_LABEL
from ..data.tables import stack
from ..history.callback import find_rows
from ..history.columns import AnyDataset, has_column, row_ids
from ..history.history import LossHistory
from ..utils.messages import InputError
from ..utils.workarounds import tokenizer_of
from ..weighting.fixed import REVIEWED
from ..weighting.groups import read_groups
from .groups import may_hold_groups
from .sections import SECTIONS, RowDecoder, Section
from .table import PREFIX, Columns, join_history

if TYPE_CHECKING:
    from ..trainer import InstanceWeightedTrainer


def section_for_history(history: LossHistory) -> Section:
    """Return the section that can report on a loss history alone, without a pass of the final model."""
    has_classes = (history.table.column("label") >= 0).any()
    return SECTIONS[SINGLE_LABEL] if has_classes else Section()


def gather_rows(trainer: "InstanceWeightedTrainer", texts: Sequence[str] | None) -> tuple[pa.Table, Section]:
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


def _section_for_trainer(trainer: "InstanceWeightedTrainer") -> Section:
    task = trainer.loss_history.notes.task
    model = unwrap_peft_model(trainer.accelerator.unwrap_model(trainer.model))
    if task == "tokens" and "MaskedLM" in type(model).__name__:  # Another pass would mask other tokens.
        return Section()
    if task == "tokens" and getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        return SECTIONS["sequence_to_sequence"]
    if task in SECTIONS:
        return SECTIONS[task]
    return section_for_history(trainer.loss_history)


def _predict_columns(trainer: "InstanceWeightedTrainer", dataset: AnyDataset | None, section: Section) -> Columns:
    """Run the final model over the rows. There are no columns if they cannot be read again, or have no labels."""
    if dataset is None or isinstance(dataset, IterableDataset) or type(section) is Section:
        return {}
    output = trainer.predict_for_report(dataset, section.reduce_outputs)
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


def _decode_texts(trainer: Trainer, dataset: AnyDataset) -> list[str] | None:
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
    columns = {name: dataset.with_format("arrow", columns=[name])[:][name] for name in names}
    for name, feature in dataset.features.items():
        if name not in ("label", "labels", *columns) and isinstance(feature, datasets.Value | datasets.ClassLabel):
            values = dataset.with_format("arrow", columns=[name])[:][name]
            if name == group_column or may_hold_groups(values):
                columns[name] = values
    return columns


def _add_columns(rows: pa.Table, columns: Mapping[str, Sequence | None]) -> pa.Table:
    for name, values in columns.items():
        if values is not None and name not in rows.column_names and len(values) == len(rows):
            rows = rows.append_column(name, pa.array(values))
    return rows
