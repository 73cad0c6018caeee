"""A comparison's summary as Markdown: its tables, and its verdict in plain words."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from ..weighting.rules import RULES

EPOCHS = {"best": "best epoch", "last": "last epoch"}
_HOW_TO_READ = (
    "Accuracy is in %, as the mean ± its standard error over seeds. The best epoch is chosen on validation rows. A "
    "difference is from {baseline}, paired by seed and row, with a 95% interval that covers both; it is bold if that "
    "excludes 0."
)


def _text(words: str) -> str:
    """File and label names stay text."""
    return re.sub(r"[\\`*_|<>\[\]&#$~!]", lambda found: "\\" + found[0], " ".join(words.split()))


def _code(method: str) -> str:
    return "`" + " ".join(method.replace("`", "'").replace("|", r"\|").split()) + "`"


def grid(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Columns without content are left out."""
    used = [place for place in range(len(header)) if any(row[place] for row in rows)]
    lines = ["| " + " | ".join(row[place] for place in used) + " |" for row in [header, *rows]]
    return "\n".join([lines[0], "|" + "---|" * len(used), *lines[1:]])


def accuracy(scores: dict[str, Any]) -> str:
    error = scores["standard_error"]
    return f"{100 * scores['mean']:.2f}" + ("" if error is None else f" ± {100 * error:.2f}")


def difference(scores: dict[str, Any]) -> str:
    if not (found := scores.get("difference")):
        return ""
    text = f"{100 * found['mean']:+.2f}"
    if found["low"] is not None:
        text += f" ({100 * found['low']:+.2f} to {100 * found['high']:+.2f})"
    return f"**{text}**" if found["verdict"] in ("better", "worse") else text


def _macro_f1(found: dict[str, Any]) -> str:
    known = [found[when]["macro_f1"]["mean"] for when in EPOCHS if "macro_f1" in found[when]]
    return ", ".join(f"{one:.3f}" for one in known)


def _both_epochs(best: dict[str, Any], last: dict[str, Any]) -> list[str]:
    return [accuracy(best), difference(best), accuracy(last), difference(last)]


_SCORES = ["best epoch", "difference", "last epoch", "difference"]


def main_table(table: dict[str, Any], baseline: str) -> str:
    rows = []
    for cell in table["cells"]:
        published = cell["published"]
        for place, (method, found) in enumerate(cell["methods"].items()):
            paper = f"{published[method]:.2f}" if method in published else ""
            if paper and method != baseline and baseline in published:
                paper += f" ({published[method] - published[baseline]:+.2f})"
            title = _text(cell["title"]) if place == 0 and len(table["cells"]) > 1 else ""
            scores = _both_epochs(found["best"], found["last"])
            rows.append([title, _code(method), str(len(found["seeds"])), *scores, _macro_f1(found), paper])
    return grid(["setting", "method", "runs", *_SCORES, "macro F1, best and last", "the paper"], rows)


def group_table(cell: dict[str, Any]) -> str:
    rows = []
    for name, size in cell["groups"].items():
        for place, (method, found) in enumerate(cell["methods"].items()):
            scores = _both_epochs(*(found[when]["groups"][name] for when in EPOCHS))
            rows.append([f"{_text(name)}, {size:,} rows" * (place == 0), _code(method), *scores])
    return grid(["rows", "method", *_SCORES], rows)


def verdicts(table: dict[str, Any], baseline: str) -> Iterator[str]:
    for method in dict.fromkeys(method for cell in table["cells"] for method in cell["methods"]):
        results = [cell["methods"][method] for cell in table["cells"] if method in cell["methods"]]
        parts = []
        for when, epoch in EPOCHS.items():
            counts = Counter(one[when]["difference"]["verdict"] for one in results if "difference" in one[when])
            said = [
                f"{word} in {n} of {counts.total()} settings" if len(counts) > 1 else word
                for word, n in counts.items()
            ]
            parts += [f"at the {epoch}, {' and '.join(said)}"] * bool(said)
        if parts:
            yield f"- {_code(method)} against {_code(baseline)}: {'; '.join(parts)}."


def open_questions(table: dict[str, Any]) -> Iterator[str]:
    for cell in table["cells"] if len(table["cells"]) == 1 else ():
        for method, found in cell["methods"].items():
            for when, epoch in EPOCHS.items():
                if needs := found[when].get("difference", {}).get("needs"):
                    rows = f" and {needs['rows']:,} {cell['scored']} rows" * (needs["rows"] > cell["rows"])
                    margin = f"±{100 * needs['margin']:.1f} points"
                    yield f"- {_code(method)} at the {epoch} needs about {needs['seeds']} seeds{rows} for {margin}."


def _cautions(cells: list[dict[str, Any]]) -> Iterator[str]:
    found = [one[when].get("difference") for cell in cells for one in cell["methods"].values() for when in EPOCHS]
    differences = list(filter(None, found))
    if any(cell["scored"] == "validation" for cell in cells):
        yield "These are validation scores. The best epoch was chosen on the same rows, so its scores are too high."
    if early := dict.fromkeys(
        _code(method)
        for cell in cells
        for method, one in cell["methods"].items()
        if (rule := RULES.get(method.partition("+")[0])) and rule.needs_history and one["best"]["epoch"] <= 2
    ):
        yield (
            f"The best epoch says little about the loss history where it comes by epoch 2, as for {', '.join(early)}: "
            "a row has at most one earlier loss by then."
        )
    if any(one["seeds"] < 3 for one in differences):
        yield "One seed gives no interval, and two give a very wide one. More `--seeds` narrow it."
    if any(one["verdict"] == "no measurable difference" for one in differences):
        yield '"No measurable difference" does not mean none: the truth may lie anywhere in the interval.'
    if len(differences) > 2:
        yield f"There are {len(differences)} intervals. Between equal methods, one in twenty excludes 0 by chance."


def markdown(summary: dict[str, Any]) -> str:
    baseline = summary["baseline"]
    parts, idle = [_HOW_TO_READ.format(baseline=_code(baseline))], []
    for table in summary["tables"]:
        if not (cells := table["cells"]):
            idle.append(table["title"].partition(":")[0])
            continue
        subject = f"{_text(cells[0]['title'])}. " if len(cells) == 1 else ""
        parts.append(f"## {table['title']}\n\n{subject}Scored on {cells[0]['rows']:,} {cells[0]['scored']} rows.")
        if table["finished_runs"] < table["runs"]:
            parts[-1] += f" Only {table['finished_runs']} of its {table['runs']} runs have finished."
        parts.append(main_table(table, baseline))
        parts += [group_table(cell) for cell in cells if table["curves"] and cell["groups"]]
        parts.append("\n".join([*verdicts(table, baseline), *open_questions(table)]))
    parts.append(" ".join(_cautions([cell for table in summary["tables"] for cell in table["cells"]])))
    parts.append(f"Not run: {', '.join(idle)}." * bool(idle))
    return "\n\n".join(filter(None, parts))
