"""The part of each row's weight that is known before training: from a column, an earlier run, and its group."""

import os
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
import torch
from torch import nn
from torch.utils.data import IterableDataset

from ..history import columns
from ..history.history import LossHistory
from ..step.tasks import IGNORE_INDEX
from ..utils.messages import InputError, listing, suggestion
from ..utils.tensors import preserved_random_state
from . import groups
from .config import WeightingConfig


def _balanced_weights(dataset: columns.AnyDataset, num_classes: int) -> np.ndarray:
    """Return weights that are inversely proportional to the classes' frequencies, as scikit-learn's "balanced"."""
    if isinstance(dataset, IterableDataset):
        raise InputError('class_weights="balanced" cannot count a stream. Pass the weights themselves.')
    with preserved_random_state(torch.device("cpu")):  # the rows may have random augmentation
        name, values = columns.read_labels(dataset)
    labels = np.array([columns.as_number(label) for label in values])
    if np.isnan(labels).any():
        raise InputError(f'class_weights="balanced" needs class ids in "{name}". Pass the weights themselves.')
    columns.check_labels(labels.astype(int), num_classes, range(len(labels)))
    counts = np.bincount(labels[labels != IGNORE_INDEX].astype(int), minlength=num_classes)
    return counts.sum() / np.count_nonzero(counts) / counts.clip(min=1)


def _weights_from_mapping(setting: Mapping, id2label: Mapping[int, str], num_classes: int) -> np.ndarray:
    """Return the weights that a mapping gives by label name or class id. Other classes get 1."""
    label2id = {name: class_id for class_id, name in id2label.items()}
    weights = np.ones(num_classes)
    for label, weight in setting.items():
        class_id = label2id.get(label, label)
        if class_id not in range(num_classes):
            labels = label2id if label2id else range(num_classes)
            raise InputError(
                f"class_weights names the label {label!r}, and the model has {listing(labels)}"
                f" (ids 0 to {num_classes - 1}).{suggestion(label, label2id)}"
            )
        weights[class_id] = weight
    return weights


def class_weights(
    setting: str | Mapping | Sequence[float],
    dataset: columns.AnyDataset,
    id2label: Mapping[int, str],
    num_classes: int,
) -> np.ndarray:
    """Return one weight for each class, from the value of `WeightingConfig.class_weights`."""
    if setting == "balanced":
        return _balanced_weights(dataset, num_classes)
    if isinstance(setting, Mapping):
        return _weights_from_mapping(setting, id2label, num_classes)
    if len(setting) != num_classes:
        raise InputError(f"class_weights has {len(setting)} entries for {num_classes} classes. Give one a class.")
    return np.array(setting, dtype=float)


HARD_SHARE = 0.07
HARD_WEIGHT = 15.0


def open_history(source: LossHistory | str | os.PathLike) -> LossHistory:
    history = source if isinstance(source, LossHistory) else LossHistory.load(os.path.expanduser(source))
    if not history.table.column("visits").any():
        raise InputError("weights_from has an empty loss history. Train the first run before this one.")
    return history


def _weights_in_earlier_order(history: LossHistory) -> np.ndarray:
    """The hard rows are those of highest early loss within their class, so that the classes keep their shares."""
    losses = pd.Series(history.table.column("early_loss")).where(history.table.column("visits") > 0)
    share_below = losses.groupby(history.table.column("label")).rank(pct=True)
    return np.where(share_below > 1 - HARD_SHARE, HARD_WEIGHT, 1.0)


def require_same_length(history: LossHistory, num_rows: int) -> None:
    if len(history) != num_rows:
        raise _other_rows(f"has {len(history):,} rows, and the training set has {num_rows:,}")


def _other_rows(reason: str) -> InputError:
    return InputError(
        f"The history in weights_from {reason}. Train on the same rows in the same order, or give both runs an "
        "id_column."
    )


def _require_same_order(history: LossHistory, labels: np.ndarray | None, order_digest: int | None) -> None:
    """Check that the rows are the earlier run's: by their tokens, or by their labels if the tokenizer differs."""
    earlier_digest = history.notes.order_digest
    if order_digest is not None and order_digest == earlier_digest:
        return
    earlier_labels = history.table.column("label")
    seen = earlier_labels >= 0
    if labels is not None and seen.any():
        # The two models may number the classes differently.
        if not np.array_equal(pd.factorize(earlier_labels[seen])[0], pd.factorize(labels[seen])[0]):
            raise _other_rows("has other labels than the training set, so its rows are not these")
    elif order_digest is not None and earlier_digest is not None:
        raise _other_rows("is of other tokens than the training set's")


def hard_row_weights(
    history: LossHistory, num_rows: int, ids: Sequence | None, labels: np.ndarray | None, order_digest: int | None
) -> np.ndarray:
    """Return each training row's weight. Rows are matched by id if both runs have ids, and else by position."""
    weights = _weights_in_earlier_order(history)
    if ids is None or history.table.ids is None:
        require_same_length(history, num_rows)
        _require_same_order(history, labels, order_digest)
        return weights
    by_id = pd.Series(weights, index=history.table.ids).reindex(ids)
    if by_id.isna().all():
        raise InputError("The history in weights_from has none of the training set's ids. Use the same id_column.")
    return by_id.fillna(1.0).to_numpy()


def fixed_weights(dataset: columns.AnyDataset, model: nn.Module, config: WeightingConfig) -> np.ndarray | None:
    """Return each row's weight, or None if no setting gives any. A stream's weights are read as its rows arrive."""
    if isinstance(dataset, IterableDataset):
        return None
    if not (config.weight_column or config.group_column or config.weights_from is not None):
        return None
    with preserved_random_state(torch.device("cpu")):  # the rows may have random augmentation
        ids = columns.read_ids(dataset, config.id_column) if config.id_column else None
        weights = np.ones(len(dataset))
        if config.weight_column:
            weights = columns.read_weights(dataset, config.weight_column, ids or range(len(dataset)))
        if config.weights_from is None and not config.group_column:
            return weights

        labels = groups.class_ids(dataset, model)
        if config.weights_from is not None:
            history = open_history(config.weights_from)
            weights *= hard_row_weights(history, len(dataset), ids, labels, columns.order_digest(dataset))
        if config.group_column:
            names = groups.read_groups(dataset, config.group_column)
            groups.require_repeated_groups(names, config.group_column)
            weights = groups.balancing_weights(groups.subgroup_ids(names, labels), weights)
    return weights
