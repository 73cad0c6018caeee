"""Summarizes a comparison's finished runs. It needs only `plan.json` and `runs/`, not the data."""

from dataclasses import asdict
from pathlib import Path

import numpy as np

from ..utils.files import write_text
from ..utils.messages import InputError, say
from . import storage
from .statistics import mean_and_error, paired_difference
from .storage import JsonObject
from .tables import EPOCHS, markdown

RunsBySeed = dict[int, JsonObject]


def is_comparison(folder: Path) -> bool:
    return (folder / storage.PLAN).is_file()


def _correct(runs: RunsBySeed, seeds: list[int], epoch: str) -> np.ndarray:
    """Return which rows each seed got right, with the shape (seeds, rows). `epoch` is "best" or "last"."""
    return np.array([storage.unpack(runs[seed][epoch]["correct"], runs[seed]["test_rows"]) for seed in seeds])


def _distinct_seeds(runs: RunsBySeed) -> list[int]:
    """Return one seed for each run. The one run of src_only stands for all seeds."""
    return list({run["seed"]: seed for seed, run in runs.items()}.values())


def _scores(runs: RunsBySeed, baseline: RunsBySeed, epoch: str, rows: np.ndarray | slice) -> JsonObject:
    """Compute the accuracy on those rows, and its difference from the baseline's over the seeds that both have."""
    scores: JsonObject = mean_and_error(_correct(runs, _distinct_seeds(runs), epoch)[:, rows].mean(axis=1).tolist())
    seeds = [seed for seed in runs if seed in baseline]
    if seeds:
        correct = _correct(runs, seeds, epoch)[:, rows]
        difference = paired_difference(correct, _correct(baseline, seeds, epoch)[:, rows])
        scores["difference"] = asdict(difference) | {"verdict": difference.verdict, "seeds": len(seeds)}
    return scores


def _worst_group_accuracy(run: JsonObject, epoch: str) -> float:
    correct = storage.unpack(run[epoch]["correct"], run["test_rows"])
    return min(correct[storage.unpack(run["groups"][name], run["test_rows"])].mean() for name in run["subgroups"])


def _summarize_method(by_seed: RunsBySeed, baseline: RunsBySeed, groups: dict[str, np.ndarray]) -> JsonObject:
    runs = [by_seed[seed] for seed in _distinct_seeds(by_seed)]
    summary: JsonObject = {
        "seeds": [run["seed"] for run in runs],
        "train_seconds": float(np.mean([run["train_seconds"] for run in runs])),
    }
    for epoch in EPOCHS:
        summary[epoch] = _scores(by_seed, baseline, epoch, slice(None)) | {
            "epoch": float(np.mean([run[epoch]["epoch"] for run in runs])),
            "validation_accuracy": float(np.mean([run[epoch]["validation_accuracy"] for run in runs])),
            "groups": {name: _scores(by_seed, baseline, epoch, mask) for name, mask in groups.items()},
        }
        if runs[0].get("subgroups"):
            summary[epoch]["worst_group"] = mean_and_error([_worst_group_accuracy(run, epoch) for run in runs])
        if all("test_macro_f1" in run[epoch] for run in runs):  # Runs of format version 1 have none.
            summary[epoch]["macro_f1"] = mean_and_error([run[epoch]["test_macro_f1"] for run in runs])
    split = "test" if all(run["curves"]["test"] for run in runs) else "validation"
    points = [mean_and_error(list(values)) for values in zip(*(run["curves"][split] for run in runs))]
    epochs = runs[0]["curves"]["epoch"][: len(points)]  # as far as every seed trained
    return summary | {"curve": {"split": split, "epochs": epochs, "accuracy": points}}


def _summarize_cell(folder: Path, cell: JsonObject, seeds: list[int], baseline: str) -> JsonObject | None:
    """Summarize one condition of a table, or return None if none of its runs has finished."""
    finished: dict[str, RunsBySeed] = {}
    for method, names in cell["runs"].items():
        for seed, name in zip(seeds, names):
            path = storage.run_path(folder, name)
            if path.exists():
                finished.setdefault(method, {})[seed] = storage.read(path)
    all_runs = [run for runs in finished.values() for run in runs.values()]
    if not all_runs:
        return None
    rows = all_runs[0]["test_rows"]
    if any(run["test_rows"] != rows for run in all_runs):
        raise InputError(f"The data of {cell['title']} changed between runs. Start again in another --output_dir.")
    masks = {name: storage.unpack(mask, rows) for run in reversed(all_runs) for name, mask in run["groups"].items()}
    groups = {name: mask for name, mask in masks.items() if not mask.all()}
    return {
        "title": cell["title"],
        "published": cell["published"],
        "scored": "validation" if all_runs[0]["settings"].get("validation_only") else "test",
        "rows": rows,
        "groups": {name: int(mask.sum()) for name, mask in groups.items()},
        "methods": {
            method: _summarize_method(runs, {} if method == baseline else finished.get(baseline, {}), groups)
            for method, runs in finished.items()
        },
    }


def summarize(folder: Path) -> JsonObject:
    """Return the content of comparison.json."""
    plan = storage.read(folder / storage.PLAN)
    tables = []
    shown: set[str] = set()
    for table in plan["tables"]:
        names = {name for cell in table["cells"] for runs in cell["runs"].values() for name in runs}
        done = {name for name in names if storage.run_path(folder, name).exists()}
        cells = []
        if done == names or not done <= shown:  # Sharing a few runs with an earlier table does not begin this one.
            cells = [_summarize_cell(folder, cell, table["seeds"], plan["baseline"]) for cell in table["cells"]]
        tables.append(table | {"cells": list(filter(None, cells)), "runs": len(names), "finished_runs": len(done)})
        shown |= done
    return {"baseline": plan["baseline"], "tables": tables}


def write_summary(folder: Path) -> None:
    from .figures import draw

    summary = summarize(folder)
    storage.write(folder / "comparison.json", summary)
    text = markdown(summary)
    pictures = [f"![{title}](figures/{name})" for name, title in draw(summary, folder / "figures").items()]
    write_text(folder / "comparison.md", "\n\n".join([text, *pictures]) + "\n")
    say(f"\n{text}\n\nWrote comparison.md, comparison.json and figures/ in {folder}")
