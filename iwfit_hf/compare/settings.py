"""A comparison's settings, and the hash that names a run by its settings."""

import hashlib
import json
from dataclasses import fields

from ..finetuning.config import FineTuningConfig
from ..jobs.flags import Flags, RunSettings, TransferSettings
from ..weighting.config import WeightingConfig
from ..weighting.rules import RULES

NEED_SOURCE = ("src_only", "all")
METHODS = ("tgt_only", *NEED_SOURCE, "stock", *RULES)
SET_FOR_EACH_RUN = {"rule", "load_best_model_at_end"}


def pretraining_flags(flags: Flags) -> Flags:
    """Drop the flags that take effect only after pre-training, so that runs which differ in them share a model."""
    later = {field.name for config in (RunSettings, WeightingConfig, FineTuningConfig) for field in fields(config)}
    later -= {field.name for field in fields(TransferSettings)}
    later |= {"num_train_epochs", "max_steps", "early_stopping_patience", "calibrate"}
    later.remove("fit_head_first")
    return {name: value for name, value in flags.items() if name not in later}


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:12]
