"""A job: one run of `iwfit train` or `iwfit ulmfit`, from reading the data to the saved model."""

import shutil
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Self

from accelerate.utils import broadcast_object_list

from ..data.repeats import text_keys
from ..evaluation.passes import predict_with_model, predict_with_trainer
from ..evaluation.problems import Scale, output_names, problem_for
from ..finetuning.config import changed_fields, is_word_model
from ..history.storage import PRIVATE_FOLDER
from ..hub.card import completed_card
from ..hub.upload import Uploader
from ..report.rows import save_job_rows
from ..report.writing import review_job
from ..trainer import InstanceWeightedTrainer
from ..utils.files import naming_file_in_errors
from ..utils.messages import InputError, listing, plain_errors, plain_uncaught_errors, say
from ..utils.workarounds import is_sharded, replaced, zero3_init_disabled
from . import backbones, callbacks, folder, heads, push, results, stages
from .arguments import (
    choose_metric,
    describe_idle_flags,
    is_job_metric,
    require_known_metric,
    require_trainable,
    training_arguments,
)
from .backbones import Backbone
from .encoding import PaddingCollator, report_cuts
from .flags import Flags, JobSettings, PredictionSettings
from .parsing import start_job
from .predict import predict
from .scoring import BuildTrainer, CrossValidation, Scoring
from .seen_texts import SeenTexts
from .settings import Settings
from .target import Target, read_target


class Job:
    """The steps that `iwfit train` and `iwfit ulmfit` share. `run` shows their order.

    Args:
        flags: The user's flags, by name.

    Attributes:
        args: The `TrainingArguments` of fine-tuning.
        model: The model. A script may replace it after `pretrain`, for example to wrap it with LoRA.
        tokenizer: The model's tokenizer.
        weighting: The `WeightingConfig` that the flags ask for.
        finetuning: The `FineTuningConfig` that the flags ask for.
    """

    _own_settings: ClassVar[type[JobSettings]]
    _seen: SeenTexts  # the texts that the model will have seen by the job's end
    _scoring: Scoring  # once the model has the target's outputs
    _has_folds = False  # whether they have been trained

    @classmethod
    def from_command_line(cls, argv: Sequence[str] | None = None) -> Self:
        """Parse the flags, read the data and build the model. Bad input ends the program with a message.

        Args:
            argv: The flags. By default they are those of `sys.argv`, and bad input gives a message in later steps too.
        """
        if argv is None:
            argv = sys.argv[1:]
            plain_uncaught_errors()
        with plain_errors():
            return cls(start_job(cls._own_settings, argv))

    def __init__(self, flags: Flags) -> None:
        settings = self._complete_flags(flags, folder.stored_defaults(flags, self._own_settings.command))
        self._settings = settings
        self._stages: list[str] = []  # for the card: a sentence on each thing that precedes fine-tuning
        self._results: dict[str, Any] = {}
        self._lock = ExitStack()
        self.args = training_arguments(settings)
        self._record = folder.check(settings, self.args) if self.args.process_index == 0 else {}
        with zero3_init_disabled():
            self._target, self._start = self._prepare()
        if self._settings.training != settings.training:
            self.args = training_arguments(self._settings)
        for line in describe_idle_flags(self._settings):
            say(line)
        self.model = self._start.model
        self.tokenizer = self._start.tokenizer
        self.finetuning = self._settings.finetuning
        self.weighting = self._target.weighting
        metric = self._settings.training["metric_for_best_model"]
        if "metric_for_best_model" in settings.given and is_job_metric(metric):
            self._require_known_metric(metric)
        choose_metric(self.args, self._settings, self._target.problem, self._target.validates_by_group)
        require_trainable(self.args, self.model, len(self._target.splits["train"]))
        if self.args.process_index == 0:
            if "output_dir" not in settings.given:
                self.args.output_dir = folder.reserve_default_folder()
            if self.args.push_to_hub:
                push.open_repo(self.args, self._uploader())
            self._lock = folder.claim(self.args, self._target.revisions)
            self._write_record()
        [self.args.output_dir] = broadcast_object_list([self.args.output_dir])  # the other processes wait here
        self._results["cut_share"] = report_cuts(self.tokenizer, self._target.splits["train"])
        self._print_devices()

    @staticmethod
    def _complete_flags(given: Flags, stored: Flags) -> Settings:
        """Complete the user's flags with the defaults that suit their model, or with a resumed job's `stored` ones."""
        raise NotImplementedError

    def _prepare(self) -> tuple[Target, Backbone]:
        """Read the data, build the starting model, set `_seen`, and add the defaults that depend on them."""
        raise NotImplementedError

    def _require_known_metric(self, metric: str) -> None:
        require_known_metric(metric, self._target.problem, self._target.validates_by_group)

    def _write_record(self) -> None:
        folder.write_record(self.args, self._record | {"revisions": self._target.revisions}, self._settings)
        self._seen.save(self.args.output_dir)

    def _print_devices(self) -> None:
        args = self.args
        precision = "fp32" if args.mixed_precision == "no" else args.mixed_precision
        if self.finetuning.bf16_steps:
            precision = "bf16 (and fp32 for scores and saved weights)"
        batch_size = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
        devices = f"{args.device} in {precision}, with {args.world_size} process{'es' if args.world_size > 1 else ''}"
        say(f"Device: {devices} and a total batch size of {batch_size}")

    def run(self) -> dict[str, Any]:
        """Run the whole job, and return what it writes to `all_results.json`."""

        def build_trainer(arguments: dict[str, Any]) -> InstanceWeightedTrainer:
            return InstanceWeightedTrainer(**arguments, weighting=self.weighting, finetuning=self.finetuning)

        remedy = "Make room, and repeat the command with --resume_from_checkpoint true."
        with self._lock, naming_file_in_errors(self.args.output_dir, remedy):
            self._require_known_metric(self.args.metric_for_best_model)
            self.pretrain()
            self.cross_validate(build_trainer)
            trainer = build_trainer(self.trainer_arguments())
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
        return folder.requested_checkpoint(self.args)

    def pretrain(self) -> None:
        """Run the stages before fine-tuning, and update `model`. A stage that has finished is loaded instead."""
        raise NotImplementedError

    def cross_validate(self, build_trainer: BuildTrainer) -> None:
        """If the job is scored by folds, train a copy of the model for each. Without this call it holds rows out.

        Args:
            build_trainer: Takes what `trainer_arguments` returns, and returns a trainer.
        """
        folds = self._target.folds
        if not folds:
            return
        self._require_known_metric(self.args.metric_for_best_model)
        self._scoring = scoring = CrossValidation(self._target, self._prepare_fine_tuning())
        say(f"  That is {folds + 1} trainings: one for each fold, to score the rows, and then one on all rows.")
        scoring.train_folds(build_trainer, self._settings.job.early_stopping_patience)
        self._has_folds = True

    def trainer_arguments(self) -> dict[str, Any]:
        """Give the model the target's classes, and return `Trainer`'s keyword arguments for fine-tuning it.

        Example:
            ```python
            trainer = InstanceWeightedTrainer(**job.trainer_arguments(), weighting=job.weighting)
            ```
        """
        if not self._has_folds:
            if self._target.folds:
                self._do_without_folds()
            self._scoring = Scoring(self._target, self._prepare_fine_tuning())
        elif self.model is not self._scoring.model:
            raise InputError("The folds have scored another job.model. Set it before cross_validate.")
        self._scoring.set_callbacks(self._settings.job.early_stopping_patience)
        if self._settings.training["enable_jit_checkpoint"]:
            self.args.extra_callbacks.append(callbacks.SaveOnSigterm())
        if self.args.push_to_hub:
            self.args.extra_callbacks.append(self._uploader())
        checkpoint = self.checkpoint
        if checkpoint:
            backbones.require_classes(checkpoint, self._start.labels)
            say(f"  Resuming from {checkpoint}")
        return dict(self._scoring.arguments)

    def _do_without_folds(self) -> None:
        if "folds" in self._settings.given:
            raise InputError("--folds needs a call of job.cross_validate(build_trainer) before trainer_arguments().")
        say("This script does not call job.cross_validate, so it holds rows out in place of folds.")
        self._settings = settings = self._settings.with_flags(folds=0)
        self._target = target = read_target(settings.job.target, settings, settings.job.model_name_or_path)
        self._seen = target.seen.after_training_on(text_keys(target.splits["train"]))
        if self.args.process_index == 0:
            self._write_record()

    def _uploader(self) -> Uploader:
        return push.model_uploader(self.args, self.args.output_dir, self.model, self.tokenizer)

    def _prepare_fine_tuning(self) -> dict[str, Any]:
        """Give the model its outputs, tokenize the rows, and return `Trainer`'s arguments."""
        arguments = stages.fine_tuning_arguments(self._backbone, self._target, self.args)
        self._start = replace(self._backbone, labels=output_names(self.model.config))
        self._print_plan()
        return arguments

    def _print_plan(self) -> None:
        line = f"Fine-tuning on {len(self._target.splits['train']):,} target rows"
        if not self.weighting.is_unweighted:
            weights = [f"rule {self.weighting.rule_name}", *self.weighting.fixed_weight_settings]
            line += f", with each row's loss weighted by --{' and --'.join(weights)}"
        elif "rule" not in self._settings.given and self._own_settings.command == "train":
            line += ", with --rule uniform, since weighting by the loss would shift this kind of prediction"
        say(line)
        flags = []
        for name, value in changed_fields(self.finetuning).items():
            if isinstance(value, bool):
                flags.append(f"--{name}" if value else f"--no_{name}")
            else:
                flags.append(f"--{name} {value:.3g}" if isinstance(value, float) else f"--{name} {value}")
        if flags:
            say(f"  Training uses {listing(flags)} (see --help_all).")

    def test_accuracy(self, trainer: InstanceWeightedTrainer) -> float:
        """Return the model's accuracy on the test rows. For regression it is the RMSE, despite the name.

        It has no effect on training. With folds, a trained model has no test rows, and gets the out-of-fold score.

        Args:
            trainer: A trainer that was built from `trainer_arguments()`.
        """
        if trainer.state.global_step:
            return self._scoring.main_score(self._scoring.held_out_logits(trainer)[self._scoring.test])
        stages.ready_trainer(trainer, self._target.validates_by_group)
        rows = self._scoring.rows[self._scoring.test]
        if is_sharded(self._settings.training):  # A model that is sharded for an evaluation cannot be trained after.
            model = self.model.to(self.args.device).eval()
            collator = PaddingCollator.for_model(model, self.tokenizer)
            logits = predict_with_model(model, rows, collator, self.args.per_device_eval_batch_size)
        else:
            logits = predict_with_trainer(trainer, rows)
        return self._scoring.main_score(logits)

    def finish(self, trainer: InstanceWeightedTrainer, accuracy_before: float) -> dict[str, Any]:
        """Calibrate and score the trained model, save its folder, push it if asked, and print a summary.

        Args:
            trainer: The trainer, after `train()`.
            accuracy_before: What `test_accuracy` returned before training.

        Returns:
            The content of `all_results.json`.
        """
        out = Path(self.args.output_dir)
        target = self._target
        logits = self._scoring.calibrated_logits(trainer, self._settings.job.calibrate)
        problem = problem_for(self.model.config)
        self._results |= self._scoring.results(trainer, logits, accuracy_before)
        trainer.log({f"test_{name}": self._results[f"test_{name}"] for name in [*problem.metrics, "loss"]})
        corrections = self._settings.job.corrections or []
        rows = save_job_rows(trainer, target.splits, logits, corrections, target.test_as_given)
        self._save_model(trainer)

        is_main_process = trainer.is_world_process_zero()
        about_groups: list[str] = []
        if is_main_process:
            self._results |= self._scoring.baseline_results(self._settings.data_seed)
            suspects, about_groups = review_job(rows, trainer.loss_history)
            self._results |= suspects
        [self._results] = broadcast_object_list([self._results])
        if self._stages and Path(self._settings.job.model_name_or_path or "", "config.json").exists():
            self._stages.insert(0, "Started from a local model.")
        if is_main_process:
            with_results = partial(completed_card, results=self._results, stages=self._stages)
            with replaced(trainer, completing_card=with_results):
                trainer.create_model_card()
            if self.args.push_to_hub and not results.why_useless(self._results):
                push.push_model(self.args, self._uploader(), self._results)
            results.write_results(out, self._results)
            self._delete_working_files()
            if self.args.do_predict:
                self._label_test_file()
            results.summarize(self._results, problem, out, is_word_model(self.model.config), about_groups)
        self._lock.close()
        if self.args.push_to_hub:
            push.require_useful(self._results, out)
        return self._results

    def _save_model(self, trainer: InstanceWeightedTrainer) -> None:
        """Save a folder that needs nothing else: scores in their own units, and an adapter merged into its base."""
        heads.rescale(self.model, Scale())
        if hasattr(self.model, "merge_and_unload"):
            self.model = trainer.model = self.model.merge_and_unload()
            for adapter_file in Path(self.args.output_dir).glob("adapter_*"):  # from a push during training
                adapter_file.unlink(missing_ok=True)
        trainer.save_model(_internal_call=True)  # which does not push

    def _label_test_file(self) -> None:
        """Do as `iwfit predict`, into the private folder, since the output has the texts."""
        job = self._settings.job
        output = Path(self.args.output_dir, PRIVATE_FOLDER, "test.predictions.csv")
        settings = PredictionSettings(output=str(output), trust_remote_code=job.trust_remote_code)
        predict(self.args.output_dir, job.test_file, settings, self._settings.reading)

    def _delete_working_files(self) -> None:
        """Delete the folds' logits, and the checkpoints unless the user has asked for them."""
        for fold in Path(self.args.output_dir, "_stages").glob("fold-*"):
            shutil.rmtree(fold)
        with suppress(OSError):  # unless there are other stages
            Path(self.args.output_dir, "_stages").rmdir()
        names = ("save_strategy", "save_steps", "save_total_limit", "save_only_model")
        defaults = self._settings.training
        if not any(name in self._settings.given or getattr(self.args, name) != defaults[name] for name in names):
            stages.delete_checkpoints(self.args)
