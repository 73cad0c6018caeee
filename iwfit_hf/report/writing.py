"""Makes the report's table and page, from a run's trainer or its folder."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd
import pyarrow as pa

from ..data.problems import SINGLE_LABEL
from ..history.history import LossHistory
from ..history.storage import PRIVATE_FOLDER
from ..utils.files import write_text
from ..utils.messages import InputError
from .gathering import gather_rows, section_for_history
from .groups import WeakGroup, find_weak_groups, ranking_strata
from .page import count_worth_a_look, render
from .saved_rows import load_rows, saved_corrections, saved_problem
from .sections import SECTIONS, Section
from .sections.base import PREFIX
from .table import join_history, ranked_table
from .table_file import write_keeping_edits

if TYPE_CHECKING:
    from ..trainer import InstanceWeightedTrainer


@dataclass(frozen=True)
class WrittenReport:
    page: Path
    table: Path
    worth_a_look: dict[str, int]  # how many rows of each split stand out
    weak_groups: list[WeakGroup]  # apart from those that the run has balanced


@dataclass(frozen=True)
class _RunRows:
    folder: Path
    history: LossHistory
    rows: pa.Table
    section: Section
    corrections: list[str] | None  # the files that an `iwfit` job was given; None for any other run

    @cached_property
    def weak_groups(self) -> list[WeakGroup]:
        if self.section is not SECTIONS[SINGLE_LABEL]:
            return []
        return find_weak_groups(self.rows, self.history.notes.labels)

    @property
    def unbalanced_groups(self) -> list[WeakGroup]:
        return [group for group in self.weak_groups if group.column != self.history.notes.group_column]

    @property
    def group_column(self) -> str | None:
        """The column within whose groups the rows are judged: the run's own, or else that of the weakest group."""
        if self.history.notes.group_column in self.rows.column_names:
            return self.history.notes.group_column
        return self.weak_groups[0].column if self.weak_groups else None

    def table(self) -> pa.Table:
        rows = self.rows
        if self.group_column and self.section is SECTIONS[SINGLE_LABEL]:
            rows = rows.append_column(PREFIX + "stratum", pa.array(ranking_strata(rows, self.group_column)))
        return ranked_table(rows, self.history.notes.labels, self.section)


def write_report(
    trainer_or_folder: "InstanceWeightedTrainer | str | os.PathLike",
    texts: Sequence[str] | None = None,
    *,
    table_format: str = "csv",
) -> Path:
    """Write `_iwfit/report.html` and a table of all rows beside it, and return the page's path.

    Args:
        trainer_or_folder: An `InstanceWeightedTrainer` after `train()`, or its `output_dir`. With several processes,
            call this with the trainer in all of them.
        texts: One text for each training row. By default those that `iwfit train` saved or that `load_text_dataset`
            read, or else the decoded `input_ids`.
        table_format: `"csv"` or `"parquet"`.

    Example:
        ```python
        trainer.train()
        print(write_report(trainer))  # open this page in a browser
        ```
    """
    return write(trainer_or_folder, texts, table_format).page


def report_table(
    trainer_or_folder: "InstanceWeightedTrainer | str | os.PathLike", texts: Sequence[str] | None = None
) -> pd.DataFrame:
    """Return the report's table without writing a file.

    Fill in its column `correction`, or edit its `label`, and give it to `apply_corrections`.

    Args:
        trainer_or_folder: An `InstanceWeightedTrainer` after `train()`, or its `output_dir`.
        texts: One text for each training row, as for `write_report`.

    Example:
        ```python
        table = report_table(trainer)
        print(table.sort_values("error_rank")[["text", "label", "suggestion"]].head(20))
        ```
    """
    # As objects, the corrections can be names, ids or scores.
    return _gather(trainer_or_folder, texts).table().to_pandas().astype({"correction": object})


def write(
    trainer_or_folder: "InstanceWeightedTrainer | str | os.PathLike", texts: Sequence[str] | None, table_format: str
) -> WrittenReport:
    """Do the work of `write_report`, and return what a command prints about it."""
    if table_format not in ("csv", "parquet"):
        raise InputError(f'table_format={table_format!r} is unknown. Choose "csv" or "parquet".')
    run = _gather(trainer_or_folder, texts)
    page = run.folder / PRIVATE_FOLDER / "report.html"
    if not isinstance(trainer_or_folder, str | os.PathLike) and not trainer_or_folder.args.should_save:
        return WrittenReport(page, page, {}, [])
    table = run.table()
    path = write_keeping_edits(table, page.with_suffix(f".{table_format}"))
    title = run.folder.resolve().name
    write_text(page, render(table, run.history, run.section, title, path.name, run.corrections, run.weak_groups))
    return WrittenReport(page, path, count_worth_a_look(table), run.unbalanced_groups)


def review_job(folder: Path, history: LossHistory) -> tuple[float, list[WeakGroup]]:
    """Return the share of a single-label job's training rows that are worth a look, and its unbalanced weak groups."""
    rows = join_history(load_rows(folder, history), history, None)
    run = _RunRows(folder, history, rows, SECTIONS[SINGLE_LABEL], None)
    return count_worth_a_look(run.table())["train"] / len(history), run.unbalanced_groups


def _gather(source: "InstanceWeightedTrainer | str | os.PathLike", texts: Sequence[str] | None) -> _RunRows:
    if isinstance(source, str | os.PathLike):
        folder = Path(source).parent if Path(source).name == PRIVATE_FOLDER else Path(source)
        history = LossHistory.load(folder)
    elif hasattr(source, "loss_history"):
        folder = Path(source.args.output_dir)
        history = source.loss_history
    else:
        raise InputError(f"A {type(source).__name__} keeps no loss history. Train with InstanceWeightedTrainer.")
    if not history.table.column("visits").any():
        raise InputError("The loss history is empty. Call train() first; on a stream, with an id_column.")
    saved = load_rows(folder, history)
    if saved is not None:
        rows = join_history(saved, history, texts)
        return _RunRows(folder, history, rows, SECTIONS[saved_problem(saved)], saved_corrections(saved))
    if isinstance(source, str | os.PathLike):
        return _RunRows(folder, history, join_history(None, history, texts), section_for_history(history), None)
    rows, section = gather_rows(source, texts)
    return _RunRows(folder, history, rows, section, None)
