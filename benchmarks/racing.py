"""Races the swap against the stock Trainer. Times are those of whole `train()` and `predict()` calls."""

import copy
import statistics
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import datasets
import transformers as tf

from iwfit_hf import InstanceWeightedTrainer

from common import DEVICE, now, peak_megabytes

STOCK: dict[str, Any] = {"cls": tf.Trainer}
OURS: dict[str, Any] = {"cls": InstanceWeightedTrainer}
GROUP_BY_LENGTH = {"train_sampling_strategy": "group_by_length"}
SORTED = {"sort": True}


def sample(folder: str, count: int) -> list[dict]:
    rows = datasets.load_dataset(folder, split="train").shuffle(seed=0)
    return rows.select(range(min(count, len(rows)))).to_list()


def encoded(texts: list[str], tokenizer: Any, max_length: int, padding: bool | str = False) -> list[dict]:
    """The labels are arbitrary, since only the time is wanted."""
    options = {"truncation": True, "max_length": max_length, "padding": padding}
    return [{**tokenizer(text, **options), "labels": n % 5} for n, text in enumerate(texts)]


@dataclass
class Race:
    model: Any
    rows: list[dict]
    collator: Any
    batch: int = 32
    settings: dict[str, Any] = field(default_factory=dict)

    def trainer(self, folder: str, cls: type, model: Any = None, sort: bool = False, **changes: Any) -> tf.Trainer:
        sizes = {"per_device_train_batch_size": self.batch, "per_device_eval_batch_size": self.batch}
        quiet = {"save_strategy": "no", "disable_tqdm": True, "dataloader_pin_memory": DEVICE == "cuda"}
        args = tf.TrainingArguments(folder, **{"num_train_epochs": 1} | sizes | quiet | self.settings | changes)
        rows = sorted(self.rows, key=lambda row: len(row["input_ids"])) if sort else self.rows
        trainer = cls(copy.deepcopy(model or self.model), args, self.collator, rows)
        trainer.remove_callback(tf.PrinterCallback)
        return trainer

    def real_share(self) -> float:
        """The share of real tokens among the positions of the batches, with the rows in their order."""
        starts = range(0, len(self.rows), self.batch)
        masks = [self.collator(self.rows[start : start + self.batch])["attention_mask"] for start in starts]
        return sum(mask.sum().item() for mask in masks) / sum(mask.numel() for mask in masks)

    def _speeds(self, work: Callable[[tf.Trainer], Any], runners: Mapping[str, dict], rounds: int) -> dict:
        """The first runner's seconds, and how many times as fast the others are: medians over alternating rounds."""
        seconds: dict[str, list[float]] = {name: [] for name in runners}
        with tempfile.TemporaryDirectory() as folder:
            warm_up = replace(self, rows=self.rows[: self.batch if DEVICE == "cuda" else 2])
            for options in runners.values():
                warm_up.trainer(folder, **options, max_steps=1).train()
            for number in range(rounds):
                for name in list(runners)[:: -1 if number % 2 else 1]:
                    trainer = self.trainer(folder, **runners[name])
                    start = now()
                    work(trainer)
                    seconds[name].append(now() - start)
        first, *others = runners
        ratios = {name: [a / b for a, b in zip(seconds[first], seconds[name])] for name in others}
        spreads = {f"{name}_range": [min(own), max(own)] for name, own in ratios.items()}
        medians = {name: statistics.median(own) for name, own in ratios.items()}
        return {f"{first}_seconds": statistics.median(seconds[first]), **medians, **spreads}

    def training(self, rounds: int, **runners: dict) -> dict:
        runners = runners or {"stock": STOCK, "group_by_length": STOCK | GROUP_BY_LENGTH, "ours": OURS}
        return self._speeds(lambda trainer: trainer.train(), runners, rounds)

    def predicting(self, rounds: int, work: str = "predict", **runners: dict) -> dict:
        runners = runners or {"stock": STOCK, "ours": OURS}
        return self._speeds(lambda trainer: getattr(trainer, work)(trainer.train_dataset), runners, rounds)

    def memory(self, steps: int = 3) -> dict:
        with tempfile.TemporaryDirectory() as folder:
            stock, ours = (peak_megabytes(self.trainer(folder, **one, max_steps=steps).train) for one in (STOCK, OURS))
        return {"stock_megabytes": stock, "ours_share": ours / stock}
