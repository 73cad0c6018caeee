"""The loss history's file: safetensors with a format version and a checksum, written atomically."""

import json
import os
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from ..files import atomically
from ..messages import refuse_newer_format

FORMAT_VERSION = 1
PRIVATE_FOLDER = "_iwfit"  # `push_to_hub` skips names that start with an underscore
FILE_NAME = "loss_history.safetensors"


def history_path(folder: str | os.PathLike) -> Path:
    folder = Path(folder)
    return folder / FILE_NAME if folder.name == PRIVATE_FOLDER else folder / PRIVATE_FOLDER / FILE_NAME


def _checksum(arrays: dict[str, np.ndarray], notes: str) -> str:
    total = zlib.crc32(notes.encode())
    for name in sorted(arrays):
        total = zlib.crc32(arrays[name].reshape(-1).view(np.uint8).data, zlib.crc32(name.encode(), total))
    return str(total)


def write(path: Path, arrays: dict[str, np.ndarray], notes: dict[str, Any]) -> None:
    text = json.dumps(notes, default=str)  # users log all sorts of things
    metadata = {"format_version": str(FORMAT_VERSION), "notes": text, "crc32": _checksum(arrays, text)}
    with atomically(path) as partial:
        save_file(arrays, partial, metadata)


def read(path: Path) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    if not path.is_file():
        raise FileNotFoundError(
            f"There is no loss history at {path}. Give the output_dir of a finished InstanceWeightedTrainer run, or "
            "one of its checkpoints."
        )
    try:
        with safe_open(path, framework="numpy") as file:
            metadata = file.metadata() or {}
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        version = int(metadata["format_version"])
        if version <= FORMAT_VERSION and metadata["crc32"] != _checksum(arrays, metadata["notes"]):
            raise ValueError("its checksum does not match")
    except (SafetensorError, KeyError, ValueError, TypeError) as error:
        raise ValueError(
            f"The loss history {path} is damaged ({error}). Use an earlier checkpoint, or delete the file to resume "
            "with an empty history."
        ) from error
    refuse_newer_format(path, version, FORMAT_VERSION)
    return arrays, json.loads(metadata["notes"])
