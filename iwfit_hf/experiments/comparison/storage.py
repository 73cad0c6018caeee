"""A comparison's files: versioned JSON, written atomically."""

import base64
import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from ...messages import refuse_newer_format

FORMAT_VERSION = 1
PLAN = "plan.json"


def write(path: Path, content: dict[str, Any]) -> None:
    """One key a line, so that a list of numbers stays together."""
    pairs = ({"format_version": FORMAT_VERSION} | content).items()
    lines = [f" {json.dumps(key)}: {json.dumps(value)}" for key, value in pairs]
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{os.getpid()}.partial")
    partial.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
    partial.replace(path)


def read(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
        version = int(content["format_version"])
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged, or no file of `iwfit compare` ({error!r}). Move it away.") from None
    refuse_newer_format(path, version, FORMAT_VERSION)
    return content


def run_path(folder: Path, name: str) -> Path:
    return folder / "runs" / f"{name}.json"


def pack(flags: np.ndarray) -> str:
    """One bit a test row."""
    return base64.b64encode(np.packbits(flags).tobytes()).decode()


def unpack(text: str, rows: int) -> np.ndarray:
    return np.unpackbits(np.frombuffer(base64.b64decode(text), np.uint8), count=rows).astype(bool)
