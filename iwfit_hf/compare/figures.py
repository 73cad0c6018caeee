"""A comparison's figures: the paired differences, accuracy by epoch, and groups of test rows."""

import textwrap
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ..utils.files import atomically
from .storage import JsonObject
from .tables import EPOCHS, groups_worst_first

_STYLE: Any = {
    "text.parse_math": False,  # a file or label name may hold dollar signs
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 9,
}
_MAX_GROUPS = 12  # `--by` can make hundreds, and only the worst are drawn.
_MARKERS = "osD^v<>P"
LabelledScores = list[tuple[str, JsonObject]]  # a label, and its scores at each of the EPOCHS


def _method_label(method: str) -> str:
    return "\n".join(textwrap.wrap(method.replace("+", " +"), 44, break_on_hyphens=False))


def _plot_intervals(axes: Axes, rows: LabelledScores, baseline: str) -> None:
    for shift, (epoch, title), colour, marker in zip((-0.15, 0.15), EPOCHS.items(), ("black", "C3"), "os"):
        intervals = [scores[epoch]["difference"] for _, scores in rows]
        means = 100 * np.array([interval["mean"] for interval in intervals])
        margins = means - 100 * np.array([interval["low"] for interval in intervals], dtype=float)  # None becomes NaN.
        positions = np.arange(len(rows)) + shift
        axes.errorbar(means, positions, xerr=margins, fmt=marker, color=colour, label=title, markersize=4, capsize=2)
    axes.axvline(0, color="grey", linewidth=0.8)
    axes.set_yticks(range(len(rows)), [label for label, _ in rows])
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.set_xlabel(textwrap.fill(f"difference from {baseline.split('+')[0]} in points, with its 95% interval", 60))
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False)


def _plot_curves(axes: Axes, methods: JsonObject) -> None:
    splits = {result["curve"]["split"] for result in methods.values()}
    for number, (method, result) in enumerate(methods.items()):
        curve = result["curve"]
        colour = f"C{number % 10}"
        label = f"{_method_label(method)} ({curve['split']})" if len(splits) > 1 else _method_label(method)
        means = 100 * np.array([point["mean"] for point in curve["accuracy"]])
        errors = 100 * np.array([point["standard_error"] or 0 for point in curve["accuracy"]])
        if result["seeds"] == [None]:  # a model that is not fine-tuned
            axes.axhline(means[0], color=colour, linestyle=":", label=label)
            continue
        axes.plot(curve["epochs"], means, color=colour, marker=_MARKERS[number % 8], markersize=3, label=label)
        axes.fill_between(curve["epochs"], means - errors, means + errors, color=colour, alpha=0.15, linewidth=0)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set_xlabel("epoch")
    axes.set_ylabel(f"{' or '.join(sorted(splits))} accuracy in %, ± standard error")
    axes.legend(frameon=False, fontsize=8)


def _without_baseline(methods: JsonObject) -> JsonObject:
    return {method: result for method, result in methods.items() if "difference" in result["best"]}


def _differences_figure(table: JsonObject, baseline: str) -> Figure | None:
    has_many_cells = len(table["cells"]) > 1
    rows = [
        (f"{cell['title']}\n{_method_label(method)}" if has_many_cells else _method_label(method), result)
        for cell in table["cells"]
        for method, result in _without_baseline(cell["methods"]).items()
    ]
    if not rows:
        return None
    figure = Figure((8, 1.4 + 0.45 * len(rows)), layout="constrained")
    figure.suptitle(table["title"] if has_many_cells else f"{table['title']}, {table['cells'][0]['title']}")
    _plot_intervals(figure.subplots(), rows, baseline)
    return figure


def _epochs_figure(cell: JsonObject, baseline: str) -> Figure:
    drawn = groups_worst_first(cell)[:_MAX_GROUPS]
    rows = [
        (f"{name}, {size:,} rows\n{_method_label(method)}", {epoch: result[epoch]["groups"][name] for epoch in EPOCHS})
        for name, size in cell["groups"].items()
        if name in drawn
        for method, result in _without_baseline(cell["methods"]).items()
    ]
    figure = Figure((11 if rows else 6.5, max(4, 1.4 + 0.5 * len(rows))), layout="constrained")
    figure.suptitle(cell["title"])
    panels = figure.subplots(1, 2 if rows else 1, squeeze=False)[0]
    _plot_curves(panels[0], cell["methods"])
    if rows:
        _plot_intervals(panels[1], rows, baseline)
    return figure


def draw(summary: JsonObject, folder: Path) -> dict[str, str]:
    """Write PNG files in place of any earlier comparison's, and return their names and titles."""
    folder.mkdir(exist_ok=True)
    for old in [*folder.glob("differences-*.png"), *folder.glob("epochs-*.png")]:
        old.unlink()
    baseline = summary["baseline"]
    titles = {}
    with rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        for table in summary["tables"]:
            figures = {f"differences-{table['name']}.png": ("Differences", _differences_figure(table, baseline))}
            if table["curves"]:
                for number, cell in enumerate(table["cells"], start=1):
                    figures[f"epochs-{number}.png"] = "Accuracy by epoch", _epochs_figure(cell, baseline)
            for name, (title, figure) in figures.items():
                if figure:
                    with atomically(folder / name) as partial:
                        figure.savefig(partial, format="png", dpi=110)
                    titles[name] = title
    return titles
