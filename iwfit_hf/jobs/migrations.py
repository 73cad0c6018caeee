"""The defaults of earlier releases, with which their unfinished jobs and their comparisons go on.

No other module knows an old default.
"""

from typing import Any

from .backbones import is_word_model_name
from .settings import Flags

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


def migrate_job_record(record: dict[str, Any], command: str) -> dict[str, Any]:
    """Bring the content of job.json up to version 2."""
    if "given" in record:
        return record
    # Version 1 does not tell the user's flags from the model's defaults. These are the defaults that have changed.
    given = [name for name in record["settings"] if name not in _LEFT_OUT_BY_VERSION_1]
    model = {"model_name_or_path": "lstm"} if command == "train" else {}
    return record | {"settings": _LEFT_OUT_BY_VERSION_1 | model | record["settings"], "given": given}


def version_1_defaults(given: Flags, command: str = "train") -> Flags:
    """Return the defaults that have changed since comparisons of version 1, and since jobs without a job.json."""
    if command == "ulmfit":
        return {"fit_head_first": False, "calibrate": False, "drop_overlap": False}
    word_model = is_word_model_name(given.get("model_name_or_path", "lstm"), given.get("trust_remote_code", False))
    flags: dict[str, Any] = _LEFT_OUT_BY_VERSION_1 | {"model_name_or_path": "lstm"}
    if word_model:
        flags |= {"learning_rate": 1e-3, "num_train_epochs": 5.0}
    if given.get("finetuning"):
        flags |= {"adversarial": 0.2 if word_model else 0.08, "adversarial_easing": 2.0}
    return flags
