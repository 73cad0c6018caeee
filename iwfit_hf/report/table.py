"""The table of a run's rows from which the report is made: the user's columns, the history's and the final model's."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..data.splits import FOLD, NO_FOLD
from ..data.tables import stack
from ..history.history import LossHistory
from ..utils.messages import InputError

PREFIX = "iwfit:"  # marks our columns among the user's
LOGITS = PREFIX + "logits"  # Only a job with folds has this column: each row's out-of-fold logits.
Columns: TypeAlias = dict[str, np.ndarray | pa.Array | pa.ChunkedArray | list]
MEASURES = [
    "early_loss",
    "final_loss",
    "mean_loss",
    "loss_std",
    "mean_margin",
    "mean_prob",
    "out_of_fold_margin",
    "trust",
    "last_loss",
    "last_weight",
    "visits",
]


def float_column(rows: pa.Table, name: str) -> np.ndarray:
    """Return one of our columns as floats, with NaN where a row, or the whole table, has no value."""
    if PREFIX + name not in rows.column_names:
        return np.full(len(rows), np.nan)
    return rows[PREFIX + name].cast(pa.float64()).to_numpy()


def is_training(rows: pa.Table) -> np.ndarray:
    return pc.equal(rows[PREFIX + "split"], "train").to_numpy()


def is_held_out(rows: pa.Table) -> np.ndarray:
    """Whether each row's `final_loss` is from a model that never trained on it.

    With folds, that holds for all rows but those that the starting model had seen.
    """
    if LOGITS in rows.column_names:
        return pc.not_equal(rows[FOLD], NO_FOLD).to_numpy()
    return ~is_training(rows)


def label_margins(rows: pa.Table) -> np.ndarray:
    """Return each label's logit minus its rival's: the out-of-fold one, or else the mean over the row's visits."""
    return float_column(rows, "final_margin" if LOGITS in rows.column_names else "mean_margin")


def join_history(
    rows: pa.Table | None, history: LossHistory, texts: Sequence[str] | None, order: np.ndarray | None = None
) -> pa.Table:
    """Add the loss history's columns, and any texts, to the training rows.

    Those come first in `rows`, which is None if only the history is known. `order` has their indices in the history.
    """
    recorded = history.to_dataset().data.table
    if order is not None:
        recorded = recorded.take(order)
    if rows is None:
        rows = pa.table({PREFIX + "split": pa.repeat("train", len(recorded))})
    train = rows.slice(0, len(recorded))
    added = {PREFIX + name: recorded[name] for name in ["rival_label", *MEASURES] if name in recorded.column_names}
    for name in ("rival_label", "mean_loss", "mean_margin", "mean_prob"):
        # A row that training never drew has only the final model's values, as a validation row has.
        if PREFIX + name in added and PREFIX + name in train.column_names:
            final = train[PREFIX + name].cast(recorded[name].type)
            added[PREFIX + name] = pc.if_else(pc.greater(recorded["visits"], 0), recorded[name], final)
    if LOGITS in rows.column_names and PREFIX + "rival_label" in added:
        added |= {PREFIX + "final_margin": train[PREFIX + "mean_margin"]}
        del added[PREFIX + "rival_label"]
    if PREFIX + "id" not in rows.column_names:
        added[PREFIX + "id"] = recorded["id"]
        added[PREFIX + "own_id"] = pa.repeat(history.table.ids is not None, len(recorded))
    if "label" in recorded.column_names and "label" not in rows.column_names:
        added["label"] = recorded["label"].cast(pa.int64())
    if texts is not None:
        if len(texts) != len(recorded):
            raise InputError(
                f"There are {len(texts):,} texts for {len(recorded):,} training rows. Give one a row, in order."
            )
        added["text"] = pa.array(map(str, texts), pa.string(), size=len(texts))
    train = pa.table(dict(zip(train.column_names, train.columns)) | added)
    return stack([train, rows.slice(len(recorded))])
