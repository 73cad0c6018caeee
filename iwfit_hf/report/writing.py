"""Writes the page and the table, from a run's trainer or its folder."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..data.writing import write_table
from ..files import write_text
from ..history.history import LossHistory
from ..history.storage import PRIVATE_FOLDER
from .gathering import of_history, trainers_rows
from .keeping import free_path
from .page import estimates, render
from .rows import corrections_of, load_rows, saved_problem
from .sections import SECTIONS
from .table import ranked, with_history


@dataclass(frozen=True)
class Written:
    page: Path
    table: Path
    wrong: dict[str, int]  # how many labels of each split are evidently wrong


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
        rows, section = trainers_rows(trainer, texts)
    else:
        rows, section = with_history(None, history, texts), of_history(history)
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
