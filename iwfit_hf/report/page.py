"""Renders the report's HTML page. It shows a fixed number of rows, however long the table is."""

import jinja2
import numpy as np
import pandas as pd
import pyarrow as pa

from ..data.problems import MULTI_LABEL, PROBLEM_DESCRIPTIONS, SINGLE_LABEL
from ..history.history import LossHistory
from .charts import MAX_POINTS, Chart, Series, lay_out_chart
from .correction_files import IDENTITY_COLUMNS, SHOWN_CHARACTERS
from .groups import WeakGroup
from .saved_rows import run_id
from .sections import SECTIONS, Section

MAX_ROWS = 1000
MAX_CLASSES = 50
MAX_MATRIX_CLASSES = 15
BLUE = "#2563b8"
ORANGE = "#d9650d"
GREY = "#7b8494"
GREEN = "#1d8560"
_SHOWN_COLUMNS = (*IDENTITY_COLUMNS, "label", "suggestion", "marked_text", "prompt", "reviewed")


def _log_series(log_history: list[dict], key: str, name: str, colour: str) -> Series:
    entries = [entry for entry in log_history if isinstance(entry.get(key), int | float)]
    return Series(name, [entry.get("epoch", 0) for entry in entries], [entry[key] for entry in entries], colour)


def _weight_series(history: LossHistory) -> list[Series]:
    quantiles = history.weight_quantiles()
    epochs = list(quantiles)
    lowest, low, median, high, highest = np.reshape(list(quantiles.values()), (-1, 5)).T
    return [
        Series("middle 90%", epochs + epochs[::-1], [*lowest, *highest[::-1]], "#cddcf3", "band"),
        Series("middle half", epochs + epochs[::-1], [*low, *high[::-1]], "#8fb1e3", "band"),
        Series("median", epochs, median, BLUE),
    ]


def _data_map_series(rows: pd.DataFrame) -> list[Series]:
    kinds = [("row", rows, BLUE)]
    if "disputed" in rows:
        kinds = [("label preferred", rows[~rows.disputed], BLUE), ("another preferred", rows[rows.disputed], ORANGE)]
    return [Series(name, part.loss_std, part.mean_loss, colour, "dots") for name, part, colour in kinds]


def _charts(train: pd.DataFrame, history: LossHistory) -> dict[str, Chart]:
    log = history.notes.log_history
    losses = [
        _log_series(log, "loss", "training, weighted", GREY),
        _log_series(log, "plain_loss", "training, plain", BLUE),
        _log_series(log, "eval_loss", "validation", ORANGE),
    ]
    eval_keys = dict.fromkeys(key for entry in log for key in entry if key.startswith("eval_"))
    metrics = [key for key in eval_keys if not key.endswith(("loss", "time", "second"))]
    colours = (ORANGE, BLUE, GREEN, GREY)
    scores = [_log_series(log, key, key.removeprefix("eval_"), colour) for key, colour in zip(metrics, colours)]
    sample = train.sample(min(len(train), MAX_POINTS), random_state=0)
    map_title = f"Data map of {len(sample):,} rows"
    charts = {
        "loss": lay_out_chart("Loss", "epoch", "loss", losses),
        "scores": lay_out_chart("Validation scores", "epoch", "score", scores),
        "weights": lay_out_chart("Weights", "epoch", "weight", _weight_series(history)),
        "map": lay_out_chart(map_title, "spread of the loss", "mean loss", _data_map_series(sample)),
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


def count_worth_a_look(table: pa.Table) -> dict[str, int]:
    """Count the marked rows of each split, if the task has such a mark."""
    if "likely_wrong" not in table.column_names[: table.column_names.index("correction")]:
        return {}
    marks = table.select(["split", "likely_wrong"]).to_pandas()
    return marks.groupby("split", sort=False).likely_wrong.sum().to_dict()


def _class_tables(frame: pd.DataFrame, train: pd.DataFrame, label_names: list[str]) -> dict[str, object]:
    """Return the template's values for the table of classes and that of confusions."""
    held_out = frame[frame.split != "train"]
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
    description = "validation and test rows, by the final model" if len(held_out) else "training rows, over the epochs"
    counts = judged.groupby(["label", "preferred_label"]).size()
    columns = list(dict.fromkeys([*classes, *judged.preferred_label.unique()]))[: 2 * MAX_MATRIX_CLASSES]
    matrix = []
    if len(classes) <= MAX_MATRIX_CLASSES:
        matrix = [(name, [int(counts.get((name, other), 0)) for other in columns]) for name in classes]
    confused = judged[judged.disputed].groupby(["label", "preferred_label"]).size().nlargest(15)
    return {
        "classes": worst_first[:MAX_CLASSES].reset_index().to_dict("records"),
        "class_count": train.label.nunique(),
        "judged": description,
        "matrix_columns": columns,
        "numbered_columns": sum(max(len(name), 4) for name in columns) > 40,  # Their names would not fit.
        "matrix": matrix,
        "confused": list(confused.items()),
    }


def render(
    table: pa.Table,
    history: LossHistory,
    section: Section,
    title: str,
    table_name: str,
    corrections: list[str] | None,
    weak_groups: list[WeakGroup],
) -> str:
    """Return the page's HTML. `corrections` are the files that an `iwfit` job was given, or None for other runs."""
    single_label = section is SECTIONS[SINGLE_LABEL]
    labels = history.notes.labels
    names = ["split", "mean_loss", "loss_std", "last_weight", "error_rank"]
    if single_label:
        names += ["label", "preferred_label"]
    frame = table.select(names).to_pandas().dropna(subset=["error_rank"])
    if single_label:
        frame["disputed"] = frame.label != frame.preferred_label
    train = frame[frame.split == "train"]
    # Scores with and without a history are on different scales, so splits merge by rank, the marked rows first.
    depth = (frame.error_rank - 0.5) / frame.groupby("split").error_rank.transform("max")
    marked = count_worth_a_look(table)
    if marked:
        depth -= frame.error_rank <= frame.split.map(marked).astype(int)
    suspects = _format_rows(table, depth.nsmallest(MAX_ROWS).index)
    problem = next((name for name in PROBLEM_DESCRIPTIONS if SECTIONS[name] is section), None)
    content = {
        "title": title,
        "table_name": table_name,
        "rule": history.notes.rule,
        "sizes": frame.groupby("split", sort=False).size().to_dict(),
        "charts": _charts(train, history),
        "heaviest": _format_rows(table, train.last_weight.dropna().nlargest(8).index),
        "lightest": _format_rows(table, train.last_weight.dropna().nsmallest(8).index),
        "single_label": single_label,
        "explanation": section.explanation,
        "worth_a_look": marked,
        "corrections": corrections,
        "weak_groups": weak_groups[:MAX_CLASSES],
        "group_column": history.notes.group_column,
        "suspects": suspects,
        "review": {
            "run": run_id(history),
            "problem": problem,
            "labels": labels if problem in (SINGLE_LABEL, MULTI_LABEL) else [],
            "columns": [name for name in _SHOWN_COLUMNS if name in table.column_names],
            "rows": [{name: row[name] for name in (*_SHOWN_COLUMNS, "table_place")} for row in suspects],
        },
        **(_class_tables(frame, train, labels) if single_label else {}),
    }
    loader = jinja2.PackageLoader("iwfit_hf", "report")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return environment.get_template("page.html").render(content)
