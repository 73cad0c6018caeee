"""Summarizes a comparison's finished runs, with intervals that cover both seeds and test rows. It needs no data."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
from scipy import special, stats

from ..evaluation.intervals import effective_rows
from ..evaluation.scores import subgroup_accuracies
from ..utils.files import write_text
from ..utils.messages import InputError, say
from . import storage
from .storage import JsonObject
from .tables import EPOCHS, draw, markdown

MIN_MARGIN = 0.01  # A smaller difference in accuracy is not worth more runs.
RunsBySeed = dict[int, JsonObject]


@dataclass
class Difference:
    """A mean difference in accuracy and its interval. With one seed or one row, there is no interval."""

    mean: float
    low: float | None = None
    high: float | None = None
    needs: dict[str, float] | None = None  # if undecided, the `seeds` and `rows` that would give ± `margin`

    @property
    def verdict(self) -> str:
        if self.low is None or self.high is None:
            return "too few runs to tell"
        if self.low > 0:
            return "better"
        return "worse" if self.high < 0 else "no measurable difference"


def mean_and_error(values: list[float]) -> dict[str, float | None]:
    return {"mean": float(np.mean(values)), "standard_error": float(stats.sem(values)) if len(values) > 1 else None}


def paired_difference(
    correct: np.ndarray, baseline: np.ndarray, level: float = 0.95, clusters: np.ndarray | None = None
) -> Difference:
    """Compute the difference in accuracy between a method and the baseline, with a confidence interval.

    Both arrays have the shape (seeds, test rows), and say which rows each seed got right. Rows of one cluster, such
    as near copies, count as fewer.

    Their difference is a table with seeds and test rows as crossed random effects. The variance of its mean has one
    part that the seeds' means show, with few degrees of freedom, and one from the rows on which the methods differ
    whatever the seed. Each part gets its own quantile of Student's t, and the two margins add in quadrature (Banerjee
    1961). Satterthwaite's pooled degrees of freedom give too many false alarms with two or three seeds.
    """
    differences = correct.astype(float) - baseline
    seeds, rows = differences.shape
    mean = float(differences.mean())
    if min(seeds, rows) < 2:
        return Difference(mean)
    by_seed = differences.mean(axis=1)
    by_row = differences.mean(axis=0)
    residual = np.square(differences - by_seed[:, None] - by_row + mean).sum() / ((seeds - 1) * (rows - 1))
    design_effect = rows / effective_rows(by_row, clusters)
    row_variance = max(design_effect * by_row.var(ddof=1) / rows - residual / differences.size, 0)

    def t_quantile(degrees_of_freedom: np.ndarray | int) -> np.ndarray:
        return special.stdtrit(degrees_of_freedom, (1 + level) / 2)

    def margin_with(num_seeds: np.ndarray | int, num_rows: int) -> np.ndarray:
        seed_margin = t_quantile(num_seeds - 1) * by_seed.std(ddof=1) / np.sqrt(num_seeds)
        row_margin = t_quantile(num_rows - 1) * np.sqrt(row_variance * rows / num_rows)
        # The floor is the rule of three, for methods that hardly ever disagree.
        return np.maximum(np.hypot(seed_margin, row_margin), 3 * design_effect / num_rows)

    margin = float(margin_with(seeds, rows))
    goal = max(abs(mean), MIN_MARGIN)
    needs = _sample_sizes(margin_with, seeds, rows, goal) if margin > goal else None
    return Difference(mean, max(mean - margin, -1.0), min(mean + margin, 1.0), needs)


def _sample_sizes(
    margin_with: Callable[[np.ndarray, int], np.ndarray], seeds: int, rows: int, goal: float
) -> dict[str, float] | None:
    """Find sizes whose margin is below the goal: more seeds alone if a hundred are enough, and else more rows too."""
    for max_seeds in (100, 10_000):
        seed_counts = np.arange(seeds, max(max_seeds, seeds) + 1)
        for num_rows in (rows * 2**power for power in range(12)):
            is_enough = margin_with(seed_counts, num_rows) < goal
            if is_enough.any():
                return {"seeds": int(seed_counts[is_enough.argmax()]), "rows": num_rows, "margin": goal}
    return None


def is_comparison(folder: Path) -> bool:
    return (folder / storage.PLAN).is_file()


def _correct(runs: RunsBySeed, seeds: list[int], epoch: str) -> np.ndarray:
    """Return which rows each seed got right, with the shape (seeds, rows). `epoch` is "best" or "last"."""
    return np.array([storage.unpack(runs[seed][epoch]["correct"], runs[seed]["test_rows"]) for seed in seeds])


def _clusters(run: JsonObject) -> np.ndarray:
    """Return each scored row's cluster, as the number of its first row."""
    clusters = np.arange(run["test_rows"])
    for rows in run["same_cluster"]:
        clusters[rows] = rows[0]
    return clusters


def _distinct_seeds(runs: RunsBySeed) -> list[int]:
    """Return one seed for each run. The one run of src_only stands for all seeds."""
    return list({run["seed"]: seed for seed, run in runs.items()}.values())


def _scores(runs: RunsBySeed, baseline: RunsBySeed, epoch: str, rows: np.ndarray | slice) -> JsonObject:
    """Compute the accuracy on those rows, and its difference from the baseline's over the seeds that both have."""
    scores: JsonObject = mean_and_error(_correct(runs, _distinct_seeds(runs), epoch)[:, rows].mean(axis=1).tolist())
    seeds = [seed for seed in runs if seed in baseline]
    if seeds:
        correct = _correct(runs, seeds, epoch)[:, rows]
        clusters = _clusters(runs[seeds[0]])[rows]
        difference = paired_difference(correct, _correct(baseline, seeds, epoch)[:, rows], clusters=clusters)
        scores["difference"] = asdict(difference) | {"verdict": difference.verdict, "seeds": len(seeds)}
    return scores


def _worst_group_accuracy(run: JsonObject, epoch: str) -> float:
    correct = storage.unpack(run[epoch]["correct"], run["test_rows"])
    subgroups = np.argmax([storage.unpack(run["groups"][name], run["test_rows"]) for name in run["subgroups"]], axis=0)
    return float(subgroup_accuracies(subgroups, None, correct).accuracy.min())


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
        if runs[0]["subgroups"]:
            summary[epoch]["worst_group"] = mean_and_error([_worst_group_accuracy(run, epoch) for run in runs])
        if all(run[epoch]["test_macro_f1"] is not None for run in runs):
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
                finished.setdefault(method, {})[seed] = storage.read_run(path)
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
    summary = summarize(folder)
    storage.write(folder / "comparison.json", summary)
    text = markdown(summary)
    pictures = [f"![{title}](figures/{name})" for name, title in draw(summary, folder / "figures").items()]
    write_text(folder / "comparison.md", "\n\n".join([text, *pictures]) + "\n")
    say(f"\n{text}\n\nWrote comparison.md, comparison.json and figures/ in {folder}")
