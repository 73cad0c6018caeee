"""Sums up a comparison's finished runs. It needs only `plan.json` and `runs/`, not the data."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from ..files import write_text
from ..messages import say
from . import storage
from .statistics import mean_and_error, paired_difference
from .tables import markdown

Runs = dict[int, dict[str, Any]]  # by seed


def is_comparison(folder: Path) -> bool:
    return (folder / storage.PLAN).is_file()


def _correct(runs: Runs, seeds: list[int], when: str) -> np.ndarray:
    return np.array([storage.unpack(runs[seed][when]["correct"], runs[seed]["test_rows"]) for seed in seeds])


def _scores(runs: Runs, baseline: Runs | None, when: str, rows: Any = slice(None)) -> dict[str, Any]:
    """`baseline` is None for the baseline itself."""
    distinct = list({run["seed"]: seed for seed, run in runs.items()}.values())  # src_only has one run for all seeds
    found: dict[str, Any] = mean_and_error(_correct(runs, distinct, when)[:, rows].mean(1).tolist())
    if baseline and (seeds := [seed for seed in runs if seed in baseline]):
        difference = paired_difference(_correct(runs, seeds, when)[:, rows], _correct(baseline, seeds, when)[:, rows])
        found["difference"] = asdict(difference) | {"verdict": difference.verdict, "seeds": len(seeds)}
    return found


def _method(runs: Runs, baseline: Runs | None, groups: dict[str, np.ndarray]) -> dict[str, Any]:
    each = list(runs.values())
    found: dict[str, Any] = {
        "seeds": list(dict.fromkeys(run["seed"] for run in each)),
        "train_seconds": float(np.mean([run["train_seconds"] for run in each])),
    }
    for when in ("best", "last"):
        found[when] = _scores(runs, baseline, when) | {
            "epoch": float(np.mean([run[when]["epoch"] for run in each])),
            "validation_accuracy": float(np.mean([run[when]["validation_accuracy"] for run in each])),
            "groups": {name: _scores(runs, baseline, when, rows) for name, rows in groups.items()},
        }
        if all("test_macro_f1" in run[when] for run in each):  # the first release's runs have none
            found[when]["macro_f1"] = mean_and_error([run[when]["test_macro_f1"] for run in each])
    split = "test" if all(run["curves"]["test"] for run in each) else "validation"
    points = [mean_and_error(list(values)) for values in zip(*(run["curves"][split] for run in each))]
    return found | {"curve": {"split": split, "epochs": each[0]["curves"]["epoch"], "accuracy": points}}


def _cell(folder: Path, cell: dict[str, Any], seeds: list[int], baseline: str) -> dict[str, Any] | None:
    finished: dict[str, Runs] = {}
    for method, names in cell["runs"].items():
        paths = {seed: storage.run_path(folder, name) for seed, name in zip(seeds, names)}
        if runs := {seed: storage.read(path) for seed, path in paths.items() if path.exists()}:
            finished[method] = runs
    every = [run for runs in finished.values() for run in runs.values()]
    if not every:
        return None
    rows = every[0]["test_rows"]
    if any(run["test_rows"] != rows for run in every):
        raise ValueError(f"The data of {cell['title']} changed between runs. Start again in another --output_dir.")
    masks = {name: storage.unpack(mask, rows) for run in reversed(every) for name, mask in run["groups"].items()}
    groups = {name: mask for name, mask in masks.items() if not mask.all()}
    return {
        "title": cell["title"],
        "published": cell["published"],
        "scored": "validation" if every[0]["settings"].get("validation_only") else "test",
        "rows": rows,
        "groups": {name: int(mask.sum()) for name, mask in groups.items()},
        "methods": {
            method: _method(runs, None if method == baseline else finished.get(baseline), groups)
            for method, runs in finished.items()
        },
    }


def summarise(folder: Path) -> dict[str, Any]:
    plan, tables = storage.read(folder / storage.PLAN), []
    shown: set[str] = set()
    for table in plan["tables"]:
        names = {name for cell in table["cells"] for row in cell["runs"].values() for name in row}
        done = {name for name in names if storage.run_path(folder, name).exists()}
        begun = done == names or done - shown  # and not merely sharing a setting with an earlier table
        cells = [_cell(folder, cell, table["seeds"], plan["baseline"]) for cell in table["cells"] if begun]
        tables.append(table | {"cells": list(filter(None, cells)), "runs": len(names), "finished_runs": len(done)})
        shown |= done
    return {"baseline": plan["baseline"], "tables": tables}


def write_summary(folder: Path) -> None:
    from .figures import draw  # the workers, and a report on rows, need no matplotlib

    summary = summarise(folder)
    storage.write(folder / "comparison.json", summary)
    text = markdown(summary)
    pictures = [f"![{title}](figures/{name})" for name, title in draw(summary, folder / "figures").items()]
    write_text(folder / "comparison.md", "\n\n".join([text, *pictures]) + "\n")
    say(f"\n{text}\n\nWrote comparison.md, comparison.json and figures/ in {folder}")
