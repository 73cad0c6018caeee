"""A job's settings. A flag that is not given has the model's default, or else a job's, or else its dataclass's."""

from collections.abc import Mapping
from dataclasses import MISSING, dataclass, fields, replace
from typing import Any, Generic, Self, TypeVar

import torch
from transformers import TrainingArguments
from transformers.hf_argparser import HfArg

from ..data.options import ReadOptions
from ..finetuning import recipe
from ..finetuning.config import FineTuningConfig
from ..weighting.config import WeightingConfig
from . import spelling

Flags = Mapping[str, Any]
_JOB_DEFAULTS = {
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
    "include_num_input_tokens_seen": False,
    "optim": None,
    "lr_scheduler_type": None,
}


def flag(help: str, default: Any = None, **options: Any) -> Any:
    return HfArg(help=help, default=default, metadata=options)


@dataclass(frozen=True)
class TargetSettings:
    _argument_group_name = "the data and the model"

    target: str | None = flag("a file, folder or Hub data set to fine-tune on")
    max_seq_length: int | None = flag("texts are cut to this many tokens")
    max_train_samples: int | None = flag("train on a stratified sample")
    max_eval_samples: int | None = flag("validate on a stratified sample")
    max_predict_samples: int | None = flag("test on a stratified sample")
    date_column: str | None = flag("take missing splits from the latest rows, rather than at random")
    date_format: str | None = flag("such as %%d/%%m/%%Y, where the dates are ambiguous")
    validation_from: str | None = flag("the first date of the validation split", metavar="DATE")
    test_from: str | None = flag("the first date of the test split", metavar="DATE")
    trust_remote_code: bool = flag("let a Hub model run its own code", False)
    corrections: list[str] | None = flag("tables of corrections to the target's rows", metavar="FILE", action="extend")

    def __post_init__(self) -> None:
        for one in fields(self):
            value = getattr(self, one.name)
            least = 1 if one.name.startswith("max_") or one.name.endswith("batch_size") else 0
            if type(value) in (int, float) and not least <= value < float("inf"):
                raise ValueError(f"--{one.name} {value} must be a number of at least {least}.")
        if (self.validation_from or self.test_from) and not self.date_column:
            raise ValueError("--validation_from and --test_from need a --date_column.")


Own = TypeVar("Own", bound=TargetSettings)


def defaults(kind: type[TargetSettings]) -> dict[str, Any]:
    every = [one for part in (TrainingArguments, WeightingConfig, FineTuningConfig, kind) for one in fields(part)]
    found = {one.name: one.default for one in every if one.init and one.default is not MISSING}
    return found | _JOB_DEFAULTS | {"dataloader_pin_memory": torch.cuda.is_available()}


def chosen(kind: Any, flags: Flags, prefix: str = "") -> dict[str, Any]:
    """The flags that are fields of that dataclass."""
    found = {one.name: flags.get(prefix + one.name) for one in fields(kind) if one.init}
    return {name: value for name, value in found.items() if value is not None}


def read_options(flags: Flags, prefix: str = "") -> ReadOptions:
    return ReadOptions(**chosen(ReadOptions, flags, prefix), flag_prefix=prefix)


@dataclass(frozen=True)
class Settings(Generic[Own]):
    flags: Flags  # all of them by name, and the rest as they are grouped
    own: Own
    weighting: WeightingConfig
    finetuning: FineTuningConfig
    given: frozenset[str] = frozenset()  # the flags that the user set

    @classmethod
    def of(cls, kind: type[Own], flags: Flags) -> Self:
        weighting = chosen(WeightingConfig, flags) | {"class_weights": spelling.class_weights(flags["class_weights"])}
        groups: Any = flags["layer_groups"] and [group.split(",") for group in flags["layer_groups"]]
        finetuning = chosen(FineTuningConfig, flags) | {"layer_groups": groups}
        return cls(flags, kind(**chosen(kind, flags)), WeightingConfig(**weighting), FineTuningConfig(**finetuning))

    @classmethod
    def completing(cls, kind: type[Own], given: Flags, for_model: Flags, word_model: bool) -> Self:
        advised = recipe.changed_fields(recipe.recommended(word_model)) if given.get("finetuning") else {}
        flags = {**defaults(kind), **for_model, **advised, **given}
        if flags["slanted_triangular"]:
            flags["lr_scheduler_type"] = given.get("lr_scheduler_type")
        # The best model can be loaded only if each evaluation has a checkpoint.
        strategies = flags["save_strategy"], flags["eval_strategy"]
        if "no" in strategies:
            flags["load_best_model_at_end"] = False
        elif "steps" in strategies and flags["load_best_model_at_end"]:
            flags["save_strategy"] = flags["eval_strategy"] = "steps"
            flags["save_steps"] = flags["eval_steps"] = flags["eval_steps"] or flags["save_steps"]
        return replace(cls.of(kind, flags), given=frozenset(given))

    def changed(self, **flags: Any) -> Self:
        return replace(self.of(type(self.own), {**self.flags, **flags}), given=self.given)

    @property
    def data_seed(self) -> int:
        return self.flags["data_seed"] or 0
