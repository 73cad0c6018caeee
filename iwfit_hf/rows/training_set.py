"""What one run needs to know about its training set."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset
from transformers import DataCollatorWithPadding, DefaultDataCollator, default_data_collator

from . import columns
from .tagging import Tags


@dataclass(frozen=True)
class Rows:
    """Which rows a forward pass holds. The arrays are on the host."""

    names: np.ndarray  # each row's id, or else its position
    slots: np.ndarray  # in the history
    real: np.ndarray  # False for a filler
    weights: np.ndarray  # from `weight_column`, or else 1


class TrainingSet:
    """Reads and checks the ids, weights and labels once. A stream's are checked as its rows arrive."""

    def __init__(
        self, dataset: Any, collator: Any, model: Any, id_column: str | None, weight_column: str | None
    ) -> None:
        self.dataset, self.weight_column = dataset, weight_column
        self.stream = isinstance(dataset, IterableDataset)
        self.ids: Sequence = []
        self.weights: np.ndarray | None = None
        classifies = type(model).__name__.endswith("Classification") and "ForToken" not in type(model).__name__
        count = getattr(getattr(model, "config", None), "num_labels", 0)
        self.num_labels = count if classifies and count > 1 else None
        if self.stream:
            return
        self.ids = columns.read_ids(dataset, id_column) if id_column else range(len(dataset))
        if weight_column:
            self.weights = columns.read_weights(dataset, weight_column, self.ids)
        # Another collator may renumber the labels.
        plain = collator is default_data_collator or type(collator) in (DataCollatorWithPadding, DefaultDataCollator)
        if self.num_labels and plain:
            columns.check_stored_labels(dataset, self.num_labels, self.ids)

    def identify(self, tags: Tags, check_labels: bool) -> Rows:
        """A row's slot is its position, which on a stream is for the caller to replace."""
        positions = np.maximum(tags.positions, ~tags.positions)
        names = positions.tolist() if tags.ids is None else tags.decoded_ids()
        names = names if self.stream else [self.ids[position] for position in names]
        weights = np.ones(len(names)) if self.weights is None else self.weights[positions]
        if tags.weights is not None:
            columns.check_weights(weights := tags.weights, names, f'weight_column="{self.weight_column}"')
        if check_labels and self.num_labels and tags.labels is not None:  # one out of range would crash the model
            columns.check_labels(tags.labels, self.num_labels, names)
        return Rows(np.array(names, dtype=object), positions, tags.positions >= 0, weights)
