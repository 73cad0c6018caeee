"""Finds the tables of each split in a file, a folder or a Hub data set."""

import os
import re
from collections import defaultdict
from pathlib import Path

import datasets
import numpy as np

from ..messages import listing, say, suggestion
from .columns import holds_text, named_column
from .files import File, blamed, opened, unpacked_name
from .formats import read_file
from .limits import TEXT_CHARACTERS, Budget
from .options import ReadOptions
from .tables import Table, from_records, plain_types, text_array

_SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
    **dict.fromkeys(["unsup", "unsupervised", "unlabelled", "unlabeled"], "unlabelled"),
}
_SUFFIXES = {".csv", ".tsv", ".tab", ".txt", ".json", ".jsonl", ".ndjson", ".parquet", ".xlsx", ".xlsm", ".xls"}
_NO_DATA = re.compile(r"(?i)[.~]|__MACOSX|thumbs\.db|desktop\.ini|(readme|licen[cs]e|dataset_infos?)(\.|$)")
Splits = dict[str, list[Table]]


def _suffix(path: Path) -> str:
    return unpacked_name(path).suffix.lower()


def _words(relative: Path) -> list[str]:
    return re.findall("[a-z]+", str(unpacked_name(relative).with_suffix("")).lower())


def _split_of(relative: Path) -> str | None:
    return next((_SPLITS[word] for word in _words(relative) if word in _SPLITS), None)


def _from_datasets(loaded: datasets.Dataset | datasets.DatasetDict, source: str, options: ReadOptions) -> Splits:
    splits, budget = loaded if isinstance(loaded, datasets.DatasetDict) else {"train": loaded}, Budget(0)
    found: Splits = {}
    for name, split in splits.items():
        budget.add_columns(split.column_names)
        data, role = plain_types(split.with_format("arrow")[:], options.verbatim), _SPLITS.get(name, name)
        table = Table(data, f"{Path(source).name}/{name}", np.arange(1, len(data) + 1))
        found[name if role in splits or role in found else role] = [table]
    return found


def _class_folders(root: Path, names: list[Path], options: ReadOptions) -> Splits:
    def record(name: Path, file: File) -> tuple[int, dict]:
        label = next((part for part in name.parts[:-1] if part.lower() not in _SPLITS), None)
        with blamed(file.path, options):
            return 1, {"text": file.read(TEXT_CHARACTERS + 2).strip(), "label": label, "file": name.as_posix()}

    with opened([root / name for name in names], options) as (files, budget):
        found = defaultdict(list)
        for name, file in zip(names, files):
            named = [_SPLITS[part.lower()] for part in name.parts[:-1] if part.lower() in _SPLITS]
            found[named[-1] if named else "train"].append((name, file))
        say(
            f"{root}: {len(files):,} texts, in a folder for each class; {listing(sorted({f.encoding for f in files}))}"
        )
        return {key: [from_records((record(*x) for x in pairs), root.name, budget)] for key, pairs in found.items()}


def _read_files(root: Path, names: list[Path], options: ReadOptions) -> dict[Path, Table]:
    with opened([root / name for name in names], options) as (files, budget):
        return {name: read_file(file, name.as_posix(), options, budget) for name, file in zip(names, files)}


def _split_files(root: Path, names: list[Path], options: ReadOptions) -> dict[Path, Table]:
    # Beside a file named for training, files that name no split are something else.
    tables = _read_files(root, [*filter(_split_of, names)] if "train" in map(_split_of, names) else names, options)
    # So is a file without texts whose name says more than another's, as dev_ids.tsv does.
    words = {name: len([word for word in _words(name) if word not in _SPLITS]) for name in tables}
    fewest = min(words.values())
    return {name: table for name, table in tables.items() if words[name] == fewest or holds_text(table, options)}


def _folder(root: Path, options: ReadOptions) -> Splits:
    if (root / "dataset_dict.json").exists() or (root / "state.json").exists():
        return _from_datasets(datasets.load_from_disk(str(root)), str(root), options)
    if options.config_name:
        return _from_datasets(datasets.load_dataset(str(root), options.config_name), str(root), options)
    everything = {path.relative_to(root) for path in root.rglob("*") if path.is_file()}
    files = sorted(file for file in everything if not any(map(_NO_DATA.match, file.parts)))
    # An archive may lie beside its own content.
    single = [file for file in files if unpacked_name(file) == file or unpacked_name(file) not in everything]
    texts = [
        file
        for file in single
        if (_suffix(file) == ".txt" or _suffix(file) not in _SUFFIXES)
        and len(file.parts) > 1
        and _SPLITS.get(file.parent.name.lower()) in (None, "unlabelled")
    ]
    if len({file.parent.name for file in texts}) > 1:
        found, used = _class_folders(root, texts, options), set(texts)
    elif names := [file for file in single if _suffix(file) in _SUFFIXES]:
        found, used = {}, set(tables := _split_files(root, names, options))
        for name, table in tables.items():
            found.setdefault(_split_of(name) or "train", []).append(table)
    else:
        raise ValueError(f"{root} holds no data files ({listing(sorted(_SUFFIXES))}) and no folders of texts.")
    if unused := [file for file in files if file not in used]:
        say(f"{root}: not read: {listing(unused, most=5)}")
    return found


def _by_column(found: Splits, options: ReadOptions) -> Splits:
    result: Splits = {"unlabelled": found.pop("unlabelled")} if "unlabelled" in found else {}
    for table in (table for tables in found.values() for table in tables):
        name = named_column(table, str(options.split_column), options.flag("split_column"))
        cells = text_array(table.data[name]).fill_null("").dictionary_encode()
        roles = np.array([_SPLITS.get(cell.strip().lower(), "") for cell in cells.dictionary.to_pylist()])
        if not (known := (roles := roles[cells.indices.to_numpy()]) != "").all():
            row, cell = table.numbers[known.argmin()], cells[known.argmin()].as_py()
            raise ValueError(f'Row {row} of {table.file} has {cell!r} in "{name}". Write train, validation or test.')
        for role in dict.fromkeys(roles.tolist()):
            data = table.data.drop_columns(name).filter(roles == role)
            result.setdefault(role, []).append(Table(data, table.file, table.numbers[roles == role]))
    return result


def read_source(source: str | os.PathLike, options: ReadOptions) -> Splits:
    found = _read(source, options)
    return _by_column(found, options) if options.split_column else found


def _read(source: str | os.PathLike, options: ReadOptions) -> Splits:
    path = Path(source).expanduser()
    if path.is_dir():
        return _folder(path, options)
    if path.is_file():
        return {"train": [*_read_files(path.parent, [Path(path.name)], options).values()]}
    nearby = suggestion(path.name, os.listdir(path.parent)) if path.parent.is_dir() else ""
    if _suffix(path) in _SUFFIXES or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", str(source)):
        raise FileNotFoundError(f"There is no file or folder {source}.{nearby}")
    try:
        loaded = datasets.load_dataset(str(source), options.config_name)
    except Exception as error:  # the Hub client, the network and `datasets` each have kinds of their own
        raise ValueError(
            f"{source} is no file or folder, and did not load from the Hub ({error}). Check the name, "
            f"{options.flag('config_name')} and your login.{nearby}"
        ) from error
    return _from_datasets(loaded, str(source), options)
