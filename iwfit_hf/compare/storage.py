"""A comparison's files: versioned JSON, written atomically."""

import base64
from pathlib import Path
from typing import Any

import numpy as np

from ..utils.files import read_versioned, versioned_json, write_text

FORMAT_VERSION = 3
PLAN = "plan.json"
JsonObject = dict[str, Any]  # the content of a plan, a run or a summary, or a part of it


def write(path: Path, content: JsonObject) -> None:
    write_text(path, versioned_json(content, FORMAT_VERSION))


def read(path: Path) -> JsonObject:
    return read_versioned(path, FORMAT_VERSION)


def run_path(folder: Path, name: str) -> Path:
    return folder / "runs" / f"{name}.json"


def pack(mask: np.ndarray) -> str:
    """Encode a boolean array as base64, with one bit a row."""
    return base64.b64encode(np.packbits(mask).tobytes()).decode()


def unpack(text: str, rows: int) -> np.ndarray:
    return np.unpackbits(np.frombuffer(base64.b64decode(text), np.uint8), count=rows).astype(bool)
