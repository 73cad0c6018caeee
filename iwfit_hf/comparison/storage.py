"""A comparison's files: versioned JSON, written atomically."""

import base64
from pathlib import Path
from typing import Any

import numpy as np

from ..files import read_versioned, versioned_json, write_text

FORMAT_VERSION = 1
PLAN = "plan.json"


def write(path: Path, content: dict[str, Any]) -> None:
    write_text(path, versioned_json(content, FORMAT_VERSION))


def read(path: Path) -> dict[str, Any]:
    return read_versioned(path, FORMAT_VERSION)


def run_path(folder: Path, name: str) -> Path:
    return folder / "runs" / f"{name}.json"


def pack(flags: np.ndarray) -> str:
    """One bit a test row."""
    return base64.b64encode(np.packbits(flags).tobytes()).decode()


def unpack(text: str, rows: int) -> np.ndarray:
    return np.unpackbits(np.frombuffer(base64.b64decode(text), np.uint8), count=rows).astype(bool)
