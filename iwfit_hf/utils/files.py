"""Opens and decodes files, writes them atomically, and detects damaged ones."""

import errno
import json
import os
import re
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import chardet
from fsspec.compression import compr
from fsspec.utils import infer_compression
from safetensors import SafetensorError, safe_open

from .messages import InputError, listing, refuse_newer_format


@contextmanager
def open_unpacked(path: Path) -> Iterator[IO[bytes]]:
    """Open a file for reading, and unpack it if its suffix names a compression."""
    compression = infer_compression(path.name)
    member = {"filename": _zip_member(path)} if compression == "zip" else {}
    with path.open("rb") as packed, compr[compression](packed, mode="rb", **member) as stream:
        yield stream


def _zip_member(path: Path) -> str:
    """Return the name of the archive's only file, ignoring folders and what the macOS Finder adds."""
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not name.endswith(("/", ".DS_Store"))]
    names = [name for name in names if not name.startswith("__MACOSX")]
    if len(names) != 1:
        raise InputError(f"It is an archive of several files ({listing(names, 3)}). Unpack it, and name the folder.")
    return names[0]


def detect_encoding(content: bytes) -> str:
    """Return the encoding that chardet finds in all of the bytes.

    Binary data and damaged UTF-8 give "utf-8", so that decoding them fails at the first bad byte.
    """
    encoding = chardet.detect(content, max_bytes=len(content) + 1, compat_names=False)["encoding"]
    if encoding is None or encoding == "ascii" or (not encoding.startswith("utf") and _is_damaged_utf8(content)):
        return "utf-8"
    return encoding


def _is_damaged_utf8(content: bytes) -> bool:
    """Return whether there are invalid bytes, but no more of them than valid multi-byte UTF-8 characters.

    One invalid byte makes chardet choose a legacy encoding, which would garble every other accented letter. Text
    that really is in a legacy encoding forms valid UTF-8 only by chance.
    """
    text = content.decode("utf-8", errors="ignore")
    invalid_bytes = len(content) - len(text.encode("utf-8"))
    multibyte_characters = len(text) - len(text.encode("ascii", errors="ignore"))
    return 0 < invalid_bytes <= multibyte_characters


def weight_files(folder: Path) -> list[Path]:
    """Return the weight files of a saved model or adapter."""
    return [*folder.glob("model*.safetensors"), *folder.glob("adapter_model.safetensors")]


def follow_umask(paths: Iterable[Path]) -> None:
    """Give files the usual permissions. safetensors makes its files readable by their owner alone."""
    mask = os.umask(0o077)  # The only way to read the mask is to set it.
    os.umask(mask)
    for path in paths:
        with suppress(OSError):  # A mounted drive may have no permissions to set.
            path.chmod(0o666 & ~mask)


@contextmanager
def naming_file_in_errors(path: str | Path, remedy: str) -> Iterator[None]:
    """Turn a failed write, as on a full disk, into an `OSError` that names the path."""
    try:
        yield
    except (OSError, SafetensorError, RuntimeError) as error:
        # safetensors and torch.save raise other types, and the OSError of a failed `write` names no file.
        is_disk_full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        is_library_io_error = not isinstance(error, OSError) and re.search("I/O error|inline_container", str(error))
        if not is_disk_full and not is_library_io_error:
            raise
        raise OSError(f"Writing {path} failed ({error}). {remedy}") from error


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, which replaces `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with naming_file_in_errors(path, "Make room on the disk, and try again."):
            yield partial
        follow_umask([partial])
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomically(path) as partial:
        partial.write_text(text, encoding="utf-8")


def versioned_json(content: dict[str, Any], version: int) -> str:
    """Serialize with a format version and one key a line, so that a list stays together. NaN becomes null."""
    values = json.loads(json.dumps({"format_version": version} | content), parse_constant=lambda _: None)
    lines = [f" {json.dumps(key)}: {json.dumps(value)}" for key, value in values.items()]
    return "{\n" + ",\n".join(lines) + "\n}\n"


def read_versioned(path: Path, supported: int) -> dict[str, Any]:
    """Read a file made by `versioned_json`, and refuse it if its version is above `supported`."""
    try:
        content = json.loads(path.read_bytes())
        version = int(content.pop("format_version"))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is damaged, or no file of iwfit's ({error!r}). Move it away.") from None
    refuse_newer_format(path, version, supported)
    return content


def require_intact(paths: Iterable[Path], remedy: str) -> None:
    """Refuse damaged files of a model or a checkpoint. safetensors has no checksum, only a header and a size."""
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
            raise InputError(f"{path} is damaged ({error}). {remedy}") from None
