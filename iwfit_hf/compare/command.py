"""Carries out a plan: estimates the time, runs what is missing, and writes the summary."""

import os
from collections import defaultdict
from functools import partial
from pathlib import Path

from ..jobs.folder import lock
from ..utils.messages import InputError, duration, listing, say, warn
from . import estimates, running, storage, workers
from .planning import Plan, PlannedRun
from .summary import write_summary
from .workers import Workers, WorkItem, WorkResult

_SAMPLE_FLAGS = {"source": "max_source_samples", "train": "max_train_samples"}


class Comparison:
    """Runs those of a plan's runs that have not finished."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.pending = {name: run for name, run in plan.runs.items() if not self._run_path(run).exists()}
        self._shown_warnings: set[str] = set()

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

    def _measure(self, pool: Workers) -> dict[str, estimates.Measurement]:
        """Measure each pending run's data and speed. This reads all the data, so bad input stops the command here."""
        similar_runs = defaultdict(list)
        for run in self.pending.values():
            key = [run.settings.flags[name] for name in ("source", "target", "model_name_or_path", "max_seq_length")]
            similar_runs[tuple(key)].append(run)
        items = []
        groups = {}
        for runs in similar_runs.values():
            limits = {flag: [run.settings.flags[flag] for run in runs] for flag in _SAMPLE_FLAGS.values()}
            largest = {flag: None if None in sizes else max(sizes) for flag, sizes in limits.items()}
            work = partial(running.measure, runs[0].settings.with_flags(**largest), self.plan.work_dir)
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

    def _work_items(self, measurements: dict[str, estimates.Measurement]) -> list[WorkItem]:
        """Order the work: pre-training, then a seed at a time, so that an interrupted comparison has whole pairs."""
        pretrainings = {}
        runs = []
        for run in sorted(self.pending.values(), key=lambda run: (run.method == "all", run.seed or 0)):
            pretrained = self._pretrained_dir(run)
            after = None
            if pretrained and not pretrained.exists():
                after = f"pretraining-{run.pretrained_name}"
                work = partial(running.pretrain, run.pretraining_settings, self.plan.work_dir, pretrained)
                seconds = estimates.pretraining_seconds(run.pretraining_settings.flags, measurements[run.name])
                pretrainings[after] = self._work_item(after, work, None, seconds)
            work = partial(running.run_method, run, self.plan.work_dir, pretrained, self._run_path(run))
            runs.append(self._work_item(run.name, work, after, estimates.run_seconds(run, measurements[run.name])))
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
        return estimates.parallel_seconds(pretrainings, jobs) + estimates.parallel_seconds(runs, jobs)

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
        devices = [] if plan.flags.get("use_cpu") else workers.visible_gpus()
        jobs = min(plan.comparison.jobs or len(devices) or workers.core_count(), len(self.pending))
        with Workers(jobs, devices) as pool:
            items = self._work_items(self._measure(pool))
            estimate = duration(self._seconds_for(items, jobs))
            say(f"Runs to do: {len(self.pending)}, and pre-trainings: {len(items) - len(self.pending)}.")
            say(f"At {jobs} at a time, that will take about {estimate}. The logs are in {plan.work_dir / 'logs'}.")
            if any(run.settings.flags["early_stopping_patience"] for run in self.pending.values()):
                say("Runs stop when validation stops improving, so it will probably take less.")
            if plan.comparison.dry_run:
                return []
            storage.write(plan.folder / storage.PLAN, plan.layout)
            return self._run_items(items, pool)


def compare(plan: Plan) -> None:
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise InputError("`iwfit compare` starts its own processes. Run it without accelerate launch or torchrun.")
    with lock(plan.folder, "_work/job.lock"):
        comparison = Comparison(plan)
        done = len(plan.runs) - len(comparison.pending)
        if done:
            say(f"{done} of the {len(plan.runs)} runs are in {plan.folder} already, with these very settings.")
        failed = comparison.run() if comparison.pending else []
        if not plan.comparison.dry_run:
            storage.write(plan.folder / storage.PLAN, plan.layout)
            write_summary(plan.folder)
    if failed:
        raise InputError(
            f"These failed, and are missing above: {listing(failed, 5)}. The same command tries them again."
        )
