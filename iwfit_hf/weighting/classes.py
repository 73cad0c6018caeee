"""Turns the setting `class_weights` into one number a class."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from ..messages import listing, suggestion
from ..rows import columns
from ..tasks.base import IGNORE
from ..tensors import same_random_state


def _balanced(dataset: Any, classes: int) -> np.ndarray:
    if isinstance(dataset, IterableDataset):
        raise ValueError('class_weights="balanced" cannot count a stream. Pass the weights themselves.')
    with same_random_state(torch.device("cpu")):  # the rows may have random augmentation
        name, values = columns.read_labels(dataset)
    labels = np.array([columns.as_number(label) for label in values])
    if np.isnan(labels).any():
        raise ValueError(f'class_weights="balanced" needs class ids in "{name}". Pass the weights themselves.')
    columns.check_labels(labels.astype(int), classes, range(len(labels)))
    counts = np.bincount(labels[labels != IGNORE].astype(int), minlength=classes)
    return counts.sum() / np.count_nonzero(counts) / counts.clip(min=1)


def _by_label(given: Mapping, id2label: Mapping[int, str], classes: int) -> np.ndarray:
    names, weights = {name: index for index, name in id2label.items()}, np.ones(classes)
    for label, weight in given.items():
        index = names.get(label, label)
        if index not in range(classes):
            raise ValueError(
                f"class_weights names the label {label!r}, and the model has {listing(names or range(classes))}"
                f" (ids 0 to {classes - 1}).{suggestion(label, names)}"
            )
        weights[index] = weight
    return weights


def class_weights(given: Any, dataset: Any, id2label: Mapping[int, str], classes: int) -> np.ndarray:
    if given == "balanced":
        return _balanced(dataset, classes)
    if isinstance(given, Mapping):
        return _by_label(given, id2label, classes)
    if len(given) != classes:
        raise ValueError(f"class_weights has {len(given)} entries for {classes} classes. Give one a class.")
    return np.array(given, dtype=float)
