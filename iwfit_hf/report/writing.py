"""Makes the report's table and page, from a run's trainer or its folder."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ..data.options import unique_name
from ..data.tables import write_table
from ..history.history import LossHistory
from ..history.storage import PRIVATE_FOLDER
from ..hub.upload import hide_private_files
from ..trainer import InstanceWeightedTrainer
from ..utils.files import read_versioned, versioned_json, write_text
from ..utils.messages import InputError, listing, say, warn
from ..weighting.fixed import REVIEWED
from .corrections import LABEL_COPY
from .groups import WeakGroup, describe_weak_groups
from .page import render
from .rows import gather_rows, load_rows, saved_corrections, saved_problem, section_for_history
from .sections import SECTIONS, Section
from .table import MEASURES, PREFIX, Columns, is_training, join_history

FORMAT_VERSION = 1  # of `report.json`, which has the checksum of each table as we wrote it


def write_report(
    trainer_or_folder: InstanceWeightedTrainer | str | os.PathLike,
    texts: Sequence[str] | None = None,
    *,
    table_format: str = "csv",
) -> Path:
    """Write `_iwfit/report.html` and a table of all rows beside it, and return the page's path.

    Args:
        trainer_or_folder: An `InstanceWeightedTrainer` that has a `loss_history`, or its `output_dir`. With several
            processes, call this with the trainer in all of them.
        texts: One text for each training row. By default those that `iwfit train` saved or that `load_text_dataset`
            read, or else the decoded `input_ids`.
        table_format: `"csv"` or `"parquet"`.

    Example:
        ```python
        trainer.train()
        print(write_report(trainer))  # open this page in a browser
        ```
    """
    if table_format not in ("csv", "parquet"):
        raise InputError(f'table_format={table_format!r} is unknown. Choose "csv" or "parquet".')
    report = _gather(trainer_or_folder, texts)
    if isinstance(trainer_or_folder, str | os.PathLike) or trainer_or_folder.args.should_save:
        report.write(table_format)
    return report.page


def report_table(
    trainer_or_folder: InstanceWeightedTrainer | str | os.PathLike, texts: Sequence[str] | None = None
) -> pd.DataFrame:
    """Return the report's table without writing a file.

    Fill in its column `correction`, or edit its `label`, and give it to `apply_corrections`.

    Args:
        trainer_or_folder: An `InstanceWeightedTrainer` that has a `loss_history`, or its `output_dir`.
        texts: One text for each training row, as for `write_report`.

    Example:
        ```python
        table = report_table(trainer)
        print(table.sort_values("error_rank")[["text", "label", "suggestion"]].head(20))
        ```
    """
    # As objects, the corrections can be names, ids or scores.
    return _gather(trainer_or_folder, texts).table.to_pandas().astype({"correction": object})


def report_on_folder(folder: str, table_format: str) -> None:
    """Write the report and sum it up on the console, for `iwfit report`."""
    report = _gather(folder, None)
    say(f"Wrote {report.page} and {report.write(table_format)}")
    if report.worth_a_look:
        say(f"Rows worth a look: {listing(f'{rows:,} {split}' for split, rows in report.worth_a_look.items())}")
    for line in describe_weak_groups(report.unbalanced_groups):
        say(line)
    say("Correct rows on the page or in the table, and train again with --corrections FILE.")


def review_job(rows: pa.Table, history: LossHistory) -> tuple[dict[str, float], list[str]]:
    """Return a job's `suspect_label_share`, if its rows can be marked, and the lines about its weak groups."""
    report = Report(Path(), history, join_history(rows, history, None), SECTIONS[saved_problem(rows)])
    marked = report.worth_a_look
    results = {"suspect_label_share": marked["train"] / is_training(report.rows).sum()} if marked else {}
    return results, describe_weak_groups(report.unbalanced_groups)


def _gather(source: InstanceWeightedTrainer | str | os.PathLike, texts: Sequence[str] | None) -> "Report":
    if isinstance(source, str | os.PathLike):
        folder = Path(source).parent if Path(source).name == PRIVATE_FOLDER else Path(source)
        history = LossHistory.load(folder)
    elif hasattr(source, "loss_history"):
        folder = Path(source.args.output_dir)
        history = source.loss_history
    else:
        raise InputError(f"A {type(source).__name__} keeps no loss history. Train with InstanceWeightedTrainer.")
    if not history.table.column("visits").any():
        raise InputError(
            "The loss history is empty. Call train() first; on a stream, with an id_column. For a model that was "
            "trained earlier, set trainer.loss_history = LossHistory.load(its output_dir)."
        )
    saved = load_rows(folder, history)
    if saved is not None:
        rows = join_history(saved, history, texts)
        return Report(folder, history, rows, SECTIONS[saved_problem(saved)], saved_corrections(saved))
    if isinstance(source, str | os.PathLike):
        return Report(folder, history, join_history(None, history, texts), section_for_history(history))
    rows, section = gather_rows(source, texts)
    return Report(folder, history, rows, section)


@dataclass
class Report:
    """The report on a run's rows."""

    folder: Path
    history: LossHistory
    rows: pa.Table
    section: Section
    corrections: list[str] | None = None  # the files that a job was given. None for any other run

    @property
    def page(self) -> Path:
        return self.folder / PRIVATE_FOLDER / "report.html"

    @cached_property
    def weak_groups(self) -> list[WeakGroup]:
        return self.section.weak_groups(self.rows, self.history.notes.labels)

    @property
    def unbalanced_groups(self) -> list[WeakGroup]:
        return [group for group in self.weak_groups if group.column != self.history.notes.group_column]

    @property
    def group_column(self) -> str | None:
        """The column within whose groups the rows are judged: the run's own, or else that of the weakest group."""
        if self.history.notes.group_column in self.rows.column_names:
            return self.history.notes.group_column
        return self.weak_groups[0].column if self.weak_groups else None

    @cached_property
    def _label_columns(self) -> Columns:
        return self.section.label_columns(self.rows, self.history.notes.labels, self.group_column)

    @cached_property
    def worth_a_look(self) -> dict[str, int]:
        """The number of marked rows in each split. It is empty if the task has no such mark."""
        if not self.section.marks_rows:
            return {}
        marks = pd.Series(self._label_columns["likely_wrong"])
        return marks.groupby(self.rows[PREFIX + "split"].to_numpy(), sort=False).sum().to_dict()

    @cached_property
    def table(self) -> pa.Table:
        """The table that users get: the report's columns, and then the other columns of their data."""
        rows = self.rows
        present = rows.column_names
        scores = np.asarray(self._label_columns["error_score"])
        by_split = pd.Series(scores).groupby(rows[PREFIX + "split"].to_numpy())
        ranks = by_split.rank(method="first", ascending=False).fillna(0).to_numpy(np.int64)

        columns = {"split": rows[PREFIX + "split"]}
        columns |= {name: rows[name] for name in ("source_file", "source_row") if name in present}
        columns["id"] = rows[PREFIX + "id"]
        if "source_row" not in present and PREFIX + "own_id" in present and pc.any(rows[PREFIX + "own_id"]).as_py():
            columns["own_id"] = rows[PREFIX + "own_id"]  # by which corrections tell an id from a position
        columns |= {name: rows[name] for name in ("text", "text_pair") if name in present}
        columns |= {name: values for name, values in self._label_columns.items() if name != "error_score"}
        columns["correction"] = pa.nulls(len(rows), pa.string())
        if REVIEWED in present:
            columns["reviewed"] = rows[REVIEWED]
        columns["error_rank"] = pa.array(ranks, mask=ranks == 0)
        columns["error_score"] = pa.array(scores, mask=ranks == 0)
        if "label" in columns:
            columns[LABEL_COPY] = columns["label"]
        columns |= {name: rows[PREFIX + name] for name in MEASURES if PREFIX + name in present}
        shown = ["source_file", "source_row", "text", "text_pair", "label"]
        if "id" in present and rows["id"].to_pylist() == columns["id"].to_pylist():
            shown.append("id")
        for name in present:
            if not name.startswith(PREFIX) and name not in shown:
                columns[unique_name(name, [*columns, "reviewed", "own_id"])] = rows[name]
        return pa.table(columns)

    def write(self, table_format: str) -> Path:
        """Write the page and the table, and return the table's path."""
        hide_private_files(self.folder)
        path = _write_keeping_edits(self.table, self.page.with_suffix(f".{table_format}"))
        write_text(self.page, render(self, path.name))
        return path


def _write_keeping_edits(table: pa.Table, default_path: Path) -> Path:
    """Write to the first of `default_path`, `report-2.csv` and so on that is absent or still as we wrote it."""
    record = default_path.with_suffix(".json")
    checksums = read_versioned(record, FORMAT_VERSION)["sha256"] if record.exists() else {}
    path = default_path
    for number in count(2):
        if not path.exists() or _checksum(path) == checksums.get(path.name):
            break
        path = default_path.with_stem(f"{default_path.stem}-{number}")
    if path != default_path:
        warn(f"{default_path} may hold corrections or other edits, so it is kept. The new table is {path.name}.")
    write_table(table, path)
    write_text(record, versioned_json({"sha256": checksums | {path.name: _checksum(path)}}, FORMAT_VERSION))
    return path


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
