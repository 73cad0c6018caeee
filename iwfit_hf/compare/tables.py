"""Shows a comparison's summary: as Markdown tables, as verdicts in plain words, and as figures."""

import re
import textwrap
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ..utils.files import atomically
from ..weighting.rules import RULES
from .storage import JsonObject

EPOCHS = {"best": "best epoch", "last": "last epoch"}
_SCORE_COLUMNS = ["best epoch", "difference", "last epoch", "difference"]
_HOW_TO_READ = (
    "Accuracy is in %, as the mean ± its standard error over seeds. The best epoch is chosen on validation rows. A "
    "difference is from {baseline}, paired by seed and row, with a 95% interval that covers both; it is bold if that "
    "excludes 0."
)
_STYLE: Any = {
    "text.parse_math": False,  # a file or label name may hold dollar signs
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 9,
}
_MAX_GROUPS = 12  # `--by` can make hundreds, and only the worst are drawn.
_MARKERS = "osD^v<>P"
LabelledScores = list[tuple[str, JsonObject]]  # a label, and its scores at each of the EPOCHS


def _escape(words: str) -> str:
    """Escape Markdown in a file's or a label's name."""
    return re.sub(r"[\\`*_|<>\[\]&#$~!]", lambda match: "\\" + match[0], " ".join(words.split()))


def _code(method: str) -> str:
    return "`" + " ".join(method.replace("`", "'").replace("|", r"\|").split()) + "`"


def grid(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Format a Markdown table, without its empty columns."""
    used = [index for index in range(len(header)) if any(row[index] for row in rows)]
    lines = ["| " + " | ".join(row[index] for index in used) + " |" for row in [header, *rows]]
    return "\n".join([lines[0], "|" + "---|" * len(used), *lines[1:]])


def accuracy(scores: JsonObject) -> str:
    error = scores["standard_error"]
    return f"{100 * scores['mean']:.2f}" + ("" if error is None else f" ± {100 * error:.2f}")


def difference(scores: JsonObject) -> str:
    if "difference" not in scores:
        return ""
    interval = scores["difference"]
    text = f"{100 * interval['mean']:+.2f}"
    if interval["low"] is not None:
        text += f" ({100 * interval['low']:+.2f} to {100 * interval['high']:+.2f})"
    return f"**{text}**" if interval["verdict"] in ("better", "worse") else text


def _score_cells(best: JsonObject, last: JsonObject) -> list[str]:
    return [accuracy(best), difference(best), accuracy(last), difference(last)]


def main_table(table: JsonObject, baseline: str) -> str:
    rows = []
    for cell in table["cells"]:
        published = cell["published"]
        for index, (method, result) in enumerate(cell["methods"].items()):
            title = _escape(cell["title"]) if index == 0 and len(table["cells"]) > 1 else ""
            epochs = [result[epoch] for epoch in EPOCHS]
            worst_group = ", ".join(accuracy(scores["worst_group"]) for scores in epochs if "worst_group" in scores)
            macro_f1 = ", ".join(f"{scores['macro_f1']['mean']:.3f}" for scores in epochs if "macro_f1" in scores)
            paper = f"{published[method]:.2f}" if method in published else ""
            if paper and method != baseline and baseline in published:
                paper += f" ({published[method] - published[baseline]:+.2f})"
            runs = str(len(result["seeds"]))
            rows.append([title, _code(method), runs, *_score_cells(*epochs), worst_group, macro_f1, paper])
    last_columns = ["worst group, best and last", "macro F1, best and last", "the paper"]
    return grid(["setting", "method", "runs", *_SCORE_COLUMNS, *last_columns], rows)


def groups_worst_first(cell: JsonObject) -> list[str]:
    scores = [result["best"]["groups"] for result in cell["methods"].values()]
    return sorted(cell["groups"], key=lambda name: min(by_group[name]["mean"] for by_group in scores))


def group_table(cell: JsonObject) -> str:
    rows = []
    for name in groups_worst_first(cell):
        for index, (method, result) in enumerate(cell["methods"].items()):
            title = f"{_escape(name)}, {cell['groups'][name]:,} rows" if index == 0 else ""
            rows.append([title, _code(method), *_score_cells(*(result[epoch]["groups"][name] for epoch in EPOCHS))])
    return grid(["rows", "method", *_SCORE_COLUMNS], rows)


def _verdicts(table: JsonObject, baseline: str) -> Iterator[str]:
    for method in dict.fromkeys(method for cell in table["cells"] for method in cell["methods"]):
        results = [cell["methods"][method] for cell in table["cells"] if method in cell["methods"]]
        parts = []
        for epoch, title in EPOCHS.items():
            differences = [result[epoch]["difference"] for result in results if "difference" in result[epoch]]
            counts = Counter(interval["verdict"] for interval in differences)
            verdicts = list(counts)
            if len(counts) > 1:
                verdicts = [f"{verdict} in {count} of {counts.total()} settings" for verdict, count in counts.items()]
            if verdicts:
                parts.append(f"at the {title}, {' and '.join(verdicts)}")
        if parts:
            yield f"- {_code(method)} against {_code(baseline)}: {'; '.join(parts)}."


def _sample_size_advice(cell: JsonObject) -> Iterator[str]:
    for method, result in cell["methods"].items():
        for epoch, title in EPOCHS.items():
            needs = result[epoch].get("difference", {}).get("needs")
            if needs:
                rows = f" and {needs['rows']:,} {cell['scored']} rows" if needs["rows"] > cell["rows"] else ""
                margin = f"±{100 * needs['margin']:.1f} points"
                yield f"- {_code(method)} at the {title} needs about {needs['seeds']} seeds{rows} for {margin}."


def _cautions(cells: list[JsonObject]) -> Iterator[str]:
    differences = []
    early_methods = []
    for method, result in (item for cell in cells for item in cell["methods"].items()):
        differences += [result[epoch]["difference"] for epoch in EPOCHS if "difference" in result[epoch]]
        rule = RULES.get(method.partition("+")[0])
        if rule and rule.needs_history and result["best"]["epoch"] <= 2:
            early_methods.append(_code(method))
    if any(cell["scored"] == "validation" for cell in cells):
        yield "These are validation scores. The best epoch was chosen on the same rows, so its scores are too high."
    if early_methods:
        yield (
            "The best epoch says little about the loss history where it comes by epoch 2, as for "
            f"{', '.join(dict.fromkeys(early_methods))}: a row has at most one earlier loss by then."
        )
    if any(interval["seeds"] < 3 for interval in differences):
        yield "One seed gives no interval, and two give a very wide one. More `--seeds` narrow it."
    if any(interval["verdict"] == "no measurable difference" for interval in differences):
        yield '"No measurable difference" does not mean none: the truth may lie anywhere in the interval.'
    if len(differences) > 2:
        yield f"There are {len(differences)} intervals. Between equal methods, one in twenty excludes 0 by chance."


def markdown(summary: JsonObject) -> str:
    baseline = summary["baseline"]
    parts = [_HOW_TO_READ.format(baseline=_code(baseline))]
    not_run = []
    for table in summary["tables"]:
        cells = table["cells"]
        if not cells:
            not_run.append(table["title"].partition(":")[0])
            continue
        subject = f"{_escape(cells[0]['title'])}. " if len(cells) == 1 else ""
        parts.append(f"## {table['title']}\n\n{subject}Scored on {cells[0]['rows']:,} {cells[0]['scored']} rows.")
        if table["finished_runs"] < table["runs"]:
            parts[-1] += f" Only {table['finished_runs']} of its {table['runs']} runs have finished."
        parts.append(main_table(table, baseline))
        parts += [group_table(cell) for cell in cells if table["curves"] and cell["groups"]]
        advice = _sample_size_advice(cells[0]) if len(cells) == 1 else []
        parts.append("\n".join([*_verdicts(table, baseline), *advice]))
    parts.append(" ".join(_cautions([cell for table in summary["tables"] for cell in table["cells"]])))
    if not_run:
        parts.append(f"Not run: {', '.join(not_run)}.")
    return "\n\n".join(filter(None, parts))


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
