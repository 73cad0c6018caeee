"""What the transfer job and the ULMFiT job share: the target, the last stage's trainer, and the results."""

import copy
import json
import shlex
import shutil
import warnings
from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any, Self

import datasets
import numpy as np
import torch
from transformers import HfArgumentParser, Trainer, TrainingArguments, set_seed

from ..compatibility import check_schedule
from ..data.labels import label_key
from ..data.loading import TextData, load_text_data
from ..data.names import plain_name
from ..data.repeats import column_values
from ..data.splits import complete_splits, sample, split_by_date
from ..messages import listing, plain_errors, say, suggestion
from ..report.rows import predict_in_order, save_rows
from ..trainer import InstanceWeightedTrainer
from ..weighting.columns import read_ids
from ..weighting.resuming import last_complete_checkpoint
from . import flags as flag_groups
from .backbones import match_classes
from .encoding import Padder, encode, only_logits
from .output import check_output, unused_folder

COMMON_DEFAULTS = {
    "per_device_train_batch_size": 32,
    "per_device_eval_batch_size": 64,
    "eval_strategy": "epoch",
    "logging_strategy": "epoch",
    "save_strategy": "epoch",
    "save_total_limit": 1,
    "load_best_model_at_end": True,
    "metric_for_best_model": "accuracy",
    "hub_strategy": "end",
    "disable_tqdm": False,
}


def labels_of(splits: datasets.DatasetDict) -> list[str]:
    return splits["train"].features["label"].names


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
        if flags.output_dir is None:
            args.output_dir = unused_folder()
        check_output(args)
        self._data_seed = 0 if args.data_seed is None else args.data_seed
        self._known_labels: list[str] = []  # what the model's outputs have been trained for
        self._results: dict[str, Any] = {"format_version": 1, "rule": self.weighting.rule_name}
        set_seed(args.seed)
        self._prepare()
        args.distributed_state.wait_for_everyone()  # no process writes before all have checked the folder

    @classmethod
    def from_command_line(cls, argv: Sequence[str] | None = None) -> Self:
        """Read the flags and the data, and build the model. Bad input ends the program here, with a message."""
        parser = HfArgumentParser([], prog=cls._command, description=cls.__doc__, allow_abbrev=False)
        cls._add_flags(parser)
        flag_groups.add_target(parser)
        parser._add_dataclass_arguments(TrainingArguments)
        warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
        with plain_errors():
            parser.set_defaults(optim=None, lr_scheduler_type=None)
            given = parser.parse_args(argv)
            defaults = COMMON_DEFAULTS | {"dataloader_pin_memory": torch.cuda.is_available()} | cls._defaults(given)
            parser.set_defaults(**defaults)
            flags = parser.parse_args(argv)
            if flags.slanted_triangular:
                flags.lr_scheduler_type = given.lr_scheduler_type
            if "no" in (flags.save_strategy, flags.eval_strategy):
                flags.load_best_model_at_end = False
            elif "steps" in (flags.save_strategy, flags.eval_strategy) and flags.load_best_model_at_end:
                flags.save_strategy = flags.eval_strategy = "steps"
                flags.eval_steps = flags.eval_steps or flags.save_steps
            chosen = {field.name: getattr(flags, field.name) for field in fields(TrainingArguments) if field.init}
            return cls(
                flags, TrainingArguments(**{name: value for name, value in chosen.items() if value is not None})
            )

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

    # The target

    def _load_target(self, source: str | Path) -> TextData:
        flags = self._flags
        data = load_text_data(source, flag_groups.read_options(flags))
        splits = data.splits
        if flags.date_column:
            starts = {"validation": flags.validation_from, "test": flags.test_from}
            splits = split_by_date(splits, flags.date_column, flags.date_format, starts)
        elif flags.validation_from or flags.test_from:
            raise ValueError("--validation_from and --test_from need a --date_column.")
        data.splits = splits = complete_splits(splits, ["validation", "test"], self._data_seed)
        sizes = {
            "train": flags.max_train_samples,
            "validation": flags.max_eval_samples,
            "test": flags.max_predict_samples,
        }
        self._target = datasets.DatasetDict({n: sample(splits[n], size, self._data_seed) for n, size in sizes.items()})
        self._columns = {"text": data.options.text_columns, "text_pair": data.options.text_pair_column}
        if len(labels_of(splits)) < 2:
            raise ValueError(f"{source} has one class only, {labels_of(splits)[0]!r}. Check --label_column.")
        self._carried = {flags.weight_column: "weight"} if flags.weight_column else {}
        if flags.id_column:
            names = splits["train"].column_names
            found = next((name for name in names if plain_name(name) == plain_name(flags.id_column)), flags.id_column)
            read_ids(self._target["train"], found)
            self._carried[flags.id_column] = found
        say(f"Target: {listing(f'{len(split):,} {name}' for name, split in self._target.items())} rows")
        return data

    def _check_setup(self, data: TextData, earlier_labels: list[str]) -> None:
        """Find now what would otherwise fail after the early stages."""
        names = labels_of(data.splits)
        taught = {
            label_key(name)
            for name in [*earlier_labels, *np.array(names)[column_values(data.splits["train"], "label")]]
        }
        for split in ("validation", "test"):
            labels = column_values(data.splits[split], "label")
            for label in np.unique(labels):
                if label_key(names[label]) not in taught:
                    row = data.splits[split][int((labels == label).argmax())]
                    raise ValueError(
                        f"Row {row['source_row']} of {row['source_file']} has the label {names[label]!r}, out of the "
                        f"range that training has ({listing(n for n in names if label_key(n) in taught)}). Correct "
                        "it, or add training rows of that class."
                    )
        weights = self.weighting.class_weights
        if isinstance(weights, list):
            if len(weights) != len(names):
                raise ValueError(f"--class_weights has {len(weights)} numbers for the classes {listing(names)}.")
            weights = dict(zip(names, weights))
        if isinstance(weights, dict):
            by_key = {label_key(name): name for name in names}
            if unknown := [label for label in weights if label_key(label) not in by_key]:
                raise ValueError(
                    f"--class_weights names {unknown[0]!r}, not one of {listing(names)}."
                    + suggestion(unknown[0], names)
                )
            self.weighting.class_weights = {by_key[label_key(label)]: weight for label, weight in weights.items()}
        check_schedule(self.args, self.finetuning)

    # Trainers

    def _stage_folder(self, name: str) -> Path:
        return Path(self.args.output_dir, "_stages", name)

    def _finished(self, folder: Path) -> bool:
        """Whether the run that is being resumed had got through that stage."""
        return bool(self.args.resume_from_checkpoint) and (folder / "all_results.json").exists()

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
            (folder / "all_results.json").write_text(json.dumps(metrics, indent=1) + "\n")
        trainer.accelerator.wait_for_everyone()
        trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False)  # the next trainer wraps it anew

    def _read_stage(self, folder: Path, prefix: str) -> None:
        if self.args.should_save:
            saved = json.loads((folder / "all_results.json").read_text())
            self._results |= {f"{prefix}_{name}": value for name, value in saved.items()}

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
            "data_collator": Padder(self.tokenizer.pad_token_id),
            "compute_metrics": classification_metrics,
            "preprocess_logits_for_metrics": only_logits,
            "optimizer_cls_and_kwargs": optimizer,
        }

    def trainer_arguments(self) -> dict[str, Any]:
        """Give the model the target's classes, and return `Trainer`'s arguments for fine-tuning it."""
        set_seed(self.args.seed)
        label_ids = match_classes(self.model, self._known_labels, labels_of(self._target), "Target")
        self._known_labels = list(self.model.config.id2label.values())
        self.model.config.iwfit_columns = self._columns  # for `iwfit predict`
        self._test_rows = encode(self._target["test"], self.tokenizer, label_ids, {})
        say(f"Fine-tuning with the rule {self.weighting.rule_name}")
        return self._trainer_arguments(self.args, self._target, label_ids, self._carried)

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
        from .metrics import interval

        trained = next(entry for entry in reversed(trainer.state.log_history) if "train_runtime" in entry)
        scored = {
            "train": predict_in_order(trainer, trainer.train_dataset),  # for the report's ranking
            "validation": predict_in_order(trainer, trainer.eval_dataset, "eval"),
            "test": predict_in_order(trainer, self._test_rows),
        }
        chosen = trainer.state.best_global_step if self.args.load_best_model_at_end else trainer.state.global_step
        results, rows = self._results, len(self._test_rows)
        results |= {name: value for name, value in trained.items() if name.startswith("train_")}
        results |= scored["validation"].metrics | scored["test"].metrics
        results |= {
            "best_epoch": next(
                e["epoch"] for e in [*trainer.state.log_history, trained | {"step": chosen}] if e["step"] == chosen
            ),
            "train_samples": len(trainer.train_dataset),
            "test_samples": rows,
            "test_accuracy_interval": interval(results["test_accuracy"], rows),
            "test_accuracy_before": accuracy_before,
            "test_accuracy_before_interval": interval(accuracy_before, rows),
        }
        trainer.log({name: results[name] for name in ("test_accuracy", "test_macro_f1", "test_loss")})
        folder = Path(self.args.output_dir)
        trainer.save_model(_internal_call=True)  # which does not push
        if trainer.is_world_process_zero():
            logits = {name: output.predictions for name, output in scored.items()}
            save_rows(folder, trainer.loss_history, self._target, self.model.config.label2id, logits)
            (folder / "all_results.json").write_text(json.dumps(results, indent=1) + "\n")
        if self.args.push_to_hub:
            trainer.push_to_hub()
        else:
            trainer.create_model_card()
        self._summarise(folder)
        return results

    def _summarise(self, folder: Path) -> None:
        results = self._results
        say(f"\nTest accuracy on {results['test_samples']:,} rows, with its 95% interval:")
        for title, key in [("before fine-tuning", "test_accuracy_before"), ("after fine-tuning", "test_accuracy")]:
            low, high = results[f"{key}_interval"]
            say(f"  {title:18} {results[key]:6.1%}  ({low:.1%} to {high:.1%})")
        how = "chosen on validation data" if self.args.load_best_model_at_end else "the last"
        say(
            f"Macro F1 is {results['test_macro_f1']:.3f}. The model is that of epoch {results['best_epoch']:g}, {how}."
        )
        say(f"To use it:  import iwfit_hf; pipeline('text-classification', {str(folder)!r})(texts, truncation=True)")
        say(f"Its rows:   iwfit report {shlex.quote(str(folder))}")
