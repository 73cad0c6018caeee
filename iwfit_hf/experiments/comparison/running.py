"""What a worker does: time a few steps, pre-train, or run one method with one seed."""

import tempfile
import time
from argparse import Namespace
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import HfArgumentParser, Trainer

from ...data.flipping import flip_labels
from ...messages import say
from ...trainer import InstanceWeightedTrainer
from ...weighting.rules import RULES
from ..command_line import parse, training_arguments
from ..encoding import encode
from ..transfer import TransferJob
from . import flags as compare_flags
from . import row_groups, storage
from .identity import content_digest
from .scoring import Scorer

STAGE_NOTES = "comparison_stage.json"
_QUIET = {"resume_from_checkpoint": None, "disable_tqdm": True, "report_to": "none"}
_UNSAVED = {"save_strategy": "no", "load_best_model_at_end": False}
_NO_SOURCE = {"source": None, "label_map": None}


class ComparedJob(TransferJob):
    """Run several methods over several seeds, and say whether they differ."""

    _command = "iwfit compare"

    def __init__(self, flags: Namespace, scratch: str, **changes: Any) -> None:
        flags = Namespace(**vars(flags) | _QUIET | {"output_dir": scratch} | changes)
        super().__init__(flags, training_arguments(flags))
        self.args.data_seed = None  # it has fixed the samples; the batch order must follow the run's seed

    @classmethod
    def _add_flags(cls, parser: HfArgumentParser) -> None:
        compare_flags.add_study_flags(parser)
        compare_flags.add_run_flags(parser)
        super()._add_flags(parser)

    @classmethod
    def read_flags(cls, argv: Sequence[str], model_defaults: bool = True) -> Namespace:
        return parse(cls._parser(), argv, cls._defaults if model_defaults else lambda _: {})

    def measure(self) -> dict[str, float]:
        """The rows that there are, and the seconds that one takes to train on and to score."""
        arguments = self.trainer_arguments()
        rows, size = arguments["train_dataset"], self.args.per_device_train_batch_size
        model, rng = self.model.to(self.args.device), np.random.default_rng(0)
        optimizer = torch.optim.Adam(model.parameters(), lr=0, fused=True)
        found: dict[str, float] = {name: len(split) for name, split in self._target.splits.items()}
        found["source"] = len(self._source["train"]) if self._source else 0
        for name, training in [("train_seconds", True), ("score_seconds", False)]:
            times: list[float] = []
            while len(times) < 3 or (len(times) < 20 and sum(times) < 2):
                start = time.monotonic()
                batch = arguments["data_collator"]([rows[place] for place in rng.integers(len(rows), size=size)])
                with torch.set_grad_enabled(training):
                    loss = model.train(training)(**{key: part.to(model.device) for key, part in batch.items()}).loss
                if training:
                    loss.backward()
                    optimizer.step()
                    optimizer.zero_grad()
                loss.item()  # waits for the device
                times.append(time.monotonic() - start)
            found[name] = float(np.median(times)) / size
        return found

    def leave_stage(self, folder: Path) -> None:
        assert self._source
        self.pretrain()
        made = self._stage_folder("source")
        words = row_groups.source_words(self._source["train"], self._target.splits["train"])
        storage.write(made / STAGE_NOTES, {"source_words": words, "results": self._results})
        folder.parent.mkdir(exist_ok=True)
        if not folder.exists():  # another command may have made it meanwhile
            made.rename(folder)

    def _spoil_labels(self) -> None:
        splits, flags = self._target.splits, self._flags
        rng = np.random.default_rng(self.args.seed)
        for name in ("train", "validation") if flags.flip_labels else ():
            splits[name] = flip_labels(splits[name], flags.flip_labels, flags.flip_to, rng)

    def _trainer(self, kind: str) -> Trainer:
        source_ids = self._adopt_source_labels() if kind == "all" else []
        source_names = [self.model.config.id2label[row] for row in source_ids]
        arguments = self.trainer_arguments()
        if kind == "all":
            assert self._source
            ids = [self.model.config.label2id[name] for name in source_names]
            weight = {self._flags.weight_column: 1.0} if self._flags.weight_column else {}
            arguments["train_dataset"] += [
                row | weight for row in encode(self._source["train"], self.tokenizer, ids, {})
            ]
        arguments["eval_dataset"].sort(key=lambda row: len(row["input_ids"]))  # less padding
        if kind == "stock":
            return Trainer(**arguments)
        return InstanceWeightedTrainer(**arguments, weighting=self.weighting, finetuning=self.finetuning)

    def compare(self, kind: str, source_words: list[str] | None) -> dict[str, Any]:
        splits = self._target.splits
        clean = splits["train"]
        self._spoil_labels()
        if self._flags.validation_only:
            splits["test"] = splits["validation"]
        groups = row_groups.rare_class(clean, splits["test"])
        if source_words is not None:
            groups |= row_groups.by_words(splits["test"], source_words)
        trainer = self._trainer(kind)
        scorer = Scorer(trainer, self._test_rows, self._flags.test_every_epoch)
        trainer.add_callback(scorer)
        start = time.monotonic()
        trainer.evaluate() if kind == "src_only" else trainer.train()
        seconds = time.monotonic() - start - scorer.seconds
        say("Scoring the test rows")
        return {
            "train_rows": 0 if kind == "src_only" else len(trainer.train_dataset),
            "train_seconds": round(seconds, 1),
            "device": self.args.device.type,
            **scorer.results(),
            "groups": {name: storage.pack(rows) for name, rows in groups.items() if rows.any()},
        }


def measure(flags: Namespace, work: Path) -> dict[str, float]:
    with tempfile.TemporaryDirectory(dir=work) as scratch:
        return ComparedJob(flags, scratch).measure()


def pretrain(flags: Namespace, work: Path, stage: Path) -> None:
    with tempfile.TemporaryDirectory(dir=work) as scratch:
        ComparedJob(flags, scratch, save_strategy="epoch", load_best_model_at_end=True).leave_stage(stage)


def run_method(flags: Namespace, work: Path, stage: Path | None, kind: str, about: dict[str, Any], path: Path) -> None:
    changes = _UNSAVED | {"rule": kind if kind in RULES else "uniform", "seed": about["seed"] or 0}
    words = None
    if stage:
        changes |= _NO_SOURCE | {"model_name_or_path": str(stage), "pooling": None, "word_vectors": None}
        notes = storage.read(stage / STAGE_NOTES)
        words = notes["source_words"]
        about = about | {"pretrained": content_digest(stage, "*.safetensors")}
    elif kind == "all":
        changes["id_column"] = None  # the source's rows have none
    elif flags.source and flags.source_epochs:
        changes |= _NO_SOURCE
    with tempfile.TemporaryDirectory(dir=work) as scratch:
        results = ComparedJob(flags, scratch, **changes).compare(kind, words)
    versions = {name: version(name) for name in ("torch", "transformers")}
    storage.write(path, about | {"versions": versions} | results)
