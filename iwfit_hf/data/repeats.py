"""Texts that occur more than once."""

from collections.abc import Mapping

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa

from ..messages import warn


def column_values(split: datasets.Dataset, name: str) -> np.ndarray:
    return split.with_format("arrow", columns=[name])[:][name].to_numpy()


def text_keys(split: datasets.Dataset) -> np.ndarray:
    names = [name for name in ("text", "text_pair") if name in split.column_names]
    return np.concatenate([table_keys(batch) for batch in split.select_columns(names).with_format("arrow").iter(5000)])


def table_keys(rows: pa.Table) -> np.ndarray:
    """A 64-bit hash of each row's text, which ignores case and spacing."""
    names = [name for name in ("text", "text_pair") if name in rows.column_names]
    keys = []
    for start in range(0, len(rows), 5000):
        texts = map("\0".join, zip(*(rows[name].slice(start, 5000).to_pylist() for name in names)))
        plain = np.array([" ".join(text.casefold().split()).encode() for text in texts], dtype=object)
        keys.append(pd.util.hash_array(plain, categorize=False))
    return np.concatenate(keys)


def _example(split: datasets.Dataset, rows: np.ndarray) -> str:
    row = split[int(rows.argmax())]
    return f"such as row {row['source_row']} of {row['source_file']}, {row['text'][:50]!r}"


def warn_of_overlap(train_keys: np.ndarray, split: datasets.Dataset, name: str, origin: str = "training") -> None:
    shared = np.isin(text_keys(split), train_keys)
    if shared.any():
        warn(
            f"{shared.sum():,} {name} texts also appear in {origin}, {_example(split, shared)}. Scores on them will "
            "be too high; remove them from one side."
        )


def warn_of_repeats(splits: Mapping[str, datasets.Dataset]) -> None:
    keys = text_keys(splits["train"])
    labels = pd.Series(column_values(splits["train"], "label"))
    labels = (labels.map(tuple) if labels.dtype == object else labels).groupby(keys).transform("nunique").to_numpy()
    if (labels > 1).any():
        warn(
            f"{len(np.unique(keys[labels > 1])):,} training texts have more than one label, "
            f"{_example(splits['train'], labels > 1)}. All those rows are kept."
        )
    for name in splits.keys() & {"validation", "test"}:
        warn_of_overlap(keys, splits[name], name)
