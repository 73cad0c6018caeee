"""What a worker does: time a few steps, pre-train, or run one method with one seed."""

import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import datasets
import numpy as np
import torch
from transformers import Trainer, TrainingArguments

from ..data.labels import PROBLEM_DESCRIPTIONS, SINGLE_LABEL
from ..jobs import transfer
from ..jobs.arguments import choose_metric, training_arguments
from ..jobs.description import content_digest, file_digests
from ..jobs.encoding import encode
from ..jobs.flags import Flags
from ..jobs.heads import match_classes, output_names
from ..jobs.settings import Settings
from ..jobs.stages import add_classifier_callbacks, fine_tuning_arguments
from ..jobs.target import Target
from ..trainer import InstanceWeightedTrainer
from ..utils.messages import InputError
from . import row_groups, storage
from .estimates import Measurement
from .flipping import flip_labels
from .planning import PlannedRun
from .scoring import ScoringCallback

_PRETRAINING_RECORD = "comparison_stage.json"
_NO_SOURCE = {"source": None, "label_map": None}


def weights_digest(model_dir: Path) -> str:
    return content_digest(file_digests(model_dir, "*.safetensors"))


@contextmanager
def _temporary_arguments(settings: Settings, work_dir: Path, **changes: object) -> Iterator[TrainingArguments]:
    """Yield `TrainingArguments` whose `output_dir` is deleted afterwards."""
    with tempfile.TemporaryDirectory(dir=work_dir) as folder:
        # The data seed fixes the samples. The batch order must follow the run's own seed.
        settings = settings.with_flags(
            output_dir=folder, data_seed=None, disable_tqdm=True, report_to="none", **changes
        )
        yield training_arguments(settings)


def _median_seconds(step: Callable[[], None]) -> float:
    times: list[float] = []
    while len(times) < 3 or (len(times) < 20 and sum(times) < 2):
        start = time.monotonic()
        step()
        times.append(time.monotonic() - start)
    return float(np.median(times))


def measure(settings: Settings, work_dir: Path) -> Measurement:
    """Check the data, count its rows, and time a few steps of training and of scoring."""
    with _temporary_arguments(settings, work_dir) as args:
        _, target, source, backbone = transfer.prepare(settings)
        for flag, data in [("--problem_type", target), ("--source_problem_type", source)]:
            if data and data.problem != SINGLE_LABEL:
                raise InputError(
                    f"A comparison needs one class a row, and this data has {PROBLEM_DESCRIPTIONS[data.problem]}. "
                    f"Pass {flag} {SINGLE_LABEL}, or compare two models by iwfit evaluate."
                )
        if settings.flags["by"]:  # A wrong column should stop the command before any run.
            row_groups.subgroups(target.splits[_scored_split(settings.flags)], settings.flags["by"])
        arguments, _ = fine_tuning_arguments(backbone, target, args)
    rows = arguments["train_dataset"]
    batch_size = args.per_device_train_batch_size
    model = backbone.model.to(args.device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0, fused=True)
    rng = np.random.default_rng(0)

    def step(training: bool) -> None:
        batch = arguments["data_collator"]([rows[index] for index in rng.integers(len(rows), size=batch_size)])
        with torch.set_grad_enabled(training):
            loss = model.train(training)(**{name: tensor.to(model.device) for name, tensor in batch.items()}).loss
        if training:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        loss.item()  # waits for the device

    return Measurement(
        rows={**target.splits.num_rows, "source": len(source.splits["train"]) if source else 0},
        train_seconds=_median_seconds(lambda: step(training=True)) / batch_size,
        score_seconds=_median_seconds(lambda: step(training=False)) / batch_size,
    )


def pretrain(settings: Settings, work_dir: Path, model_dir: Path) -> None:
    """Pre-train on the source. `model_dir` appears only when the model is complete."""
    with _temporary_arguments(settings, work_dir, save_strategy="epoch", load_best_model_at_end=True) as args:
        _, target, source, backbone = transfer.prepare(settings)
        assert source
        _, results = transfer.pretrain(backbone, source, target.seen, settings, args)
        words = row_groups.source_words(source.splits["train"], target.splits["train"])
        saved = Path(args.output_dir, "_stages/source")
        storage.write(saved / _PRETRAINING_RECORD, {"source_words": words, "results": results})
        model_dir.parent.mkdir(exist_ok=True)
        saved.rename(model_dir)


def _scored_split(flags: Flags) -> str:
    return "validation" if flags["validation_only"] else "test"


def _apply_run_settings(target: Target, flags: Flags) -> Target:
    """Apply `--flip_labels` and `--validation_only`."""
    splits = datasets.DatasetDict(target.splits)
    if flags["flip_labels"]:
        rng = np.random.default_rng(flags["seed"])
        for name in ("train", "validation"):
            splits[name] = flip_labels(splits[name], flags["flip_labels"], flags["flip_to"], rng)
    splits["test"] = splits[_scored_split(flags)]
    return replace(target, splits=splits)


def _train_and_score(
    method: str, settings: Settings, args: TrainingArguments, source_words: list[str] | None
) -> storage.JsonObject:
    settings, target, source, backbone = transfer.prepare(settings)
    flags = settings.flags
    # Groups go by the labels before any are flipped, so that every seed has the same rows in them.
    scored = target.splits[_scored_split(flags)]
    groups = row_groups.rare_class(target.splits["train"], scored)
    if source_words is not None:
        groups |= row_groups.by_words(scored, source_words)
    subgroups = row_groups.subgroups(scored, flags["by"]) if flags["by"] else {}
    groups |= subgroups

    target = _apply_run_settings(target, flags)
    choose_metric(args, settings, target.problem, target.validates_by_group and method != "stock")
    if source:  # Only the method `all` still has one.
        match_classes(backbone.model, backbone.labels, list(dict.fromkeys(source.labels)), "Source")
        backbone = replace(backbone, labels=output_names(backbone.model.config))
    arguments, test_rows = fine_tuning_arguments(backbone, target, args)
    if source:
        source_rows = encode(source, "train", backbone.model, backbone.tokenizer)
        arguments["train_dataset"] += [row | dict.fromkeys(target.weighting_columns, 1.0) for row in source_rows]
    arguments["eval_dataset"].sort(key=lambda row: len(row["input_ids"]))  # for less padding
    if method == "stock":
        trainer = Trainer(**arguments)
    else:
        trainer = InstanceWeightedTrainer(**arguments, weighting=target.weighting, finetuning=settings.finetuning)
    add_classifier_callbacks(trainer, patience=flags["early_stopping_patience"])
    scoring = ScoringCallback(trainer, test_rows, flags["test_every_epoch"])
    trainer.add_callback(scoring)

    start = time.monotonic()
    if method == "src_only":
        trainer.evaluate()
    else:
        trainer.train()
    return {
        "train_rows": 0 if method == "src_only" else len(trainer.train_dataset),
        "train_seconds": round(time.monotonic() - start - scoring.seconds, 1),
        "device": args.device.type,
        **scoring.results(),
        "subgroups": list(subgroups),
        "groups": {name: storage.pack(mask) for name, mask in groups.items() if mask.any()},
    }


def run_method(run: PlannedRun, work_dir: Path, pretrained: Path | None, path: Path) -> None:
    """Train and score one run, and write its results to `path`."""
    record: storage.JsonObject = {"method": run.method, "seed": run.seed, "settings": run.resolved_flags}
    settings = run.settings.with_flags(rule=run.resolved_flags["rule"], seed=run.seed or 0)
    source_words = None
    if pretrained:
        settings = settings.with_flags(
            **_NO_SOURCE, model_name_or_path=str(pretrained), pooling=None, word_vectors=None
        )
        source_words = storage.read(pretrained / _PRETRAINING_RECORD)["source_words"]
        record["pretrained"] = weights_digest(pretrained)
    elif run.method == "all":
        settings = settings.with_flags(id_column=None)  # The source's rows have no ids.
    elif settings.flags["source"] and settings.flags["source_epochs"]:  # tgt_only
        settings = settings.with_flags(**_NO_SOURCE)
    if run.method == "src_only":
        settings = settings.with_flags(dataloader_drop_last=False)
    record["versions"] = {name: version(name) for name in ("torch", "transformers")}
    with _temporary_arguments(settings, work_dir, save_strategy="no", load_best_model_at_end=False) as args:
        record |= _train_and_score(run.method, settings, args, source_words)
    storage.write(path, record)
