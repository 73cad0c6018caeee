"""Fills the docs' marked tables and their figures from benchmarks/results: python benchmarks/write_tables.py"""

import json
import re
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import asdict
from itertools import product
from pathlib import Path
from statistics import fmean

import numpy as np

from iwfit_hf.comparison import tables
from iwfit_hf.comparison.figures import draw
from iwfit_hf.comparison.statistics import mean_and_error, paired_difference
from iwfit_hf.comparison.storage import unpack
from iwfit_hf.comparison.summary import summarise

from kept_runs import RESULTS, kept_plan, kept_run, restore

DOCS = Path(__file__).parents[1] / "docs"
TASKS = {
    "yelp": "Amazon to Yelp",
    "news": "AG News",
    "trec": "TREC-6",
    "noisy": "NoisyAG-News, real wrong labels",
    "rare": "AG News, one rare class",
    "rules": "TREC-6, labelled by rules",
}
MODELS = {"cnn": "CNN", "bert": "BERT", "lstm": "LSTM", "minilm": "MiniLM"}
FLIPPED = {"rare": "8% flipped", "trec": "20% flipped", "yelp": "20% flipped"}
RACES = {
    "uncut": "Yelp reviews, up to 512 tokens",
    "padded_to_256": "the same, padded to 256 beforehand",
    "one_length": "the same, all of 128 tokens",
    "imdb": "IMDb, up to 512 tokens",
    "wnut": "WNUT-17, tagging",
    "causal": "Yelp reviews, a causal model",
}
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


def padding() -> str:
    results, rows = saved("padding"), []
    for name, title in RACES.items():
        race = results[name]
        speeds = [race["training"]["group_by_length"], race["training"]["ours"], race["predicting"]["ours"]]
        memory = f"{race['memory']['ours_share']:.2f}×" if "memory" in race else ""
        rows.append([title, f"{race['rows']:,}", *(f"{speed:.2f}×" for speed in speeds), memory])
    header = ["text", "rows", "training with `group_by_length`", "our training", "our `predict`", "our peak memory"]
    return tables.grid(header, rows)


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


def compared(study: str) -> Iterator[tuple[str, str, dict]]:
    """The task, the model and the methods' results in each of a study's set-ups."""
    for task, model in product(TASKS, MODELS):
        if kept_plan(name := f"{study}/{task}-{model}"):
            yield TASKS[task], MODELS[model], summary(name)["tables"][0]["cells"][0]["methods"]


def flipped_labels() -> str:
    rows = []
    for task, model, methods in compared("flipped_labels"):
        for place, (method, found) in enumerate(methods.items()):
            setting = ", ".join(name for word, name in PARTS.items() if word in method.split("+"))
            shown = [text(found[when]) for when in ("last", "best") for text in (tables.accuracy, tables.difference)]
            rows.append([f"{task}, {model}" * (place == 0), setting, *shown])
    return tables.grid(["task", "setting", "last epoch", "difference", "best epoch", "difference"], rows)


def label(method: str) -> str:
    kind, *words = method.split("+")
    flags = dict(word.partition("=")[::2] for word in words)
    del flags["lr_scheduler_type"]
    schedule = f"{flags.pop('num_train_epochs')} epochs at {flags.pop('learning_rate')}"
    flags.pop("finetuning", None)
    return ", ".join([f"`{kind}`", *(f"`{name}` {value}".strip() for name, value in flags.items()), schedule])


def against_stock() -> Iterator[tuple[str, str, str, dict, str]]:
    """Ours at its chosen epoch, with its difference from the better of the stock Trainer's chosen and last epochs."""
    for task, model in product(TASKS, MODELS):
        name = f"recipe/{task}-{model}/test"
        if not (plan := kept_plan(name)):
            continue
        (cell,) = (table := plan["tables"][0])["cells"]
        runs = {method: [kept_run(name, one) for one in names] for method, names in cell["runs"].items()}
        first = next(iter(runs))
        better = max(tables.EPOCHS, key=lambda when: fmean(run[when]["test_accuracy"] for run in runs[first]))
        correct = {}
        for method, own in runs.items():
            scored = [run[better if method == first else "best"] for run in own]
            correct[method] = np.array([unpack(one["correct"], own[0]["test_rows"]) for one in scored])
            assert len(scored) == len(table["seeds"])
            scores = mean_and_error([one["test_accuracy"] for one in scored])
            if method != first:
                gain = paired_difference(correct[method], correct[first])
                scores["difference"] = asdict(gain) | {"verdict": gain.verdict}
            yield TASKS[task], MODELS[model], method, scores, f"{fmean(one['test_macro_f1'] for one in scored):.3f}"


def recipe() -> str:
    rows = [
        [
            f"{task}, {model}" * ("difference" not in scores),
            label(method),
            tables.accuracy(scores),
            tables.difference(scores),
            f1,
        ]
        for task, model, method, scores, f1 in against_stock()
    ]
    return tables.grid(["task", "run", "accuracy", "difference", "macro F1"], rows)


def recipe_gains() -> str:
    gains = {one[:2]: tables.difference(one[3]) for one in against_stock() if one[2].startswith("soft_mixing")}
    rows = [[task, gains[task, "CNN"], gains[task, "BERT"]] for task in TASKS.values() if (task, "BERT") in gains]
    return tables.grid(["data", "CNN", "BERT"], rows)


def ranking() -> str:
    rows = []
    for name, found in saved("label_errors_rank").items():
        task, model = name.split("-")
        title = ", ".join(filter(None, [TASKS[task].removeprefix("Amazon to "), FLIPPED.get(task), MODELS[model]]))
        both = found["report"], found["cleanlab"]
        cells = [f"{found['wrong']:,} of {found['rows']:,}", *(f"{one['auroc']:.3f}" for one in both)]
        rows.append([title, *cells, *(f"{one[key]:,}" for key in ("top_100", "estimate") for one in both)])
    header = ["labels", "wrong", "AUROC", "cleanlab", "wrong in the top 100", "cleanlab", "estimate", "cleanlab"]
    return tables.grid(header, rows)


def mending() -> str:
    found = saved("label_errors_round")["noisy-cnn"]
    return tables.grid(
        ["rows corrected", *found], [["accuracy", *(tables.accuracy(mean_and_error(one)) for one in found.values())]]
    )


def sft_cost() -> str:
    results = saved("sft_cost")
    speeds, peaks = results["training"] | {"stock": 1}, results["peak_megabytes"]
    titles = [
        "`SFTTrainer`",
        "ours, in whole batches",
        "ours, skipping padding",
        "`SFTTrainer`, packed",
        "ours, packed",
    ]
    rows = [
        [title, f"{speeds[name]:.2f}×", f"{peaks[name] / peaks['stock']:.2f}×"] for title, name in zip(titles, peaks)
    ]
    return tables.grid(["trainer", "speed", "peak tensor memory"], rows)


def token_errors() -> str:
    rows = [
        [
            f"{name}, {found['wrong']} of {found['rows']:,} rows",
            tool,
            f"{one['auroc']:.3f}",
            str(one["top_50"]),
            f"{one['correlation_with_length']:+.2f}",
        ]
        for name, found in saved("token_errors").items()
        for tool in ("report", "cleanlab")
        if (one := found.get(tool))
    ]
    return tables.grid(["mistakes", "ranking", "AUROC", "wrong in the top 50", "correlation with length"], rows)


MAKERS = [false_alarms, padding, overview, study, regime, flipped_labels, recipe, recipe_gains]
MAKERS += [ranking, mending, sft_cost, token_errors]


def filled(text: str) -> str:
    makers = {maker.__name__: maker for maker in MAKERS}

    def fill(marker: re.Match) -> str:
        name, *arguments = marker[1].split()
        return f"<!-- table: {marker[1]} -->\n{makers[name](*arguments)}\n<!-- end -->"

    return re.sub(r"<!-- table: (.*?) -->.*?<!-- end -->", fill, text, flags=re.DOTALL)


if __name__ == "__main__":
    for page in [DOCS.parent / "README.md", *DOCS.glob("*.md")]:
        page.write_text(filled(page.read_text(encoding="utf-8")), encoding="utf-8")
    for name, picture in [("small", "figure2.png"), ("regime", "regime.png")]:
        with tempfile.TemporaryDirectory() as scratch:
            draw(summary(name), Path(scratch))
            shutil.copy(Path(scratch, "epochs-1.png"), DOCS / picture)
