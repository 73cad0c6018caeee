"""Names a run by everything that decides its result, so that runs with other settings never mix."""

import hashlib
import json
from argparse import ArgumentParser, Namespace
from dataclasses import fields
from pathlib import Path
from typing import Any

from ...finetuning.config import FineTuningConfig
from ...weighting.config import WeightingConfig
from . import flags as compare_flags


def _names(add_flags: Any) -> set[str]:
    add_flags(parser := ArgumentParser())
    return set(vars(parser.parse_args([])))


STUDY_FLAGS = _names(compare_flags.add_study_flags)
_NO_EFFECT = STUDY_FLAGS | {
    *("output_dir", "rule", "resume_from_checkpoint", "disable_tqdm", "report_to", "run_name", "log_level"),
    *(
        "logging_strategy",
        "logging_steps",
        "save_strategy",
        "save_steps",
        "save_total_limit",
        "load_best_model_at_end",
    ),
    *("hub_strategy", "hub_token", "use_cpu", "dataloader_pin_memory", "dataloader_num_workers"),
    "finetuning",  # which has its effect through other flags
}
_FINE_TUNING_ONLY = {
    *_names(compare_flags.add_run_flags),
    *(field.name for config in (WeightingConfig, FineTuningConfig) for field in fields(config)),
    *("num_train_epochs", "max_steps"),
}
_PATHS = ("source", "target", "model_name_or_path", "word_vectors")


def content_digest(path: Path, pattern: str = "*") -> str:
    total = hashlib.sha256()
    for file in sorted(path.glob(pattern)) if path.is_dir() else [path]:
        name = file.relative_to(path)
        if file.is_file() and not any(part.startswith((".", "~", "_iwfit")) for part in name.parts):
            with file.open("rb") as stream:
                total.update(name.as_posix().encode() + hashlib.file_digest(stream, "sha256").digest())
    return total.hexdigest()[:12]


def settings(flags: Namespace, defaults: dict[str, Any], digests: dict[Path, str]) -> dict[str, Any]:
    """The flags that differ from the parser's defaults, with files known by their content and not by their place.

    Leaving out the defaults keeps a run's name when a later release adds a flag.
    """
    found = {
        name: value
        for name, value in sorted(vars(flags).items())
        if name not in _NO_EFFECT and value is not None and value != defaults.get(name)
    }
    for name in found.keys() & _PATHS:
        path, is_model = Path(found[name]).expanduser().resolve(), name == "model_name_or_path"
        if path.exists() and not (is_model and found[name] in ("lstm", "cnn")):
            if path not in digests:
                digests[path] = content_digest(path, "*" if is_model else "**/*")
            found[name] = f"{path.name} ({digests[path]})"
    return found


def of_pretraining(chosen: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in chosen.items() if name not in _FINE_TUNING_ONLY}


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:12]
