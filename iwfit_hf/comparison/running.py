"""What a worker does: time a few steps, pre-train, or run one method with one seed."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import torch
from transformers import Trainer, TrainingArguments

from ..data.flipping import flip_labels
from ..data.problems import IN_WORDS, SINGLE
from ..jobs import backbones, transfer
from ..jobs.arguments import training_arguments
from ..jobs.description import content_digest, file_digests
from ..jobs.encoding import encode
from ..jobs.heads import match_classes
from ..jobs.settings import Settings
from ..jobs.stages import fine_tuning, watch_classifier
from ..jobs.target import Target
from ..trainer import InstanceWeightedTrainer
from ..weighting.rules import RULES
from . import row_groups, storage
from .planning import Run
from .scoring import Scorer

STAGE_NOTES = "comparison_stage.json"
_NO_SOURCE = {"source": None, "label_map": None}


def weights_digest(stage: Path) -> str:
    return content_digest(file_digests(stage, "*.safetensors"))


@contextmanager
def _scratch(settings: Settings, work: Path, **changes: Any) -> Iterator[TrainingArguments]:
    with tempfile.TemporaryDirectory(dir=work) as folder:
        # The data seed fixes the samples. The batch order must follow the run's own seed.
        own = {"output_dir": folder, "data_seed": None, "disable_tqdm": True, "report_to": "none"}
        yield training_arguments(settings.changed(**own, **changes))


def measure(settings: Settings, work: Path) -> dict[str, float]:
    """The rows that there are, and the seconds that one takes to train on and to score."""
    with _scratch(settings, work) as args:
        target, source, start = transfer.prepare(settings)
        for data in filter(None, [target, source]):
            if data.problem != SINGLE:
                raise ValueError(
                    f"A comparison needs one class a row, and this data has {IN_WORDS[data.problem]}. Pass "
                    f"--{'source_' * (data is source)}problem_type {SINGLE}, or compare two models by iwfit evaluate."
                )
        arguments, _ = fine_tuning(start, target, args)
    rows, size = arguments["train_dataset"], args.per_device_train_batch_size
    model, rng = start.model.to(args.device), np.random.default_rng(0)
    optimizer = torch.optim.Adam(model.parameters(), lr=0, fused=True)
    found: dict[str, float] = {name: len(split) for name, split in target.splits.items()}
    for name, training in [("train_seconds", True), ("score_seconds", False)]:
        times: list[float] = []
        while len(times) < 3 or (len(times) < 20 and sum(times) < 2):
            began = time.monotonic()
            batch = arguments["data_collator"]([rows[place] for place in rng.integers(len(rows), size=size)])
            with torch.set_grad_enabled(training):
                loss = model.train(training)(**{key: part.to(model.device) for key, part in batch.items()}).loss
            if training:
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
            loss.item()  # waits for the device
            times.append(time.monotonic() - began)
        found[name] = float(np.median(times)) / size
    return found | {"source": len(source.splits["train"]) if source else 0}


def pretrain(settings: Settings, work: Path, stage: Path) -> None:
    with _scratch(settings, work, save_strategy="epoch", load_best_model_at_end=True) as args:
        target, source, start = transfer.prepare(settings)
        assert source
        _, results = transfer.pretrain(start, source, settings, args)
        words = row_groups.source_words(source.splits["train"], target.splits["train"])
        made = Path(args.output_dir, "_stages/source")
        storage.write(made / STAGE_NOTES, {"source_words": words, "results": results})
        stage.parent.mkdir(exist_ok=True)
        made.rename(stage)


def _as_compared(target: Target, settings: Settings) -> Target:
    splits, own, rng = datasets.DatasetDict(target.splits), settings.own, np.random.default_rng(settings.flags["seed"])
    for name in ("train", "validation") if own.flip_labels else ():
        splits[name] = flip_labels(splits[name], own.flip_labels, own.flip_to, rng)
    if own.validation_only:
        splits["test"] = splits["validation"]
    return replace(target, splits=splits)


def _compare(kind: str, settings: Settings, args: TrainingArguments, source_words: list[str] | None) -> dict[str, Any]:
    clean, source, start = transfer.prepare(settings)
    target = _as_compared(clean, settings)
    groups = row_groups.rare_class(clean.splits["train"], target.splits["test"])
    if source_words is not None:
        groups |= row_groups.by_words(target.splits["test"], source_words)
    if source:  # which only the method `all` has
        match_classes(start.model, start.labels, list(dict.fromkeys(source.labels)), "Source")
        start = replace(start, labels=backbones.classes(start.model))
    arguments, test_rows = fine_tuning(start, target, args)
    if source:
        weight = dict.fromkeys(target.carried, 1.0)
        arguments["train_dataset"] += [row | weight for row in encode(source, "train", start.model, start.tokenizer)]
    arguments["eval_dataset"].sort(key=lambda row: len(row["input_ids"]))  # less padding
    configs: dict[str, Any] = {"weighting": target.weighting, "finetuning": settings.finetuning}
    trainer = Trainer(**arguments) if kind == "stock" else InstanceWeightedTrainer(**arguments, **configs)
    watch_classifier(trainer)
    trainer.add_callback(scorer := Scorer(trainer, test_rows, settings.own.test_every_epoch))
    began = time.monotonic()
    trainer.evaluate() if kind == "src_only" else trainer.train()
    return {
        "train_rows": 0 if kind == "src_only" else len(trainer.train_dataset),
        "train_seconds": round(time.monotonic() - began - scorer.seconds, 1),
        "device": args.device.type,
        **scorer.results(),
        "groups": {name: storage.pack(rows) for name, rows in groups.items() if rows.any()},
    }


def run_method(run: Run, work: Path, stage: Path | None, path: Path) -> None:
    about, own, words = run.about, run.settings.own, None
    settings = run.settings.changed(rule=run.kind if run.kind in RULES else "uniform", seed=about["seed"] or 0)
    if stage:
        settings = settings.changed(**_NO_SOURCE, model_name_or_path=str(stage), pooling=None, word_vectors=None)
        words, about = storage.read(stage / STAGE_NOTES)["source_words"], about | {"pretrained": weights_digest(stage)}
    elif run.kind == "all":
        settings = settings.changed(id_column=None)  # the source's rows have none
    elif own.source and own.source_epochs:
        settings = settings.changed(**_NO_SOURCE)
    if run.kind == "src_only":
        settings = settings.changed(dataloader_drop_last=False)
    with _scratch(settings, work, save_strategy="no", load_best_model_at_end=False) as args:
        results = _compare(run.kind, settings, args, words)
    versions = {name: version(name) for name in ("torch", "transformers")}
    storage.write(path, about | {"versions": versions} | results)
