"""The three kinds of label column, under transformers' names for them."""

from typing import Any

import datasets
import numpy as np
import pandas as pd
import pyarrow.compute as pc

SINGLE, SEVERAL, SCORES = "single_label_classification", "multi_label_classification", "regression"
IN_WORDS = {SINGLE: "one class a row", SEVERAL: "several labels a row", SCORES: "numeric scores"}


def feature(problem: str, names: list[str]) -> Any:
    if problem == SCORES:
        return datasets.Value("float64")
    return datasets.ClassLabel(names=names) if problem == SINGLE else datasets.List(datasets.ClassLabel(names=names))


def problem_of(split: datasets.Dataset) -> str:
    label = split.features["label"]
    return SINGLE if hasattr(label, "names") else SEVERAL if hasattr(label, "feature") else SCORES


def model_problem(config: Any) -> str:
    return config.problem_type or (SCORES if config.num_labels == 1 else SINGLE)


def label_names(split: datasets.Dataset) -> list[str]:
    """One for each output that a model needs."""
    label = split.features["label"]
    return list(getattr(getattr(label, "feature", label), "names", ["score"]))


def strata(split: datasets.Dataset) -> np.ndarray:
    """What a sample should keep in proportion: each row's class, its rarest label, or its score's fifth."""
    labels = split.with_format("arrow", columns=["label"])[:]["label"]
    if (problem := problem_of(split)) == SINGLE:
        return labels.to_numpy()
    if problem == SCORES:
        return np.ceil(5 * pd.Series(labels.to_numpy()).rank(pct=True)).to_numpy(int)
    ids, rows = pc.list_flatten(labels).to_numpy(), pc.list_parent_indices(labels).to_numpy()
    rarity = np.bincount(ids).argsort(kind="stable").argsort()
    rarest = np.full(len(labels), len(rarity))
    np.minimum.at(rarest, rows, rarity[ids])
    return rarest
