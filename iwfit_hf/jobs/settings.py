"""A job's settings: the flags that the user passed, completed with defaults and grouped into dataclasses."""

from collections.abc import Mapping
from dataclasses import MISSING, dataclass, field, fields
from typing import Any, ClassVar, Generic, Self, TypeVar

import torch
from transformers import TrainingArguments

from ..data.options import ReadOptions
from ..finetuning.config import FineTuningConfig
from ..utils.messages import InputError
from ..weighting.config import WeightingConfig

Flags = Mapping[str, Any]
AUTO = "auto"  # a flag's value until the data and the model, which decide it, have been read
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
    """Declare a dataclass field that is also a flag. `options` go to `ArgumentParser.add_argument`."""
    return field(default=default, metadata={"help": help, **options})


@dataclass(frozen=True)
class CheckedSettings:
    """A base class for settings that refuses negative numbers, and sizes of 0."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            least = 1 if name.startswith("max_") or name.endswith(("batch_size", "jobs")) else 0
            if type(value) in (int, float) and not least <= value < float("inf"):
                raise InputError(f"--{name} {value} must be a number of at least {least}.")


@dataclass(frozen=True)
class TargetSettings(CheckedSettings):
    """The flags that `iwfit train` and `iwfit ulmfit` share."""

    command: ClassVar[str]

    target: str | None = flag("the labelled texts: a file, a folder or a Hub data set")
    max_seq_length: int | None = flag("texts are cut to this many tokens")
    max_train_samples: int | None = flag("train on a stratified sample")
    max_eval_samples: int | None = flag("validate on a stratified sample")
    max_predict_samples: int | None = flag("test on a stratified sample")
    date_column: str | None = flag("take missing splits from the latest rows, rather than at random")
    date_format: str | None = flag("such as %%d/%%m/%%Y, where the dates are ambiguous")
    validation_from: str | None = flag("the first date of the validation split", metavar="DATE")
    test_from: str | None = flag("the first date of the test split", metavar="DATE")
    trust_remote_code: bool = flag("let a Hub model run its own code", False)
    corrections: list[str] | None = flag(
        "tables of corrections to the target's rows", metavar="FILE", nargs="+", action="extend"
    )
    early_stopping_patience: int = flag("stop after this many epochs without a better validation; 0 never stops", 0)
    # Jobs turn these two on. The defaults here stay, since the names of stored comparison runs depend on them.
    drop_overlap: bool = flag("keep the texts of scored rows out of training (the default)", False)
    calibrate: bool = flag("fit the probabilities to the validation rows (the default)", False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.validation_from or self.test_from) and not self.date_column:
            raise InputError("--validation_from and --test_from need a --date_column.")


JobSettings = TypeVar("JobSettings", bound=TargetSettings)


def default_flags(job_class: type[TargetSettings]) -> dict[str, Any]:
    """Return every flag's default, before those that depend on the model."""
    classes = (TrainingArguments, WeightingConfig, FineTuningConfig, job_class)
    all_fields = [item for settings_class in classes for item in fields(settings_class)]
    flags = {item.name: item.default for item in all_fields if item.init and item.default is not MISSING}
    return flags | _JOB_DEFAULTS | {"dataloader_pin_memory": torch.cuda.is_available()}


def select_fields(settings_class: type[Any], flags: Flags, prefix: str = "") -> dict[str, Any]:
    """Select the flags that are fields of that dataclass, and are not None."""
    values = {item.name: flags.get(prefix + item.name) for item in fields(settings_class) if item.init}
    return {name: value for name, value in values.items() if value is not None}


def read_options(flags: Flags, prefix: str = "") -> ReadOptions:
    return ReadOptions(**select_fields(ReadOptions, flags, prefix), flag_prefix=prefix)


def parse_pairs(words: list[str] | None, name: str) -> dict[str, str]:
    """Parse the value of a flag that is written `a=b c=d`."""
    for word in words or []:
        if "=" not in word:
            raise InputError(f"--{name} {word} is no pair. Write pairs as a=b c=d.")
    return dict(word.rsplit("=", 1) for word in words or [])


def _parse_class_weights(words: list[str] | None) -> str | list[float] | dict[str, float] | None:
    if words is None:
        return None
    if words == ["balanced"]:
        return "balanced"
    try:
        if "=" in words[0]:
            return {label: float(weight) for label, weight in parse_pairs(words, "class_weights").items()}
        return list(map(float, words))
    except ValueError:
        value = " ".join(words)
        raise InputError(f"--class_weights {value} must be balanced, LABEL=WEIGHT pairs, or numbers.") from None


@dataclass(frozen=True)
class Settings(Generic[JobSettings]):
    """All the flags of a job, by name in `flags` and grouped in the three dataclasses after it."""

    flags: Flags
    job: JobSettings  # the flags that the job itself declares
    weighting: WeightingConfig
    finetuning: FineTuningConfig
    user_flags: frozenset[str]  # the names of the flags that the user passed

    @classmethod
    def from_flags(cls, job_class: type[JobSettings], flags: Flags, user_flags: frozenset[str]) -> Self:
        weighting = select_fields(WeightingConfig, flags)
        weighting["class_weights"] = _parse_class_weights(flags["class_weights"])
        finetuning = {name: value for name, value in select_fields(FineTuningConfig, flags).items() if value != AUTO}
        if flags["layer_groups"]:
            finetuning["layer_groups"] = [group.split(",") for group in flags["layer_groups"]]
        job = job_class(**select_fields(job_class, flags))
        return cls(flags, job, WeightingConfig(**weighting), FineTuningConfig(**finetuning), user_flags)

    @classmethod
    def with_defaults(
        cls, job_class: type[JobSettings], user_flags: Flags, model_defaults: Flags, stored: Flags
    ) -> Self:
        """Complete the user's flags. `stored` has the defaults of a resumed job, which take the place of today's."""
        flags = {**default_flags(job_class), "calibrate": True, "drop_overlap": True, **model_defaults}
        if user_flags.get("finetuning"):
            flags["fit_head_first"] = AUTO
        flags.update(stored)
        flags.update(user_flags)
        if flags["slanted_triangular"]:
            flags["lr_scheduler_type"] = user_flags.get("lr_scheduler_type")
        # The best model can be loaded only if each evaluation has a checkpoint.
        strategies = flags["save_strategy"], flags["eval_strategy"]
        if "no" in strategies:
            flags["load_best_model_at_end"] = False
        elif "steps" in strategies and flags["load_best_model_at_end"]:
            flags["save_strategy"] = flags["eval_strategy"] = "steps"
            flags["save_steps"] = flags["eval_steps"] = flags["eval_steps"] or flags["save_steps"]
        return cls.from_flags(job_class, flags, frozenset(user_flags))

    def with_flags(self, **flags: Any) -> Self:
        """Return a copy with those flags set."""
        return self.from_flags(type(self.job), {**self.flags, **flags}, self.user_flags)

    def resolve_auto(self, **flags: Any) -> Self:
        """Return a copy with those of the flags set that are still `AUTO`."""
        return self.with_flags(**{name: value for name, value in flags.items() if self.flags[name] == AUTO})

    @property
    def data_seed(self) -> int:
        return self.flags["data_seed"] or 0
