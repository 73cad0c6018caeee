"""One table of a run's rows, with their losses and their rank among the likely label errors."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ..data.options import unique_name
from ..data.tables import stack
from ..history.history import LossHistory
from ..utils.messages import InputError
from .correction_files import LABEL_COPY
from .corrections import REVIEWED
from .sections import Section
from .sections.base import PREFIX

_MEASURES = [
    "early_loss",
    "final_loss",
    "mean_loss",
    "loss_std",
    "mean_margin",
    "mean_prob",
    "last_loss",
    "last_weight",
    "visits",
]


def join_history(rows: pa.Table | None, history: LossHistory, texts: Sequence[str] | None) -> pa.Table:
    """Add the loss history's columns, and any texts, to the training rows. Those come first in `rows`."""
    recorded = history.to_dataset().data.table
    if rows is None:
        rows = pa.table({PREFIX + "split": pa.repeat("train", len(recorded))})
    train = rows.slice(0, len(recorded))
    added = {
        PREFIX + name: recorded[name] for name in ["id", "rival_label", *_MEASURES] if name in recorded.column_names
    }
    for name in ("rival_label", "mean_loss", "mean_margin", "mean_prob"):
        # A row that training never drew has only the final model's values, as a validation row has.
        if PREFIX + name in added and PREFIX + name in train.column_names:
            final = train[PREFIX + name].cast(recorded[name].type)
            added[PREFIX + name] = pc.if_else(pc.greater(recorded["visits"], 0), recorded[name], final)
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


def _rank_within_splits(scores: np.ndarray, splits: pa.ChunkedArray) -> np.ndarray:
    """Number each split's rows from 1, with the highest score first. A row without a score gets 0."""
    ranks = pd.Series(scores).groupby(splits.to_numpy()).rank(method="first", ascending=False)
    return ranks.fillna(0).to_numpy(np.int64)


def ranked_table(rows: pa.Table, label_names: list[str], section: Section) -> pa.Table:
    """Return the table that users get: the report's columns, and then the other columns of their data."""
    present = rows.column_names
    label_columns = section.label_columns(rows, label_names)
    scores = np.asarray(label_columns.pop("error_score"))
    ranks = _rank_within_splits(scores, rows[PREFIX + "split"])

    columns = {"split": rows[PREFIX + "split"]}
    columns |= {name: rows[name] for name in ("source_file", "source_row") if name in present}
    columns["id"] = rows[PREFIX + "id"]
    columns |= {name: rows[name] for name in ("text", "text_pair") if name in present}
    columns |= label_columns
    columns["correction"] = pa.nulls(len(rows), pa.string())
    if REVIEWED in present:
        columns["reviewed"] = rows[REVIEWED]
    columns["error_rank"] = pa.array(ranks, mask=ranks == 0)
    columns["error_score"] = pa.array(scores, mask=ranks == 0)
    if "label" in columns:
        columns[LABEL_COPY] = columns["label"]
    columns |= {name: rows[PREFIX + name] for name in _MEASURES if PREFIX + name in present}
    for name in present:
        if not name.startswith(PREFIX) and name not in ("source_file", "source_row", "text", "text_pair", "label"):
            columns[unique_name(name, [*columns, "reviewed"])] = rows[name]
    return pa.table(columns)
