"""Renders the report's HTML page. It shows a fixed number of rows, however long the table is."""

import io
from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING

import jinja2
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ..history.columns import group_names
from ..history.history import BLUE, ORANGE, LossHistory
from .corrections import IDENTITY_COLUMNS, SHOWN_CHARACTERS
from .rows import run_id
from .table import is_held_out

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from .writing import Report

MAX_ROWS = 1000
MAX_CLASSES = 50
MAX_MATRIX_CLASSES = 15
GREY = "#7b8494"
GREEN = "#1d8560"
_CHART_STYLE: dict = {
    "svg.fonttype": "none",  # Text stays text.
    "svg.hashsalt": "iwfit",  # The same run gives the same page.
    "text.parse_math": False,
    "legend.fontsize": "small",
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_SHOWN_COLUMNS = (*IDENTITY_COLUMNS, "label", "suggestion", "marked_text", "prompt", "reviewed")


def _plot_log(title: str, log_history: list[dict], lines: dict[str, tuple[str, str]], ax: "Axes") -> None:
    """Draw a line for each of the log's keys in `lines`, which gives its name and colour."""
    for key, (name, colour) in lines.items():
        points = [(entry.get("epoch", 0), entry[key]) for entry in log_history if isinstance(entry.get(key), Real)]
        if points:
            ax.plot(*zip(*points), color=colour, marker="." if len(points) < 30 else "", label=name)
    ax.set(title=title, xlabel="epoch")
    ax.locator_params("x", integer=True)
    if ax.lines:
        ax.legend()


def _svg(plot: Callable[["Axes"], object]) -> str | None:
    """Return the chart as an element of the page, or None if there is nothing to draw."""
    import matplotlib  # here, since it takes long to import and training does not need it
    from matplotlib.figure import Figure

    with matplotlib.rc_context(_CHART_STYLE), io.StringIO() as file:
        figure = Figure(figsize=(3.6, 2.8), layout="constrained")
        ax = figure.subplots()
        plot(ax)
        if not ax.has_data():
            return None
        figure.savefig(file, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
        return "<svg" + file.getvalue().partition("<svg")[2]


def _charts(history: LossHistory) -> dict[str, str]:
    log = history.notes.log_history
    losses = {
        "loss": ("training, weighted", GREY),
        "plain_loss": ("training, plain", BLUE),
        "eval_loss": ("validation", ORANGE),
    }
    eval_keys = dict.fromkeys(key for entry in log for key in entry if key.startswith("eval_"))
    metrics = [key for key in eval_keys if not key.endswith(("loss", "time", "second"))]
    scores = {key: (key.removeprefix("eval_"), colour) for key, colour in zip(metrics, (ORANGE, BLUE, GREEN, GREY))}
    charts = {
        "loss": _svg(partial(_plot_log, "Loss", log, losses)),
        "scores": _svg(partial(_plot_log, "Validation scores", log, scores)),
        "weights": _svg(history.plot_weights),
        "map": _svg(history.plot_data_map),
    }
    return {name: chart for name, chart in charts.items() if chart}


def _format_cell(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, list):
        return ", ".join(map(_format_cell, value))
    text = f"{value:.6g}" if isinstance(value, float) else str(value)
    return text[:SHOWN_CHARACTERS] + "…" if len(text) > SHOWN_CHARACTERS else text


def _format_rows(table: pa.Table, indices: pd.Index) -> list[dict]:
    """Return those rows of the table, with their cells as the page shows them."""
    names = table.column_names[: table.column_names.index("visits")]  # The user's columns come after.
    table = table.select([*names, "file"] if "file" in table.column_names else names)
    rows = [table.slice(index, 1).to_pylist()[0] for index in indices]  # `take` would first join a million texts
    for row, index in zip(rows, indices):
        row.setdefault("suggestion", row.get("prediction"))
        row |= {name: _format_cell(row.get(name)) for name in _SHOWN_COLUMNS}
        row["table_place"] = index
        row["caption"] = f"{row['source_file']}, row {row['source_row']}" if row["source_row"] else f"id {row['id']}"
        if row["file"] and row["source_row"] == "1":  # one text a file
            row["caption"] = row["file"]
    return rows


def _storage_key(table: pa.Table, history: LossHistory) -> str:
    """Return the name under which the browser keeps decisions. Runs on different rows can have equal losses."""
    names = [name for name in (*IDENTITY_COLUMNS, "label") if name in table.column_names]
    cells = table.select([name for name in names if not pa.types.is_nested(table[name].type)]).to_pandas()
    return f"{run_id(history)}-{pd.util.hash_pandas_object(cells, index=False).to_numpy().sum()}"


def _suspects(report: "Report", frame: pd.DataFrame) -> list[dict]:
    """Return the top rows. Splits' scores are on different scales, so they merge by rank, the marked rows first."""
    depth = (frame.error_rank - 0.5) / frame.groupby("split").error_rank.transform("max")
    if report.worth_a_look:
        depth -= frame.error_rank <= frame.split.map(report.worth_a_look).astype(int)
    indices = depth.nsmallest(MAX_ROWS).index
    suspects = _format_rows(report.table, indices)
    if report.group_column:
        groups = group_names(report.rows[report.group_column].take(indices.to_numpy()).to_pylist())
        return [row | {"group": str(group)} for row, group in zip(suspects, groups)]
    return suspects


def _review(report: "Report", suspects: list[dict]) -> dict[str, object]:
    """Return what review.js reads."""
    table = report.table
    kind = report.section.label_kind
    if kind and pa.types.is_nested(table["label"].type):  # several scores a row
        kind = None
    return {
        "key": _storage_key(table, report.history),
        "run": run_id(report.history),
        "labelKind": kind,
        "labels": report.history.notes.labels if kind in ("class", "classes") else [],
        "range": list(map(_format_cell, pc.min_max(table["label"]).as_py().values())) if kind == "score" else None,
        "columns": [name for name in _SHOWN_COLUMNS if name in table.column_names],
        "rows": [{name: row.get(name) for name in (*_SHOWN_COLUMNS, "group", "table_place")} for row in suspects],
    }


def _class_tables(frame: pd.DataFrame, train: pd.DataFrame, label_names: list[str]) -> dict[str, object]:
    """Return the template's values for the table of classes and that of confusions."""
    held_out = frame[frame.held_out]
    trained = set(train.label)
    classes = [name for name in dict.fromkeys([*label_names, *sorted(trained)]) if name in trained]
    summary = train.groupby("label").agg(
        rows=("label", "size"),
        loss=("mean_loss", "mean"),
        weight=("last_weight", "mean"),
        disputed=("disputed", "mean"),
    )
    summary["recall"] = 1 - held_out.groupby("label").disputed.mean()
    worst_first = summary.loc[classes].sort_values(["recall", "disputed"], ascending=[True, False])

    judged = held_out if len(held_out) else train
    counts = judged.groupby(["label", "preferred_label"]).size()
    columns = list(dict.fromkeys([*classes, *judged.preferred_label.unique()]))[: 2 * MAX_MATRIX_CLASSES]
    matrix = []
    if len(classes) <= MAX_MATRIX_CLASSES:
        matrix = [(name, [int(counts.get((name, other), 0)) for other in columns]) for name in classes]
    confused = judged[judged.disputed].groupby(["label", "preferred_label"]).size().nlargest(15)
    return {
        "classes": worst_first[:MAX_CLASSES].reset_index().to_dict("records"),
        "class_count": train.label.nunique(),
        "has_held_out": bool(len(held_out)),
        "matrix_columns": columns,
        "numbered_columns": sum(max(len(name), 4) for name in columns) > 40,  # Their names would not fit.
        "matrix": matrix,
        "confused": list(confused.items()),
    }


def render(report: "Report", table_name: str) -> str:
    """Return the page's HTML. It links to the table's file."""
    table = report.table
    notes = report.history.notes
    has_classes = report.section.label_kind == "class"
    frame = table.select(["split", "mean_loss", "last_weight", "error_rank"]).to_pandas()
    frame["held_out"] = is_held_out(report.rows)
    if has_classes:
        frame[["label", "preferred_label"]] = table.select(["label", "preferred_label"]).to_pandas()
        frame["disputed"] = frame.label != frame.preferred_label
    frame = frame.dropna(subset=["error_rank"])
    train = frame[frame.split == "train"]
    suspects = _suspects(report, frame)
    content = {
        "report": report,
        "title": report.folder.resolve().name,
        "table_name": table_name,
        "notes": notes,
        "sizes": frame.groupby("split", sort=False).size().to_dict(),
        "out_of_fold": train.held_out.any(),
        "charts": _charts(report.history),
        "heaviest": _format_rows(table, train.last_weight.dropna().nlargest(8).index),
        "lightest": _format_rows(table, train.last_weight.dropna().nsmallest(8).index),
        "has_classes": has_classes,
        "weak_groups": report.weak_groups[:MAX_CLASSES],
        "suspects": suspects,
        "review": _review(report, suspects),
        **(_class_tables(frame, train, notes.labels) if has_classes else {}),
    }
    loader = jinja2.PackageLoader("iwfit_hf", "report")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return environment.get_template("page.html").render(content)
