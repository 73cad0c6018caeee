"""From a file's bytes to its lines."""

import codecs
import gzip
import re
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import charset_normalizer

from . import limits
from .options import ReadOptions

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_WINDOWS = [bytes([byte]).decode("cp1252", "ignore") or chr(byte) for byte in range(256)]
_MIXED = "utf-8 with some cp1252"


def _as_windows(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return _WINDOWS[error.object[error.start]], error.start + 1


codecs.register_error("iwfit_cp1252", _as_windows)


@contextmanager
def unpacked(path: Path) -> Iterator[Path]:
    """The file itself, or a temporary copy if it is gzipped."""
    with path.open("rb") as file:
        packed = file.read(2) == b"\x1f\x8b"
    if not packed:
        yield path
        return
    most = max(2**28, limits.GZIP_RATIO * path.stat().st_size)
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, path.name.removesuffix(".gz"))
        try:
            with gzip.open(path) as source, copy.open("wb") as target:
                while block := source.read(2**20):
                    if target.tell() + target.write(block) > most:
                        raise ValueError(f"It unpacks to over {limits.GZIP_RATIO} times its size. Unpack it yourself.")
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise ValueError(f"Its gzip data is damaged ({error}). Copy or download it again.") from error
        yield copy


def guess_encoding(path: Path) -> str:
    with path.open("rb") as file:
        block = file.read(2**20)
        for mark, encoding in _MARKS.items():
            if block.startswith(mark):
                return encoding
        even, odd = block[:4096:2].count(0), block[1:4096:2].count(0)
        if max(even, odd) > min(len(block), 4096) / 8:
            return "utf-16-le" if odd > even else "utf-16-be"
        decoder, any_utf8 = codecs.getincrementaldecoder("utf-8")(), False
        try:
            while block:
                any_utf8 |= not decoder.decode(block).isascii()
                last, block = block, file.read(2**20)
            decoder.decode(b"", final=True)
        except UnicodeDecodeError:
            return _MIXED if any_utf8 else _legacy_encoding(block or last)
    return "utf-8"


def _legacy_encoding(block: bytes) -> str:
    text = block.decode("utf-8", "replace")
    broken = text.count("\ufffd")
    if len(re.findall(r"[^\x00-\x7f\ufffd]", text)) >= broken:
        return _MIXED
    # Detectors confuse the Latin code pages, of which Windows-1252 is by far the most common. They are asked only
    # where whole words lie outside ASCII.
    if sum(map(len, re.findall(rb"[\x80-\xff]{3,}", block))) > max(broken / 2, 20):
        match = charset_normalizer.from_bytes(block[: block.rfind(b"\n") + 1] or block).best()
        return match.encoding if match else "cp1252"
    return "cp1252"


def open_text(path: Path, encoding: str) -> IO[str]:
    """Any line ending reads as a line feed, and a byte-order mark is dropped."""
    errors = "iwfit_cp1252" if encoding in (_MIXED, "cp1252") else "strict"
    file = path.open(encoding="utf-8" if encoding == _MIXED else encoding, errors=errors)
    try:
        if file.read(1) != "\ufeff":
            file.seek(0)
    except UnicodeError:
        file.close()
        raise
    return file


def read_lines(path: Path, encoding: str, options: ReadOptions) -> Iterator[str]:
    with open_text(path, encoding) as file:
        for number, line in enumerate(iter(lambda: file.readline(limits.LINE_CHARACTERS), ""), start=1):
            if len(line) == limits.LINE_CHARACTERS:
                raise ValueError(f"Line {number} has over {limits.LINE_CHARACTERS:,} characters. Split or remove it.")
            if "\0" in line.strip("\0\n"):
                raise ValueError(
                    f"Line {number} holds a NUL character when read as {encoding}. Remove it, or set "
                    f"{options.flag('encoding')}."
                )
            yield line.strip("\0\x1a\ufeff")  # padding, DOS's end mark, and the marks of files that were joined
