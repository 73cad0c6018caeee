"""The rows of a job, kept beside its history so that a report can point back to the user's file."""

import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from ..data.tables import stack
from ..history.history import LossHistory
from ..history.storage import PRIVATE_FOLDER
from ..messages import refuse_newer_format
from ..tasks.base import Rivalry

FORMAT_VERSION = 1
PREFIX = "iwfit:"  # marks our columns among the user's


def _stamp(history: LossHistory) -> str:
    return str(zlib.crc32(history.table.column("mean_loss").tobytes()))


def predict_in_order(trainer: Any, dataset: Any, prefix: str = "test") -> Any:
    """Under length grouping, `predict` would return the rows in another order, and under `drop_last` not all."""
    args = trainer.args
    before = args.train_sampling_strategy, args.dataloader_drop_last
    args.train_sampling_strategy, args.dataloader_drop_last = "sequential", False
    try:
        return trainer.predict(dataset, metric_key_prefix=prefix)
    finally:
        args.train_sampling_strategy, args.dataloader_drop_last = before


def standing(logits: np.ndarray, labels: np.ndarray) -> dict[str, np.ndarray]:
    """The final model's loss, and the history's columns as if that were a row's only visit."""
    found = Rivalry.of(torch.tensor(logits), torch.tensor(labels))
    loss = torch.nn.functional.cross_entropy(
        torch.tensor(logits).float(), torch.tensor(labels).long(), reduction="none"
    )
    return {
        "mean_loss": loss.numpy(),
        "final_loss": loss.numpy(),
        "mean_margin": found.margins.numpy(),
        "mean_prob": found.label_probs.numpy(),
        "rival_label": found.rivals.numpy(),
    }


def save_rows(
    folder: Path,
    history: LossHistory,
    splits: datasets.DatasetDict,
    label2id: Mapping[str, int],
    logits: Mapping[str, np.ndarray],
) -> None:
    parts = []
    for name, split in splits.items():
        rows = split.with_format("arrow")[:].replace_schema_metadata()
        labels = np.array([label2id[label] for label in split.features["label"].names])[rows["label"].to_numpy()]
        rows = rows.set_column(rows.column_names.index("label"), "label", pa.array(labels))
        own = {"split": pa.repeat(name, len(rows)), **standing(logits[name], labels)}
        for column, values in own.items():
            rows = rows.append_column(PREFIX + column, pa.array(values))
        parts.append(rows)
    table = stack(parts).replace_schema_metadata({"format_version": str(FORMAT_VERSION), "run": _stamp(history)})
    pq.write_table(table, folder / PRIVATE_FOLDER / "rows.parquet")


def load_rows(folder: Path, history: LossHistory) -> pa.Table | None:
    """None if no job saved rows with this very history: a later run may have used the folder again."""
    path = folder / PRIVATE_FOLDER / "rows.parquet"
    if not path.exists():
        return None
    table = pq.read_table(path)
    version = int(table.schema.metadata[b"format_version"])
    refuse_newer_format(path, version, FORMAT_VERSION)
    return table if table.schema.metadata[b"run"].decode() == _stamp(history) else None
