"""How long a comparison will take, from a few timed steps, and then from the tasks that have ended."""

import math
from itertools import islice
from time import monotonic

from ..jobs.settings import Flags
from .planning import Run
from .workers import Task

_SETUP_SECONDS = 2.0
_SECONDS_TO_READ_A_ROW = 3e-4


def _rows(flags: Flags, speed: dict[str, float], name: str, limit: str) -> float:
    return min(speed[name], flags[limit] or math.inf)


def _seconds(speed: dict[str, float], read: float, trained: float, scored: float) -> float:
    work = trained * speed["train_seconds"] + scored * speed["score_seconds"]
    return _SETUP_SECONDS + read * _SECONDS_TO_READ_A_ROW + work


def of_pretraining(flags: Flags, speed: dict[str, float]) -> float:
    rows = _rows(flags, speed, "source", "max_source_samples")
    return _seconds(speed, 2 * rows, rows * flags["source_epochs"], speed["validation"] * flags["source_epochs"])


def of_run(run: Run, speed: dict[str, float]) -> float:
    flags, test = run.settings.flags, speed["validation" if run.settings.own.validation_only else "test"]
    rows = _rows(flags, speed, "train", "max_train_samples")
    if run.kind == "src_only":
        return _seconds(speed, rows + test, 0, speed["validation"] + test)
    if run.kind == "all":
        rows += _rows(flags, speed, "source", "max_source_samples")
    step = flags["per_device_train_batch_size"] * flags["gradient_accumulation_steps"]
    epochs = flags["max_steps"] * step / rows if flags["max_steps"] > 0 else flags["num_train_epochs"]
    scored = speed["validation"] * math.ceil(epochs) + test * (epochs if flags["test_every_epoch"] else 2)
    return _seconds(speed, rows + test, rows * epochs, scored)


def in_words(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


class Forecast:
    """Plays the workers' schedule through, since they idle during a pre-training and beside a last, long run."""

    def __init__(self, tasks: list[Task], seconds: dict[str, float], jobs: int) -> None:
        self.left, self.seconds, self.jobs = {task.name: task for task in tasks}, seconds, jobs
        self.starts: dict[str, float] = {}
        self.expected = self.spent = 1.0

    def started(self, name: str) -> None:
        self.starts[name] = monotonic()

    def ended(self, name: str, seconds: float | None) -> None:
        """`seconds` is None for a task that failed."""
        del self.left[name]
        if seconds is not None:
            self.expected, self.spent = self.expected + self.seconds[name], self.spent + seconds

    def remaining(self) -> float:
        clock, now, pace = 0.0, monotonic(), self.spent / self.expected
        ends = {
            name: max(start + pace * self.seconds[name] - now, 0)
            for name, start in self.starts.items()
            if name in self.left
        }
        waiting = {name: task for name, task in self.left.items() if name not in ends}
        while waiting or ends:
            ready = (name for name, task in waiting.items() if task.after not in waiting and task.after not in ends)
            for name in list(islice(ready, self.jobs - len(ends))):
                ends[name] = clock + pace * self.seconds[name]
                del waiting[name]
            clock = ends.pop(min(ends, key=ends.__getitem__))
        return clock

    def __str__(self) -> str:
        return in_words(self.remaining())
