"""Fills the docs' marked tables and their figures from benchmarks/results: python benchmarks/write_tables.py"""

import json
import re
import shutil
import tempfile
from pathlib import Path

from iwfit_hf.comparison import tables
from iwfit_hf.comparison.figures import draw
from iwfit_hf.comparison.summary import summarise

from kept_runs import RESULTS, kept_plan, restore

DOCS = Path(__file__).parents[1] / "docs"
TASKS, MODELS = {"yelp": "Amazon to Yelp", "news": "AG News", "trec": "TREC-6"}, {"cnn": "CNN", "bert": "BERT"}
PARTS = {
    "stock": "stock",
    "noise_robust": "`noise_robust`",
    "prediction_pull=2": "pull",
    "average_parameters": "averaging",
}


def saved(name: str) -> dict:
    return json.loads((RESULTS / f"{name}.json").read_text())


def summary(name: str) -> dict:
    with tempfile.TemporaryDirectory() as scratch:
        restore(name, Path(scratch))
        return summarise(Path(scratch))


def false_alarms() -> str:
    results = saved("false_alarms")
    worlds = list(dict.fromkeys(key.split(", ")[1] for key in results))
    rows = [
        [f"{name}, {seeds} seeds", *(f"{results[f'{seeds} seeds, {world}'][test]:.1%}" for world in worlds)]
        for name, test, counts in [("this interval", "iwfit", (2, 3, 5, 10))]
        + [(f"a {test}", test, (5,)) for test in ("t-test over seeds", "t-test over rows")]
        for seeds in counts
    ]
    return tables.grid(["luck on", *worlds], rows)


def setting_cost() -> str:
    results = saved("setting_cost")
    rows = [
        [setting, *("{1:.2f}× ({0:.2f} to {2:.2f})".format(*results[model][setting]) for model in MODELS)]
        for setting in results["cnn"]
    ]
    return tables.grid(["setting", *MODELS.values()], rows)


def study(name: str) -> str:
    parts, idle = [], []
    for table in summary(name)["tables"]:
        if not table["cells"]:
            idle.append(table["title"].partition(":")[0].removeprefix("Table "))
            continue
        parts.append(f"### {table['title']}")
        tasks = {cell["title"].partition(", ")[0] for cell in table["cells"]}
        if len(tasks) == 1:
            parts.append(f"From {tasks.pop()}.")
            for cell in table["cells"]:
                cell["title"] = cell["title"].partition(", ")[2]
        else:
            parts.append("By task.")
        if table["finished_runs"] < table["runs"]:
            parts[-1] += f" Only {table['finished_runs']} of its {table['runs']} runs have been made."
        if table["curves"]:
            parts += ["![Accuracy by epoch, and the differences on two kinds of rows](figure2.png)"]
            parts += map(tables.group_table, table["cells"])
        else:
            parts.append(tables.main_table(table, "uniform"))
    return "\n\n".join([*parts, *[f"**Not run:** Tables {', '.join(idle)}."] * bool(idle)])


def regime() -> str:
    (table,) = summary("regime")["tables"]
    return "\n\n".join([tables.main_table(table, "uniform"), tables.group_table(table["cells"][0])])


def overview(name: str) -> str:
    """Soft mixing's gain over uniform in each distinct, finished setting."""
    settings = {}
    for table, planned in zip(summary(name)["tables"], kept_plan(name)["tables"], strict=True):
        first_runs = {cell["title"]: cell["runs"]["soft_mixing"][0] for cell in planned["cells"]}
        for cell in table["cells"]:
            found, published = cell["methods"].get("soft_mixing"), cell["published"]
            if published and found and found["best"].get("difference", {}).get("seeds") == len(table["seeds"]):
                gain = published["soft_mixing"] - published["uniform"]
                settings.setdefault(first_runs[cell["title"]], (found, gain))
    rows = []
    for when, title in tables.EPOCHS.items():
        differences = [found[when]["difference"] for found, _ in settings.values()]
        verdicts = [one["verdict"] for one in differences]
        gains = spread([100 * one["mean"] for one in differences])
        rows.append([f"here, {title}", *gains, *(str(verdicts.count(word)) for word in ("better", "worse"))])
    rows.append(["the paper", *spread([gain for _, gain in settings.values()]), "", ""])
    header = ["results", "mean gain", "range", "ahead in", "measurably better in", "measurably worse in"]
    return tables.grid(header, rows)


def spread(gains: list[float]) -> list[str]:
    ahead = sum(gain > 0 for gain in gains)
    return [f"{sum(gains) / len(gains):+.2f}", f"{min(gains):+.2f} to {max(gains):+.2f}", f"{ahead} of {len(gains)}"]


def label(method: str, schedule: bool) -> str:
    words = method.split("+")
    flags = dict(word.split("=") for word in words if "=" in word)
    text = ", ".join(name for word, name in PARTS.items() if word in words)
    text += ", smoothed" * ("label_smoothing_factor" in flags)
    return text + " ({num_train_epochs} {lr_scheduler_type}, {learning_rate})".format(**flags) * schedule


def wrong_labels(*titles: str) -> str:
    """Untuned runs are scored at their last epoch, and tuned ones at their best."""
    untuned, rows = titles == ("untuned",), []
    for task, model, title in ((task, model, title) for task in TASKS for model in MODELS for title in titles):
        if not kept_plan(comparison := f"wrong_labels/{task}-{model}/{title}"):
            continue
        (cell,) = summary(comparison)["tables"][0]["cells"]
        rare = next((name for name in cell["groups"] if name.startswith("rare")), None)
        for place, (method, found) in enumerate(cell["methods"].items()):
            heading = f"{TASKS[task]}, {MODELS[model]}" + f", {title}" * (len(titles) > 1)
            scores = [found["last"], found["best"]] if untuned else [found["best"], found["best"]["groups"].get(rare)]
            shown = [text(one) if one else "" for one in scores for text in (tables.accuracy, tables.difference)]
            rows.append([heading * (place == 0), label(method, not untuned), *shown])
    first, second = ("last epoch", "best epoch") if untuned else ("best epoch", "rare class's recall")
    return tables.grid(["task", "setting", first, "difference", second, "difference"], rows)


def filled(text: str) -> str:
    makers = {maker.__name__: maker for maker in (false_alarms, setting_cost, overview, study, regime, wrong_labels)}

    def fill(marker: re.Match) -> str:
        name, *arguments = marker[1].split()
        return f"<!-- table: {marker[1]} -->\n{makers[name](*arguments)}\n<!-- end -->"

    return re.sub(r"<!-- table: (.*?) -->.*?<!-- end -->", fill, text, flags=re.DOTALL)


if __name__ == "__main__":
    for page in DOCS.glob("*.md"):
        page.write_text(filled(page.read_text(encoding="utf-8")), encoding="utf-8")
    for name, picture in [("small", "figure2.png"), ("regime", "regime.png")]:
        with tempfile.TemporaryDirectory() as scratch:
            draw(summary(name), Path(scratch))
            shutil.copy(Path(scratch, "epochs-1.png"), DOCS / picture)
