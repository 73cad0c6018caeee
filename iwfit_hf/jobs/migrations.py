"""What earlier releases stored for a job, and the defaults with which their unfinished jobs and comparisons go on.

The versions are those of job.json and of a comparison's plan.json.
"""

from pathlib import Path
from typing import Any

import datasets
import numpy as np

from ..data.labels import strata
from ..data.repeats import text_keys
from ..data.splits import Splitter
from ..report.rows import saved_split
from .backbones import is_word_model_name
from .flags import Flags

# Version 1 of job.json left out every flag that had one of these values.
_LEFT_OUT_BY_VERSION_1 = {
    "learning_rate": 5e-5,
    "num_train_epochs": 3.0,
    "average_parameters": False,
    "adversarial": 0.0,
    "adversarial_easing": 0.0,
    "fit_head_first": False,
    "early_stopping_patience": 0,
    "calibrate": False,
    "drop_overlap": False,
}
# The name of a compared run of version 1 was made from these too, though they have no effect.
IN_NAMES_OF_VERSION_1 = [
    *("hub_model_id", "hub_private_repo", "hub_revision", "hub_always_push", "log_level_replica", "log_on_each_node"),
    *("logging_first_step", "logging_nan_inf_filter", "enable_jit_checkpoint", "per_device_eval_batch_size"),
    *("ddp_timeout", "local_rank"),
]
# The settings that version 3 added, with the values under which a job runs as it did before.
ADDED_BY_VERSION_3 = {
    "folds": 0,
    "keep_together": "none",
    "split_version": 1,
    "encoder_pooling": "first",
    "bf16_steps": False,
    "head_scale": 1.0,
    "keep_class_shares": False,
    "mixing_epochs": None,
}


class _FirstSplitter(Splitter):
    """Draws the rows that versions 1 and 2 drew, since a job must go on with the rows that it began with."""

    def class_starts(self, sizes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return np.full(len(sizes), 0.5)

    def clusters_and_strata(
        self, rows: datasets.Dataset, clusters: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Keep only exact copies together, in the stratum of the first."""
        _, first_rows, clusters = np.unique(text_keys(rows), return_index=True, return_inverse=True)
        return clusters, strata(rows)[first_rows[clusters]]


SPLITTERS = {1: _FirstSplitter, 2: Splitter}  # by the setting `split_version`


def seen_texts_from_rows(folder: Path) -> dict[str, np.ndarray]:
    """Return the fields of `SeenTexts` for a job that left only its rows. Without those, there are none."""
    splits = {name: saved_split(folder, name) for name in ("train", "validation", "test")}
    keys = {name: text_keys(rows) for name, rows in splits.items() if rows}
    return keys | {"trained": keys["train"]} if "train" in keys else keys


def migrate_job_record(record: dict[str, Any], command: str) -> dict[str, Any]:
    """Bring the content of job.json up to version 3."""
    settings = record["settings"]
    given = record.get("given")
    if given is None:
        # Version 1 does not tell the user's flags from the model's defaults. These are the defaults that have changed.
        given = [name for name in settings if name not in _LEFT_OUT_BY_VERSION_1]
        train_defaults = {"model_name_or_path": "lstm", "rule": "soft_mixing"} if command == "train" else {}
        settings = _LEFT_OUT_BY_VERSION_1 | train_defaults | settings
    if "split_version" not in settings:
        settings = ADDED_BY_VERSION_3 | {"keep_class_shares": None} | settings  # which the checkpoint's history knows
    return record | {"settings": settings, "given": given}


def earlier_defaults(version: int, given: Flags, command: str = "train") -> Flags:
    """Return the defaults that have changed since a comparison of that version. A job without a job.json has 1."""
    if version >= 3:
        return {}
    flags: dict[str, Any] = dict(ADDED_BY_VERSION_3)
    if command == "ulmfit":
        return flags | {"fit_head_first": False, "calibrate": False, "drop_overlap": False}
    flags["rule"] = "soft_mixing"
    if version == 2:
        return flags
    word_model = is_word_model_name(given.get("model_name_or_path", "lstm"), given.get("trust_remote_code", False))
    flags |= _LEFT_OUT_BY_VERSION_1 | {"model_name_or_path": "lstm"}
    if word_model:
        flags |= {"learning_rate": 1e-3, "num_train_epochs": 5.0}
    if given.get("finetuning"):
        flags |= {"adversarial": 0.2 if word_model else 0.08, "adversarial_easing": 2.0}
    return flags
