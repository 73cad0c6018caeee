"""Fills the docs' marked tables and their figures from benchmarks/results: python benchmarks/write_tables.py"""

import re
import shutil
import tempfile
from itertools import product
from pathlib import Path
from statistics import fmean

from iwfit_hf.compare import tables
from iwfit_hf.compare.figures import draw
from iwfit_hf.compare.statistics import mean_and_error
from iwfit_hf.compare.summary import summarize

import speed_tables
from kept_runs import kept_plan, restore
from speed_tables import saved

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
DEFAULT_SETS = {
    "banking77": "banking77, 77 intents",
    "trec": "TREC-6",
    "ag-news": "AG News",
    "noisy-ag": "NoisyAG-News, a fifth of the labels wrong",
    "yelp": "Yelp, five stars",
}
RECIPE_SETUPS = {
    "intents-bert": ["banking77, 77 classes, BERT", "`fit_head_first`"],
    "imdb-bert": ["IMDb, 2 classes, BERT", "`fit_head_first`"],
    "imdb-cnn": ["IMDb, 2 classes, CNN", "`adversarial=0.2`, `adversarial_easing=2`"],
}
SETTINGS = {
    "stock": "stock",
    "noise_robust": "`noise_robust`",
    "prediction_pull=2": "`prediction_pull`",
    "average_parameters": "averaging",
}
TABLES_OF_ALL_METHODS = ("1", "2")
ULMFIT_SETUPS = {
    "from scratch, with the triangular schedule alone": ("scratch", "test_accuracy"),
    "without fine-tuning the language model": ("no_lm_tuning", "test_accuracy"),
    "without per-layer learning rates": ("no_discriminative", "test_accuracy"),
    "without the triangular schedule": ("no_triangle", "test_accuracy"),
    "without gradual unfreezing": ("no_unfreezing", "test_accuracy"),
    "**full ULMFiT**": ("both", "forward_test_accuracy"),
    "full, with soft mixing": ("soft_mixing", "test_accuracy"),
    "full, in both directions": ("both", "test_accuracy"),
}


def summary(name: str) -> dict:
    with tempfile.TemporaryDirectory() as scratch:
        restore(name, Path(scratch))
        return summarize(Path(scratch))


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


def finished_tables(name: str) -> dict[str, dict]:
    """Return the study's tables that have results, by their number in the paper."""
    numbered = {}
    for table in summary(name)["tables"]:
        if table["cells"] and not table["curves"]:
            numbered[table["title"].partition(":")[0].removeprefix("Table ")] = table
    return numbered


def all_methods(name: str) -> str:
    numbered = finished_tables(name)
    cells = [cell for number in TABLES_OF_ALL_METHODS for cell in numbered[number]["cells"]]
    return tables.main_table({"cells": cells}, "uniform")


def other_settings(name: str) -> str:
    rows = []
    for number, table in finished_tables(name).items():
        if number in TABLES_OF_ALL_METHODS:
            continue
        for cell in table["cells"]:
            if not {"uniform", "soft_mixing"} <= cell["methods"].keys():
                continue
            uniform = cell["methods"]["uniform"]
            soft_mixing = cell["methods"]["soft_mixing"]
            setting = f"{cell['title']}, the CNN" if number == "4" else cell["title"]
            row = [number, setting, str(len(soft_mixing["seeds"]))]
            for epoch in ("best", "last"):
                row += [tables.accuracy(uniform[epoch]), tables.difference(soft_mixing[epoch])]
            rows.append([*row, f"{published_gain(cell):+.2f}"])
    scores = ["`uniform`, best epoch", "gain", "`uniform`, last epoch", "gain"]
    return tables.grid(["table", "setting", "runs", *scores, "the paper's gain"], rows)


def published_gain(cell: dict) -> float:
    return cell["published"]["soft_mixing"] - cell["published"]["uniform"]


def single_setting(name: str) -> str:
    (table,) = summary(name)["tables"]
    return tables.main_table(table, next(iter(table["cells"][0]["methods"])))


def overview(name: str) -> str:
    """Sum up soft mixing's gain over uniform in the distinct, finished settings."""
    settings = {}
    for table, planned in zip(summary(name)["tables"], kept_plan(name)["tables"], strict=True):
        first_runs = {cell["title"]: cell["runs"]["soft_mixing"][0] for cell in planned["cells"]}
        for cell in table["cells"]:
            scores = cell["methods"].get("soft_mixing")
            is_finished = scores and scores["best"].get("difference", {}).get("seeds") == len(table["seeds"])
            if is_finished and cell["published"]:
                settings.setdefault(first_runs[cell["title"]], (scores, published_gain(cell)))
    rows = []
    for epoch, title in tables.EPOCHS.items():
        differences = [scores[epoch]["difference"] for scores, _ in settings.values()]
        verdicts = [difference["verdict"] for difference in differences]
        gains = spread([100 * difference["mean"] for difference in differences])
        rows.append([f"here, {title}", *gains, str(verdicts.count("better")), str(verdicts.count("worse"))])
    rows.append(["the paper", *spread([gain for _, gain in settings.values()]), "", ""])
    header = ["results", "mean gain", "range", "ahead in", "measurably better in", "measurably worse in"]
    return tables.grid(header, rows)


def spread(gains: list[float]) -> list[str]:
    ahead = sum(gain > 0 for gain in gains)
    return [f"{sum(gains) / len(gains):+.2f}", f"{min(gains):+.2f} to {max(gains):+.2f}", f"{ahead} of {len(gains)}"]


def compared_methods(name: str) -> dict[str, dict]:
    """Return each method's scores in a comparison that has a single setting."""
    return summary(name)["tables"][0]["cells"][0]["methods"]


def flipped_labels() -> str:
    rows = []
    for task, model in product(TASKS, MODELS):
        name = f"flipped_labels/{task}-{model}"
        if not kept_plan(name):
            continue
        for place, (method, scores) in enumerate(compared_methods(name).items()):
            title = f"{TASKS[task]}, {MODELS[model]}" if place == 0 else ""
            row = [title, ", ".join(text for flag, text in SETTINGS.items() if flag in method.split("+"))]
            for epoch in ("last", "best"):
                row += [tables.accuracy(scores[epoch]), tables.difference(scores[epoch])]
            rows.append(row)
    return tables.grid(["task", "setting", "last epoch", "difference", "best epoch", "difference"], rows)


def recipe() -> str:
    rows = []
    for name, titles in RECIPE_SETUPS.items():
        stock, ours = (scores["best"] for scores in compared_methods(f"recipe/{name}").values())
        rows.append([*titles, tables.accuracy(stock), tables.accuracy(ours), tables.difference(ours)])
    return tables.grid(["data and model", "technique", "stock `Trainer`", "ours", "difference"], rows)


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


def token_errors() -> str:
    rows = []
    for name, result in saved("token_errors").items():
        title = f"{name}, {result['wrong']} of {result['rows']:,} rows"
        for tool in ("report", "cleanlab"):
            if tool in result:
                scores = result[tool]
                correlation = f"{scores['correlation_with_length']:+.2f}"
                rows.append([title, tool, f"{scores['auroc']:.3f}", str(scores["top_50"]), correlation])
    return tables.grid(["mistakes", "ranking", "AUROC", "wrong in the top 50", "correlation with length"], rows)


def ulmfit() -> str:
    results = saved("ulmfit_study")
    rows = []
    for title, (name, figure) in ULMFIT_SETUPS.items():
        accuracies = [results[f"trec_{name}_{seed}"][figure] for seed in (1, 2, 3)]
        rows.append([title, tables.accuracy(mean_and_error(accuracies))])
    return tables.grid(["set-up", "accuracy over three seeds"], rows)


def few_labels() -> str:
    awd_lstm = saved("ulmfit_study")
    minilm = saved("few_labels")
    sizes = (100, 1000)
    accuracies = {
        "AWD-LSTM from scratch": [awd_lstm[f"ag_scratch_{size}"]["test_accuracy"] for size in sizes],
        "AWD-LSTM, pre-trained": [awd_lstm[f"ag_pretrained_{size}"]["test_accuracy"] for size in sizes],
        "MiniLM, `iwfit ulmfit --lm_epochs 0`": [minilm[f"minilm_{size}_ulmfit"] for size in sizes],
        "MiniLM, `iwfit train --rule uniform`": [minilm[f"minilm_{size}_plain"] for size in sizes],
    }
    rows = [[title, *(f"{100 * value:.1f}" for value in values)] for title, values in accuracies.items()]
    return tables.grid(["model", "100 labels", "1,000 labels"], rows)


MAKERS = [
    defaults,
    groups,
    ranking,
    corrections,
    token_errors,
    flipped_labels,
    recipe,
    *speed_tables.MAKERS,
    overview,
    all_methods,
    other_settings,
    single_setting,
    false_alarms,
    ulmfit,
    few_labels,
]


def filled(text: str) -> str:
    """Return the page with each `<!-- table: MAKER ARGUMENT -->` marker followed by that function's table."""
    makers = {maker.__name__: maker for maker in MAKERS}

    def fill(marker: re.Match) -> str:
        name, *arguments = marker[1].split()
        return f"<!-- table: {marker[1]} -->\n{makers[name](*arguments)}\n<!-- end -->"

    return re.sub(r"<!-- table: (.*?) -->.*?<!-- end -->", fill, text, flags=re.DOTALL)


if __name__ == "__main__":
    for page in [DOCS.parent / "README.md", *DOCS.rglob("*.md")]:
        page.write_text(filled(page.read_text(encoding="utf-8")), encoding="utf-8")
    for name, picture in [("small", "figure2.png"), ("regime", "regime.png")]:
        with tempfile.TemporaryDirectory() as scratch:
            draw(summary(name), Path(scratch))
            shutil.copy(Path(scratch, "epochs-1.png"), DOCS / "images" / picture)
