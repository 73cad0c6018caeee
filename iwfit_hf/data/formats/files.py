"""Unpacks and decodes a user's file, and explains the errors that this raises."""

import csv
import io
import lzma
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
from fsspec.utils import infer_compression

from ...utils.files import open_unpacked
from ...utils.messages import InputError
from .. import limits
from ..options import ReadOptions


@dataclass
class TextFile:
    path: Path
    encoding: str

    def read(self, characters: int = -1) -> str:
        with open_unpacked(self.path) as stream, io.TextIOWrapper(stream, self.encoding) as text:
            return text.read(characters).removeprefix("\ufeff")

    def lines(self, newline: str | None = None) -> Iterator[str]:
        """Yield the lines without NUL padding, DOS's end mark, or the byte order marks of concatenated files."""
        with open_unpacked(self.path) as stream, io.TextIOWrapper(stream, self.encoding, newline=newline) as text:
            for number, line in enumerate(iter(lambda: text.readline(limits.LINE_CHARACTERS), ""), start=1):
                if len(line) == limits.LINE_CHARACTERS:
                    raise InputError(f"Line {number} has over {len(line):,} characters. Split or remove it.")
                yield line.replace("\0", "").strip("\x1a\ufeff")


def unpacked_name(path: Path) -> Path:
    """Return the path without a compression's suffix, such as `.gz`."""
    return path.with_suffix("") if infer_compression(path.name) else path


def format_suffix(path: Path) -> str:
    return unpacked_name(path).suffix.lower()


def read_bytes(path: Path, budget: limits.Budget) -> bytes:
    content = io.BytesIO()
    with open_unpacked(path) as stream:
        for block in iter(lambda: stream.read(2**20), b""):
            budget.spend("unpacked", content.write(block))
    return content.getvalue()


@contextmanager
def explaining_read_errors(path: Path, options: ReadOptions) -> Iterator[None]:
    """Turn an error in unpacking, decoding or parsing into an `InputError` that names the file."""
    try:
        yield
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path} does not decode as {error.encoding} {_locate_bad_byte(path, error)}. Set "
            f"{options.flag('encoding')}, or correct that place and save the file as UTF-8. If it is compressed, its "
            "name must say so."
        ) from error
    except RecursionError:
        raise InputError(f"The JSON of {path} is nested too deeply. Flatten it to one object a row.") from None
    except (ValueError, csv.Error, pa.ArrowException) as error:
        raise InputError(f"Cannot read {path}. {error}") from error
    except (EOFError, OSError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} does not open or unpack ({error}). Check its suffix, or copy it again.") from error


def _locate_bad_byte(path: Path, error: UnicodeDecodeError) -> str:
    with open_unpacked(path) as stream:
        content = stream.read()
    offset = content.find(error.object) + error.start  # The error counts from the start of the decoder's chunk.
    line = content.count(b"\n", 0, offset) + 1
    excerpt = content[max(offset - 40, 0) : offset + 1].decode(errors="replace")
    return f"in line {line:,}, at the byte 0x{error.object[error.start]:02x} that ends {excerpt!r}"
