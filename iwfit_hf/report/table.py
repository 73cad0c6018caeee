"""One table of a run's rows, with their losses and their rank among the likely label errors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..data.names import unique_name
from ..data.tables import stack
from ..history.history import LossHistory
from .sections import Section
from .sections.base import PREFIX, numbers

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


def with_history(rows: pa.Table | None, history: LossHistory, texts: Sequence[str] | None) -> pa.Table:
    """Put the history beside the training rows, which come first in `rows` if there are any."""
    seen = history.to_dataset().data.table
    if rows is None:
        rows = pa.table({PREFIX + "split": pa.repeat("train", len(seen))})
    train = rows.slice(0, len(seen))
    added: dict[str, Any] = {
        PREFIX + name: seen[name] for name in ["id", "rival_label", *_MEASURES] if name in seen.column_names
    }
    if "label" in seen.column_names and "label" not in rows.column_names:
        added["label"] = seen["label"].cast(pa.int64())
    if texts is not None:
        if len(texts) != len(seen):
            raise ValueError(
                f"There are {len(texts):,} texts for {len(seen):,} training rows. Give one a row, in order."
            )
        added["text"] = pa.array(map(str, texts), pa.string(), size=len(texts))
    train = pa.table(dict(zip(train.column_names, train.columns)) | added)
    return stack([train, rows.slice(len(seen))])


def ranked(rows: pa.Table, labels: list[str], section: Section) -> pa.Table:
    """The table that users get: ours first, with label names, and then their own other columns."""
    present, splits = rows.column_names, rows[PREFIX + "split"]
    own: dict[str, Any] = {"split": splits}
    own |= {name: rows[name] for name in ("source_file", "source_row") if name in present}
    own["id"] = rows[PREFIX + "id"]
    own |= {name: rows[name] for name in ("text", "text_pair") if name in present}
    judged = section.judge(rows, labels)
    score = np.where(numbers(rows, "visits") == 0, np.nan, judged.pop("error_score"))
    rank = np.zeros(len(rows), np.int64)
    for split in splits.unique():
        members = np.flatnonzero(pc.equal(splits, split).to_numpy() & ~np.isnan(score))
        rank[members[np.argsort(-score[members], kind="stable")]] = np.arange(1, len(members) + 1)
    own |= judged | {"correction": pa.nulls(len(rows), pa.string())}
    own["error_rank"], own["error_score"] = pa.array(rank, mask=rank == 0), pa.array(score, mask=rank == 0)
    own |= {name: rows[PREFIX + name] for name in _MEASURES if PREFIX + name in present}
    for name in present:
        if not name.startswith(PREFIX) and name not in ("source_file", "source_row", "text", "text_pair", "label"):
            own[unique_name(name, list(own))] = rows[name]
    return pa.table(own)
