"""Gathers a run's rows, from its trainer or its folder, and writes the page and the table."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from torch.utils.data import IterableDataset

from ..data.tables import stack
from ..data.writing import write_table
from ..files import write_text
from ..history.history import LossHistory
from ..history.storage import PRIVATE_FOLDER
from .page import render
from .rows import PREFIX, load_rows, predict_standing
from .table import ranked, with_history


def _decoded(trainer: Any, dataset: Any) -> list[str] | None:
    tokenizer: Any = trainer.processing_class or getattr(trainer.data_collator, "tokenizer", None)
    if isinstance(dataset, IterableDataset) or not isinstance(dataset[0], Mapping):
        return None
    if "input_ids" in dataset[0] and hasattr(tokenizer, "decode"):
        return [tokenizer.decode(dataset[row]["input_ids"], skip_special_tokens=True) for row in range(len(dataset))]
    return [str(dataset[row]["text"]) for row in range(len(dataset))] if "text" in dataset[0] else None


def _scored(trainer: Any, split: str, dataset: Any) -> pa.Table | None:
    """The rows under the final model, if they can be read again and have labels."""
    if dataset is None or isinstance(dataset, IterableDataset) or not (found := predict_standing(trainer, dataset)):
        return None
    columns, labels = found
    own = {"split": pa.repeat(split, len(labels)), "id": np.arange(len(labels)), **columns}
    return pa.table({PREFIX + name: values for name, values in own.items()} | {"label": labels})


def _trainers_rows(trainer: Any, texts: Sequence[str] | None, single_label: bool) -> pa.Table:
    texts = _decoded(trainer, trainer.train_dataset) if texts is None else texts
    if not single_label:
        return with_history(None, trainer.loss_history, texts)
    # Only the training loader keeps those two columns from the model when none are removed.
    config = trainer.weighting
    readable = trainer.args.remove_unused_columns or not (config.id_column or config.weight_column)
    parts = [
        with_history(
            _scored(trainer, "train", trainer.train_dataset if readable else None), trainer.loss_history, texts
        )
    ]
    sets = trainer.eval_dataset if isinstance(trainer.eval_dataset, dict) else {"validation": trainer.eval_dataset}
    for name, dataset in sets.items():
        if rows := _scored(trainer, f"eval_{name}" if name == "train" else name, dataset):
            if decoded := _decoded(trainer, dataset):
                rows = rows.append_column("text", pa.array(decoded))
            parts.append(rows.filter(rows["label"].to_numpy() >= 0))
    return stack(parts)


def write_report(trainer_or_folder: Any, texts: Sequence[str] | None = None, *, table_format: str = "csv") -> Path:
    """Write `_iwfit/report.html` and a table of all rows beside it, and return the page's path.

    Args:
        trainer_or_folder: An `InstanceWeightedTrainer` after `train()`, or its `output_dir`. With several processes,
            call this with the trainer in all of them.
        texts: One text for each training row. By default those that `iwfit train` saved, or the decoded `input_ids`.
        table_format: `"csv"` or `"parquet"`.
    """
    if table_format not in ("csv", "parquet"):
        raise ValueError(f'table_format={table_format!r} is unknown. Choose "csv" or "parquet".')
    trainer: Any = None if isinstance(trainer_or_folder, str | os.PathLike) else trainer_or_folder
    if trainer is not None and not hasattr(trainer, "loss_history"):
        raise TypeError(f"A {type(trainer).__name__} keeps no loss history. Train with InstanceWeightedTrainer.")
    folder = Path(trainer_or_folder if trainer is None else trainer.args.output_dir)
    folder = folder.parent if folder.name == PRIVATE_FOLDER else folder
    history = LossHistory.load(folder) if trainer is None else trainer.loss_history
    if not history.table.column("visits").any():
        raise ValueError("The loss history is empty. Call train() first; on a stream, with an id_column.")
    single_label = bool((history.table.column("label") >= 0).any())
    saved = load_rows(folder, history)
    if trainer is not None and saved is None:
        rows = _trainers_rows(trainer, texts, single_label)
    else:
        rows = with_history(saved, history, texts)
    page = folder / PRIVATE_FOLDER / "report.html"
    if trainer is None or trainer.args.should_save:
        table, name = ranked(rows, history.notes.get("labels", [])), f"report.{table_format}"
        page.parent.mkdir(parents=True, exist_ok=True)
        write_table(table, page.with_name(name))
        write_text(page, render(table, history, folder.resolve().name, name, single_label))
    return page
