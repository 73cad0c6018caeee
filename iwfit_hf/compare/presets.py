"""The study of Wang et al. 2019 as tables of settings, with the accuracies that it reports."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path

from ..jobs.flags import ComparisonSettings, Flags
from ..utils.messages import InputError, listing, warn

_COMMON_FLAGS = {"source_epochs": 6.0, "per_device_eval_batch_size": 128, "fit_head_first": False}
_SMALL = {"max_source_samples": 20_000, "max_train_samples": 5000, "num_train_epochs": 8.0, "max_seq_length": 128}
_PAPER = {"max_source_samples": 100_000, "max_train_samples": 10_000, "num_train_epochs": 50.0}
FLAGS = {"small": _COMMON_FLAGS | _SMALL, "paper": _COMMON_FLAGS | _PAPER | {"max_predict_samples": 1000}}
_ALL_METHODS = ("tgt_only", "src_only", "all", "uniform", "loss", "variance", "hard_mixing", "soft_mixing")
_TWO_METHODS = ("uniform", "soft_mixing")
# A task is a source and a target.
_AMAZON = ("amazon", "yelp-2017")
_2016 = ("yelp-2015", "yelp-2016")
_2017 = ("yelp-2015", "yelp-2017")

# For each table and task: the paper's test accuracies, by setting and then by method.
_PUBLISHED: dict[str, dict[tuple[str, str], list[tuple[float, ...]]]] = {
    "1": {_AMAZON: [(50.22, 46.30, 50.94, 52.46, 52.80, 53.20, 53.44, 53.54)]},
    "2": {
        _2016: [(50.23, 56.43, 56.97, 57.18, 57.82, 57.60, 58.13, 58.30)],
        _2017: [(51.14, 54.06, 54.73, 55.08, 55.08, 55.66, 55.78, 55.90)],
    },
    "4": {_AMAZON: [(47.94, 48.56)], _2016: [(55.44, 56.00)], _2017: [(53.26, 53.80)]},
    "5": {
        _2016: [(56.96, 57.68), (56.78, 57.60), (57.18, 58.30)],
        _2017: [(53.46, 54.84), (54.93, 55.48), (55.08, 55.90)],
    },
    "6": {
        _2016: [(56.58, 57.28), (56.98, 57.92), (57.15, 58.20)],
        _2017: [(54.40, 54.95), (54.52, 55.42), (54.90, 55.28)],
    },
    "7": {
        _2016: [(54.58, 55.23), (55.77, 56.37), (56.26, 57.56)],
        _2017: [(53.63, 54.83), (55.00, 55.73), (55.05, 55.55)],
    },
    "8": {_AMAZON: [(47.98, 48.23), (51.00, 51.53), (52.46, 53.54)]},
    "9": {_AMAZON: [(49.72, 50.46), (50.90, 51.50), (51.68, 52.36)]},
    "10": {_AMAZON: [(50.30, 51.20), (51.15, 51.78), (52.20, 52.70)]},
    "11": {_AMAZON: [(51.78, 52.30), (52.46, 53.54), (51.56, 52.12)]},
    "figure2": {_AMAZON: [()]},
}


@dataclass
class Condition:
    """An experimental condition, under which every method runs with every seed. The stored files call it a cell."""

    title: str
    shared_flags: Flags = field(default_factory=dict)  # for pre-training and fine-tuning
    finetuning_flags: Flags = field(default_factory=dict)
    published: dict[str, float] = field(default_factory=dict)  # the paper's accuracy, by method
    tested_every_epoch: Sequence[str] = ()  # methods


@dataclass
class Experiment:
    """The runs behind one table of results."""

    name: str
    title: str
    methods: Sequence[str]
    seeds: list[int]
    conditions: list[Condition]
    curves: bool = False  # whether to draw the accuracy by epoch


def _variations(name: str, flags: Flags) -> tuple[str, list[Condition]]:
    """Return what the paper's table of that name varies, in words and as conditions."""

    def shares(flag: str) -> list[tuple[int, Flags]]:
        return [(percent, {flag: max(flags[flag] * percent // 100, 1)}) for percent in (25, 50, 75)]

    if name == "4":
        return "the CNN", [Condition("", {"model_name_or_path": "cnn", "pooling": None})]
    if name in ("5", "8"):
        frozen = [Condition(f"{part} frozen", {}, {"freeze": part}) for part in ("encoder", "embedding")]
        return "frozen parts", [*frozen, Condition("nothing frozen")]
    if name in ("6", "9"):
        return "target size", [Condition(f"{n}% of the target", {}, size) for n, size in shares("max_train_samples")]
    if name in ("7", "10"):
        return "source size", [Condition(f"{n}% of the source", size) for n, size in shares("max_source_samples")]
    if name == "11":
        return "batch size", [Condition(f"batch {n}", {}, {"per_device_train_batch_size": n}) for n in (16, 32, 64)]
    return "by epoch, and by kind of row" if name == "figure2" else "all methods", [Condition("")]


def _experiment(name: str, root: Path, flags: Flags, is_small: bool) -> Experiment:
    subject, variations = _variations(name, flags)
    methods = _ALL_METHODS if name in ("1", "2") else _TWO_METHODS
    data_seeds = [flags.get("data_seed", 0)] if is_small or "data_seed" in flags else [0, 1, 2]
    conditions = []
    for ((source, target), accuracies), data_seed in product(_PUBLISHED[name].items(), data_seeds):
        data = {"source": str(root / source), "target": str(root / target), "data_seed": data_seed}
        for variation, published in zip(variations, accuracies, strict=True):
            parts = [f"{source} to {target}", variation.title, f"sample {data_seed}" if len(data_seeds) > 1 else ""]
            condition = Condition(
                title=", ".join(filter(None, parts)),
                shared_flags={**data, **variation.shared_flags},
                finetuning_flags=variation.finetuning_flags,
                published=dict(zip(methods, published)),
            )
            # Figure 2 draws Table 1's runs. Tables that repeat their settings must match, to share those runs.
            if source == "amazon" and name != "4" and variation.title in ("", "nothing frozen", "batch 32"):
                condition.tested_every_epoch = _TWO_METHODS
            conditions.append(condition)
    seeds = 5
    if is_small:
        seeds = 3 if name in ("1", "2", "4", "figure2") else 2
    title = f"Figure 2: {subject}" if name == "figure2" else f"Table {name}: {subject}"
    return Experiment(name, title, methods, list(range(seeds)), conditions, curves=name == "figure2")


def paper_experiments(comparison: ComparisonSettings, flags: Flags) -> tuple[list[Experiment], list[str]]:
    """Return every experiment whose data is in `--data_dir`, and the names of those to run."""
    if not comparison.data_dir or flags.keys() & {"source", "target"}:
        raise InputError("A preset takes its data from --data_dir, and no --source or --target.")
    requested = list(comparison.tables or _PUBLISHED)
    for name in requested:
        if name not in _PUBLISHED:
            raise InputError(f"--tables {name} is not part of the study. Choose from: {listing(_PUBLISHED)}.")
    if "4" in requested and "pooling" in flags:
        warn("--pooling shapes the LSTM, so Table 4's CNN runs without it.")
    root = Path(comparison.data_dir).expanduser()
    experiments = []
    for name, tasks in _PUBLISHED.items():
        missing = sorted({folder for task in tasks for folder in task if not (root / folder).is_dir()})
        if not missing:
            experiments.append(_experiment(name, root, flags, comparison.preset == "small"))
        elif name in requested:
            raise InputError(f"--data_dir {root} has no folder {missing[0]}. See docs/guides/repeat_papers.md.")
    return experiments, requested
