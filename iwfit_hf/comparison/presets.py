"""The study of Wang et al. 2019 as tables of settings, with the accuracies that it reports."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..jobs.settings import Flags
from ..messages import listing, warn
from .settings import Study

_BOTH = {"source_epochs": 6.0, "per_device_eval_batch_size": 128}
FLAGS = {
    "small": _BOTH
    | {"max_source_samples": 20_000, "max_train_samples": 5000, "num_train_epochs": 8.0, "max_seq_length": 128},
    "paper": _BOTH
    | {
        "max_source_samples": 100_000,
        "max_train_samples": 10_000,
        "num_train_epochs": 50.0,
        "max_predict_samples": 1000,
    },
}
_EVERY = ("tgt_only", "src_only", "all", "uniform", "loss", "variance", "hard_mixing", "soft_mixing")
_PAIR = ("uniform", "soft_mixing")
_AMAZON, _2016, _2017 = ("amazon", "yelp-2017"), ("yelp-2015", "yelp-2016"), ("yelp-2015", "yelp-2017")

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
class Cell:
    """One setting. `shared` flags hold for pre-training too, and `own` flags only after it."""

    title: str
    shared: Flags = field(default_factory=dict)
    own: Flags = field(default_factory=dict)
    published: dict[str, float] = field(default_factory=dict)
    traced: Sequence[str] = ()  # the methods whose test rows are scored after every epoch


@dataclass
class Table:
    name: str
    title: str
    methods: Sequence[str]
    seeds: list[int]
    cells: list[Cell]
    curves: bool = False


def _variations(name: str, given: Flags) -> tuple[str, list[Cell]]:
    def shares(flag: str) -> list[tuple[int, Flags]]:
        return [(share, {flag: max(given[flag] * share // 100, 1)}) for share in (25, 50, 75)]

    if name == "4":
        return "the CNN", [Cell("", shared={"model_name_or_path": "cnn", "pooling": None})]
    if name in ("5", "8"):
        parts = [Cell(f"{part} frozen", own={"freeze": part}) for part in ("encoder", "embedding")]
        return "frozen parts", [*parts, Cell("nothing frozen")]
    if name in ("6", "9"):
        return "target size", [Cell(f"{n}% of the target", own=flags) for n, flags in shares("max_train_samples")]
    if name in ("7", "10"):
        return "source size", [Cell(f"{n}% of the source", shared=flags) for n, flags in shares("max_source_samples")]
    if name == "11":
        return "batch size", [Cell(f"batch {n}", own={"per_device_train_batch_size": n}) for n in (16, 32, 64)]
    return "by epoch, and by kind of row" if name == "figure2" else "all methods", [Cell("")]


def study(asked: Study, given: Flags) -> tuple[list[Table], list[str]]:
    """Every table whose data is there, and the names of those that are wanted, which must be among them."""
    if not asked.data_dir or given.keys() & {"source", "target"}:
        raise ValueError("A preset takes its data from --data_dir, and no --source or --target.")
    wanted = [word.lower().removeprefix("table") for word in asked.tables or _PUBLISHED]
    if unknown := [name for name in wanted if name not in _PUBLISHED]:
        raise ValueError(f"--tables {unknown[0]} is not part of the study. Choose from: {listing(_PUBLISHED)}.")
    if "4" in wanted and "pooling" in given:
        warn("--pooling shapes the LSTM, so Table 4's CNN runs without it.")
    root, small = Path(asked.data_dir).expanduser(), asked.preset == "small"
    samples = [given.get("data_seed", 0)] if small or "data_seed" in given else [0, 1, 2]
    tables = []
    for name, tasks in _PUBLISHED.items():
        if missing := sorted({folder for task in tasks for folder in task if not (root / folder).is_dir()}):
            if name in wanted:
                raise ValueError(f"--data_dir {root} has no folder {missing[0]}. docs/compare.md shows how to cut it.")
            continue
        subject, variations = _variations(name, given)
        methods, cells = _EVERY if name in ("1", "2") else _PAIR, []
        for (source, target), figures in tasks.items():
            for sample in samples:
                data = {"source": str(root / source), "target": str(root / target), "data_seed": sample}
                for cell, published in zip(variations, figures, strict=True):
                    parts = [f"{source} to {target}", cell.title, f"sample {sample}" * (len(samples) > 1)]
                    # Figure 2 draws on Table 1's runs, as does every other table that repeats their setting.
                    plain = source == "amazon" and not cell.shared and (not cell.own or cell.title == "batch 32")
                    cells.append(
                        replace(
                            cell,
                            title=", ".join(filter(None, parts)),
                            shared={**data, **cell.shared},
                            published=dict(zip(methods, published)),
                            traced=_PAIR * plain,
                        )
                    )
        seeds = (3 if name in ("1", "2", "4", "figure2") else 2) if small else 5
        title = f"{'Figure 2' if name == 'figure2' else f'Table {name}'}: {subject}"
        tables.append(Table(name, title, methods, list(range(seeds)), cells, curves=name == "figure2"))
    return tables, wanted
