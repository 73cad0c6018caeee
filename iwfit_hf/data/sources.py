"""Finds the tables of each split in a file, a folder, a `DataFrame` or a Hub data set."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

import datasets
import numpy as np
import pandas as pd

from ..utils.files import detect_encoding
from ..utils.messages import InputError, listing, say, suggestion
from .columns import holds_text, resolve_column
from .files import explaining_read_errors, format_suffix, read_bytes, read_file, unpacked_name
from .options import Budget, ReadOptions
from .tables import SourceTable, from_frame, from_records, plain_types, text_array

_SPLIT_ALIASES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
    **dict.fromkeys(["unsup", "unsupervised", "unlabelled", "unlabeled"], "unlabelled"),
}
# These name a split only beside `train`, since they also occur in names such as SemEval.
_SPLIT_ALIASES_BESIDE_TRAIN = _SPLIT_ALIASES | {
    **dict.fromkeys(["validate", "eval", "evaluate", "evaluation", "devel", "development"], "validation"),
    **dict.fromkeys(["holdout", "heldout"], "test"),
}
_SUFFIXES = {".csv", ".tsv", ".tab", ".txt", ".json", ".jsonl", ".ndjson", ".parquet", ".xlsx", ".xlsm", ".xls"}
_IGNORED_NAME = re.compile(r"(?i)[.~]|__MACOSX|thumbs\.db|desktop\.ini|(readme|licen[cs]e|dataset_infos?)(\.|$)")
TablesBySplit = dict[str, list[SourceTable]]
Source: TypeAlias = str | os.PathLike | pd.DataFrame | Mapping[str, str | os.PathLike | pd.DataFrame]


def source_name(source: Source) -> str:
    """Return what messages call the source."""
    if isinstance(source, Mapping):
        return " and ".join(dict.fromkeys(map(source_name, source.values())))
    return "the DataFrame" if isinstance(source, pd.DataFrame) else str(source)


def read_source(source: Source, options: ReadOptions) -> TablesBySplit:
    """Read a source into the tables of each split."""
    if isinstance(source, pd.DataFrame):
        Budget([]).add_columns(source.columns)
        splits = {"train": [SourceTable.numbered(plain_types(from_frame(source), options.verbatim), "DataFrame")]}
    elif isinstance(source, Mapping):
        splits = _read_named_splits(source, replace(options, split_column=None))
    elif not isinstance(source, str | os.PathLike):
        raise InputError(f"The source is a {type(source).__name__}. Pass a path, a Hub id or a pandas DataFrame.")
    elif (path := Path(source).expanduser()).is_file():
        splits = {"train": [read_file(path, path.name, options, Budget([path]))]}
    elif path.is_dir():
        splits = _read_folder(path, options)
    else:
        splits = _read_from_hub(str(source), path, options)
    return _split_by_column(splits, options.split_column, options) if options.split_column else splits


def _read_named_splits(sources: Mapping, options: ReadOptions) -> TablesBySplit:
    """Read a mapping from each split's name to its file or frame."""
    splits: TablesBySplit = {}
    for name, source in sources.items():
        if name not in _SPLIT_ALIASES:
            raise InputError(f"{name!r} is no split. Map train, validation and test each to a file or a DataFrame.")
        tables, *others = read_source(source, options).values()
        if others:
            raise InputError(f"{source}, given as the {name} split, has splits of its own. Name one of its files.")
        taken = {table.file for split in splits.values() for table in split}
        for table in tables:  # A row is known by its file and its number, so no two files may have one name.
            file = f"{name}/{table.file}" if table.file in taken else table.file
            splits.setdefault(_SPLIT_ALIASES[name], []).append(replace(table, file=file))
    return splits


def _read_from_hub(name: str, path: Path, options: ReadOptions) -> TablesBySplit:
    hint = suggestion(path.name, os.listdir(path.parent)) if path.parent.is_dir() else ""
    if format_suffix(path) in _SUFFIXES or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise FileNotFoundError(f"There is no file or folder {name}.{hint}")
    try:
        loaded = datasets.load_dataset(name, options.config_name)
    except Exception as error:  # The Hub client, the network and `datasets` each raise their own types.
        raise InputError(
            f"{name} is no file or folder, and did not load from the Hub ({error}). Check the name, "
            f"{options.flag('config_name')} and your login.{hint}"
        ) from error
    # `datasets` caches the rows in a folder named after the commit that it read, which also holds offline.
    commit = re.search(r"\b[0-9a-f]{40}\b", str(loaded.cache_files))
    return _from_datasets(loaded, path.name, options, revision=commit[0] if commit else None)


def _from_datasets(
    loaded: datasets.Dataset | datasets.DatasetDict, source: str, options: ReadOptions, revision: str | None = None
) -> TablesBySplit:
    stored = loaded if isinstance(loaded, datasets.DatasetDict) else {"train": loaded}
    budget = Budget([])
    splits: TablesBySplit = {}
    for name, rows in stored.items():
        budget.add_columns(rows.column_names)
        table = SourceTable.numbered(plain_types(rows.with_format("arrow")[:], options.verbatim), f"{source}/{name}")
        split = _SPLIT_ALIASES_BESIDE_TRAIN.get(name, name)
        if split in stored or split in splits:  # Beside `validation`, `dev` keeps its name.
            split = name
        splits[split] = [replace(table, revision=revision)]
    return splits


def _read_folder(root: Path, options: ReadOptions) -> TablesBySplit:
    if (root / "dataset_dict.json").exists() or (root / "state.json").exists():
        return _from_datasets(datasets.load_from_disk(str(root)), root.name, options)
    if options.config_name:
        try:
            loaded = datasets.load_dataset(str(root), options.config_name)
        except ValueError as error:
            raise InputError(f"{root} did not load with that {options.flag('config_name')}: {error}") from error
        return _from_datasets(loaded, root.name, options)
    all_files = {path.relative_to(root) for path in root.rglob("*") if path.is_file()}
    files = sorted(file for file in all_files if not any(map(_IGNORED_NAME.match, file.parts)))
    # An archive may lie beside its own content.
    distinct = [file for file in files if unpacked_name(file) == file or unpacked_name(file) not in all_files]
    tables = [file for file in distinct if format_suffix(file) in _SUFFIXES]
    texts = [
        file
        for file in distinct
        if format_suffix(file) not in _SUFFIXES - {".txt"}
        and len(file.parts) > 1
        and _SPLIT_ALIASES.get(file.parent.name.lower()) in (None, "unlabelled")
    ]
    if len({file.parent.name for file in texts}) > 1:
        splits = _read_class_folders(root, texts, options)
        used = {file.as_posix() for file in texts}
    elif tables:
        splits = _read_split_files(root, tables, options)
        used = {table.file for split in splits.values() for table in split}
    else:
        raise InputError(
            f"{root} holds no tables ({listing(sorted(_SUFFIXES))}), only: {listing(files, max_items=5)}. Save the "
            "texts and their labels as two columns of one table, or as one text a file in a folder for each class."
        )
    unused = [file for file in files if file.as_posix() not in used]
    if unused:
        say(f"{root}: not read: {listing(unused, max_items=5)}")
    return splits


def _path_words(path: Path) -> list[str]:
    """Return the words of a path without its suffix, as in `forum-train`, `forumTrain_raw` and `traindata`."""
    words = re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", str(path.parent / unpacked_name(path).stem))
    return [re.sub(r"(?<=\w)(data|set)$", "", word.lower()) for word in words]


def _split_of(path: Path) -> str | None:
    return next((_SPLIT_ALIASES[word] for word in _path_words(path) if word in _SPLIT_ALIASES), None)


def _split_beside_train(path: Path) -> str | None:
    splits = filter(None, map(_SPLIT_ALIASES_BESIDE_TRAIN.get, reversed(_path_words(path))))
    return _split_of(path) or next(splits, None)


def _read_split_files(root: Path, names: list[Path], options: ReadOptions) -> TablesBySplit:
    """Read a folder of tables whose paths name their splits."""
    split_of = {name: _split_of(name) for name in names}
    if "train" in split_of.values():  # Files that name no split are then not data.
        split_of = {name: _split_beside_train(name) for name in names}
        names = [name for name in names if split_of[name]]
    other_words = {name: sum(word not in _SPLIT_ALIASES_BESIDE_TRAIN for word in _path_words(name)) for name in names}
    budget = Budget([root / name for name in names])
    splits: TablesBySplit = {}
    for name in names:
        table = read_file(root / name, name.as_posix(), options, budget)
        # Skip a side file such as dev_ids.tsv, which has no texts and more words in its name than a split's file.
        if other_words[name] == min(other_words.values()) or holds_text(table, options):
            splits.setdefault(split_of[name] or "train", []).append(table)
    return splits


def _read_class_folders(root: Path, names: list[Path], options: ReadOptions) -> TablesBySplit:
    """Read one text a file, labelled by the name of its folder."""
    budget = Budget([root / name for name in names])
    contents = []
    for name in names:
        with explaining_read_errors(root / name, options):
            contents.append(read_bytes(root / name, budget))
    encoding = options.encoding or detect_encoding(b"\n".join(contents))
    say(f"{root}: {len(names):,} texts, in a folder for each class; {encoding}")

    # Beside `forum-train/cars/`, `forum-test` names a split. Without it, `unit-test` would be a class.
    top_folders = {name.parts[0]: _split_of(name.parents[-2] / "_") for name in names if len(name.parts) > 2}
    split_folders = _SPLIT_ALIASES.copy()
    if "train" in top_folders.values():
        split_folders |= {folder.lower(): split for folder, split in top_folders.items() if split}
    records = defaultdict(list)
    for name, content in zip(names, contents):
        folders = name.parts[:-1]
        splits = [split_folders[folder.lower()] for folder in folders if folder.lower() in split_folders]
        label = next((folder for folder in folders if folder.lower() not in split_folders), None)
        with explaining_read_errors(root / name, options):
            text = re.sub("\r\n?", "\n", content.decode(encoding)).removeprefix("\ufeff").strip()
        records[splits[-1] if splits else "train"].append((1, {"text": text, "label": label, "file": name.as_posix()}))
    return {split: [replace(from_records(rows, budget), file=root.name)] for split, rows in records.items()}


def _split_by_column(by_split: TablesBySplit, split_column: str, options: ReadOptions) -> TablesBySplit:
    splits: TablesBySplit = {"unlabelled": by_split.pop("unlabelled")} if "unlabelled" in by_split else {}
    for table in (table for tables in by_split.values() for table in tables):
        name = resolve_column(table, split_column, options.flag("split_column"))
        cells = text_array(table.column(name)).fill_null("").to_pylist()
        row_splits = np.array([_SPLIT_ALIASES_BESIDE_TRAIN.get(cell.strip().lower(), "") for cell in cells])
        if "" in row_splits:
            index = row_splits.tolist().index("")
            raise InputError(
                f'Row {table.numbers[index]} of {table.file} has {cells[index]!r} in "{name}". Write train, '
                "validation or test."
            )
        data = table.data.select([column for column in table.data.column_names if column != name])
        for split in dict.fromkeys(row_splits.tolist()):
            rows = row_splits == split
            splits.setdefault(split, []).append(replace(table, data=data.filter(rows), numbers=table.numbers[rows]))
    return splits
