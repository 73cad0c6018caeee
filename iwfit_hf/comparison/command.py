"""Carries out a plan: estimate, run what is missing, and report."""

import os
from collections import defaultdict
from functools import partial
from pathlib import Path

from ..jobs.folder import lock
from ..messages import listing, say, warn
from . import estimates, running, storage, workers
from .planning import Plan, Run
from .summary import write_summary
from .workers import Outcome, Task, Workers

_SAMPLE_FLAGS = {"source": "max_source_samples", "train": "max_train_samples"}


class Comparison:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.pending = {name: run for name, run in plan.runs.items() if not self._finished(run)}
        self.warned: set[str] = set()

    def _finished(self, run: Run) -> dict | None:
        path = storage.run_path(self.plan.folder, run.name)
        return storage.read(path) if path.exists() else None

    def _stage(self, run: Run) -> Path | None:
        return self.plan.folder / "_pretrained" / run.stage if run.stage else None

    def _task(self, name: str, work: partial, after: str | None = None) -> Task:
        return Task(name, work, self.plan.work / "logs" / f"{name}.log", after)

    def _relay(self, outcome: Outcome) -> None:
        for message in outcome.warnings:
            if message not in self.warned:
                self.warned.add(message)
                warn(message)

    def _measure(self, pool: Workers) -> dict[str, dict[str, float]]:
        """Each run's sizes and speeds. This reads all the data, so bad input stops the command here."""
        alike = defaultdict(list)
        for run in self.pending.values():
            own = run.settings.own
            alike[own.source, own.target, own.model_name_or_path, own.max_seq_length].append(run)
        tasks, members = [], {}
        speeds: dict[str, dict[str, float]] = {}
        for runs in alike.values():
            limits = {flag: [run.settings.flags[flag] for run in runs] for flag in _SAMPLE_FLAGS.values()}
            largest = {flag: None if None in sizes else max(sizes) for flag, sizes in limits.items()}
            work = partial(running.measure, runs[0].settings.changed(**largest), self.plan.work)
            tasks.append(self._task(f"check-{runs[0].name}", work))
            members[tasks[-1].name] = runs, largest
        for task, outcome in pool.run(tasks):
            if outcome.error:
                raise ValueError(outcome.error)
            if task is tasks[0]:  # how the files were read, and how their labels were matched
                say(task.log.read_text(encoding="utf-8").strip())
            self._relay(outcome)
            runs, largest = members[task.name]
            for name, flag in _SAMPLE_FLAGS.items():
                if 0 < outcome.value[name] < (largest[flag] or 0):
                    warn(f"--{flag} is {largest[flag]:,}, and the data has only {outcome.value[name]:,} such rows.")
            speeds |= {run.name: outcome.value for run in runs}
        return speeds

    def _tasks(self, speeds: dict[str, dict[str, float]]) -> tuple[list[Task], dict[str, float]]:
        """Pre-training first, and then a seed at a time, so that an interrupted comparison has whole pairs."""
        plan, stages, tasks, seconds = self.plan, {}, [], {}
        for run in sorted(self.pending.values(), key=lambda run: (run.kind == "all", run.about["seed"] or 0)):
            stage, after = self._stage(run), None
            if stage and not stage.exists():
                after = f"pretraining-{run.stage}"
                stages[after] = self._task(after, partial(running.pretrain, run.shared, plan.work, stage))
                seconds[after] = estimates.of_pretraining(run.shared.flags, speeds[run.name])
            path = storage.run_path(plan.folder, run.name)
            work = partial(running.run_method, run, plan.work, stage, path)
            tasks.append(self._task(run.name, work, after))
            seconds[run.name] = estimates.of_run(run, speeds[run.name])
        return [*stages.values(), *tasks], seconds

    def _require_same_start(self, task: Task) -> None:
        """A pre-trained model that was deleted and made again may differ from the one that finished runs had."""
        run = self.pending.get(task.name)
        if run is None or (stage := self._stage(run)) is None:
            return
        now = running.weights_digest(stage)
        for other in self.plan.known.values():
            if other.stage == run.stage and (result := self._finished(other)) and result["pretrained"] != now:
                raise ValueError(
                    f"{stage} is not the model that the finished run {other.name} started from, so new runs would not "
                    "be comparable. Put that model back, or start again in another --output_dir."
                )

    def run(self) -> list[str]:
        """Return the names of the tasks that failed."""
        plan, study = self.plan, self.plan.study
        devices = [] if plan.given.get("use_cpu") else workers.gpus()
        jobs = min(study.jobs or len(devices) or workers.cores(), len(self.pending))
        failed = []
        with Workers(jobs, devices) as pool:
            tasks, seconds = self._tasks(self._measure(pool))
            forecast = estimates.Forecast(tasks, seconds, jobs)
            say(f"Runs to do: {len(self.pending)}, and pre-trainings: {len(tasks) - len(self.pending)}.")
            say(f"At {jobs} at a time, that will take about {forecast}. The logs are in {plan.work / 'logs'}.")
            if study.dry_run:
                return []
            storage.write(plan.folder / storage.PLAN, plan.layout)

            def starting(task: Task) -> None:
                self._require_same_start(task)
                forecast.started(task.name)

            for number, (task, outcome) in enumerate(pool.run(tasks, starting), start=1):
                self._relay(outcome)
                forecast.ended(task.name, None if outcome.error else outcome.seconds)
                how = f"failed: {outcome.error}" if outcome.error else f"took {estimates.in_words(outcome.seconds)}"
                say(f"[{number}/{len(tasks)}] {task.name} {how}" + f"; about {forecast} to go" * bool(forecast.left))
                failed += [task.name] * bool(outcome.error)
        return failed


def compare(plan: Plan) -> None:
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise ValueError("`iwfit compare` starts its own processes. Run it without accelerate launch or torchrun.")
    with lock(plan.folder, "_work/job.lock"):
        comparison = Comparison(plan)
        if done := len(plan.runs) - len(comparison.pending):
            say(f"{done} of the {len(plan.runs)} runs are in {plan.folder} already, with these very settings.")
        try:
            failed = comparison.run() if comparison.pending else []
        except KeyboardInterrupt:
            raise SystemExit("Interrupted. Finished runs are kept: repeat the command to go on.") from None
        if not plan.study.dry_run:
            storage.write(plan.folder / storage.PLAN, plan.layout)
            write_summary(plan.folder)
    if failed:
        raise ValueError(
            f"These failed, and are missing above: {listing(failed, 5)}. The same command tries them again."
        )
