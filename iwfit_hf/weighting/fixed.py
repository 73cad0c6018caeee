"""What is known about the rows before training: their classes' weights, their own, and their groups' offsets."""

import os
from collections.abc import Mapping

import numpy as np
import pandas as pd
import torch
from torch import nn
from torch.utils.data import IterableDataset

from ..history import columns
from ..history.history import LossHistory
from ..history.table import SCRATCH_SLOT
from ..step.tasks import IGNORE_INDEX
from ..utils.messages import InputError, listing, suggestion
from ..utils.tensors import preserved_random_state
from .config import WeightingConfig, expected_task

REVIEWED = "iwfit:reviewed"  # the column in which a review leaves "kept" or "changed"
HARD_SHARE = 0.07
HARD_WEIGHT = 15.0
MAX_ERROR_SHARE = 0.125  # beyond it, the hard rows are too many to be a small neglected group
MIN_JUDGED_ROWS = 100
MIN_SAME_LABELS = 0.7

# The weights of classes


def _balanced_weights(dataset: columns.AnyDataset, num_classes: int) -> np.ndarray:
    """Return weights that give all classes the same total, as scikit-learn's "balanced".

    In a multi-label task they give each label's positive rows the same total as its negative ones.
    """
    if isinstance(dataset, IterableDataset):
        raise InputError('class_weights="balanced" cannot count a stream. Pass the weights themselves.')
    with preserved_random_state(torch.device("cpu")):  # the rows may have random augmentation
        name, values = columns.read_labels(dataset)
    if all(np.shape(label) == (num_classes,) for label in values):
        positives = np.array(values, float).sum(0)
        return (len(values) - positives).clip(min=1) / positives.clip(min=1)
    labels = np.array([columns.as_number(label) for label in values])
    if np.isnan(labels).any():
        raise InputError(
            f'class_weights="balanced" needs class ids in "{name}", or a 0 or 1 for each label. Pass the weights '
            "themselves."
        )
    columns.check_labels(labels.astype(int), num_classes, range(len(labels)))
    counts = np.bincount(labels[labels != IGNORE_INDEX].astype(int), minlength=num_classes)
    return counts.sum() / np.count_nonzero(counts) / counts.clip(min=1)


def _weights_from_mapping(setting: Mapping, model: nn.Module, num_classes: int) -> np.ndarray:
    """Return the weights that a mapping gives by label name or class id. Other classes get 1."""
    id2label = getattr(getattr(model, "config", None), "id2label", None) or {}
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
    dataset: columns.AnyDataset, model: nn.Module, config: WeightingConfig, num_classes: int
) -> np.ndarray | None:
    """Return one weight for each class, or None without `class_weights`."""
    setting = config.class_weights
    if setting is None:
        return None
    if setting == "balanced":
        return _balanced_weights(dataset, num_classes)
    if isinstance(setting, Mapping):
        return _weights_from_mapping(setting, model, num_classes)
    if len(setting) != num_classes:
        raise InputError(f"class_weights has {len(setting)} entries for {num_classes} classes. Give one a class.")
    return np.array(setting, dtype=float)


# The hard rows of an earlier run


def open_history(source: LossHistory | str | os.PathLike) -> LossHistory:
    """Return the history that `weights_from` names, unless raising its hard rows would do harm."""
    history = source if isinstance(source, LossHistory) else LossHistory.load(os.path.expanduser(source))
    if not history.table.column("visits").any():
        raise InputError("weights_from has an empty loss history. Train the first run before this one.")
    _refuse_wrong_labels(history)
    return history


def _refuse_wrong_labels(history: LossHistory) -> None:
    """Raise `InputError` if many labels disagree with the earlier model. Wrong labels are hard rows too."""
    labels = history.table.column("label")
    losses = history.table.column("early_loss")[labels >= 0]
    if len(losses) < MIN_JUDGED_ROWS:
        return
    # A model soon learns its training rows by heart, so only their early losses tell.
    high_loss = 0.8 * np.log(max(len(np.unique(labels[labels >= 0])), 4))
    shares = {"found {:.0%} of its training rows very hard": np.mean(losses > high_loss)}
    accuracies = [entry["eval_accuracy"] for entry in history.notes.log_history if "eval_accuracy" in entry]
    if accuracies:
        shares["got at least {:.0%} of its validation rows wrong"] = 1 - max(accuracies)
    elif (margins := history.table.statistics().get("out_of_fold_margin")) is not None:
        shares["got {:.0%} of its rows wrong out of fold"] = np.sum(margins < 0) / max(np.isfinite(margins).sum(), 1)
    finding, share = max(shares.items(), key=lambda item: item[1])
    if share > MAX_ERROR_SHARE:
        raise InputError(
            f"The run in weights_from {finding.format(share)}. So its hardest rows are likely to be wrong or unclear "
            "labels, and counting them more would make the model worse. Correct the labels with that run's report "
            "and repeat it, or name the groups with group_column."
        )


def _weights_in_earlier_order(history: LossHistory) -> np.ndarray:
    """Return weights that favour the rows of highest early loss within each class, which keeps its share."""
    losses = pd.Series(history.table.column("early_loss")).where(history.table.column("visits") > 0)
    labels = history.table.column("label")
    by_class = losses.groupby(labels)
    is_hard = by_class.rank(ascending=False, method="first") <= HARD_SHARE * by_class.transform("count")
    weights = pd.Series(np.where(is_hard, HARD_WEIGHT, 1.0))
    return (weights / weights.groupby(labels).transform("mean")).to_numpy()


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


def _require_similar_labels(earlier: np.ndarray, labels: np.ndarray) -> None:
    """Check that rows with one id are one row. A review may have changed some labels, or renumbered the classes."""
    seen = earlier >= 0
    if seen.any() and pd.crosstab(earlier[seen], labels[seen]).max(axis=1).sum() < MIN_SAME_LABELS * seen.sum():
        raise InputError("The history in weights_from has other labels under these ids, so its rows are not these.")


def _hard_row_weights(
    history: LossHistory, dataset: columns.AnyDataset, ids: pd.Index, labels: np.ndarray | None
) -> np.ndarray:
    """Return each training row's weight. Rows are matched by id if both runs have ids, and else by position."""
    weights = _weights_in_earlier_order(history)
    if isinstance(ids, pd.RangeIndex) or history.table.ids is None:
        require_same_length(history, len(dataset))
        _require_same_order(history, labels, columns.order_digest(dataset))
        return weights
    slots = history.table.slots_of(ids)
    is_known = slots != SCRATCH_SLOT
    if not is_known.any():
        raise InputError("The history in weights_from has none of the training set's ids. Use the same id_column.")
    if labels is not None:
        _require_similar_labels(history.table.column("label")[slots[is_known]], labels[is_known])
    return np.where(is_known, weights[slots], np.median(weights))


# Groups of rows, such as sources or languages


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


# All that is fixed about a row


def class_ids(dataset: columns.AnyDataset, model: nn.Module) -> np.ndarray | None:
    """Return each row's class, or None if the task is not single-label."""
    has_labels = columns.has_column(dataset, "label") or columns.has_column(dataset, "labels")
    task = expected_task(model, dataset)
    if not has_labels or (task and not task.has_margins):
        return None
    first = dataset[0]
    if np.ndim(first["labels"] if "labels" in first else first.get("label")) > 0:
        return None
    labels = np.array([columns.as_number(label) for label in columns.read_labels(dataset)[1]])
    return labels.astype(int) if np.array_equal(labels, labels.round()) else None


def fixed_weights(dataset: columns.AnyDataset, model: nn.Module, config: WeightingConfig) -> np.ndarray | None:
    """Return each row's weight, or None if no setting gives any. A stream's weights are read as its rows arrive."""
    if isinstance(dataset, IterableDataset):
        return None
    if not (config.weight_column or config.group_column or config.weights_from is not None):
        return None
    with preserved_random_state(torch.device("cpu")):  # the rows may have random augmentation
        ids = columns.row_ids(dataset, config.id_column)
        weights = np.ones(len(dataset))
        if config.weight_column:
            weights = columns.read_weights(dataset, config.weight_column, ids)
        if config.weights_from is None and not config.group_column:
            return weights

        labels = class_ids(dataset, model)
        if config.weights_from is not None:
            history = open_history(config.weights_from)
            weights *= _hard_row_weights(history, dataset, ids, labels)
        if config.group_column:
            names = columns.read_groups(dataset, config.group_column)
            require_repeated_groups(names, config.group_column)
            weights = balancing_weights(pd.factorize(names)[0], weights)
    return weights


def group_offsets(
    dataset: columns.AnyDataset, model: nn.Module, config: WeightingConfig, num_classes: int
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return each row's group, and each group's log p(class | group). It is None unless rows have a group and a class.

    With these offsets added to its logits in training, a model gains nothing from recognizing the group.
    """
    if not config.group_column:
        return None
    with preserved_random_state(torch.device("cpu")):
        labels = class_ids(dataset, model)
        if labels is None:
            return None
        row_groups, names = pd.factorize(columns.read_groups(dataset, config.group_column))
        weights = fixed_weights(dataset, model, config)
    assert weights is not None
    columns.check_labels(labels, num_classes, range(len(labels)))
    totals = np.zeros((len(names), num_classes))
    np.add.at(totals, (row_groups, labels.clip(min=0)), weights * (labels >= 0))
    # A class that a group lacks counts as its commonest, or the model would never learn to tell the two apart.
    largest = totals.max(1, keepdims=True)
    shares = np.divide(totals, largest, out=np.ones_like(totals), where=totals > 0)
    return row_groups, np.log(shares)


def confirmed_rows(dataset: columns.AnyDataset) -> np.ndarray:
    """Return for each row whether a review has kept or changed its label."""
    if not columns.has_column(dataset, REVIEWED):
        return np.zeros(len(dataset), bool)
    return np.array(
        [isinstance(mark, str) and mark != "" for mark in columns.read_column(dataset, "A review", REVIEWED)]
    )
