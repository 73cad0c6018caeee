"""A job's settings: the flags that the user passed, completed with defaults and grouped into dataclasses."""

from collections.abc import Sequence
from dataclasses import MISSING, dataclass, fields, replace
from typing import Any, Generic, Self, TypeVar

import torch
from transformers import TrainingArguments

from ..data.options import ReadOptions
from ..data.splits import Splitter
from ..finetuning.config import FineTuningConfig
from ..utils.messages import InputError
from ..weighting.config import WeightingConfig
from .flags import Flags, JobSettings, select_fields
from .migrations import SPLITTERS

AUTO = "auto"  # the value of `model_name_or_path` or `fit_head_first` until the data, which decides it, has been read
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
OwnSettings = TypeVar("OwnSettings", bound=JobSettings)


def default_flags(job_class: type[JobSettings]) -> dict[str, Any]:
    """Return every flag's default, before those that depend on the model."""
    classes = (TrainingArguments, WeightingConfig, FineTuningConfig, job_class)
    all_fields = [item for settings_class in classes for item in fields(settings_class)]
    flags = {item.name: item.default for item in all_fields if item.init and item.default is not MISSING}
    return flags | _JOB_DEFAULTS | {"dataloader_pin_memory": torch.cuda.is_available()}


def read_options(flags: Flags, prefix: str = "") -> ReadOptions:
    return ReadOptions(**select_fields(ReadOptions, flags, prefix), flag_prefix=prefix)


def parse_pairs(words: Sequence[str] | None, name: str) -> dict[str, str]:
    """Parse the value of a flag that is written `a=b c=d`."""
    for word in words or []:
        if "=" not in word:
            raise InputError(f"--{name} {word} is no pair. Write pairs as a=b c=d.")
    return dict(word.rsplit("=", 1) for word in words or [])


def _parse_class_weights(words: list[str]) -> str | list[float] | dict[str, float]:
    if words == ["balanced"]:
        return "balanced"
    try:
        if "=" in words[0]:
            return {label: float(weight) for label, weight in parse_pairs(words, "class_weights").items()}
        return list(map(float, words))
    except ValueError:
        value = " ".join(words)
        raise InputError(f"--class_weights {value} must be balanced, LABEL=WEIGHT pairs, or numbers.") from None


def _implied_defaults(given: Flags, model_defaults: Flags) -> Flags:
    """Return the defaults that must give way for the user's flags to have their effect."""
    flags: dict[str, Any] = {}
    for kind in ("eval", "save", "logging"):
        if f"{kind}_steps" in given:
            flags[f"{kind}_strategy"] = "steps"
    strategies = [given.get(name, flags.get(name)) for name in ("eval_strategy", "save_strategy")]
    if "no" in strategies:
        flags["load_best_model_at_end"] = False
    elif "steps" in strategies and given.get("load_best_model_at_end", True):
        # The best model can be loaded only if each evaluation has a checkpoint.
        steps = given.get("eval_steps") or given.get("save_steps") or TrainingArguments.save_steps
        flags |= {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": steps, "save_steps": steps}
    if given.get("slanted_triangular", model_defaults.get("slanted_triangular")):
        flags["lr_scheduler_type"] = None
    elif given.get("warmup_steps") and model_defaults.get("lr_scheduler_type") == "constant":
        flags["lr_scheduler_type"] = "constant_with_warmup"
    if given.get("finetuning"):
        flags["fit_head_first"] = AUTO
    return flags


@dataclass(frozen=True)
class Settings(Generic[OwnSettings]):
    """All that a job was asked to do."""

    job: OwnSettings  # the command's own flags
    training: Flags  # the keyword arguments of `TrainingArguments`
    weighting: WeightingConfig
    finetuning: FineTuningConfig
    reading: ReadOptions  # for the target
    second_reading: ReadOptions  # for the source, or for ULMFiT's general corpus
    flags: Flags  # all of the above by name, as job.json stores them
    given: frozenset[str]  # the names of the flags that the user passed
    fixed: frozenset[str]  # those, and the ones that a resumed job began with

    @classmethod
    def from_flags(cls, job_class: type[OwnSettings], given: Flags, model_defaults: Flags, stored: Flags) -> Self:
        """Complete the user's flags. `stored` has the defaults of a resumed job, which take the place of today's."""
        flags = default_flags(job_class)
        for layer in (model_defaults, _implied_defaults(given, model_defaults), stored, given):
            flags.update(layer)
        return cls._grouped(job_class, flags, frozenset(given), frozenset([*given, *stored]))

    @classmethod
    def _grouped(cls, job_class: type[OwnSettings], flags: Flags, given: frozenset, fixed: frozenset) -> Self:
        weighting = select_fields(WeightingConfig, flags)
        if "class_weights" in weighting:
            weighting["class_weights"] = _parse_class_weights(weighting["class_weights"])
        finetuning = {name: value for name, value in select_fields(FineTuningConfig, flags).items() if value != AUTO}
        if "layer_groups" in finetuning:
            finetuning["layer_groups"] = [group.split(",") for group in finetuning["layer_groups"]]
        return cls(
            job=job_class.from_flags(flags),
            training=select_fields(TrainingArguments, flags),
            weighting=WeightingConfig(**weighting),
            finetuning=FineTuningConfig(**finetuning),
            reading=read_options(flags),
            second_reading=read_options(flags, f"{job_class.second_data_set}_"),
            flags=flags,
            given=given,
            fixed=fixed,
        )

    def with_flags(self, **flags: Any) -> Self:
        """Return a copy with those flags set, as if the user had passed them."""
        return self._grouped(type(self.job), {**self.flags, **flags}, self.given, self.fixed | flags.keys())

    def with_defaults(self, **flags: Any) -> Self:
        """Return a copy with defaults that suit the data and the model. Flags that are fixed stay as they are."""
        free = {name: value for name, value in flags.items() if name not in self.fixed or self.flags[name] == AUTO}
        return replace(self.with_flags(**free), fixed=self.fixed)

    @property
    def seed(self) -> int:
        return self.training["seed"]

    @property
    def data_seed(self) -> int:
        return self.training.get("data_seed", 0)

    @property
    def splitter(self) -> Splitter:
        return SPLITTERS[self.job.split_version](self.data_seed)
