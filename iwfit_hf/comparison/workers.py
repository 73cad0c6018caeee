"""Runs tasks side by side, one to a core or one to a GPU, each with a log file of its own."""

import logging
import multiprocessing
import os
import signal
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import datasets
import torch
import transformers


@dataclass
class Task:
    name: str
    work: Callable[[], Any]
    log: Path
    after: str | None = None  # the task that must succeed first


@dataclass
class Outcome:
    seconds: float = 0.0
    value: Any = None
    error: str | None = None
    warnings: list[str] = field(default_factory=list)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def gpus() -> list[str]:
    """Their names, as `CUDA_VISIBLE_DEVICES` takes them."""
    count, visible = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[:count] if visible else [str(number) for number in range(count)]


@contextmanager
def _logged_to(path: Path) -> Iterator[None]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8", buffering=1) as log, redirect_stdout(log), redirect_stderr(log):
        transformers.logging.disable_default_handler()
        transformers.logging.add_handler(handler := logging.StreamHandler(log))
        try:
            yield
        finally:
            logging.getLogger("transformers").removeHandler(handler)
            transformers.logging.enable_default_handler()


def _attempt(task: Task) -> Outcome:
    outcome, start = Outcome(), time.monotonic()
    with _logged_to(task.log), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            outcome.value = task.work()
        except Exception as error:  # one run's failure must not cost the others
            traceback.print_exc()
            outcome.error = str(error) if isinstance(error, ValueError | OSError) else f"{error!r}; see {task.log}"
    outcome.warnings = [str(one.message) for one in caught if issubclass(one.category, UserWarning)]
    outcome.seconds = time.monotonic() - start
    return outcome


def _end_with(parent: Any) -> None:
    parent.join()
    os._exit(1)


def _start_worker(devices: Any) -> None:
    if (device := devices.get()) is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = device
    os.environ["RAYON_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the command too, which ends its workers
    threading.Thread(target=_end_with, args=[multiprocessing.parent_process()], daemon=True).start()


class Workers:
    """Processes that last for the whole comparison. A single job without a GPU runs in this process."""

    def __init__(self, jobs: int, devices: list[str]) -> None:
        self.jobs, self.pool = jobs, None
        if jobs > 1 or devices:
            context = multiprocessing.get_context("spawn")
            queue = context.Queue()
            for number in range(jobs):
                queue.put(devices[number % len(devices)] if devices else None)
            self.pool = ProcessPoolExecutor(jobs, context, _start_worker, (queue,))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, *_: Any) -> None:
        if self.pool:
            # The pool has no public way to stop running work before Python 3.14.
            for process in list(self.pool._processes.values()) if kind else ():  # noqa: SLF001
                process.terminate()
            self.pool.shutdown(cancel_futures=True)

    def _submit(self, task: Task) -> Future:
        if self.pool:
            return self.pool.submit(_attempt, task)
        done: Future = Future()
        done.set_result(_attempt(task))
        return done

    def run(self, tasks: list[Task], check: Callable[[Task], None] = lambda _: None) -> Iterator[tuple[Task, Outcome]]:
        """Yield each task as it ends. `check` sees a task just before it starts, and may raise."""
        waiting, unfinished, failed = list(tasks), {task.name for task in tasks}, set()
        running: dict[Future, Task] = {}
        while waiting or running:
            for task in [task for task in waiting if task.after not in unfinished][: self.jobs - len(running)]:
                waiting.remove(task)
                if task.after in failed:
                    yield task, Outcome(error=f"{task.after} failed")
                else:
                    check(task)
                    running[self._submit(task)] = task
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                task = running.pop(future)
                try:
                    outcome = future.result()
                except BrokenProcessPool:
                    raise OSError(
                        "A worker was killed, perhaps for lack of memory. Repeat the command with fewer --jobs; "
                        "finished runs are kept."
                    ) from None
                unfinished.remove(task.name)
                failed |= {task.name} if outcome.error else set()
                yield task, outcome
