"""Carries out a plan: runs what is missing in parallel, one run to a core or a GPU, and writes the summary."""

import logging
import math
import multiprocessing
import os
import signal
import threading
import time
import traceback
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, Self

import datasets
import torch
import transformers

from ..hub.upload import hide_private_files
from ..jobs.folder import lock
from ..utils.messages import InputError, duration, is_user_error, listing, say, warn
from . import running, storage
from .planning import Plan, PlannedRun
from .running import Measurement
from .summary import write_summary

_SAMPLE_FLAGS = {"source": "max_source_samples", "train": "max_train_samples"}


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
        started: dict[Future, WorkItem] = {}
        while waiting or started:
            ready = [item for item in waiting if item.after not in unfinished]
            for item in ready[: self.jobs - len(started)]:
                waiting.remove(item)
                if item.after in failed:
                    yield item, WorkResult(error=f"{item.after} failed")
                else:
                    before_start(item)
                    started[self._submit(item)] = item
            for future in wait(started, return_when=FIRST_COMPLETED).done:
                item = started.pop(future)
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


def parallel_seconds(seconds: list[float], jobs: int) -> float:
    """Estimate the time for tasks of those lengths when `jobs` of them run at once."""
    if not seconds:
        return 0.0
    rounds = math.ceil(len(seconds) / jobs)
    return max(rounds * sum(seconds) / len(seconds), *seconds)


class Comparison:
    """Runs those of a plan's runs that have not finished."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.pending = {name: run for name, run in plan.runs.items() if not self._run_path(run).exists()}
        self._shown_warnings: set[str] = set()
        for name, run in self.pending.items():
            plan.release.require_comparable(name, run.settings)

    def _run_path(self, run: PlannedRun) -> Path:
        return storage.run_path(self.plan.folder, run.name)

    def _pretrained_dir(self, run: PlannedRun) -> Path | None:
        return self.plan.folder / "_pretrained" / run.pretrained_name if run.pretrained_name else None

    def _work_item(self, name: str, work: partial, after: str | None = None, seconds: float = 0) -> WorkItem:
        return WorkItem(name, work, self.plan.work_dir / "logs" / f"{name}.log", after, seconds)

    def _show_new_warnings(self, result: WorkResult) -> None:
        for message in result.warnings:
            if message not in self._shown_warnings:
                self._shown_warnings.add(message)
                warn(message)

    def _measure(self, pool: Workers) -> dict[str, Measurement]:
        """Measure each pending run's data and speed. This reads all the data, so bad input stops the command here."""
        similar_runs = defaultdict(list)
        for run in self.pending.values():
            job = run.settings.job
            similar_runs[job.source, job.target, job.model_name_or_path, job.max_seq_length].append(run)
        items = []
        groups = {}
        for runs in similar_runs.values():
            limits = {flag: [getattr(run.settings.job, flag) for run in runs] for flag in _SAMPLE_FLAGS.values()}
            largest = {flag: None if None in sizes else max(sizes) for flag, sizes in limits.items()}
            work = partial(running.measure, runs[0], runs[0].settings.with_flags(**largest), self.plan.work_dir)
            items.append(self._work_item(f"check-{runs[0].name}", work))
            groups[items[-1].name] = runs, largest
        measurements = {}
        for item, result in pool.run(items):
            if result.error:
                raise InputError(result.error)
            if item is items[0]:  # Its log says how the files were read, and how their labels were matched.
                say(item.log.read_text(encoding="utf-8").strip())
            self._show_new_warnings(result)
            runs, largest = groups[item.name]
            for split, flag in _SAMPLE_FLAGS.items():
                rows = result.value.rows[split]
                if 0 < rows < (largest[flag] or 0):
                    warn(f"--{flag} is {largest[flag]:,}, and the data has only {rows:,} such rows.")
            measurements.update({run.name: result.value for run in runs})
        return measurements

    def _work_items(self, measurements: dict[str, Measurement]) -> list[WorkItem]:
        """Order the work: pre-training, then a seed at a time, so that an interrupted comparison has whole pairs."""
        pretrainings = {}
        runs = []
        for run in sorted(self.pending.values(), key=lambda run: (run.method == "all", run.seed or 0)):
            pretrained = self._pretrained_dir(run)
            after = None
            if pretrained and not pretrained.exists():
                after = f"pretraining-{run.pretrained_name}"
                work = partial(running.pretrain, run, self.plan.work_dir, pretrained)
                seconds = measurements[run.name].pretraining_seconds(run)
                pretrainings[after] = self._work_item(after, work, None, seconds)
            work = partial(running.run_method, run, self.plan.work_dir, pretrained, self._run_path(run))
            runs.append(self._work_item(run.name, work, after, measurements[run.name].run_seconds(run)))
        return [*pretrainings.values(), *runs]

    def _require_same_pretrained_model(self, item: WorkItem) -> None:
        """Refuse a pre-trained model that was deleted, and came out differently when it was made again."""
        pretrained = self._pretrained_dir(self.pending[item.name]) if item.name in self.pending else None
        if pretrained is None:
            return
        digest = running.weights_digest(pretrained)
        for run in self.plan.all_runs.values():
            path = self._run_path(run)
            if run.pretrained_name == pretrained.name and path.exists() and storage.read(path)["pretrained"] != digest:
                raise InputError(
                    f"{pretrained} is not the model that the finished run {run.name} started from, so new runs would "
                    "not be comparable. Put that model back, or start again in another --output_dir."
                )

    def _seconds_for(self, items: list[WorkItem], jobs: int) -> float:
        """Estimate the time for the items. Runs wait for their pre-training, so the two phases add up."""
        pretrainings = [item.expected_seconds for item in items if item.name not in self.pending]
        runs = [item.expected_seconds for item in items if item.name in self.pending]
        return parallel_seconds(pretrainings, jobs) + parallel_seconds(runs, jobs)

    def _run_items(self, items: list[WorkItem], pool: Workers) -> list[str]:
        remaining = list(items)
        failed = []
        expected_seconds = spent_seconds = 1.0  # Their ratio corrects the estimate as items end.
        for item, result in pool.run(items, self._require_same_pretrained_model):
            self._show_new_warnings(result)
            remaining.remove(item)
            if result.error:
                failed.append(item.name)
                status = f"failed: {result.error}"
            else:
                expected_seconds += item.expected_seconds
                spent_seconds += result.seconds
                status = f"took {duration(result.seconds)}"
            if remaining:
                seconds = self._seconds_for(remaining, pool.jobs) * spent_seconds / expected_seconds
                status += f"; about {duration(seconds)} to go"
            say(f"[{len(items) - len(remaining)}/{len(items)}] {item.name} {status}")
        return failed

    def run(self) -> list[str]:
        """Return the names of the runs and pre-trainings that failed."""
        plan = self.plan
        devices = [] if plan.flags.get("use_cpu") else visible_gpus()
        jobs = min(plan.comparison.jobs or len(devices) or core_count(), len(self.pending))
        with Workers(jobs, devices) as pool:
            measurements = self._measure(pool)
            items = self._work_items(measurements)
            estimate = duration(self._seconds_for(items, jobs))
            say(f"Runs to do: {len(self.pending)}, and pre-trainings: {len(items) - len(self.pending)}.")
            say(f"At {jobs} at a time, that will take about {estimate}. The logs are in {plan.work_dir / 'logs'}.")
            settings = (
                run.settings.with_defaults(**measurements[name].defaults) for name, run in self.pending.items()
            )
            if any(each.job.early_stopping_patience for each in settings):
                say("Runs stop when validation stops improving, so it will probably take less.")
            if plan.comparison.dry_run:
                return []
            plan.release.write_plan(plan.layout)
            return self._run_items(items, pool)


def compare(plan: Plan) -> None:
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise InputError("`iwfit compare` starts its own processes. Run it without accelerate launch or torchrun.")
    with lock(plan.folder, "_work/job.lock"):
        hide_private_files(plan.folder, ["_work/", "_pretrained/"])  # They quote texts, and list their words.
        comparison = Comparison(plan)
        done = len(plan.runs) - len(comparison.pending)
        if done:
            say(f"{done} of the {len(plan.runs)} runs are in {plan.folder} already, with these very settings.")
        failed = comparison.run() if comparison.pending else []
        if not plan.comparison.dry_run:
            plan.release.write_plan(plan.layout)
            write_summary(plan.folder)
    if failed:
        raise InputError(
            f"These failed, and are missing above: {listing(failed, 5)}. The same command tries them again."
        )
