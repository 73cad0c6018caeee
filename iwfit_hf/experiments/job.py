"""What the transfer job and the ULMFiT job share: their steps, and the trainer of each stage."""

import copy
import os
import shutil
from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import datasets
import torch
from transformers import HfArgumentParser, Trainer, TrainingArguments, set_seed

from ..finetuning.recipe import describe
from ..history.resuming import last_complete_checkpoint
from ..messages import plain_errors, plain_warnings, say
from ..report.rows import predict_in_order, save_rows
from ..step.refusals import check_schedule
from ..trainer import InstanceWeightedTrainer
from . import flags as flag_groups
from . import results
from .backbones import match_classes
from .command_line import parse, training_arguments
from .encoding import Padder, encode, only_logits
from .output import check_output, unused_folder
from .target import Target


class Job:
    """A subclass adds its flags and defaults, sets `model` and `tokenizer` in `_prepare`, and has `pretrain`."""

    _command: str
    model: Any
    tokenizer: Any
    _plain_adam = False  # L2 in the gradient, rather than AdamW's decay

    def __init__(self, flags: Namespace, args: TrainingArguments) -> None:
        self._flags, self.args = flags, args
        self.weighting = flag_groups.weighting_config(flags)
        self.finetuning = flag_groups.finetuning_config(flags)
        check_schedule(args, self.finetuning)
        if flags.output_dir is None:
            args.output_dir = unused_folder()
        check_output(args)
        if args.hub_token:  # Trainer saves its arguments, token and all, and uploads that file
            os.environ["HF_TOKEN"], args.hub_token = args.hub_token, None
        self._data_seed = 0 if args.data_seed is None else args.data_seed
        self._known_labels: list[str] = []  # what the model's outputs have been trained for
        self._results: dict[str, Any] = {"rule": self.weighting.rule_name}
        set_seed(args.seed)
        self._prepare()
        args.distributed_state.wait_for_everyone()  # no process writes before all have checked the folder

    @classmethod
    def from_command_line(cls, argv: Sequence[str] | None = None) -> Self:
        """Read the flags and the data, and build the model. Bad input ends the program here, with a message."""
        plain_warnings()
        with plain_errors():
            flags = parse(cls._parser(), argv, cls._defaults)
            return cls(flags, training_arguments(flags))

    @classmethod
    def _parser(cls) -> HfArgumentParser:
        parser = HfArgumentParser([], prog=cls._command, description=cls.__doc__, allow_abbrev=False)
        cls._add_flags(parser)
        flag_groups.add_target(parser)
        return parser

    @classmethod
    def _add_flags(cls, parser: HfArgumentParser) -> None:
        raise NotImplementedError

    @classmethod
    def _defaults(cls, given: Namespace) -> dict[str, Any]:
        raise NotImplementedError

    def _prepare(self) -> None:
        raise NotImplementedError

    def pretrain(self) -> None:
        """Run the stages before the last."""
        raise NotImplementedError

    def run(self) -> dict[str, Any]:
        """Run every stage, and return the results."""
        self.pretrain()
        trainer = InstanceWeightedTrainer(
            **self.trainer_arguments(), weighting=self.weighting, finetuning=self.finetuning
        )
        before = self.test_accuracy(trainer)
        trainer.train(self.checkpoint)
        return self.finish(trainer, before)

    def _load_target(self, source: str | Path) -> None:
        self._target = Target(source, self._flags, self._data_seed)
        self.weighting.class_weights = self._target.by_label(self.weighting.class_weights)

    # Trainers

    def _stage_folder(self, name: str) -> Path:
        return Path(self.args.output_dir, "_stages", name)

    def _finished(self, folder: Path) -> bool:
        """Whether the run that is being resumed had got through that stage."""
        return bool(self.args.resume_from_checkpoint) and (folder / results.FILE_NAME).exists()

    def _stage_args(self, folder: Path, **changes: Any) -> TrainingArguments:
        args = copy.copy(self.args)
        vars(args).update(
            {"output_dir": str(folder), "push_to_hub": False, "max_steps": -1, "report_to": []} | changes
        )
        return args

    def _save_stage(self, trainer: Trainer, metrics: dict[str, Any]) -> None:
        """Leave a model folder that a later run can start from. The results go last, and mark it as finished."""
        trainer.save_model()
        folder = Path(trainer.args.output_dir)
        if trainer.args.should_save:
            for checkpoint in folder.glob("checkpoint-*"):
                shutil.rmtree(checkpoint)
            results.write_results(folder, metrics)
        trainer.accelerator.wait_for_everyone()
        trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False)  # the next trainer wraps it anew

    def _read_stage(self, folder: Path, prefix: str) -> None:
        if self.args.should_save:
            self._results |= {f"{prefix}_{name}": value for name, value in results.read_results(folder).items()}

    def _trainer_arguments(
        self, args: TrainingArguments, splits: datasets.DatasetDict, label_ids: list[int], carried: dict[str, str]
    ) -> dict[str, Any]:
        from .metrics import classification_metrics  # `import iwfit_hf` must not load evaluate

        optimizer = None
        if self._plain_adam and self._flags.optim is None:
            betas = (args.adam_beta1, args.adam_beta2)
            optimizer = (
                torch.optim.Adam,
                {"lr": args.learning_rate, "betas": betas, "eps": args.adam_epsilon, "fused": True},
            )
        return {
            "model": self.model,
            "args": args,
            "train_dataset": encode(splits["train"], self.tokenizer, label_ids, carried),
            "eval_dataset": encode(splits["validation"], self.tokenizer, label_ids, {}),
            "processing_class": self.tokenizer,
            "data_collator": Padder.of(self.model, self.tokenizer),
            "compute_metrics": classification_metrics,
            "preprocess_logits_for_metrics": only_logits,
            "optimizer_cls_and_kwargs": optimizer,
        }

    def trainer_arguments(self) -> dict[str, Any]:
        """Give the model the target's classes, and return `Trainer`'s arguments for fine-tuning it."""
        set_seed(self.args.seed)
        label_ids = match_classes(self.model, self._known_labels, self._target.labels, "Target")
        self._known_labels = list(self.model.config.id2label.values())
        self.model.config.iwfit_columns = self._target.columns  # for `iwfit predict`
        self._test_rows = encode(self._target.splits["test"], self.tokenizer, label_ids, {})
        say(f"{describe(self.finetuning)} and the rule {self.weighting.rule_name}")
        return self._trainer_arguments(self.args, self._target.splits, label_ids, self._target.carried)

    @property
    def checkpoint(self) -> str | None:
        """The checkpoint that `--resume_from_checkpoint` asks for, if there is one."""
        wanted = self.args.resume_from_checkpoint
        return last_complete_checkpoint(self.args.output_dir) if str(wanted).lower() == "true" else wanted

    # Results

    def test_accuracy(self, trainer: InstanceWeightedTrainer) -> float:
        """For the summary only: no choice depends on it."""
        with torch.random.fork_rng(devices=[]):  # a data loader draws a number, which would change later dropout
            accuracy = trainer.predict(self._test_rows).metrics["test_accuracy"]
        with suppress(AttributeError):
            del trainer.model_preparation_time  # it would join every later log, and can break the card
        return accuracy

    def finish(self, trainer: InstanceWeightedTrainer, accuracy_before: float) -> dict[str, Any]:
        """Score the chosen epoch, save the model folder, push it if asked, and print a summary."""
        scored = {
            "train": predict_in_order(trainer, trainer.train_dataset),  # for the report's ranking
            "validation": predict_in_order(trainer, trainer.eval_dataset, "eval"),
            "test": predict_in_order(trainer, self._test_rows),
        }
        self._results |= results.final_results(trainer, scored, accuracy_before)
        trainer.log({name: self._results[name] for name in ("test_accuracy", "test_macro_f1", "test_loss")})
        folder = Path(self.args.output_dir)
        trainer.save_model(_internal_call=True)  # which does not push
        if trainer.is_world_process_zero():
            logits = {name: output.predictions for name, output in scored.items()}
            save_rows(folder, trainer.loss_history, self._target.splits, self.model.config.label2id, logits)
            results.write_results(folder, self._results)
        if self.args.push_to_hub:
            trainer.push_to_hub()
        else:
            trainer.create_model_card()
        results.summarise(self._results, folder)
        return self._results
