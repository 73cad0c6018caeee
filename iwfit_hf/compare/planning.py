"""Turns a comparison's settings, or the paper's study, into runs and the layout of the tables that they fill."""

import hashlib
import json
import re
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cache
from itertools import product
from pathlib import Path

from ..data.synthetic import write_sample
from ..evaluation.problems import SingleLabelProblem
from ..finetuning.config import FineTuningConfig
from ..jobs.arguments import require_known_metric, training_arguments
from ..jobs.flags import ComparisonSettings, Flags, RunSettings, TransferSettings
from ..jobs.folder import Description, describe, file_digests, require_outside
from ..jobs.settings import AUTO, Settings
from ..utils.messages import InputError, listing, say, suggestion, warn
from ..weighting.config import WeightingConfig
from ..weighting.rules import RULES
from . import storage
from .storage import JsonObject

# The study of Wang et al. 2019.
_COMMON_FLAGS = {"source_epochs": 6.0, "per_device_eval_batch_size": 128, "fit_head_first": False}
_SMALL = {"max_source_samples": 20_000, "max_train_samples": 5000, "num_train_epochs": 8.0, "max_seq_length": 128}
_PAPER = {"max_source_samples": 100_000, "max_train_samples": 10_000, "num_train_epochs": 50.0}
_PRESET_FLAGS = {"small": _COMMON_FLAGS | _SMALL, "paper": _COMMON_FLAGS | _PAPER | {"max_predict_samples": 1000}}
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

_NEED_SOURCE = ("src_only", "all")
METHODS = ("tgt_only", *_NEED_SOURCE, "stock", *RULES)
_SET_FOR_EACH_RUN = {"rule", "load_best_model_at_end"}
# Methods share the pre-trained model and the scored rows, so none may set these flags for itself.
_SHARED_FLAGS = re.compile(
    r"source.*|target|model_name_or_path|pooling|word_vectors|label_map|max_(source|eval|predict)_samples|seed|"
    r"data_seed|validation_only|(text|text_pair|label|date)_column|date_format|(validation|test)_from|by|rule|"
    r"output_dir|encoding|separator|header|sheet|config_name|corrections|problem_type|split_column|"
    r"keep_together|(validation|test)_file|folds|encoder_pooling|"
    + "|".join(field.name for field in fields(ComparisonSettings))
)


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


def _paper_experiments(comparison: ComparisonSettings, flags: Flags) -> tuple[list[Experiment], list[str]]:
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


def _pretraining_flags(flags: Flags) -> Flags:
    """Drop the flags that take effect only after pre-training, so that runs which differ in them share a model."""
    later = {field.name for config in (RunSettings, WeightingConfig, FineTuningConfig) for field in fields(config)}
    later -= {field.name for field in fields(TransferSettings)}
    later |= {"num_train_epochs", "max_steps", "early_stopping_patience", "calibrate"}
    later.remove("fit_head_first")
    return {name: value for name, value in flags.items() if name not in later}


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:12]


@dataclass
class PlannedRun:
    """One method with one seed, under one condition."""

    name: str  # ends in a hash of the settings, so that a finished run is found again
    method: str  # without its own flags
    seed: int | None  # None for src_only, in which nothing is random
    settings: Settings
    pretraining_settings: Settings
    pretrained_name: str | None  # the folder in `_pretrained/` that it starts from
    description: Description  # of its settings, and of its files as they were when the command began


def _check_run_settings(settings: Settings) -> None:
    args = training_arguments(settings.with_flags(report_to="none"))
    if args.push_to_hub:
        raise InputError("A comparison keeps no fine-tuned model to push. Use --push_to_hub with `iwfit train`.")
    if args.eval_strategy != "epoch" or args.eval_delay:
        raise InputError("A comparison validates after every epoch. Leave out --eval_strategy and --eval_delay.")
    if args.num_train_epochs <= 0 and args.max_steps <= 0:
        raise InputError("--num_train_epochs must be above 0. The method src_only is the one that does not fine-tune.")
    require_known_metric(args.metric_for_best_model, SingleLabelProblem([]), bool(settings.weighting.group_column))


def _output_folder(flags: Flags) -> Path:
    folder = Path(flags.get("output_dir") or "outputs/compare").expanduser()
    if folder.exists() and not folder.is_dir():
        raise InputError(f"--output_dir {folder} is a file. Name a folder.")
    existing = next((path for name in ("comparison.*", "figures") for path in folder.glob(name)), None)
    if existing and not (folder / storage.PLAN).exists():
        raise InputError(f"--output_dir {folder} holds {existing.name}, which could be overwritten. Choose another.")
    require_outside(folder, flags)
    return folder


def _write_sample_atomically(folder: Path) -> list[str]:
    """Return the synthetic source's and target's paths. Another command may be reading them meanwhile."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        return [str(path.replace(folder / path.name)) for path in write_sample(Path(scratch))]


class Plan:
    """The runs that a command asks for.

    Attributes:
        runs: The requested runs, by name.
        all_runs: Those, and the runs of a preset's other tables.
        layout: The content of plan.json, which says which runs fill which table.
    """

    def __init__(self, comparison: ComparisonSettings, flags: Flags, method_flags: Mapping[str, Flags]) -> None:
        self.comparison = comparison
        self.flags = {**_PRESET_FLAGS[comparison.preset], **flags} if comparison.preset else flags
        self.folder = _output_folder(flags)
        self.work_dir = self.folder / "_work"
        self._method_flags = method_flags
        self.release = storage.Release(self.folder)
        self._file_digests = cache(file_digests)
        # Every method is scored by the groups that any of them is trained by.
        columns = [each["group_column"] for each in (flags, *method_flags.values()) if "group_column" in each]
        self._default_flags = {"by": columns[0]} if columns else {}

        if comparison.preset:
            experiments, requested = _paper_experiments(comparison, self.flags)
        else:
            experiments = [self._user_experiment()]
            requested = [experiments[0].name]
        self.runs: dict[str, PlannedRun] = {}
        self.all_runs: dict[str, PlannedRun] = {}
        self.layout = {
            "baseline": comparison.baseline,
            "tables": [self._add_experiment(experiment, experiment.name in requested) for experiment in experiments],
        }

    def _user_experiment(self) -> Experiment:
        if self.comparison.data_dir or self.comparison.tables:
            raise InputError("--data_dir and --tables belong to a preset. Add --preset small or --preset paper.")
        settings = self.release.settings(self.flags)
        paths = [settings.job.source, settings.job.target]
        if settings.job.target is None:
            say("No --target was given, so this runs on a synthetic sample, which says nothing about real text.")
            paths = _write_sample_atomically(self.work_dir)
        title = " to ".join(Path(path).name for path in paths if path)
        condition = Condition(title, {"source": paths[0], "target": paths[1]})
        default_rule = "noise_robust" if settings.job.model_name_or_path == AUTO else "soft_mixing"
        methods = [str(settings.weighting.rule or default_rule)]
        return Experiment("own", "Comparison", methods, list(range(5)), [condition], curves=True)

    def _add_experiment(self, experiment: Experiment, is_requested: bool) -> JsonObject:
        """Plan the experiment's runs, and return its entry in plan.json."""
        methods = self.comparison.methods or experiment.methods
        if self.comparison.baseline not in methods:
            methods = [self.comparison.baseline, *methods]
        seeds = self.comparison.seed_list or experiment.seeds
        cells = []
        for condition in experiment.conditions:
            names = {}
            for method in methods:
                runs = self._plan_runs(condition, method, seeds)
                names[method] = [run.name for run in runs]
                self.all_runs.update(zip(names[method], runs))
                if is_requested:
                    self.runs.update(zip(names[method], runs))
            cells.append({"title": condition.title, "published": condition.published, "runs": names})
        entry = {"name": experiment.name, "title": experiment.title}
        return {**entry, "seeds": seeds, "curves": experiment.curves, "cells": cells}

    def _hashed_flags(self, settings: Settings) -> Flags:
        """Return the flags that go into a run's name."""
        flags = self.release.naming_flags(settings, self._file_digests)
        return {name: value for name, value in flags.items() if name not in _SET_FOR_EACH_RUN}

    def _plan_runs(self, condition: Condition, full_method: str, seeds: Sequence[int]) -> list[PlannedRun]:
        """Return a run for each seed. `full_method` may have flags, as in `loss+epsilon=0`."""
        method = full_method.partition("+")[0]
        if method not in METHODS:
            hint = suggestion(method, METHODS)
            raise InputError(f'The method "{method}" is unknown. Choose from: {listing(METHODS)}.{hint}')
        method_flags = self._method_flags.get(full_method, {})
        shared = listing(name for name in method_flags if _SHARED_FLAGS.fullmatch(name))
        if shared:
            raise InputError(f"Methods share {shared}, so {full_method} cannot have its own. Pass it as a flag.")
        pretraining = self.release.settings({**self.flags, **condition.shared_flags})
        has_source = bool(pretraining.job.source and pretraining.job.source_epochs)
        if method in _NEED_SOURCE and not has_source:
            raise InputError(f"The method {method} needs a --source, and --source_epochs above 0.")

        flags = {**self._default_flags, **self.flags, **condition.shared_flags, **condition.finetuning_flags}
        if full_method in condition.tested_every_epoch:
            flags["test_every_epoch"] = True
        settings = self.release.settings({**flags, **method_flags})
        _check_run_settings(settings)
        pretrained_name = None
        if has_source and method not in ("tgt_only", "all"):
            pretrained_name = _digest(_pretraining_flags(self._hashed_flags(pretraining)))
        suffix = _digest(self._hashed_flags(settings), pretrained_name)
        settings = self.release.with_rule(settings, method if method in RULES else "uniform")
        description = describe(settings, self._file_digests)
        run = PlannedRun(f"{method}-{suffix}", method, None, settings, pretraining, pretrained_name, description)
        if method == "src_only":
            return [run] * len(seeds)
        return [replace(run, name=f"{method}-seed{seed}-{suffix}", seed=seed) for seed in seeds]
