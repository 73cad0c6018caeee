"""The loss history's file: safetensors with a format version and a checksum, written atomically."""

import json
import os
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file
from torch import nn
from transformers.trainer_utils import unwrap_peft_model

from ..utils.files import atomically
from ..utils.messages import InputError, refuse_newer_format, warn

FORMAT_VERSION = 3
PRIVATE_FOLDER = "_iwfit"  # `push_to_hub` skips names that start with an underscore
FILE_NAME = "loss_history.safetensors"


@dataclass(kw_only=True)
class RunNotes:
    """The state of the run that a history is from. It is stored as JSON in the file's metadata.

    Attributes:
        rule: The name of the weighting rule.
        group_column: `WeightingConfig.group_column`.
        global_step: The optimizer step at which the history was saved.
        loss_sum: The sum of the steps' losses so far, from which a resumed run reports its `train_loss`.
        order_digest: A checksum of some training rows, by which a resume notices that they were reordered.
        mean_metric: The moving average of the rule's metric, which is the default ε.
        keep_class_shares: `WeightingConfig.keep_class_shares`.
        class_balance: The state of `ClassBalance`, in a run that has one.
        prompt_has_layer_group: Whether the optimizer's layer groups include a PEFT prompt.
        task: The name of the `Task`. This and the next two are set when the run ends.
        labels: The names of the classes.
        log_history: `TrainerState.log_history`.
    """

    rule: str | None = None
    group_column: str | None = None
    global_step: int | None = None
    loss_sum: float = 0.0
    order_digest: int | None = None
    mean_metric: float = 1.0
    keep_class_shares: bool | None = None
    class_balance: list[list[float]] | None = None
    prompt_has_layer_group: bool = True
    task: str | None = None
    labels: list[str] = field(default_factory=list)
    log_history: list[dict[str, Any]] = field(default_factory=list)


def _migrate(version: int, arrays: dict[str, np.ndarray], notes: dict[str, Any]) -> None:
    """Convert the contents of a file to the present version, in place."""
    notes["loss_sum"] = notes.get("loss_sum") or 0.0  # which version 1 lacks, and a run that went on from it
    if version < 2:
        notes.pop("mean_weight", None)
        notes["prompt_has_layer_group"] = notes.pop("may_cut", False)
    if version < 3:
        if "ids" in arrays:
            arrays["id_json"] = arrays.pop("ids")
        balance = notes.get("class_balance")
        notes["keep_class_shares"] = balance is not None
        if balance is not None:  # it lacked the classes' total counts
            balance.append([0.0] * len(balance[0]))


def model_to_group(model: nn.Module, notes: RunNotes, decays_rates: bool) -> nn.Module:
    """Return the part of the model that the run's layer groups cover. Those of version 1 left out a PEFT prompt."""
    if notes.prompt_has_layer_group:
        return model
    if decays_rates and getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
        warn("The checkpoint's optimizer lacks the PEFT prompt, which stays untrained. Start anew to train it.")
    return unwrap_peft_model(model)


def history_path(folder: str | os.PathLike) -> Path:
    """Return the path of the history in a run's folder or a checkpoint. `folder` may also be its private folder."""
    folder = Path(folder)
    return folder / FILE_NAME if folder.name == PRIVATE_FOLDER else folder / PRIVATE_FOLDER / FILE_NAME


def _checksum(arrays: dict[str, np.ndarray], notes: str) -> str:
    total = zlib.crc32(notes.encode())
    for name in sorted(arrays):
        total = zlib.crc32(arrays[name].reshape(-1).view(np.uint8).data, zlib.crc32(name.encode(), total))
    return str(total)


def write(path: Path, arrays: dict[str, np.ndarray], notes: RunNotes) -> None:
    """Write a history atomically."""
    text = json.dumps(vars(notes), default=str)  # a user's log may hold values that JSON lacks
    metadata = {"format_version": str(FORMAT_VERSION), "notes": text, "crc32": _checksum(arrays, text)}
    with atomically(path) as temporary:
        save_file(arrays, temporary, metadata)


def read(path: Path, with_arrays: bool = True) -> tuple[dict[str, np.ndarray], RunNotes]:
    """Read a history of this or an earlier format version. With its arrays, the checksum is verified too."""
    if not path.is_file():
        raise FileNotFoundError(
            f"There is no loss history at {path}. Give the output_dir of a finished InstanceWeightedTrainer run, or "
            "one of its checkpoints."
        )
    try:
        with safe_open(path, framework="numpy") as file:
            metadata = file.metadata() or {}
            arrays = {name: file.get_tensor(name) for name in file.keys() if with_arrays}  # noqa: SIM118
        version = int(metadata["format_version"])
        if version <= FORMAT_VERSION:
            if with_arrays and metadata["crc32"] != _checksum(arrays, metadata["notes"]):
                raise ValueError("its checksum does not match")
            notes = json.loads(metadata["notes"])
            _migrate(version, arrays, notes)
            run_notes = RunNotes(**notes)
    except (SafetensorError, KeyError, ValueError, TypeError) as error:
        raise InputError(
            f"The loss history {path} is damaged ({error}). Use an earlier checkpoint, or delete the file to resume "
            "with an empty history."
        ) from error
    refuse_newer_format(path, version, FORMAT_VERSION)
    return arrays, run_notes


def read_notes(folder: str | os.PathLike) -> RunNotes | None:
    """Return the notes of the history in a run's folder or a checkpoint, or None if it has no history."""
    path = history_path(folder)
    return read(path, with_arrays=False)[1] if path.is_file() else None
