"""Groups of rows, such as sources or languages. A subgroup is the rows of one group that have one class."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from torch import nn

from ..data.spelling import label_key
from ..history import columns
from ..utils.messages import InputError

NO_GROUP = "(empty)"


def group_names(values: Iterable) -> np.ndarray:
    """Return each row's group as text. Values that differ only in case, spacing or number format are one group."""
    cells = pd.Series([value.item() if isinstance(value, np.generic) else value for value in values], dtype=object)
    cells = cells.fillna("").map(str)
    first_spellings: dict[str, str] = {}
    names = {}
    for cell in cells.unique():
        names[cell] = first_spellings.setdefault(label_key(cell), cell.strip() or NO_GROUP)
    return cells.map(names).to_numpy(dtype=object)


def subgroup_ids(groups: np.ndarray, labels: np.ndarray | None) -> np.ndarray:
    """Number the subgroups from 0, and return each row's. Without labels, each group is one subgroup."""
    keys = [groups] if labels is None else [groups, labels]
    return pd.Series(groups).groupby(keys).ngroup().to_numpy()


def class_ids(dataset: columns.AnyDataset, model: nn.Module) -> np.ndarray | None:
    """Return each row's class, or None if the task is not single-label."""
    config = getattr(model, "config", None)
    if getattr(config, "num_labels", None) == 1 or getattr(config, "problem_type", None) == "regression":
        return None
    if not columns.has_column(dataset, "label") and not columns.has_column(dataset, "labels"):
        return None
    first = dataset[0]
    if np.ndim(first["labels"] if "labels" in first else first.get("label")) > 0:
        return None
    labels = np.array([columns.as_number(label) for label in columns.read_labels(dataset)[1]])
    return labels.astype(int) if np.array_equal(labels, labels.round()) else None


def read_groups(dataset: columns.AnyDataset, column: str) -> np.ndarray:
    return group_names(columns.read_column(dataset, "group_column", column))


def require_repeated_groups(groups: np.ndarray, column: str) -> None:
    count = len(set(groups))
    if count > len(groups) / 2:
        raise InputError(
            f'group_column="{column}" has {count:,} different values in {len(groups):,} rows, so it names no groups. '
            "Choose a column of few values, such as a source or a language."
        )


def balancing_weights(groups: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Rescale the rows' weights so that all groups, which are numbered, have one total. A total of 0 stays."""
    totals = np.bincount(groups, weights)
    common_total = weights.sum() / np.count_nonzero(totals)
    return weights * common_total / np.where(totals > 0, totals, 1)[groups]
