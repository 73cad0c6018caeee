"""Finds the tables of each split in a file, a folder or a Hub data set."""

import os
import re
from collections import defaultdict
from pathlib import Path

import datasets

from ..messages import listing, say, suggestion
from .decoding import guess_encoding, open_text, unpacked
from .limits import TEXT_CHARACTERS
from .options import ReadOptions
from .tables import Table, from_records, read_file

_SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
    **dict.fromkeys(["unsup", "unsupervised", "unlabelled", "unlabeled"], "unlabelled"),
}
_SUFFIXES = {".csv", ".tsv", ".tab", ".txt", ".json", ".jsonl", ".ndjson", ".parquet", ".xlsx", ".xlsm", ".xls"}
_NO_DATA = re.compile(r"[.~]|__MACOSX|(readme|licen[cs]e|dataset_infos?)(\.|$)", re.IGNORECASE)


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _split_of(relative: Path) -> str | None:
    return next((_SPLITS[word] for word in re.split(r"[^a-z]+", str(relative).lower()) if word in _SPLITS), None)


def _from_datasets(loaded: datasets.Dataset | datasets.DatasetDict, source: str) -> dict[str, list[Table]]:
    splits = loaded if isinstance(loaded, datasets.DatasetDict) else {"train": loaded}
    return {
        _SPLITS.get(name, name): [Table.of(split.with_format("arrow")[:], f"{Path(source).name}/{name}")]
        for name, split in splits.items()
    }


def _class_folders(root: Path, files: list[Path], options: ReadOptions) -> dict[str, list[Table]]:
    def record(file: Path, label: str | None) -> tuple[int, dict]:
        with unpacked(root / file) as plain, open_text(plain, options.encoding or guess_encoding(plain)) as text:
            return 1, {"text": text.read(TEXT_CHARACTERS + 2).strip(), "label": label, "file": file.as_posix()}

    found = defaultdict(list)
    for file in files:
        folders = [part for part in file.parts[:-1] if part.lower() not in _SPLITS]
        named = [_SPLITS[part.lower()] for part in file.parts[:-1] if part.lower() in _SPLITS]
        found[named[-1] if named else "train"].append((file, folders[0] if folders else None))
    say(f"{root}: {len(files):,} texts, in a folder for each class")
    return {split: [from_records((record(*pair) for pair in pairs), root.name)] for split, pairs in found.items()}


def _folder(root: Path, options: ReadOptions) -> dict[str, list[Table]]:
    if (root / "dataset_dict.json").exists() or (root / "state.json").exists():
        return _from_datasets(datasets.load_from_disk(str(root)), str(root))
    if options.config_name:
        return _from_datasets(datasets.load_dataset(str(root), options.config_name), str(root))
    everything = sorted(path.relative_to(root) for path in root.rglob("*") if path.is_file())
    files = [file for file in everything if not any(map(_NO_DATA.match, file.parts))]
    texts = [
        file
        for file in files
        if (_suffix(file) == ".txt" or _suffix(file) not in _SUFFIXES)
        and len(file.parts) > 1
        and _SPLITS.get(file.parent.name.lower()) in (None, "unlabelled")
    ]
    if len({file.parent.name for file in texts}) > 1:
        found, used = _class_folders(root, texts, options), set(texts)
    else:
        tables = [file for file in files if _suffix(file) in _SUFFIXES]
        if not tables:
            raise ValueError(f"{root} holds no data files ({listing(sorted(_SUFFIXES))}) and no folders of texts.")
        # Beside a file named for training, files that name no split are something else.
        used = set(filter(_split_of, tables)) if "train" in map(_split_of, tables) else set(tables)
        found = defaultdict(list)
        for file in sorted(used):
            found[_split_of(file) or "train"].append(read_file(root / file, file.as_posix(), options))
    if unused := [file for file in files if file not in used]:
        say(f"{root}: not read: {listing(unused, most=5)}")
    return dict(found)


def read_source(source: str | os.PathLike, options: ReadOptions) -> dict[str, list[Table]]:
    path = Path(source).expanduser()
    if path.is_dir():
        return _folder(path, options)
    if path.is_file():
        return {"train": [read_file(path, path.name, options)]}
    nearby = suggestion(path.name, os.listdir(path.parent)) if path.parent.is_dir() else ""
    if _suffix(path) in _SUFFIXES or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", str(source)):
        raise FileNotFoundError(f"There is no file or folder {source}.{nearby}")
    try:
        return _from_datasets(datasets.load_dataset(str(source), options.config_name), str(source))
    except Exception as error:  # the Hub client, the network and `datasets` each have kinds of their own
        raise ValueError(
            f"{source} is no file or folder, and did not load from the Hub ({error}). Check the name, "
            f"{options.flag('config_name')} and your login.{nearby}"
        ) from error
