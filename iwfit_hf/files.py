"""Files that appear whole or not at all, and that are named when they are damaged."""

import json
import os
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from .messages import refuse_newer_format


def weights_in(folder: Path) -> list[Path]:
    return [*folder.glob("model*.safetensors"), *folder.glob("adapter_model.safetensors")]


def follow_umask(paths: Iterable[Path]) -> None:
    """safetensors makes its files readable by their owner alone."""
    os.umask(mask := os.umask(0o077))
    for path in paths:
        path.chmod(0o666 & ~mask)


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Yield a file to write, which then takes the place of `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield partial
        follow_umask([partial])
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomically(path) as partial:
        partial.write_text(text, encoding="utf-8")


def versioned_json(content: dict[str, Any], version: int) -> str:
    """One key a line, so that a list of numbers stays together. JSON has no NaN, so that becomes null."""
    plain = json.loads(json.dumps({"format_version": version} | content), parse_constant=lambda _: None)
    return "{\n" + ",\n".join(f" {json.dumps(key)}: {json.dumps(value)}" for key, value in plain.items()) + "\n}\n"


def read_versioned(path: Path, known: int) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
        version = int(content.pop("format_version"))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is damaged, or no file of iwfit's ({error!r}). Move it away.") from None
    refuse_newer_format(path, version, known)
    return content


def require_intact(paths: Iterable[Path], remedy: str) -> None:
    """For the files of a model or a checkpoint. safetensors has no checksum, only a header and a size."""
    for path in paths:
        try:
            if path.suffix == ".json":
                json.loads(path.read_bytes())
            elif path.suffix == ".safetensors":
                safe_open(path, framework="numpy")
            elif path.suffix in (".pt", ".pth") or path.match("*model*.bin"):
                with zipfile.ZipFile(path) as archive:
                    if archive.testzip():
                        raise ValueError("a checksum does not match")
        except (ValueError, SafetensorError, zipfile.BadZipFile) as error:
            raise ValueError(f"{path} is damaged ({error}). {remedy}") from None
