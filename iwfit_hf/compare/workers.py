"""Runs work items in parallel, one to a core or a GPU, each with its own log file."""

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
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, Self

import datasets
import torch
import transformers

from ..utils.messages import is_user_error


@dataclass
class WorkItem:
    name: str
    work: Callable[[], object]
    log: Path
    after: str | None = None  # the name of the item that must succeed first
    expected_seconds: float = 0.0


@dataclass
class WorkResult:
    seconds: float = 0.0
    value: Any = None
    error: str | None = None
    warnings: list[str] = field(default_factory=list)


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def visible_gpus() -> list[str]:
    """Return the GPUs' names, as `CUDA_VISIBLE_DEVICES` takes them."""
    count = torch.cuda.device_count()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[:count] if visible else [str(number) for number in range(count)]


@contextmanager
def _logged_to(path: Path) -> Iterator[None]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8", buffering=1) as log, redirect_stdout(log), redirect_stderr(log):
        transformers.logging.disable_default_handler()
        handler = logging.StreamHandler(log)
        transformers.logging.add_handler(handler)
        try:
            yield
        finally:
            logging.getLogger("transformers").removeHandler(handler)
            transformers.logging.enable_default_handler()


def _run_item(item: WorkItem) -> WorkResult:
    result = WorkResult()
    start = time.monotonic()
    with _logged_to(item.log), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            result.value = item.work()
        except Exception as error:  # one run's failure must not cost the others
            traceback.print_exc()
            result.error = str(error) if is_user_error(error) else f"{error!r}; see {item.log}"
    result.warnings = [str(warning.message) for warning in caught if issubclass(warning.category, UserWarning)]
    result.seconds = time.monotonic() - start
    return result


def _exit_with_parent(parent: BaseProcess) -> None:
    parent.join()
    os._exit(1)


def _start_worker(devices: multiprocessing.Queue) -> None:
    device = devices.get()
    if device is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = device
    os.environ["RAYON_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the command too, which ends its workers
    threading.Thread(target=_exit_with_parent, args=[multiprocessing.parent_process()], daemon=True).start()


class Workers:
    """Processes that last for the whole comparison. A single job without a GPU runs in this process."""

    def __init__(self, jobs: int, devices: list[str]) -> None:
        self.jobs = jobs
        self.pool = None
        if jobs > 1 or devices:
            context = multiprocessing.get_context("spawn")
            queue = context.Queue()
            for number in range(jobs):
                queue.put(devices[number % len(devices)] if devices else None)
            self.pool = ProcessPoolExecutor(jobs, context, _start_worker, (queue,))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        if self.pool and error_type:
            # The pool has no public way to stop running work before Python 3.14.
            for process in list(self.pool._processes.values()):  # noqa: SLF001
                process.terminate()
        if self.pool:
            self.pool.shutdown(cancel_futures=True)

    def _submit(self, item: WorkItem) -> Future:
        if self.pool:
            return self.pool.submit(_run_item, item)
        done: Future = Future()
        done.set_result(_run_item(item))
        return done

    def run(
        self, items: list[WorkItem], before_start: Callable[[WorkItem], None] = lambda _: None
    ) -> Iterator[tuple[WorkItem, WorkResult]]:
        """Yield each item as it ends. `before_start` is called with an item just before it starts, and may raise."""
        waiting = list(items)
        unfinished = {item.name for item in items}
        failed = set()
        running: dict[Future, WorkItem] = {}
        while waiting or running:
            ready = [item for item in waiting if item.after not in unfinished]
            for item in ready[: self.jobs - len(running)]:
                waiting.remove(item)
                if item.after in failed:
                    yield item, WorkResult(error=f"{item.after} failed")
                else:
                    before_start(item)
                    running[self._submit(item)] = item
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                item = running.pop(future)
                try:
                    result = future.result()
                except BrokenProcessPool:
                    raise OSError(
                        "A worker was killed, perhaps for lack of memory. Repeat the command with fewer --jobs; "
                        "finished runs are kept."
                    ) from None
                unfinished.remove(item.name)
                if result.error:
                    failed.add(item.name)
                yield item, result
