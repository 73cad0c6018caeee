"""A comparison's settings, and the hash that names a run by its settings."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, fields

from ..finetuning.config import FineTuningConfig
from ..jobs.settings import CheckedSettings, Flags, flag
from ..jobs.transfer import TransferSettings
from ..utils.messages import InputError
from ..weighting.config import WeightingConfig
from ..weighting.rules import RULES
from .flipping import FLIP_KINDS

NEED_SOURCE = ("src_only", "all")
METHODS = ("tgt_only", *NEED_SOURCE, "stock", *RULES)
SET_FOR_EACH_RUN = {"rule", "load_best_model_at_end"}


@dataclass(frozen=True)
class ComparisonSettings(CheckedSettings):
    """The settings that choose the runs. None of them changes a run's result."""

    methods: Sequence[str] = flag(f"of {', '.join(METHODS)}; own flags follow, as in loss+epsilon=0", (), nargs="+")
    baseline: str = flag("the method that the others are set against; uniform by default", "uniform")
    seeds: Sequence[int] = flag("how many seeds (5 by default), or a list; 7 7 is seed 7 alone", (), nargs="+")
    jobs: int | None = flag("how many runs at a time; by default one to a GPU, or else one to a core")
    dry_run: bool = flag("check the data and estimate the time, and train nothing", False)
    preset: str | None = flag("the paper's study, at that size", choices=["small", "paper"])
    data_dir: str | None = flag("for a preset: the folder with amazon, yelp-2015, yelp-2016 and yelp-2017")
    tables: Sequence[str] = flag("for a preset: run only these, of 1, 2, 4 to 11 and figure2", (), nargs="+")

    @property
    def seed_list(self) -> list[int]:
        """The seeds to run, or an empty list if `--seeds` was not passed."""
        if not all(0 <= seed < 2**32 for seed in self.seeds) or list(self.seeds) == [0]:
            raise InputError("--seeds with one number is a count, of at least 1. Several are seeds, such as 0 1 2.")
        return list(range(self.seeds[0])) if len(self.seeds) == 1 else sorted(set(self.seeds))


@dataclass(frozen=True)
class RunSettings(TransferSettings):
    """The settings of `iwfit train`, and those that only a compared run has."""

    flip_labels: float | None = flag("make that share of training and validation labels wrong")
    flip_to: str = flag("any other class, or an adjacent one", "random", choices=FLIP_KINDS)
    by: str | None = flag("a column of groups, to report the worst; by default the --group_column", metavar="COLUMN")
    test_every_epoch: bool = flag("score the test rows after each epoch, for the figure", False)
    validation_only: bool = flag("score the validation rows in place of the test rows, for tuning", False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.flip_labels or 0) >= 1:
            raise InputError(f"--flip_labels {self.flip_labels} must be below 1. A fifth is 0.2.")


def pretraining_flags(flags: Flags) -> Flags:
    """Drop the flags that take effect only after pre-training, so that runs which differ in them share a model."""
    later = {field.name for config in (RunSettings, WeightingConfig, FineTuningConfig) for field in fields(config)}
    later -= {field.name for field in fields(TransferSettings)}
    later |= {"num_train_epochs", "max_steps", "early_stopping_patience", "calibrate"}
    later.remove("fit_head_first")
    return {name: value for name, value in flags.items() if name not in later}


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:12]
