"""What a worker does: time a few steps, pre-train, or train and score one method with one seed."""

import math
import re
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pandas as pd
import torch
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..data.labels import SINGLE_LABEL, label_names
from ..data.options import require_column
from ..data.repeats import column_values
from ..data.splits import CLUSTER, with_column
from ..evaluation.passes import predict_with_trainer
from ..evaluation.problems import RARE_CLASS_RATIO, SingleLabelProblem, output_names, problem_for
from ..finetuning.layer_groups import frozen
from ..history.columns import group_names
from ..jobs import transfer
from ..jobs.arguments import choose_metric, training_arguments
from ..jobs.callbacks import set_callbacks
from ..jobs.defaults import uses_recipe
from ..jobs.encoding import all_texts, encode
from ..jobs.flags import Flags, RunSettings
from ..jobs.folder import content_digest, describe, file_digests
from ..jobs.heads import match_outputs
from ..jobs.settings import Settings
from ..jobs.stages import fine_tuning_arguments, ready_trainer
from ..jobs.target import Target
from ..trainer import InstanceWeightedTrainer
from ..utils.messages import InputError, listing
from . import storage
from .planning import PlannedRun

FREQUENT_WORD_COUNT = 1000
_SETUP_SECONDS = 2.0
_SECONDS_TO_READ_A_ROW = 3e-4
_PRETRAINING_RECORD = "comparison_stage.json"
_SCHEDULE_FLAGS = ["learning_rate", "warmup_steps", "num_train_epochs", "early_stopping_patience"]
_NO_SOURCE = {"source": None, "label_map": None}


def flipped(labels: np.ndarray, classes: int, share: float, kind: str, rng: np.random.Generator) -> np.ndarray:
    """Move that share of the labels to any other class, or to the one just before or after their own."""
    rows = rng.permutation(len(labels))[: round(share * len(labels))]
    old = labels[rows]
    result = labels.copy()
    if kind == "random":
        result[rows] = (old + rng.integers(1, classes, len(rows))) % classes
    else:
        result[rows] = old + np.select([old == 0, old == classes - 1], [1, -1], rng.choice([-1, 1], len(rows)))
    return result


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())


def _frequent_words(split: datasets.Dataset) -> set[str]:
    counts = Counter(word for text in all_texts(split) for word in _words(text))
    return {word for word, _ in counts.most_common(FREQUENT_WORD_COUNT)}


def words_of_source(source: datasets.Dataset, target: datasets.Dataset) -> list[str]:
    """Return the words that are frequent in the source and not in the target."""
    return sorted(_frequent_words(source) - _frequent_words(target))


def by_words(test: datasets.Dataset, words: list[str]) -> dict[str, np.ndarray]:
    """Return masks of the rows that have none of the source's words, and of those that have some."""
    vocabulary = set(words)
    names = [name for name in ("text", "text_pair") if name in test.column_names]
    texts = map(" ".join, zip(*(column_values(test, name) for name in names)))
    target_only = np.array([vocabulary.isdisjoint(_words(text)) for text in texts])
    return {"target-only": target_only, "overlap": ~target_only}


def subgroups(test: datasets.Dataset, column: str) -> dict[str, np.ndarray]:
    """Return a mask of the rows for each pair of a value of the column and a class."""
    groups = group_names(column_values(test, require_column(test.column_names, column, "--by")))
    labels = np.array(label_names(test))[column_values(test, "label")]
    if len(set(groups)) > len(groups) / 2:
        raise InputError(
            f'--by "{column}" has {len(set(groups)):,} different values in the {len(groups):,} scored rows. Choose a '
            "column of few values, such as a source or a language."
        )
    return {
        f"{column} {group}, class {label}": (groups == group) & (labels == label)
        for group, label in sorted(set(zip(groups, labels)))
    }


def rare_class(train: datasets.Dataset, test: datasets.Dataset) -> dict[str, np.ndarray]:
    """Return a mask of the rarest class's rows, if that class is rare."""
    classes, counts = np.unique(column_values(train, "label"), return_counts=True)
    rarest = int(classes[counts.argmin()])
    if counts.min() * RARE_CLASS_RATIO > counts.max():
        return {}
    return {f"rare class {train.features['label'].names[rarest]}": column_values(test, "label") == rarest}


class ScoringCallback(TrainerCallback):
    """Keeps the best epoch's parameters in memory, since a compared run writes no checkpoint."""

    def __init__(self, trainer: Trainer, test_rows: list[dict], test_every_epoch: bool) -> None:
        self.seconds = 0.0  # spent on the test rows
        self._trainer = trainer
        self._test_every_epoch = test_every_epoch
        self._rows = test_rows
        self._curves: dict[str, list[float]] = {"epoch": [], "validation": [], "test": []}
        self._best_rank = (-np.inf, -np.inf)
        self._best_index = 0
        self._best_parameters: dict[str, torch.Tensor] = {}
        self._scores: dict[int, storage.JsonObject] = {}  # by the index of the evaluation

    def _score(self, index: int) -> storage.JsonObject:
        """Return the scores at that evaluation. Unless they are known, the model must be as it was then."""
        if index not in self._scores:
            start = time.monotonic()
            problem = problem_for(self._trainer.model.config)
            true = np.array([row["labels"] for row in self._rows])
            predicted = problem.decode_logits(predict_with_trainer(self._trainer, self._rows))
            self._scores[index] = {
                "epoch": self._curves["epoch"][index],
                "validation_accuracy": self._curves["validation"][index],
                "test_accuracy": problem.compute_metric("accuracy", true, predicted),
                "test_macro_f1": problem.compute_metric("macro_f1", true, predicted),
                "correct": storage.pack(predicted == true),
            }
            self.seconds += time.monotonic() - start
        return self._scores[index]

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        index = len(self._curves["epoch"])
        self._curves["epoch"].append(state.epoch or 0)
        self._curves["validation"].append(kwargs["metrics"]["eval_accuracy"])
        if self._test_every_epoch:
            self._curves["test"].append(self._score(index)["test_accuracy"])
        metric = kwargs["metrics"]["eval_" + args.metric_for_best_model.removeprefix("eval_")]
        rank = (metric if args.greater_is_better else -metric, -kwargs["metrics"]["eval_loss"])  # as in a job
        if rank > self._best_rank or not self._best_parameters:
            self._best_rank = rank
            self._best_index = index
            parameters = kwargs["model"].state_dict()
            self._best_parameters = {name: tensor.to("cpu", copy=True) for name, tensor in parameters.items()}

    def results(self) -> storage.JsonObject:
        """Score the last and the best epoch, once training has ended. This leaves the model at its best epoch."""
        last = self._score(len(self._curves["epoch"]) - 1)
        self._trainer.model.load_state_dict(self._best_parameters)
        best = self._score(self._best_index)
        return {"test_rows": len(self._rows), "curves": self._curves, "best": best, "last": last}


def weights_digest(model_dir: Path) -> str:
    return content_digest(file_digests(model_dir, "*.safetensors"))


def _require_unchanged_files(run: PlannedRun) -> None:
    changes = listing(describe(run.settings).changes_since(run.description, RunSettings))
    if changes:
        raise InputError(
            f"Since the comparison began, {changes}, and runs on two versions cannot be compared. Put the earlier one "
            "back, or repeat the command to run all on the new one."
        )


@contextmanager
def _prepared(
    run: PlannedRun, settings: Settings, work_dir: Path, **changes: object
) -> Iterator[tuple[transfer.Prepared, TrainingArguments]]:
    """Read the run's data and model. Yield them with `TrainingArguments` whose `output_dir` is deleted afterwards."""
    with tempfile.TemporaryDirectory(dir=work_dir) as folder:
        # The data seed fixes the samples. The batch order must follow the run's own seed.
        changes |= {"output_dir": folder, "data_seed": None, "disable_tqdm": True, "report_to": "none"}
        training_arguments(settings.with_flags(**changes))  # chooses the device, on which some defaults depend
        try:
            prepared = transfer.prepare(settings)
        finally:  # A file that is half saved may not be readable at all.
            _require_unchanged_files(run)
        yield prepared, training_arguments(prepared.settings.with_flags(**changes))


@dataclass(frozen=True)
class Measurement:
    """The size of some data and a model's speed on it, from which the time of each run is estimated."""

    rows: dict[str, int]  # in "train", "validation", "test" and "source"
    defaults: Flags  # those that the data and the model have decided
    train_seconds: float  # for one row
    score_seconds: float

    def _seconds(self, read: float, trained: float, scored: float) -> float:
        """Estimate the time to read, train on and score those numbers of rows."""
        work = trained * self.train_seconds + scored * self.score_seconds
        return _SETUP_SECONDS + read * _SECONDS_TO_READ_A_ROW + work

    def pretraining_seconds(self, run: PlannedRun) -> float:
        job = run.pretraining_settings.job
        rows = min(self.rows["source"], job.max_source_samples or math.inf)
        return self._seconds(2 * rows, rows * job.source_epochs, self.rows["validation"] * job.source_epochs)

    def run_seconds(self, run: PlannedRun) -> float:
        settings = run.settings.with_defaults(**self.defaults)
        job = settings.job
        train = min(self.rows["train"], job.max_train_samples or math.inf)
        test = self.rows[_scored_split(job)]
        if run.method == "src_only":
            return self._seconds(train + test, 0, self.rows["validation"] + test)
        if run.method == "all":
            train += min(self.rows["source"], job.max_source_samples or math.inf)
        args = training_arguments(settings.with_flags(report_to="none"))
        rows_per_step = args.per_device_train_batch_size * args.gradient_accumulation_steps
        epochs = args.max_steps * rows_per_step / train if args.max_steps > 0 else args.num_train_epochs
        scored = self.rows["validation"] * math.ceil(epochs) + test * (epochs if job.test_every_epoch else 2)
        return self._seconds(train + test, train * epochs, scored)


def _decided_flags(before: Settings, after: Settings) -> dict[str, Any]:
    return {name: value for name, value in after.flags.items() if value != before.flags.get(name)}


def _median_seconds(step: Callable[[], None]) -> float:
    times: list[float] = []
    while len(times) < 3 or (len(times) < 20 and sum(times) < 2):
        start = time.monotonic()
        step()
        times.append(time.monotonic() - start)
    return float(np.median(times))


def measure(run: PlannedRun, settings: Settings, work_dir: Path) -> Measurement:
    """Check the data, count its rows, and time a few steps of training and of scoring."""
    with _prepared(run, settings, work_dir) as ((decided, target, source, backbone), args):
        for flag, data in [("--problem_type", target), ("--source_problem_type", source)]:
            if data and not isinstance(data.problem, SingleLabelProblem):
                raise InputError(
                    f"A comparison needs single-label data, and this data has {data.problem.description}. "
                    f"Pass {flag} {SINGLE_LABEL}, or compare two models by iwfit evaluate."
                )
        if settings.job.by:  # A wrong column should stop the command before any run.
            subgroups(target.splits[_scored_split(settings.job)], settings.job.by)
        arguments = fine_tuning_arguments(backbone, target, args)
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

    with frozen(model, decided.finetuning.freeze):
        train_seconds = _median_seconds(lambda: step(training=True)) / batch_size
    return Measurement(
        rows={**target.splits.num_rows, "source": len(source.splits["train"]) if source else 0},
        defaults=_decided_flags(settings, decided),
        train_seconds=train_seconds,
        score_seconds=_median_seconds(lambda: step(training=False)) / batch_size,
    )


def pretrain(run: PlannedRun, work_dir: Path, model_dir: Path) -> None:
    """Pre-train on the source. `model_dir` appears only when the model is complete."""
    keeping_best = {"save_strategy": "epoch", "load_best_model_at_end": True}
    with _prepared(run, run.pretraining_settings, work_dir, **keeping_best) as (prepared, args):
        settings, target, source, backbone = prepared
        assert source
        _, results = transfer.pretrain(backbone, source, target.seen, settings, args)
        words = words_of_source(source.splits["train"], target.splits["train"])
        saved = Path(args.output_dir, "_stages/source")
        storage.write(saved / _PRETRAINING_RECORD, {"source_words": words, "results": results})
        model_dir.parent.mkdir(exist_ok=True)
        saved.rename(model_dir)


def _scored_split(job: RunSettings) -> str:
    return "validation" if job.validation_only else "test"


def _apply_run_settings(target: Target, job: RunSettings, seed: int) -> Target:
    """Apply `--flip_labels` and `--validation_only`."""
    splits = datasets.DatasetDict(target.splits)
    if job.flip_labels:
        rng = np.random.default_rng(seed)
        for name in ("train", "validation"):
            labels = flipped(
                column_values(splits[name], "label"), len(target.labels), job.flip_labels, job.flip_to, rng
            )
            splits[name] = with_column(splits[name], "label", labels)
    splits["test"] = splits[_scored_split(job)]
    return replace(target, splits=splits)


def _train_and_score(
    method: str, prepared: transfer.Prepared, args: TrainingArguments, source_words: list[str] | None
) -> storage.JsonObject:
    settings, target, source, backbone = prepared
    job = settings.job
    # Groups go by the labels before any are flipped, so that every seed has the same rows in them.
    scored = target.splits[_scored_split(job)]
    groups = rare_class(target.splits["train"], scored)
    if source_words is not None:
        groups |= by_words(scored, source_words)
    by_column = subgroups(scored, job.by) if job.by else {}
    groups |= by_column
    clusters = pd.Series(np.arange(len(scored))).groupby(column_values(scored, CLUSTER)).indices.values()

    target = _apply_run_settings(target, job, settings.seed)
    by_group = target.validates_by_group and method != "stock"
    choose_metric(args, settings, target.problem, by_group)
    if source:  # Only the method `all` still has one.
        labels = column_values(source.splits["train"], "label")
        match_outputs(backbone.model, backbone.trained, source.problem, labels, "Source")
        backbone = replace(backbone, labels=output_names(backbone.model.config))
    arguments = fine_tuning_arguments(backbone, target, args)
    test_rows = encode(target, "test", backbone.model, backbone.tokenizer)
    if source:
        source_rows = encode(source, "train", backbone.model, backbone.tokenizer)
        arguments["train_dataset"] += [row | dict.fromkeys(target.weighting_columns, 1.0) for row in source_rows]
    arguments["eval_dataset"].sort(key=lambda row: len(row["input_ids"]))  # for less padding
    set_callbacks(args, job.early_stopping_patience)
    if method == "stock":
        trainer = Trainer(**arguments)
    else:
        trainer = InstanceWeightedTrainer(**arguments, weighting=target.weighting, finetuning=settings.finetuning)
    ready_trainer(trainer, by_group)
    scoring = ScoringCallback(trainer, test_rows, job.test_every_epoch)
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
        "subgroups": list(by_column),
        "same_cluster": [rows.tolist() for rows in clusters if len(rows) > 1],
        "groups": {name: storage.pack(mask) for name, mask in groups.items() if mask.any()},
    }


def run_method(run: PlannedRun, work_dir: Path, pretrained: Path | None, path: Path) -> None:
    """Train and score one run, and write its results to `path`."""
    record: storage.JsonObject = {"method": run.method, "seed": run.seed}
    settings = run.settings.with_flags(seed=run.seed or 0)
    source_words = None
    if pretrained:
        settings = settings.with_flags(
            **_NO_SOURCE, model_name_or_path=str(pretrained), pooling=None, word_vectors=None
        )
        source_words = storage.read(pretrained / _PRETRAINING_RECORD)["source_words"]
        record["pretrained"] = weights_digest(pretrained)
    elif run.method == "all":
        settings = settings.with_flags(id_column=None)  # The source's rows have no ids.
    elif settings.job.source and settings.job.source_epochs:  # tgt_only
        settings = settings.with_flags(**_NO_SOURCE)
    if run.method == "src_only":
        settings = settings.with_flags(dataloader_drop_last=False)
    if run.method == "stock" and uses_recipe(settings):  # Its rate and schedule suit frozen layers and a fitted head.
        settings = settings.with_flags(**{name: settings.flags[name] for name in _SCHEDULE_FLAGS})
    record["versions"] = {name: version(name) for name in ("torch", "transformers")}
    with _prepared(run, settings, work_dir, save_strategy="no", load_best_model_at_end=False) as (prepared, args):
        record["settings"] = run.description.settings | _decided_flags(settings, prepared.settings)
        record |= _train_and_score(run.method, prepared, args, source_words)
    storage.write(path, record)
