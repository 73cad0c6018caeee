"""From files, compressed or not, to their text."""

import lzma
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import chardet
import pyarrow as pa
from fsspec.core import OpenFile
from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import infer_compression

from . import limits
from .options import ReadOptions

PARQUET, ZIP, OLD_OFFICE = b"PAR1", b"PK\x03\x04", b"\xd0\xcf\x11\xe0"
# One Latin code page only, since a detector cannot tell them apart. Latin-1 takes the bytes that cp1252 leaves out.
_ENCODINGS = [
    *("ascii", "utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252", "latin-1", "cp1251", "koi8-r"),
    *("cp1253", "cp1255", "cp1256", "cp874", "gb18030", "big5", "cp932", "euc-jp", "cp949"),
]


@dataclass
class File:
    path: Path
    plain: Path  # the file itself, or an unpacked copy
    magic: bytes
    encoding: str

    @property
    def suffix(self) -> str:
        return unpacked_name(self.path).suffix.lower()

    def read(self, characters: int = -1) -> str:
        with self.plain.open(encoding=self.encoding) as text:
            return text.read(characters).removeprefix("\ufeff")

    def lines(self, newline: str | None = None) -> Iterator[str]:
        with self.plain.open(encoding=self.encoding, newline=newline) as text:
            for number, line in enumerate(iter(lambda: text.readline(limits.LINE_CHARACTERS), ""), start=1):
                if len(line) == limits.LINE_CHARACTERS:
                    raise ValueError(f"Line {number} has over {len(line):,} characters. Split or remove it.")
                if "\0" in line and "\0" in line.strip("\0\r\n"):
                    raise ValueError(
                        f"Line {number} holds a NUL when read as {self.encoding}. Remove it, or set the encoding."
                    )
                # Padding, DOS's end mark, and the marks of files that were joined.
                yield line.replace("\0", "").strip("\x1a\ufeff")


def unpacked_name(path: Path) -> Path:
    return path.with_suffix("") if infer_compression(path.name) else path


@contextmanager
def blamed(path: Path, options: ReadOptions) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        place = error.object[max(error.start - 40, 0) : error.end].decode(errors="replace")
        raise ValueError(
            f"{path} does not decode as {error.encoding} at {place!r}. Set {options.flag('encoding')}. If the file is "
            "damaged or mixes encodings, mend that place and save it as UTF-8."
        ) from error
    except RecursionError:
        raise ValueError(f"The JSON of {path} is nested too deeply. Flatten it to one object a row.") from None
    except (ValueError, pa.ArrowException) as error:
        raise ValueError(f"Cannot read {path}. {error}") from error


def _head(path: Path, size: int) -> bytes:
    with path.open("rb") as file:
        return file.read(size)


def _unpacked(path: Path, copy: Path, budget: limits.Budget) -> Path:
    # A browser may unpack a .gz file and leave its name.
    compression = "gzip" if _head(path, 2) == b"\x1f\x8b" else infer_compression(path.name.lower().removesuffix(".gz"))
    if compression is None:
        return path
    try:
        names = zipfile.ZipFile(path).namelist() if compression == "zip" else [path.name]
        if sum(not name.startswith("__MACOSX") for name in names) != 1 or {".tar", ".tgz"} & {*path.suffixes}:
            raise ValueError("It is an archive of several files. Unpack it, and name the folder or one file.")
        with OpenFile(LocalFileSystem(), str(path), compression=compression) as packed, copy.open("wb") as plain:
            while block := packed.read(2**20):
                budget.spend("unpacked", plain.write(block))
    except (EOFError, OSError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise ValueError(f"Its {compression} data does not unpack ({error}). Copy or download it again.") from error
    return copy


def _joined(files: list[File]) -> bytes:
    return b"\n".join(file.plain.read_bytes() for file in files)


def _detect(data: bytes) -> str:
    guess = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS, compat_names=False)["encoding"]
    return guess if guess and guess != "ascii" else "utf-8"


def _guess_encodings(files: list[File]) -> None:
    """Unicode is plain from one file. A code page is not, if the file is short, so those are judged together."""
    if _detect(_joined(files)) == "utf-8":
        return
    for file in files:
        file.encoding = _detect(_joined([file]))
    data = _joined(others := [file for file in files if not file.encoding.startswith("utf")])
    # One bad byte rules UTF-8 out, and a code page would garble all the rest. That byte is to be reported instead.
    broken = len(data) - len(data.decode(errors="ignore").encode())
    common = "utf-8" if 4 * broken < len(data.translate(None, bytes(range(128)))) else _detect(data)
    for file in others:
        file.encoding = common


@contextmanager
def opened(paths: list[Path], options: ReadOptions) -> Iterator[tuple[list[File], limits.Budget]]:
    """The files of one input, unpacked and with their encodings."""
    files, budget = [], limits.Budget(sum(path.stat().st_size for path in paths))
    with tempfile.TemporaryDirectory() as folder:
        for number, path in enumerate(paths):
            with blamed(path, options):
                plain = _unpacked(path, Path(folder, str(number)), budget)
            files.append(File(path, plain, _head(plain, 4), options.encoding or "utf-8"))
        if not options.encoding:
            _guess_encodings([file for file in files if file.magic not in (PARQUET, ZIP, OLD_OFFICE)])
        yield files, budget
