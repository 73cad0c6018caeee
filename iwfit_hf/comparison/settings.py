"""A comparison's settings, and the name that a run's settings give it."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from ..data.flipping import KINDS
from ..finetuning.config import FineTuningConfig
from ..jobs.settings import Flags, flag
from ..jobs.transfer import TransferSettings
from ..weighting.config import WeightingConfig
from ..weighting.rules import RULES

NEED_SOURCE = ("src_only", "all")
METHODS = ("tgt_only", *NEED_SOURCE, "stock", *RULES)
SET_FOR_EACH_RUN = {"rule", "load_best_model_at_end"}


@dataclass(frozen=True)
class Study:
    """What chooses the runs, and changes no run's result."""

    methods: Sequence[str] = ()
    own_flags: Mapping[str, Flags] = field(default_factory=dict)  # by method
    baseline: str = "uniform"
    seeds: list[int] | None = None
    jobs: int | None = None
    dry_run: bool = False
    preset: str | None = None
    data_dir: str | None = None
    tables: Sequence[str] = ()


@dataclass(frozen=True)
class RunSettings(TransferSettings):
    flip_labels: float | None = flag("make that share of training and validation labels wrong")
    flip_to: str = flag("any other class, or an adjacent one", "random", choices=KINDS)
    test_every_epoch: bool = flag("score the test rows after each epoch, for the figure", False)
    validation_only: bool = flag("score the validation rows in place of the test rows, for tuning", False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.flip_labels or 0) >= 1:
            raise ValueError(f"--flip_labels {self.flip_labels} must be below 1. A fifth is 0.2.")


def of_pretraining(described: Flags) -> dict[str, Any]:
    later = {one.name for part in (RunSettings, WeightingConfig, FineTuningConfig) for one in fields(part)}
    later = later - {one.name for one in fields(TransferSettings)} | {"num_train_epochs", "max_steps"}
    return {name: value for name, value in described.items() if name not in later}


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:12]
