"""The steps of a job as users call them, over the stages."""

from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import broadcast_object_list
from transformers.trainer_utils import unwrap_peft_model

from ..data.problems import SCORES
from ..finetuning.recipe import changed_fields
from ..hub import model_files
from ..messages import listing, say
from ..report.rows import save_rows
from ..report.sections import SECTIONS
from ..report.standing import predict_in_order, predict_standing, standing
from ..trainer import InstanceWeightedTrainer
from . import backbones, folder, publishing, results
from .arguments import choose_metric, require_a_batch, require_known_metric, training_arguments
from .backbones import Backbone
from .heads import Scale, rescale
from .scores import METRICS, Metrics
from .settings import Settings
from .stages import fine_tuning, watch_classifier
from .target import Target
from .watching import diverged


class Job:
    """A subclass has `_prepare` and `pretrain`."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self.args = settings, training_arguments(settings)
        first = self.args.process_index == 0
        record = folder.check(settings, self.args) if first else {}
        self._target, self._start = self._prepare()
        self.model, self.tokenizer = self._start.model, self._start.tokenizer
        self.weighting, self.finetuning = self._target.weighting, self._settings.finetuning
        self._results: dict[str, Any] = {"rule": self.weighting.rule_name}
        choose_metric(self.args, settings, self._target.problem)
        require_a_batch(self.args, len(self._target.splits["train"]))
        if first and settings.flags["output_dir"] is None:
            self.args.output_dir = folder.unused_folder()
        if first and self.args.push_to_hub:
            publishing.check_access(self.args)
        self._lock = folder.claim(self.args, record) if first else ExitStack()
        self.args.output_dir = broadcast_object_list([self.args.output_dir])[0]  # the others wait here

    def _prepare(self) -> tuple[Target, Backbone]:
        raise NotImplementedError

    def pretrain(self) -> None:
        """Run the stages before the last."""
        raise NotImplementedError

    def run(self) -> dict[str, Any]:
        """Run every stage, and return the results."""
        with self._lock:
            require_known_metric(self.args.metric_for_best_model, self._target.problem)
            self.pretrain()
            arguments = self.trainer_arguments()
            trainer = InstanceWeightedTrainer(**arguments, weighting=self.weighting, finetuning=self.finetuning)
            before = self.test_accuracy(trainer)
            trainer.train(self.checkpoint)
            return self.finish(trainer, before)

    @property
    def _backbone(self) -> Backbone:
        """Users may have set either attribute."""
        return replace(self._start, model=self.model, tokenizer=self.tokenizer)

    @property
    def checkpoint(self) -> str | None:
        """The checkpoint that `--resume_from_checkpoint` asks for, if there is one."""
        return folder.checkpoint(self.args)

    def trainer_arguments(self) -> dict[str, Any]:
        """Give the model the target's classes, and return `Trainer`'s arguments for fine-tuning it."""
        arguments, self._test_rows = fine_tuning(self._backbone, self._target, self.args)
        self._start = replace(self._backbone, labels=backbones.classes(self.model))
        if checkpoint := self.checkpoint:
            backbones.require_classes(checkpoint, self._start.labels)
        chosen = changed_fields(self.finetuning).items()
        own = [f"{name}={value:.3g}" if isinstance(value, float) else f"{name}={value}" for name, value in chosen]
        rows, how = len(arguments["train_dataset"]), listing([f"the rule {self.weighting.rule_name}", *own])
        say(f"Fine-tuning on {rows:,} target rows with {how}" + f", from {checkpoint} on" * bool(checkpoint))
        return arguments

    def _adopt(self, trainer: InstanceWeightedTrainer) -> None:
        """Not among `trainer_arguments`, beside which users pass callbacks of their own."""
        watch_classifier(trainer, self._settings.flags["enable_jit_checkpoint"])
        if self.args.push_to_hub:
            trainer.upload_only = model_files(unwrap_peft_model(self.model), self.tokenizer)

    @property
    def _metrics(self) -> Metrics:
        return Metrics(self._target.problem, Scale.of(self.model.config))

    def test_accuracy(self, trainer: InstanceWeightedTrainer) -> float:
        """For the summary only, and the RMSE for scores. The trainer also gets the job's console and checks."""
        self._adopt(trainer)
        with torch.random.fork_rng(devices=[]):  # a data loader draws a number, which would change later dropout
            outcome = self._metrics.outcome(predict_in_order(trainer, self._test_rows))
        with suppress(AttributeError):
            del trainer.model_preparation_time  # it would join every later log
        return outcome.figure(METRICS[outcome.problem][0])

    def finish(self, trainer: InstanceWeightedTrainer, accuracy_before: float) -> dict[str, Any]:
        """Score the chosen epoch, save the model folder, push it if asked, and print a summary."""
        self._adopt(trainer)
        out, first = Path(self.args.output_dir), trainer.is_world_process_zero()
        metrics, section = self._metrics, SECTIONS[self._target.problem]
        train = predict_standing(trainer, trainer.train_dataset, section)  # for the report's ranking
        validation = predict_in_order(trainer, trainer.eval_dataset, "eval")
        test = predict_in_order(trainer, self._test_rows)
        assert train
        standings = {"train": train, "validation": standing(validation, section), "test": standing(test, section)}
        if not all(np.isfinite(columns["final_loss"]).all() for columns in standings.values()):
            raise diverged(self.args, "the final model's losses are not finite")
        self._results |= results.final_results(trainer, metrics, validation, test, accuracy_before)
        trainer.log({f"test_{name}": self._results[f"test_{name}"] for name in [*METRICS[metrics.problem], "loss"]})
        for columns in standings.values() if metrics.problem == SCORES else ():
            columns["prediction"] = metrics.scale.scores(columns["prediction"])
        if first:
            corrections = self._settings.own.corrections or []
            save_rows(
                out, trainer.loss_history, self._target.splits, self.model.config.label2id, standings, corrections
            )
        rescale(self.model, Scale())  # so that the saved model gives scores as they are
        if self.args.push_to_hub:
            publishing.push(trainer, self._results)
        else:
            trainer.save_model()
            trainer.create_model_card()
        if first:
            results.write_results(out, self._results)
        self._lock.close()
        results.summarise(self._results, out)
        if first:
            results.warn_if_useless(metrics.outcome(test), backbones.classes(self.model))
        return self._results
