"""Finds texts that occur more than once, by their hashes."""

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa

from ..utils.messages import warn


def column_values(split: datasets.Dataset, name: str) -> np.ndarray:
    return split.with_format("arrow", columns=[name])[:][name].to_numpy()


def text_keys(split: datasets.Dataset) -> np.ndarray:
    """Compute `table_keys` for a split."""
    return np.concatenate([table_keys(batch) for batch in split.with_format("arrow").iter(5000)])


def table_keys(rows: pa.Table) -> np.ndarray:
    """Compute a 64-bit hash of each row's text, ignoring case and spacing."""
    names = [name for name in ("text", "text_pair") if name in rows.column_names]
    keys = []
    for start in range(0, len(rows), 5000):
        texts = map("\0".join, zip(*(rows[name].slice(start, 5000).to_pylist() for name in names)))
        normalized = np.array([" ".join(text.casefold().split()).encode() for text in texts], dtype=object)
        keys.append(pd.util.hash_array(normalized, categorize=False))
    return np.concatenate(keys)


def _example(split: datasets.Dataset, mask: np.ndarray) -> str:
    row = split[int(mask.argmax())]
    return f"such as row {row['source_row']} of {row['source_file']}, {row['text'][:50]!r}"


def has_key_among(split: datasets.Dataset, keys: np.ndarray) -> np.ndarray:
    """Return a mask of the rows whose text has one of the keys."""
    return pd.Series(text_keys(split)).isin(keys).to_numpy()  # `np.isin` overflows on uint64 in NumPy 2.0.0.


def warn_of_overlap(train_keys: np.ndarray, split: datasets.Dataset, name: str, origin: str = "training") -> None:
    shared = has_key_among(split, train_keys)
    if shared.any():
        warn(
            f"{shared.sum():,} {name} texts also appear in {origin}, {_example(split, shared)}. Scores will be "
            "too high; remove them from one side."
        )


def warn_of_conflicting_labels(train: datasets.Dataset) -> None:
    keys = text_keys(train)
    labels = pd.Series(column_values(train, "label"))
    labels = labels.map(tuple) if labels.dtype == object else labels
    conflicting = labels.groupby(keys).transform("nunique").to_numpy() > 1
    if conflicting.any():
        warn(
            f"{len(np.unique(keys[conflicting])):,} training texts have more than one label, "
            f"{_example(train, conflicting)}. All those rows are kept."
        )
