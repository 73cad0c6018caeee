"""Estimates how long a comparison will take, from a few timed steps."""

import math
from dataclasses import dataclass

from ..jobs.flags import Flags
from .planning import PlannedRun

_SETUP_SECONDS = 2.0
_SECONDS_TO_READ_A_ROW = 3e-4


@dataclass(frozen=True)
class Measurement:
    rows: dict[str, int]  # in "train", "validation", "test" and "source"
    train_seconds: float  # for one row
    score_seconds: float

    def seconds(self, read: float, trained: float, scored: float) -> float:
        """Estimate the time to read, train on and score those numbers of rows."""
        work = trained * self.train_seconds + scored * self.score_seconds
        return _SETUP_SECONDS + read * _SECONDS_TO_READ_A_ROW + work


def pretraining_seconds(flags: Flags, measured: Measurement) -> float:
    rows = min(measured.rows["source"], flags["max_source_samples"] or math.inf)
    epochs = flags["source_epochs"]
    return measured.seconds(2 * rows, rows * epochs, measured.rows["validation"] * epochs)


def run_seconds(run: PlannedRun, measured: Measurement) -> float:
    flags = run.settings.flags
    train = min(measured.rows["train"], flags["max_train_samples"] or math.inf)
    validation = measured.rows["validation"]
    test = validation if flags["validation_only"] else measured.rows["test"]
    if run.method == "src_only":
        return measured.seconds(train + test, 0, validation + test)
    if run.method == "all":
        train += min(measured.rows["source"], flags["max_source_samples"] or math.inf)
    rows_per_step = flags["per_device_train_batch_size"] * flags["gradient_accumulation_steps"]
    epochs = flags["max_steps"] * rows_per_step / train if flags["max_steps"] > 0 else flags["num_train_epochs"]
    scored = validation * math.ceil(epochs) + test * (epochs if flags["test_every_epoch"] else 2)
    return measured.seconds(train + test, train * epochs, scored)


def parallel_seconds(seconds: list[float], jobs: int) -> float:
    """Estimate the time for tasks of those lengths when `jobs` of them run at once."""
    if not seconds:
        return 0.0
    rounds = math.ceil(len(seconds) / jobs)
    return max(rounds * sum(seconds) / len(seconds), *seconds)
