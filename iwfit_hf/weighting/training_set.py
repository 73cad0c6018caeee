"""What one run needs to know about its training set."""

from collections.abc import Sequence, Sized
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset
from transformers import DataCollatorWithPadding, DefaultDataCollator, default_data_collator

from . import advice, columns
from .config import WeightingConfig
from .history import LossHistory


class TrainingSet:
    """Reads and checks the ids, weights and labels once. A stream's are checked as its rows arrive."""

    def __init__(self, dataset: Any, collator: Any, model: Any, config: WeightingConfig) -> None:
        if dataset is None or (isinstance(dataset, Sized) and len(dataset) == 0):
            raise ValueError("The training set is missing or empty. Pass a train_dataset with at least one row.")
        self.dataset, self.config, self.model_config = dataset, config, getattr(model, "config", None)
        self.stream = isinstance(dataset, IterableDataset)
        self.ids: Sequence = []
        self.weights: np.ndarray | None = None
        self._class_weights: np.ndarray | None = None
        classifies = type(model).__name__.endswith("Classification") and "ForToken" not in type(model).__name__
        count = getattr(self.model_config, "num_labels", 0)
        self.num_labels = count if classifies and count > 1 else None
        if self.stream:
            advice.refuse_on_streams(config, isinstance(dataset, Sized))
            return
        self.ids = columns.read_ids(dataset, config.id_column) if config.id_column else range(len(dataset))
        if config.weight_column:
            self.weights = columns.read_weights(dataset, config.weight_column, self.ids)
        # Another collator may renumber the labels.
        plain = collator is default_data_collator or type(collator) in (DataCollatorWithPadding, DefaultDataCollator)
        if self.num_labels and plain:
            columns.check_stored_labels(dataset, self.num_labels, self.ids)

    def class_weights(self, num_labels: int) -> np.ndarray:
        if self._class_weights is None:
            # Reading a data set with random augmentation mid-run must not shift the run's own random numbers.
            with torch.random.fork_rng(devices=[]):
                self._class_weights = columns.class_weights(self.config, self.dataset, self.model_config, num_labels)
        return self._class_weights

    def blank_history(self, keep_traces: bool) -> LossHistory:
        history = LossHistory(len(self.ids), self.ids if self.config.id_column else None, keep_traces)
        history._notes = {"rule": self.config.rule_name, "order_digest": columns.order_digest(self.dataset)}
        return history
