"""Makes labels wrong on purpose, to measure how robust a method is to label noise."""

import datasets
import numpy as np

from ..data.repeats import column_values

FLIP_KINDS = ("random", "neighbour")


def flipped(labels: np.ndarray, classes: int, share: float, kind: str, rng: np.random.Generator) -> np.ndarray:
    """Move that share of the labels to any other class, or to the one just before or after their own."""
    rows = rng.permutation(len(labels))[: round(share * len(labels))]
    old = labels[rows]
    result = labels.copy()
    if kind == "random":
        result[rows] = (old + rng.integers(1, classes, len(rows))) % classes
    else:
        result[rows] = old + np.select([old == 0, old == classes - 1], [1, -1], rng.choice([-1, 1], len(rows)))
    return result


def flip_labels(split: datasets.Dataset, share: float, kind: str, rng: np.random.Generator) -> datasets.Dataset:
    feature = split.features["label"]
    labels = flipped(column_values(split, "label"), feature.num_classes, share, kind, rng)
    unlabelled = split.remove_columns("label").flatten_indices(keep_in_memory=True)
    return unlabelled.add_column("label", labels, feature=feature)
