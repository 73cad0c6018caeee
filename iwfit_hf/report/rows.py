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
from torch import Tensor
from transformers import EvalPrediction

from ..data.tables import stack
from ..files import atomically
from ..history.history import LossHistory
from ..history.storage import PRIVATE_FOLDER
from ..messages import refuse_newer_format
from ..swapping import replaced
from ..tasks.base import Rivalry

FORMAT_VERSION = 1
PREFIX = "iwfit:"  # marks our columns among the user's


def _stamp(history: LossHistory) -> str:
    return str(zlib.crc32(history.table.column("mean_loss").tobytes()))


def joined(output: EvalPrediction) -> EvalPrediction:
    """Under `eval_do_concat_batches=False`, Trainer hands over lists of batches."""
    if isinstance(output.predictions, list):
        output.predictions, output.label_ids = np.concatenate(output.predictions), np.concatenate(output.label_ids)
    return output


def predict_in_order(trainer: Any, dataset: Any, prefix: str = "test") -> Any:
    """Every row in its place, whatever the sampling. Trainer would also copy all earlier batches for each new one."""
    sampling = {"train_sampling_strategy": "sequential", "dataloader_drop_last": False}
    metrics = trainer.compute_metrics
    with (
        replaced(trainer.args, **sampling, eval_do_concat_batches=False, batch_eval_metrics=False),
        replaced(trainer, compute_metrics=metrics and (lambda output: metrics(joined(output)))),
    ):
        output = trainer.predict(dataset, metric_key_prefix=prefix)
    if output.predictions is None or output.label_ids is None:
        return output
    return output._replace(predictions=np.concatenate(output.predictions), label_ids=np.concatenate(output.label_ids))


def _figures(outputs: Any, labels: Tensor | None) -> Tensor:
    logits = outputs[0] if isinstance(outputs, tuple) else outputs
    if labels is None:
        return logits[:, :0]
    found = Rivalry.of(logits, labels)
    loss = torch.nn.functional.cross_entropy(logits.float(), found.labels, reduction="none")
    return torch.stack([loss, found.margins, found.label_probs, found.rivals.float()], 1)


def _columns(figures: np.ndarray) -> dict[str, np.ndarray]:
    loss, margin, prob, rival = figures.T.copy()
    own = {"mean_margin": margin, "mean_prob": prob, "rival_label": rival.astype(np.int64)}
    return {"mean_loss": loss, "final_loss": loss, **own}


def standing(output: Any) -> dict[str, np.ndarray]:
    """The final model's loss, and the history's columns as if that were a row's only visit."""
    batches = zip(*(torch.from_numpy(part).split(1000) for part in (output.predictions, output.label_ids)))
    return _columns(torch.cat([_figures(*batch) for batch in batches]).numpy())


def predict_standing(trainer: Any, dataset: Any) -> tuple[dict[str, np.ndarray], np.ndarray] | None:
    """The same and the labels, without ever holding a number for each row and class. None if there are no labels."""
    with replaced(trainer, compute_metrics=None, preprocess_logits_for_metrics=_figures):
        output = predict_in_order(trainer, dataset)
    if output.predictions is None or output.label_ids is None or len(output.predictions) != len(dataset):
        return None
    return _columns(output.predictions), output.label_ids.reshape(-1).astype(np.int64)


def save_rows(
    folder: Path,
    history: LossHistory,
    splits: datasets.DatasetDict,
    label2id: Mapping[str, int],
    standings: Mapping[str, Mapping[str, np.ndarray]],
) -> None:
    parts = []
    for name, split in splits.items():
        rows = split.with_format("arrow")[:].replace_schema_metadata()
        labels = np.array([label2id[label] for label in split.features["label"].names])[rows["label"].to_numpy()]
        rows = rows.set_column(rows.column_names.index("label"), "label", pa.array(labels))
        own = {"split": pa.repeat(name, len(rows)), **standings[name]}
        for column, values in own.items():
            rows = rows.append_column(PREFIX + column, pa.array(values))
        parts.append(rows)
    table = stack(parts).replace_schema_metadata({"format_version": str(FORMAT_VERSION), "run": _stamp(history)})
    with atomically(folder / PRIVATE_FOLDER / "rows.parquet") as partial:
        pq.write_table(table, partial, write_page_checksum=True)


def load_rows(folder: Path, history: LossHistory) -> pa.Table | None:
    """None if no job saved rows with this very history: a later run may have used the folder again."""
    path = folder / PRIVATE_FOLDER / "rows.parquet"
    if not path.exists():
        return None
    try:
        table = pq.read_table(path, page_checksum_verification=True)
        version = int(table.schema.metadata[b"format_version"])
    except (pa.ArrowException, OSError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged ({error}). Delete it for a report without the texts.") from None
    refuse_newer_format(path, version, FORMAT_VERSION)
    return table if table.schema.metadata[b"run"].decode() == _stamp(history) else None
