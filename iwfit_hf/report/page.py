"""The HTML page: a fixed amount of the table, however many rows it has."""

from typing import Any

import jinja2
import numpy as np
import pandas as pd
import pyarrow as pa

from ..data.corrections import SHOWN_CHARACTERS
from ..data.problems import IN_WORDS, SEVERAL, SINGLE
from ..history.history import LossHistory
from .charts import MOST_POINTS, Series, chart
from .rows import stamp
from .sections import SECTIONS, Section

MOST_ROWS, MOST_CLASSES, MATRIX_CLASSES = 1000, 50, 15
BLUE, ORANGE, GREY, GREEN = "#2563b8", "#d9650d", "#7b8494", "#1d8560"


def _logged(log: list[dict], key: str, name: str, colour: str) -> Series:
    entries = [entry for entry in log if isinstance(entry.get(key), int | float)]
    return Series(name, [entry.get("epoch", 0) for entry in entries], [entry[key] for entry in entries], colour)


def _charts(train: pd.DataFrame, history: LossHistory) -> list[dict]:
    log = history.notes.get("log_history", [])
    losses = [
        ("loss", "training, weighted", GREY),
        ("plain_loss", "training, plain", BLUE),
        ("eval_loss", "validation", ORANGE),
    ]
    keys = dict.fromkeys(key for entry in log for key in entry if key.startswith("eval_"))
    scores = [key for key in keys if not key.endswith(("loss", "time", "second"))]
    curves = [_logged(log, key, key[5:], colour) for key, colour in zip(scores, (ORANGE, BLUE, GREEN, GREY))]
    quantiles = history.weight_quantiles()
    epochs, (lowest, low, median, high, highest) = list(quantiles), np.reshape(list(quantiles.values()), (-1, 5)).T
    bands = [
        Series("middle 90%", epochs + epochs[::-1], [*lowest, *highest[::-1]], "#cddcf3", "band"),
        Series("middle half", epochs + epochs[::-1], [*low, *high[::-1]], "#8fb1e3", "band"),
        Series("median", epochs, median, BLUE),
    ]
    shown = train.sample(min(len(train), MOST_POINTS), random_state=0)
    kinds = [("row", shown, BLUE)]
    if "disputed" in shown:
        kinds = [
            ("label preferred", shown[~shown.disputed], BLUE),
            ("another preferred", shown[shown.disputed], ORANGE),
        ]
    dots = [Series(name, part.loss_std, part.mean_loss, colour, "dots") for name, part, colour in kinds]
    charts = [
        chart("Loss", "epoch", "loss", [_logged(log, *one) for one in losses]),
        chart("Validation scores", "epoch", "score", curves),
        chart("Weights (their mean is 1)", "epoch", "weight", bands),
        chart(f"Data map of {len(shown):,} training rows", "spread of the loss", "mean loss", dots),
    ]
    return [one for one in charts if one]


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_shown, value))
    text = f"{value:.6g}" if isinstance(value, float) else "" if value is None else str(value)
    return text[:SHOWN_CHARACTERS] + "…" * (len(text) > SHOWN_CHARACTERS)


def _listed(table: pa.Table, places: Any) -> list[dict]:
    own = table.select(table.column_names[: table.column_names.index("visits")])  # the user's columns come after
    rows = [own.slice(place, 1).to_pylist()[0] for place in places]  # `take` would first join a million texts
    for row, place in zip(rows, places):
        row["key"] = place
        row |= {name: _shown(row.get(name)) for name in ("text", "text_pair", "label", "marked_text", "prompt", "id")}
        row["suggestion"] = _shown(row.get("suggestion", row.get("prediction")))
        row["place"] = f"{row['source_file']}, row {row['source_row']}" if row.get("source_row") else f"id {row['id']}"
    return rows


def estimates(table: pa.Table) -> dict[str, int]:
    if "likely_wrong" not in table.column_names[: table.column_names.index("correction")]:
        return {}
    return (
        table.select(["split", "likely_wrong"]).to_pandas().groupby("split", sort=False).likely_wrong.sum().to_dict()
    )


def _classes(frame: pd.DataFrame, train: pd.DataFrame, labels: list[str]) -> dict[str, Any]:
    held_out = frame[frame.split != "train"]
    judged = held_out if len(held_out) else train
    common = set(train.label.value_counts().index[:MOST_CLASSES])
    order = [name for name in dict.fromkeys([*labels, *sorted(common)]) if name in common]
    summary = train.groupby("label").agg(
        rows=("label", "size"),
        loss=("mean_loss", "mean"),
        weight=("last_weight", "mean"),
        disputed=("disputed", "mean"),
    )
    summary["recall"] = 1 - held_out.groupby("label").disputed.mean()
    pairs = judged.groupby(["label", "preferred_label"]).size()
    small = len(order) <= MATRIX_CLASSES
    columns = list(dict.fromkeys([*order, *judged.preferred_label.unique()]))[: 2 * MATRIX_CLASSES]
    confused = judged[judged.disputed].groupby(["label", "preferred_label"]).size().nlargest(15)
    return {
        "classes": summary.loc[order].reset_index().to_dict("records"),
        "class_count": train.label.nunique(),
        "judged": "validation and test rows, by the final model"
        if len(held_out)
        else "training rows, over the epochs",
        "matrix_columns": columns,
        "matrix": [(name, [int(pairs.get((name, other), 0)) for other in columns]) for name in order] if small else [],
        "confused": list(confused.items()),
    }


def render(
    table: pa.Table, history: LossHistory, section: Section, title: str, table_name: str, corrections: list[str]
) -> str:
    single_label, labels = section is SECTIONS[SINGLE], history.notes.get("labels", [])
    names = [
        "split",
        "mean_loss",
        "loss_std",
        "last_weight",
        "error_rank",
        *["label", "preferred_label"] * single_label,
    ]
    frame = table.select(names).to_pandas().dropna(subset=["error_rank"])
    if single_label:
        frame["disputed"] = frame.label != frame.preferred_label
    train = frame[frame.split == "train"]
    # Scores with and without a history are on different scales, so the splits merge by rank. The evident come first.
    depth = (frame.error_rank - 0.5) / frame.groupby("split").error_rank.transform("max")
    if wrong := estimates(table):
        depth -= frame.error_rank <= frame.split.map(wrong).astype(int)
    suspects = _listed(table, depth.nsmallest(MOST_ROWS).index)
    problem = next((name for name in IN_WORDS if SECTIONS[name] is section), None)
    exported = ("key", "split", "id", "source_file", "source_row", "text", "label", "suggestion")
    content = {
        "title": title,
        "table_name": table_name,
        "rule": history.notes.get("rule"),
        "sizes": frame.groupby("split", sort=False).size().to_dict(),
        "charts": _charts(train, history),
        "heaviest": _listed(table, train.last_weight.nlargest(8).index),
        "lightest": _listed(table, train.last_weight.nsmallest(8).index),
        "single_label": single_label,
        "explanation": section.explanation,
        "estimates": wrong,
        "corrections": corrections,
        "suspects": suspects,
        "review": {
            "run": stamp(history),
            "problem": problem,
            "labels": labels if problem in (SINGLE, SEVERAL) else [],
            "rows": [{name: _shown(row.get(name)) for name in exported} for row in suspects],
        },
        **(_classes(frame, train, labels) if single_label else {}),
    }
    loader = jinja2.PackageLoader("iwfit_hf", "report")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return environment.get_template("page.html").render(content)
