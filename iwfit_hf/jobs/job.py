"""A job: one run of `iwfit train` or `iwfit ulmfit`, from reading the data to the saved model."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from accelerate.utils import broadcast_object_list
from transformers.trainer_utils import PredictionOutput

from ..evaluation.baseline import baseline_results
from ..evaluation.calibration import fit_temperature
from ..evaluation.passes import predict_in_order, predict_report_columns, report_columns
from ..evaluation.problems import ClassificationProblem, Problem, RegressionProblem, SingleLabelProblem, problem_for
from ..finetuning.config import changed_fields, is_word_model
from ..hub.job_card import complete_card
from ..report.groups import describe_weak_groups
from ..report.saved_rows import TEST_AS_GIVEN_FILE, save_rows
from ..report.sections import SECTIONS
from ..report.writing import review_job
from ..trainer import InstanceWeightedTrainer
from ..utils.files import naming_file_in_errors
from ..utils.messages import listing, plain_errors, say
from ..utils.sharding import is_sharded
from ..utils.workarounds import zero3_init_disabled
from ..weighting.groups import read_groups, subgroup_accuracies
from . import backbones, folder, push, results
from .arguments import choose_metric, describe_idle_flags, require_a_batch, require_known_metric, training_arguments
from .backbones import Backbone
from .callbacks import TrainerSetup, divergence_error
from .encoding import PaddingCollator, encode
from .flags import Flags, JobSettings
from .heads import Scale, apply_temperature, output_names, rescale
from .parsing import start_job
from .predict import predict_logits
from .seen_texts import SeenTexts
from .settings import Settings
from .stages import add_classifier_callbacks, fine_tuning_arguments
from .target import Target


class Job:
    """The steps that `iwfit train` and `iwfit ulmfit` share.

    A script calls `pretrain`, `trainer_arguments`, `test_accuracy` and `finish`, and trains between the last two.

    Attributes:
        args: The `TrainingArguments` of fine-tuning.
        model: The model. A script may replace it before `trainer_arguments`, for example to wrap it with LoRA.
        tokenizer: The model's tokenizer.
        weighting: The `WeightingConfig` that the flags ask for.
        finetuning: The `FineTuningConfig` that the flags ask for.
    """

    _seen: SeenTexts  # the texts that the model will have seen by the job's end

    _own_settings: ClassVar[type[JobSettings]]

    @classmethod
    def from_command_line(cls, argv: Sequence[str] | None = None) -> Self:
        """Parse the flags, read the data and build the model. Bad input ends the program with a message.

        Args:
            argv: The flags. By default, those of `sys.argv`.
        """
        with plain_errors():
            return cls(start_job(cls._own_settings, sys.argv[1:] if argv is None else argv))

    def __init__(self, flags: Flags) -> None:
        settings = self._complete_flags(flags, folder.stored_defaults(flags, self._own_settings.command))
        self._settings = settings
        self._stages: list[str] = []  # for the card: a sentence on each thing that precedes fine-tuning
        self.args = training_arguments(settings)
        is_main_process = self.args.process_index == 0
        record = folder.check(settings, self.args) if is_main_process else {}
        with zero3_init_disabled():
            self._target, self._start = self._prepare()
        if self._settings.training != settings.training:  # some defaults depend on the data
            self.args = training_arguments(self._settings)
        for line in describe_idle_flags(self._settings):
            say(line)
        self.model = self._start.model
        self.tokenizer = self._start.tokenizer
        self.weighting = self._target.weighting
        self.finetuning = self._settings.finetuning
        self._results: dict[str, Any] = {"rule": self.weighting.rule_name, **self._target.left_out}
        choose_metric(self.args, self._settings, self._target.problem, self._target.validates_by_group)
        require_a_batch(self.args, len(self._target.splits["train"]))
        self._lock = ExitStack()
        if is_main_process:
            if "output_dir" not in settings.given:
                self.args.output_dir = folder.reserve_default_folder()
            if self.args.push_to_hub:
                push.open_repo(self.args, self.args.output_dir, self.tokenizer)
            self._lock = folder.claim(self.args, record | {"revisions": self._target.revisions}, self._settings)
            self._seen.save(self.args.output_dir)
        [self.args.output_dir] = broadcast_object_list([self.args.output_dir])  # the other processes wait here

    @staticmethod
    def _complete_flags(given: Flags, stored: Flags) -> Settings:
        """Complete the user's flags with the defaults that suit their model, or with a resumed job's `stored` ones."""
        raise NotImplementedError

    def _prepare(self) -> tuple[Target, Backbone]:
        """Read the data, build the starting model, set `_seen`, and resolve the settings that are `AUTO`."""
        raise NotImplementedError

    def pretrain(self) -> None:
        """Run the stages before fine-tuning, and update `model`. A stage that has finished is loaded instead."""
        raise NotImplementedError

    def run(self) -> dict[str, Any]:
        """Run the whole job, and return what it writes to `all_results.json`."""
        remedy = "Make room, and repeat the command with --resume_from_checkpoint true."
        with self._lock, naming_file_in_errors(self.args.output_dir, remedy):
            if "metric_for_best_model" in self._settings.given:
                metric = self._settings.training["metric_for_best_model"]
                require_known_metric(metric, self._target.problem, self._target.validates_by_group)
            self.pretrain()
            arguments = self.trainer_arguments()
            trainer = InstanceWeightedTrainer(**arguments, weighting=self.weighting, finetuning=self.finetuning)
            before = self.test_accuracy(trainer)
            trainer.train(self.checkpoint)
            return self.finish(trainer, before)

    @property
    def _backbone(self) -> Backbone:
        """The starting model, with any `model` or `tokenizer` that a script has set."""
        return replace(self._start, model=self.model, tokenizer=self.tokenizer)

    @property
    def checkpoint(self) -> str | None:
        """The checkpoint that `--resume_from_checkpoint` asks for, if there is one."""
        return folder.checkpoint_to_resume(self.args)

    def trainer_arguments(self) -> dict[str, Any]:
        """Give the model the target's classes, and return `Trainer`'s keyword arguments for fine-tuning it.

        Example:
            ```python
            trainer = InstanceWeightedTrainer(**job.trainer_arguments(), weighting=job.weighting)
            ```
        """
        arguments, self._test_rows = fine_tuning_arguments(self._backbone, self._target, self.args)
        self._start = replace(self._backbone, labels=output_names(self.model.config))
        # Not as `callbacks`, since users pass callbacks of their own beside these arguments.
        self.args.iwfit_setup = TrainerSetup(self._install_guards)
        self._print_plan(len(arguments["train_dataset"]))
        checkpoint = self.checkpoint
        if checkpoint:
            backbones.require_classes(checkpoint, self._start.labels)
            say(f"  Resuming from {checkpoint}")
        return arguments

    def _print_plan(self, rows: int) -> None:
        line = f"Fine-tuning on {rows:,} target rows"
        if not self.weighting.is_unweighted:
            weights = [f"rule {self.weighting.rule_name}", *self.weighting.fixed_weight_settings]
            line += f", with each row's loss weighted by --{' and --'.join(weights)}"
        say(line)
        flags = []
        for name, value in changed_fields(self.finetuning).items():
            if isinstance(value, bool):
                flags.append(f"--{name}" if value else f"--no_{name}")
            else:
                flags.append(f"--{name} {value:.3g}" if isinstance(value, float) else f"--{name} {value}")
        if flags:
            say(f"  Training uses {listing(flags)} (see --help_all).")

    def _install_guards(self, trainer: InstanceWeightedTrainer) -> None:
        """Give the trainer the job's callbacks, and the list of files that it may upload."""
        sigterm = self._settings.training["enable_jit_checkpoint"]
        add_classifier_callbacks(trainer, sigterm, self._settings.job.early_stopping_patience)
        if self.args.push_to_hub:
            trainer.add_callback(push.model_uploader(self.args, self.args.output_dir, self.model, self.tokenizer))

    def test_accuracy(self, trainer: InstanceWeightedTrainer) -> float:
        """Return the model's accuracy on the test rows, or its RMSE for regression. It has no effect on training.

        Args:
            trainer: A trainer that was built from `trainer_arguments()`.
        """
        self._install_guards(trainer)  # a stock Trainer has none yet
        if is_sharded(self._settings.training) and trainer.state.global_step == 0:
            # A model that Trainer has sharded for an evaluation cannot be trained afterwards.
            rows = [{name: row[name] for name in row if name != "labels"} for row in self._test_rows]
            model = self.model.to(self.args.device).eval()
            logits = predict_logits(
                model, rows, PaddingCollator.for_model(model, self.tokenizer), self.args.per_device_eval_batch_size
            )
        else:
            with torch.random.fork_rng(devices=[]):  # a data loader draws a number, which would change later dropout
                logits = predict_in_order(trainer, self._test_rows).predictions
            with suppress(AttributeError):
                del trainer.model_preparation_time  # it would join every later log
        problem = problem_for(self.model.config)
        true = problem.decode_labels(np.array([row["labels"] for row in self._test_rows]))
        return problem.compute_metric(problem.main_metric, true, problem.decode_logits(logits))

    def finish(self, trainer: InstanceWeightedTrainer, accuracy_before: float) -> dict[str, Any]:
        """Calibrate and score the trained model, save its folder, push it if asked, and print a summary.

        Args:
            trainer: The trainer, after `train()`.
            accuracy_before: What `test_accuracy` returned before training.

        Returns:
            The content of `all_results.json`.
        """
        out = Path(self.args.output_dir)
        problem = problem_for(self.model.config)
        if self._settings.job.calibrate and isinstance(problem, ClassificationProblem):
            self._calibrate(trainer, problem)
        validation = self._predict(trainer, trainer.eval_dataset, "eval")
        test = self._predict(trainer, self._test_rows, "test")
        self._results |= results.final_results(trainer, problem, validation, test, accuracy_before)
        trainer.log({f"test_{name}": self._results[f"test_{name}"] for name in [*problem.metrics, "loss"]})
        self._save_rows(trainer, problem, validation, test)
        self._score_test_as_given(trainer, problem)
        is_main_process = trainer.is_world_process_zero()
        baseline = baseline_results(self._target, self._settings.data_seed) if is_main_process else {}
        self._results |= broadcast_object_list([baseline])[0]
        self._save_model(trainer)
        if is_main_process:
            about_groups = self._review_rows(trainer, problem, test)
            complete_card(out, self.model.config, self.tokenizer.model_max_length, self._results)
            if self.args.push_to_hub and not results.why_useless(self._results):
                push.push_model(self.args, out, self.model, self.tokenizer, self._results)
            results.write_results(out, self._results)
            results.summarize(self._results, problem, out, is_word_model(self.model.config), about_groups)
            results.warn_if_useless(self._results, problem, test)
        self._lock.close()
        if self.args.push_to_hub:
            push.require_useful(self._results, out)
        return self._results

    def _predict(self, trainer: InstanceWeightedTrainer, rows: list[dict], prefix: str) -> PredictionOutput:
        output = predict_in_order(trainer, rows, prefix)
        if not np.isfinite(output.predictions).all():
            raise divergence_error(self.args, "the final model's outputs are not finite")
        return output

    def _calibrate(self, trainer: InstanceWeightedTrainer, problem: ClassificationProblem) -> None:
        validation = self._predict(trainer, trainer.eval_dataset, "eval")
        true = problem.decode_labels(validation.label_ids)
        self._results["temperature"] = fit_temperature(*problem.as_softmax_inputs(true, validation.predictions))
        apply_temperature(self.model, self._results["temperature"])

    def _save_rows(
        self, trainer: InstanceWeightedTrainer, problem: Problem, validation: PredictionOutput, test: PredictionOutput
    ) -> None:
        """Save the target's rows with the final model's predictions, for `iwfit report` and `iwfit evaluate`."""
        section = SECTIONS[problem.name]
        train = predict_report_columns(trainer, trainer.train_dataset, section)
        assert train
        scores = {
            "train": train,
            "validation": report_columns(validation, section),
            "test": report_columns(test, section),
        }
        if isinstance(problem, RegressionProblem):
            for columns in scores.values():
                columns["prediction"] = problem.decode_logits(np.asarray(columns["prediction"]))
        if trainer.is_world_process_zero():
            out = Path(self.args.output_dir)
            label2id = self.model.config.label2id
            corrections = self._settings.job.corrections or []
            save_rows(out, trainer.loss_history, self._target.splits, label2id, scores, corrections)
            if self._target.test_as_given is not None:
                splits = {"test": self._target.test_as_given}
                save_rows(out, trainer.loss_history, splits, label2id, {"test": {}}, [], TEST_AS_GIVEN_FILE)

    def _score_test_as_given(self, trainer: InstanceWeightedTrainer, problem: Problem) -> None:
        """Score the uncorrected test rows too, since corrections that a model suggested flatter that model."""
        if self._target.test_as_given is None:
            return
        uncorrected = replace(self._target, splits={**self._target.splits, "test": self._target.test_as_given})
        output = self._predict(trainer, encode(uncorrected, "test", self.model, self.tokenizer), "test")
        scores = problem.score(problem.decode_labels(output.label_ids), output.predictions)
        self._results |= {f"test_{name}_as_given": scores[name] for name in [*problem.metrics, "samples"]}

    def _review_rows(self, trainer: InstanceWeightedTrainer, problem: Problem, test: PredictionOutput) -> list[str]:
        """Add the worst group's score and the share of suspect labels to the results. Return lines about groups."""
        if not isinstance(problem, SingleLabelProblem):
            return []
        lines = []
        column = self.weighting.group_column
        if column and column in self._target.splits["test"].column_names:
            labels = np.array(problem.output_names)[test.label_ids]
            correct = problem.decode_logits(test.predictions) == test.label_ids
            worst = subgroup_accuracies(read_groups(self._target.splits["test"], column), labels, correct).iloc[0]
            self._results["test_worst_group_accuracy"] = float(worst["accuracy"])
            lines.append(
                f"The worst group has an accuracy of {worst['accuracy']:.1%}: the {worst['rows']:,} test rows whose "
                f"{column} is {worst['group']!r} and whose label is {worst['class']!r}."
            )
        self._results["suspect_label_share"], weak_groups = review_job(
            Path(self.args.output_dir), trainer.loss_history
        )
        return lines + describe_weak_groups(weak_groups)

    def _save_model(self, trainer: InstanceWeightedTrainer) -> None:
        """Save a folder that needs nothing else: scores in their own units, and an adapter merged into its base."""
        rescale(self.model, Scale())
        if hasattr(self.model, "merge_and_unload"):
            self.model = trainer.model = self.model.merge_and_unload()
            for adapter_file in Path(self.args.output_dir).glob("adapter_*"):  # from a push during training
                adapter_file.unlink(missing_ok=True)
        trainer.save_model(_internal_call=True)  # which does not push
        trainer.create_model_card()
