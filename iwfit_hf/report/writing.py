"""Gathers a run's rows, from its trainer or its folder, and writes the page and the table."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from torch.utils.data import IterableDataset

from ..data.problems import SINGLE
from ..data.tables import stack
from ..data.writing import write_table
from ..files import write_text
from ..history.history import LossHistory
from ..history.storage import PRIVATE_FOLDER
from .keeping import free_path
from .page import estimates, render
from .rows import corrections_of, load_rows, saved_problem
from .sections import SECTIONS, Section
from .sections.base import PREFIX
from .standing import predict_standing
from .table import ranked, with_history


@dataclass(frozen=True)
class Written:
    page: Path
    table: Path
    wrong: dict[str, int]  # how many labels of each split are evidently wrong


def _decoded(trainer: Any, dataset: Any) -> list[str] | None:
    tokenizer: Any = trainer.processing_class or getattr(trainer.data_collator, "tokenizer", None)
    if isinstance(dataset, IterableDataset) or not isinstance(dataset[0], Mapping):
        return None
    if "input_ids" in dataset[0] and hasattr(tokenizer, "decode"):
        texts = (tokenizer.decode(dataset[row]["input_ids"], skip_special_tokens=True) for row in range(len(dataset)))
        return [text if isinstance(text, str) else "\n".join(text) for text in texts]  # a list for multiple choice
    return [str(dataset[row]["text"]) for row in range(len(dataset))] if "text" in dataset[0] else None


def _scored(trainer: Any, split: str, dataset: Any, section: Section) -> pa.Table | None:
    """The rows under the final model, if they can be read again and have labels."""
    if dataset is None or isinstance(dataset, IterableDataset) or type(section) is Section:
        return None
    if not (columns := predict_standing(trainer, dataset, section)):
        return None
    own = {"split": pa.repeat(split, len(dataset)), "id": np.arange(len(dataset)), **columns}
    return pa.table({name if name == "label" else PREFIX + name: values for name, values in own.items()})


def _trainers_rows(trainer: Any, texts: Sequence[str] | None, section: Section) -> tuple[pa.Table, Section]:
    texts = _decoded(trainer, trainer.train_dataset) if texts is None else texts
    # Only the training loader keeps those two columns from the model when none are removed.
    config = trainer.weighting
    readable = trainer.args.remove_unused_columns or not (config.id_column or config.weight_column)
    train = _scored(trainer, "train", trainer.train_dataset if readable else None, section)
    section = _of_history(trainer.loss_history) if train is None else section
    parts = [with_history(train, trainer.loss_history, texts)]
    sets = trainer.eval_dataset if isinstance(trainer.eval_dataset, dict) else {"validation": trainer.eval_dataset}
    for name, dataset in sets.items():
        if rows := _scored(trainer, f"eval_{name}" if name == "train" else name, dataset, section):
            if decoded := _decoded(trainer, dataset):
                rows = rows.append_column("text", pa.array(decoded))
            parts.append(rows.filter(rows["label"].to_numpy() >= 0) if section is SECTIONS[SINGLE] else rows)
    return stack(parts), section


def _of_history(history: LossHistory) -> Section:
    """The section that needs nothing else."""
    return SECTIONS[SINGLE] if (history.table.column("label") >= 0).any() else Section()


def write_report(trainer_or_folder: Any, texts: Sequence[str] | None = None, *, table_format: str = "csv") -> Path:
    """Write `_iwfit/report.html` and a table of all rows beside it, and return the page's path.

    Args:
        trainer_or_folder: An `InstanceWeightedTrainer` after `train()`, or its `output_dir`. With several processes,
            call this with the trainer in all of them.
        texts: One text for each training row. By default those that `iwfit train` saved, or the decoded `input_ids`.
        table_format: `"csv"` or `"parquet"`.
    """
    return write(trainer_or_folder, texts, table_format).page


def write(trainer_or_folder: Any, texts: Sequence[str] | None, table_format: str) -> Written:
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
    if (saved := load_rows(folder, history)) is not None:
        rows, section = with_history(saved, history, texts), SECTIONS[saved_problem(saved)]
    elif trainer is not None:
        rows, section = _trainers_rows(
            trainer, texts, SECTIONS.get(history.notes.get("task", ""), _of_history(history))
        )
    else:
        rows, section = with_history(None, history, texts), _of_history(history)
    page = folder / PRIVATE_FOLDER / "report.html"
    if trainer is not None and not trainer.args.should_save:
        return Written(page, page, {})
    table, path = (
        ranked(rows, history.notes.get("labels", []), section),
        free_path(page.with_suffix(f".{table_format}")),
    )
    page.parent.mkdir(parents=True, exist_ok=True)
    write_table(table, path)
    write_text(page, render(table, history, section, folder.resolve().name, path.name, corrections_of(saved)))
    return Written(page, path, estimates(table))
