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

from ..files import atomically
from .tables import EPOCHS

_STYLE: Any = {
    "text.parse_math": False,  # a file or label name may hold dollar signs
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 9,
}
_MARKERS = "osD^v<>P"
Differences = list[tuple[str, dict[str, Any]]]  # a label, and its scores at each of the EPOCHS


def _method_label(method: str) -> str:
    return "\n".join(textwrap.wrap(method.replace("+", " +"), 44, break_on_hyphens=False))


def _intervals(axes: Axes, rows: Differences, baseline: str) -> None:
    for shift, (when, title), colour, marker in zip((-0.15, 0.15), EPOCHS.items(), ("black", "C3"), "os"):
        found = [scores[when]["difference"] for _, scores in rows]
        means = np.array([100 * one["mean"] for one in found])
        margins = [np.nan if one["low"] is None else 100 * (one["mean"] - one["low"]) for one in found]
        places = np.arange(len(rows)) + shift
        axes.errorbar(means, places, xerr=margins, fmt=marker, color=colour, label=title, markersize=4, capsize=2)
    axes.axvline(0, color="grey", linewidth=0.8)
    axes.set_yticks(range(len(rows)), [label for label, _ in rows])
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.set_xlabel(textwrap.fill(f"difference from {baseline.split('+')[0]} in points, with its 95% interval", 60))
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False)


def _curves(axes: Axes, methods: dict[str, Any]) -> None:
    splits = {found["curve"]["split"] for found in methods.values()}
    for number, (method, found) in enumerate(methods.items()):
        curve, colour = found["curve"], f"C{number % 10}"
        label = _method_label(method) + f" ({curve['split']})" * (len(splits) > 1)
        means, errors = (
            np.array([100 * (point[key] or 0) for point in curve["accuracy"]]) for key in ("mean", "standard_error")
        )
        if found["seeds"] == [None]:  # a model that is not fine-tuned
            axes.axhline(means[0], color=colour, linestyle=":", label=label)
            continue
        axes.plot(curve["epochs"], means, color=colour, marker=_MARKERS[number % 8], markersize=3, label=label)
        axes.fill_between(curve["epochs"], means - errors, means + errors, color=colour, alpha=0.15, linewidth=0)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set_xlabel("epoch")
    axes.set_ylabel(f"{' or '.join(sorted(splits))} accuracy in %, ± standard error")
    axes.legend(frameon=False, fontsize=8)


def _paired(methods: dict[str, Any]) -> dict[str, Any]:
    return {method: found for method, found in methods.items() if "difference" in found["best"]}


def _differences(table: dict[str, Any], baseline: str) -> Figure | None:
    several = len(table["cells"]) > 1
    rows = [
        (f"{cell['title']}\n" * several + _method_label(method), found)
        for cell in table["cells"]
        for method, found in _paired(cell["methods"]).items()
    ]
    if not rows:
        return None
    figure = Figure((8, 1.4 + 0.45 * len(rows)), layout="constrained")
    figure.suptitle(table["title"] if several else f"{table['title']}, {table['cells'][0]['title']}")
    _intervals(figure.subplots(), rows, baseline)
    return figure


def _epochs_and_groups(cell: dict[str, Any], baseline: str) -> Figure:
    rows = [
        (f"{name}, {size:,} rows\n{_method_label(method)}", {when: found[when]["groups"][name] for when in EPOCHS})
        for name, size in cell["groups"].items()
        for method, found in _paired(cell["methods"]).items()
    ]
    figure = Figure((11 if rows else 6.5, max(4, 1.4 + 0.5 * len(rows))), layout="constrained")
    figure.suptitle(cell["title"])
    panels = figure.subplots(1, 1 + bool(rows), squeeze=False)[0]
    _curves(panels[0], cell["methods"])
    if rows:
        _intervals(panels[1], rows, baseline)
    return figure


def draw(summary: dict[str, Any], folder: Path) -> dict[str, str]:
    """Write PNG files in place of any earlier comparison's, and return their names and titles."""
    folder.mkdir(exist_ok=True)
    for old in [*folder.glob("differences-*.png"), *folder.glob("epochs-*.png")]:
        old.unlink()
    titles = {}
    with rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        for table in summary["tables"]:
            figures = {f"differences-{table['name']}.png": ("Differences", _differences(table, summary["baseline"]))}
            for number, cell in enumerate(table["cells"] if table["curves"] else [], start=1):
                figures[f"epochs-{number}.png"] = "Accuracy by epoch", _epochs_and_groups(cell, summary["baseline"])
            for name, (title, figure) in figures.items():
                if figure:
                    with atomically(folder / name) as partial:
                        figure.savefig(partial, format="png", dpi=110)
                    titles[name] = title
    return titles
