"""Turns a command line into runs, and into the layout of the tables that they fill."""

import re
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...data.synthetic import write_sample
from ...messages import listing, say
from ...step.refusals import check_schedule
from .. import flags as flag_groups
from ..command_line import training_arguments
from . import flags as compare_flags
from . import identity, presets, storage
from .presets import Cell, Table
from .running import ComparedJob

# A method's own flags come after the shared pre-training, and must leave the scored rows as they are.
_NOT_OWN = re.compile(
    r"source.*|target|model_name_or_path|pooling|word_vectors|label_map|max_(source|eval|predict)_samples|seed|"
    r"data_seed|validation_only|(text|text_pair|label|date)_column|date_format|.*_from|rule|output_dir|encoding|"
    r"separator|header|sheet|config_name"
)


@dataclass
class Run:
    name: str
    kind: str
    flags: Namespace
    shared: Namespace  # the flags that pre-training has
    stage: str | None  # the name of the pre-trained model that it starts from
    about: dict[str, Any]


def _parse(argv: Sequence[str]) -> Namespace:
    flags = ComparedJob.read_flags(argv)
    if flags.preset and flags.model_name_or_path == "cnn":
        flags.pooling = None  # it is meant for the study's LSTM
    return flags


def _refuse_meaningless(flags: Namespace) -> None:
    if flags.push_to_hub:
        raise ValueError("A comparison keeps no fine-tuned model to push. Use --push_to_hub with `iwfit train`.")
    if flags.eval_strategy != "epoch" or flags.eval_delay:
        raise ValueError("A comparison validates after every epoch. Leave out --eval_strategy and --eval_delay.")
    if flags.num_train_epochs <= 0 and flags.max_steps <= 0:
        raise ValueError("--num_train_epochs must be above 0. The method src_only is the one that does not fine-tune.")
    if flags.metric_for_best_model.removeprefix("eval_") not in ("accuracy", "macro_f1", "loss"):
        raise ValueError(f"--metric_for_best_model {flags.metric_for_best_model} must be accuracy, macro_f1 or loss.")
    flag_groups.weighting_config(flags)
    check_schedule(training_arguments(flags), flag_groups.finetuning_config(flags))


class Plan:
    """`runs` are those that the command asks for, and `known` all that `layout` names."""

    def __init__(self, argv: Sequence[str]) -> None:
        self.argv = list(argv)
        if preset := _parse(argv).preset:
            self.argv = [*presets.FLAGS[preset].split(), *argv]
        self.flags = flags = _parse(self.argv)
        self.folder = Path(flags.output_dir or "outputs/compare").expanduser()
        self.work = self.folder / "_work"
        self._defaults = vars(ComparedJob.read_flags([], model_defaults=False))
        self._digests: dict[Path, str] = {}
        self._check_folder()
        self.baseline = flags.baseline or "uniform"
        tables, wanted = self._preset_tables() if preset else self._own_table()
        self.known: dict[str, Run] = {}
        self.runs: dict[str, Run] = {}
        self.layout = {"baseline": self.baseline, "tables": [self._lay_out(t, t.name in wanted) for t in tables]}

    def _check_folder(self) -> None:
        folder = self.folder
        if folder.exists() and not folder.is_dir():
            raise ValueError(f"--output_dir {folder} is a file. Name a folder.")
        if (folder / storage.PLAN).exists():
            storage.read(folder / storage.PLAN)
        elif found := next((path for name in ("comparison.*", "figures") for path in folder.glob(name)), None):
            raise ValueError(f"--output_dir {folder} holds {found.name}, which could be overwritten. Choose another.")
        for data in filter(None, (self.flags.source, self.flags.target)):
            if folder.resolve().is_relative_to(Path(data).expanduser().resolve()):
                raise ValueError(f"--output_dir {folder} is inside {data}, and would be read as data. Choose another.")

    def _methods(self, default: Sequence[str]) -> list[str]:
        methods = compare_flags.split_methods(self.flags.methods) if self.flags.methods else default
        return list(dict.fromkeys([*[self.baseline] * (self.baseline not in methods), *methods]))

    def _own_table(self) -> tuple[list[Table], list[str]]:
        flags, data = self.flags, []
        if flags.data_dir or flags.tables:
            raise ValueError("--data_dir and --tables belong to a preset. Add --preset small or --preset paper.")
        if flags.target is None:
            if flags.source:
                raise ValueError("--source needs a --target. To train on one data set alone, pass it as --target.")
            say("No --target was given, so this runs on a synthetic sample, which says nothing about real text.")
            self.work.mkdir(parents=True, exist_ok=True)
            flags.source, flags.target = map(str, write_sample(self.work))
            data = ["--source", flags.source, "--target", flags.target]
        title = " to ".join(Path(name).name for name in (flags.source, flags.target) if name)
        seeds = compare_flags.read_seeds(flags.seeds or ["5"])
        return [Table("own", "Comparison", self._methods([flags.rule]), seeds, [Cell(title, data)], True)], ["own"]

    def _preset_tables(self) -> tuple[list[Table], list[str]]:
        flags = self.flags
        if not flags.data_dir or flags.source or flags.target:
            raise ValueError("A preset takes its data from --data_dir, and no --source or --target.")
        wanted = presets.chosen_tables(flags.tables and compare_flags.split_list(flags.tables))
        tables = presets.study(flags, wanted)
        for table in tables:
            table.methods = self._methods(table.methods)
            table.seeds = compare_flags.read_seeds(flags.seeds) if flags.seeds else table.seeds
        return tables, wanted

    def _lay_out(self, table: Table, wanted: bool) -> dict[str, Any]:
        cells = []
        for cell in table.cells:
            shared = _parse([*self.argv, *cell.shared])
            runs = {method: self._runs(cell, shared, method, table.seeds) for method in table.methods}
            named = {run.name: run for row in runs.values() for run in row}
            self.known |= named
            self.runs |= named if wanted else {}
            names = {method: [run.name for run in row] for method, row in runs.items()}
            cells.append({"title": cell.title, "published": cell.published, "runs": names})
        return {"name": table.name, "title": table.title, "seeds": table.seeds, "curves": table.curves, "cells": cells}

    def _runs(self, cell: Cell, shared: Namespace, method: str, seeds: list[int]) -> list[Run]:
        kind, words = compare_flags.read_method(method)
        own = [word[2:] for word in words if word.startswith("--")]
        if wrong := [name for name in own if _NOT_OWN.fullmatch(name) or name in identity.STUDY_FLAGS]:
            raise ValueError(f"Methods share {listing(wrong)}, so {method} cannot have its own. Pass it as a flag.")
        pretrained = bool(shared.source and shared.source_epochs)
        if kind in compare_flags.NEED_SOURCE and not pretrained:
            raise ValueError(f"The method {kind} needs a --source, and --source_epochs above 0.")
        traced = ["--test_every_epoch"] * (method in cell.traced)
        flags = _parse([*self.argv, *cell.shared, *cell.own, *traced, *words])
        _refuse_meaningless(flags)
        chosen = identity.settings(flags, self._defaults, self._digests)
        stage = None
        if pretrained and kind not in ("tgt_only", "all"):
            stage = identity.digest(identity.of_pretraining(identity.settings(shared, self._defaults, self._digests)))
        runs = []
        for seed in [None] * len(seeds) if kind == "src_only" else seeds:  # nothing of src_only's is random
            name = "-".join([kind, *[f"seed{seed}"] * (seed is not None), identity.digest(chosen, stage)])
            runs.append(Run(name, kind, flags, shared, stage, {"method": kind, "seed": seed, "settings": chosen}))
        return runs
