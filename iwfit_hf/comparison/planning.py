"""Turns a comparison's settings into runs, and into the layout of the tables that they fill."""

import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cache
from pathlib import Path
from typing import Any

from ..data.synthetic import write_sample
from ..jobs.arguments import require_known_metric, training_arguments
from ..jobs.description import describe, file_digests
from ..jobs.folder import require_outside
from ..jobs.settings import Flags, Settings
from ..messages import listing, say, suggestion
from . import presets, storage
from .presets import Cell, Table
from .settings import METHODS, NEED_SOURCE, SET_FOR_EACH_RUN, RunSettings, Study, digest, of_pretraining

# A method's own flags come after the shared pre-training, and must leave the scored rows as they are.
_NOT_OWN = re.compile(
    r"source.*|target|model_name_or_path|pooling|word_vectors|label_map|max_(source|eval|predict)_samples|seed|"
    r"data_seed|validation_only|(text|text_pair|label|date)_column|date_format|.*_from|rule|output_dir|encoding|"
    r"separator|header|sheet|config_name|corrections|problem_type|split_column|"
    + "|".join(one.name for one in fields(Study))
)


@dataclass
class Run:
    name: str
    kind: str
    settings: Settings
    shared: Settings  # those that pre-training has
    stage: str | None  # the name of the pre-trained model that it starts from
    about: dict[str, Any]


def _refuse_meaningless(settings: Settings) -> None:
    flags = settings.flags
    if flags["push_to_hub"]:
        raise ValueError("A comparison keeps no fine-tuned model to push. Use --push_to_hub with `iwfit train`.")
    if flags["eval_strategy"] != "epoch" or flags["eval_delay"]:
        raise ValueError("A comparison validates after every epoch. Leave out --eval_strategy and --eval_delay.")
    if flags["num_train_epochs"] <= 0 and flags["max_steps"] <= 0:
        raise ValueError("--num_train_epochs must be above 0. The method src_only is the one that does not fine-tune.")
    require_known_metric(flags["metric_for_best_model"])
    training_arguments(settings.changed(report_to="none"))


def _checked_folder(given: Flags) -> Path:
    folder = Path(given.get("output_dir") or "outputs/compare").expanduser()
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"--output_dir {folder} is a file. Name a folder.")
    if (folder / storage.PLAN).exists():
        storage.read(folder / storage.PLAN)
    elif found := next((path for name in ("comparison.*", "figures") for path in folder.glob(name)), None):
        raise ValueError(f"--output_dir {folder} holds {found.name}, which could be overwritten. Choose another.")
    require_outside(folder, given)
    return folder


class Plan:
    """`runs` are those that the command asks for, and `known` all that `layout` names."""

    def __init__(self, study: Study, given: Flags) -> None:
        self.study, self.given = study, {**presets.FLAGS[study.preset], **given} if study.preset else given
        self.folder = _checked_folder(given)
        self.work, self._digests = self.folder / "_work", cache(file_digests)
        tables, wanted = presets.study(study, self.given) if study.preset else ([self._own_table()], ["own"])
        self.known: dict[str, Run] = {}
        self.runs: dict[str, Run] = {}
        self.layout = {"baseline": study.baseline, "tables": [self._lay_out(t, t.name in wanted) for t in tables]}

    def _own_table(self) -> Table:
        if self.study.data_dir or self.study.tables:
            raise ValueError("--data_dir and --tables belong to a preset. Add --preset small or --preset paper.")
        settings = RunSettings.completed(self.given)
        data = {"source": settings.own.source, "target": settings.own.target}
        if data["target"] is None:
            say("No --target was given, so this runs on a synthetic sample, which says nothing about real text.")
            self.work.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self.work) as scratch:  # another command may be reading them
                data = dict(
                    zip(data, (str(path.replace(self.work / path.name)) for path in write_sample(Path(scratch))))
                )
        title = " to ".join(Path(name).name for name in data.values() if name)
        return Table("own", "Comparison", [settings.flags["rule"]], list(range(5)), [Cell(title, data)], True)

    def _lay_out(self, table: Table, wanted: bool) -> dict[str, Any]:
        methods, seeds, cells = self.study.methods or table.methods, self.study.seeds or table.seeds, []
        methods = [*[self.study.baseline] * (self.study.baseline not in methods), *methods]
        for cell in table.cells:
            runs = {method: self._runs(cell, method, seeds) for method in methods}
            named = {run.name: run for row in runs.values() for run in row}
            self.known |= named
            self.runs |= named if wanted else {}
            names = {method: [run.name for run in row] for method, row in runs.items()}
            cells.append({"title": cell.title, "published": cell.published, "runs": names})
        return {"name": table.name, "title": table.title, "seeds": seeds, "curves": table.curves, "cells": cells}

    def _described(self, settings: Settings) -> dict[str, Any]:
        found = describe(settings, self._digests).settings
        return {name: value for name, value in found.items() if name not in SET_FOR_EACH_RUN}

    def _runs(self, cell: Cell, method: str, seeds: Sequence[int]) -> list[Run]:
        kind, own = method.partition("+")[0], self.study.own_flags.get(method, {})
        if kind not in METHODS:
            raise ValueError(
                f'The method "{kind}" is unknown. Choose from: {listing(METHODS)}.{suggestion(kind, METHODS)}'
            )
        if wrong := list(filter(_NOT_OWN.fullmatch, own)):
            raise ValueError(f"Methods share {listing(wrong)}, so {method} cannot have its own. Pass it as a flag.")
        shared = RunSettings.completed({**self.given, **cell.shared})
        pretrained = bool(shared.own.source and shared.own.source_epochs)
        if kind in NEED_SOURCE and not pretrained:
            raise ValueError(f"The method {kind} needs a --source, and --source_epochs above 0.")
        traced = {"test_every_epoch": True} if method in cell.traced else {}
        _refuse_meaningless(
            settings := RunSettings.completed({**self.given, **cell.shared, **cell.own, **traced, **own})
        )
        chosen, starts_pretrained = self._described(settings), pretrained and kind not in ("tgt_only", "all")
        stage, runs = digest(of_pretraining(self._described(shared))) if starts_pretrained else None, []
        for seed in [None] * len(seeds) if kind == "src_only" else seeds:  # nothing of src_only's is random
            name = "-".join([kind, *[f"seed{seed}"] * (seed is not None), digest(chosen, stage)])
            runs.append(Run(name, kind, settings, shared, stage, {"method": kind, "seed": seed, "settings": chosen}))
        return runs
