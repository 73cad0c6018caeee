"""Turns a comparison's settings into runs, and into the layout of the tables that they fill."""

import re
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cache
from pathlib import Path

from ..data.labels import SINGLE_LABEL
from ..data.synthetic import write_sample
from ..jobs.arguments import require_known_metric, training_arguments
from ..jobs.description import describe, file_digests
from ..jobs.flags import ComparisonSettings, Flags, RunSettings
from ..jobs.folder import require_outside
from ..jobs.migrations import ADDED_BY_VERSION_3, IN_NAMES_OF_VERSION_1, earlier_defaults
from ..jobs.settings import Settings
from ..jobs.transfer import transfer_settings
from ..utils.messages import InputError, listing, say, suggestion
from ..weighting.rules import RULES
from . import presets, storage
from .presets import Condition, Experiment
from .settings import (
    METHODS,
    NEED_SOURCE,
    SET_FOR_EACH_RUN,
    digest,
    pretraining_flags,
)
from .storage import JsonObject

# Methods share the pre-trained model and the scored rows, so none may set these flags for itself.
_SHARED_FLAGS = re.compile(
    r"source.*|target|model_name_or_path|pooling|word_vectors|label_map|max_(source|eval|predict)_samples|seed|"
    r"data_seed|validation_only|(text|text_pair|label|date)_column|date_format|(validation|test)_from|by|rule|"
    r"output_dir|encoding|separator|header|sheet|config_name|corrections|problem_type|split_column|"
    + "|".join(field.name for field in fields(ComparisonSettings))
)


@dataclass
class PlannedRun:
    """One method with one seed, under one condition."""

    name: str  # ends in a hash of the settings, so that a finished run is found again
    method: str  # without its own flags
    seed: int | None  # None for src_only, in which nothing is random
    settings: Settings
    pretraining_settings: Settings
    pretrained_name: str | None  # the folder in `_pretrained/` that it starts from
    resolved_flags: Flags  # as stored in the run's file


def _check_run_settings(settings: Settings) -> None:
    flags = settings.flags
    if flags["push_to_hub"]:
        raise InputError("A comparison keeps no fine-tuned model to push. Use --push_to_hub with `iwfit train`.")
    if flags["eval_strategy"] != "epoch" or flags["eval_delay"]:
        raise InputError("A comparison validates after every epoch. Leave out --eval_strategy and --eval_delay.")
    if flags["num_train_epochs"] <= 0 and flags["max_steps"] <= 0:
        raise InputError("--num_train_epochs must be above 0. The method src_only is the one that does not fine-tune.")
    require_known_metric(flags["metric_for_best_model"], SINGLE_LABEL, bool(flags["group_column"]))
    training_arguments(settings.with_flags(report_to="none"))


def _output_folder(flags: Flags) -> Path:
    folder = Path(flags.get("output_dir") or "outputs/compare").expanduser()
    if folder.exists() and not folder.is_dir():
        raise InputError(f"--output_dir {folder} is a file. Name a folder.")
    existing = next((path for name in ("comparison.*", "figures") for path in folder.glob(name)), None)
    if existing and not (folder / storage.PLAN).exists():
        raise InputError(f"--output_dir {folder} holds {existing.name}, which could be overwritten. Choose another.")
    require_outside(folder, flags)
    return folder


def _defaults_version(folder: Path) -> int:
    """Return the version of the defaults that the folder began with. It keeps them, so its runs keep their names."""
    if not (folder / storage.PLAN).exists():
        return storage.FORMAT_VERSION
    version = storage.read(folder / storage.PLAN).get("defaults_version", 1)
    if version < storage.FORMAT_VERSION:
        say(f"{folder} was begun by an earlier release, and keeps its defaults. A new --output_dir has today's.")
    return version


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
        self.flags = {**presets.FLAGS[comparison.preset], **flags} if comparison.preset else flags
        self.folder = _output_folder(flags)
        self.work_dir = self.folder / "_work"
        self._method_flags = method_flags
        self._defaults_version = _defaults_version(self.folder)
        self._file_digests = cache(file_digests)
        # Every method is scored by the groups that any of them is trained by.
        columns = [each["group_column"] for each in (flags, *method_flags.values()) if "group_column" in each]
        self._default_flags = {"by": columns[0]} if columns else {}

        if comparison.preset:
            experiments, requested = presets.paper_experiments(comparison, self.flags)
        else:
            experiments = [self._user_experiment()]
            requested = [experiments[0].name]
        self.runs: dict[str, PlannedRun] = {}
        self.all_runs: dict[str, PlannedRun] = {}
        self.layout = {
            "defaults_version": self._defaults_version,
            "baseline": comparison.baseline,
            "tables": [self._add_experiment(experiment, experiment.name in requested) for experiment in experiments],
        }

    def _settings(self, flags: Flags) -> Settings:
        earlier = earlier_defaults(self._defaults_version, flags)
        settings = transfer_settings(flags, earlier, RunSettings)
        if earlier:  # An earlier release had no defaults that depend on the data.
            settings = settings.with_flags(**settings.flags)
        return settings.with_flags(folds=0)

    def _user_experiment(self) -> Experiment:
        if self.comparison.data_dir or self.comparison.tables:
            raise InputError("--data_dir and --tables belong to a preset. Add --preset small or --preset paper.")
        flags = self._settings(self.flags).flags
        paths = [flags["source"], flags["target"]]
        if flags["target"] is None:
            say("No --target was given, so this runs on a synthetic sample, which says nothing about real text.")
            paths = _write_sample_atomically(self.work_dir)
        title = " to ".join(Path(path).name for path in paths if path)
        condition = Condition(title, {"source": paths[0], "target": paths[1]})
        return Experiment(
            "own", "Comparison", [flags["rule"] or "soft_mixing"], list(range(5)), [condition], curves=True
        )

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
        """Return the flags that go into a run's name: those that affect its result and differ from their defaults."""
        description = describe(settings, self._file_digests)
        if self._defaults_version == 1:
            description.settings.update({name: settings.flags.get(name) for name in IN_NAMES_OF_VERSION_1})
        changed = description.without_defaults(RunSettings)
        if self._defaults_version < 3:
            changed = {
                name: value for name, value in changed.items() if (name, value) not in ADDED_BY_VERSION_3.items()
            }
        return {name: value for name, value in changed.items() if name not in SET_FOR_EACH_RUN}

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
        pretraining = self._settings({**self.flags, **condition.shared_flags})
        has_source = bool(pretraining.flags["source"] and pretraining.flags["source_epochs"])
        if method in NEED_SOURCE and not has_source:
            raise InputError(f"The method {method} needs a --source, and --source_epochs above 0.")

        flags = {**self._default_flags, **self.flags, **condition.shared_flags, **condition.finetuning_flags}
        if full_method in condition.tested_every_epoch:
            flags["test_every_epoch"] = True
        settings = self._settings({**flags, **method_flags})
        _check_run_settings(settings)
        resolved = describe(settings, self._file_digests).settings | {"rule": method if method in RULES else "uniform"}
        pretrained_name = None
        if has_source and method not in ("tgt_only", "all"):
            pretrained_name = digest(pretraining_flags(self._hashed_flags(pretraining)))
        suffix = digest(self._hashed_flags(settings), pretrained_name)
        run = PlannedRun(f"{method}-{suffix}", method, None, settings, pretraining, pretrained_name, resolved)
        if method == "src_only":
            return [run] * len(seeds)
        return [replace(run, name=f"{method}-seed{seed}-{suffix}", seed=seed) for seed in seeds]
