"""Fills the docs' tables from benchmarks/results: python benchmarks/write_tables.py

A page marks a table with `<!-- table: BENCHMARK.FUNCTION -->` and `<!-- end -->`.
"""

import re
from importlib import import_module
from itertools import product
from pathlib import Path
from statistics import fmean

from iwfit_hf.compare import tables
from iwfit_hf.compare.summary import mean_and_error

from common import saved

ROOT = Path(__file__).parents[1]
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
DEFAULT_SETS = {
    "banking77": "banking77, 77 intents",
    "trec": "TREC-6",
    "ag-news": "AG News",
    "noisy-ag": "NoisyAG-News, a fifth of the labels wrong",
    "yelp": "Yelp, five stars",
}


def false_alarms() -> str:
    results = saved("false_alarms")
    advantages = list(dict.fromkeys(key.split(", ")[1] for key in results))
    tests = [
        ("iwfit", 2),
        ("iwfit", 3),
        ("iwfit", 5),
        ("iwfit", 10),
        ("t-test over seeds", 5),
        ("t-test over rows", 5),
    ]
    rows = []
    for test, seeds in tests:
        title = "our interval" if test == "iwfit" else f"a {test}"
        rates = [f"{results[f'{seeds} seeds, {advantage}'][test]:.1%}" for advantage in advantages]
        rows.append([f"{title}, {seeds} seeds", *rates])
    return tables.grid(["test", *advantages], rows)


def defaults() -> str:
    def mean(result: dict, part: str, figure: str) -> str:
        values = [run[figure] for key, run in result.items() if key.startswith(f"{part} ")]
        return f"{100 * fmean(values):.1f}" if values else "not run"

    rows = []
    for name, title in DEFAULT_SETS.items():
        result = saved("defaults")[name]
        peers = [f"{100 * result['peers'][peer]['accuracy']:.1f}" for peer in ("tfidf", "frozen")]
        ours = [f"**{mean(result, 'job', 'accuracy')}**", mean(result, "job", "calibration_error")]
        seconds = f"{result['time']['job']} s" if "time" in result else ""
        rows.append([title, *peers, mean(result, "stock", "accuracy"), *ours, seconds])
    header = [
        "data",
        "TF-IDF",
        "frozen encoder",
        "stock `Trainer`",
        "`iwfit train`",
        "its calibration error",
        "its time",
    ]
    return tables.grid(header, rows)


def groups() -> str:
    rows = []
    for name, model in product(("merged", "second"), ("cnn", "bert")):
        arms = [saved("groups")[f"{name} {model} {arm}"] for arm in ("uniform", "group_column", "weights_from")]
        row = [f"{name}, {MODELS[model]}", str(len(arms[0]))]
        for runs in arms:
            worst, mixed = (100 * fmean(run[score] for run in runs.values()) for score in ("worst", "mixed"))
            row.append(f"{worst:.1f} ({mixed:.1f})")
        rows.append(row)
    return tables.grid(["data and model", "seeds", "no weights", "`--group_column`", "`--weights_from`"], rows)


def ranking() -> str:
    rows = []
    for name, result in saved("label_errors_rank").items():
        task, model = name.split("-")
        title = ", ".join(filter(None, [TASKS[task].removeprefix("Amazon to "), FLIPPED.get(task), MODELS[model]]))
        row = [title, f"{result['wrong']:,} of {result['rows']:,}"]
        for figure, number_format in [("auroc", ".3f"), ("top_100", ","), ("estimate", ",")]:
            row += [format(result[tool][figure], number_format) for tool in ("report", "cleanlab")]
        rows.append([*row, " and ".join(f"{share:.0%}" for share in result["marked_share"].values())])
    header = ["labels", "wrong", "AUROC", "cleanlab", "wrong in the top 100", "cleanlab", "estimate", "cleanlab"]
    return tables.grid([*header, "marked in training and validation"], rows)


def corrections() -> str:
    results = saved("label_errors_round")["noisy-cnn"]
    accuracies = [tables.accuracy(mean_and_error(seeds)) for seeds in results.values()]
    return tables.grid(["rows corrected", *results], [["accuracy", *accuracies]])


def filled(page: str) -> str:
    """Return the page with each marker followed by the table that its function returns."""

    def fill(marker: re.Match) -> str:
        module, _, name = marker[1].rpartition(".")
        table = getattr(import_module(module or "write_tables"), name)()
        return f"<!-- table: {marker[1]} -->\n{table}\n<!-- end -->"

    return re.sub(r"<!-- table: (.*?) -->.*?<!-- end -->", fill, page, flags=re.DOTALL)


if __name__ == "__main__":
    for path in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]:
        path.write_text(filled(path.read_text(encoding="utf-8")), encoding="utf-8")
