"""Gathers a run's rows, from its trainer or its folder, and writes the page and the table."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from torch.utils.data import IterableDataset

from ..data.tables import stack
from ..data.writing import write_table
from ..weighting.history import LossHistory
from ..weighting.storage import PRIVATE_FOLDER
from .page import render
from .rows import PREFIX, load_rows, standing
from .table import ranked, with_history


def _decoded(trainer: Any, dataset: Any) -> list[str] | None:
    tokenizer: Any = trainer.processing_class or getattr(trainer.data_collator, "tokenizer", None)
    if isinstance(dataset, IterableDataset) or not isinstance(dataset[0], Mapping):
        return None
    if "input_ids" in dataset[0] and hasattr(tokenizer, "decode"):
        return [tokenizer.decode(dataset[row]["input_ids"], skip_special_tokens=True) for row in range(len(dataset))]
    return [str(dataset[row]["text"]) for row in range(len(dataset))] if "text" in dataset[0] else None


def _validation_rows(trainer: Any) -> list[pa.Table]:
    sets = trainer.eval_dataset if isinstance(trainer.eval_dataset, dict) else {"validation": trainer.eval_dataset}
    parts = []
    # Evaluation is grouped by length too, and its outputs would then be in another order than the rows.
    strategy, trainer.args.train_sampling_strategy = trainer.args.train_sampling_strategy, "sequential"
    hooks = trainer.compute_metrics, trainer.preprocess_logits_for_metrics
    trainer.compute_metrics = trainer.preprocess_logits_for_metrics = None
    try:
        for name, dataset in sets.items():
            if dataset is None or isinstance(dataset, IterableDataset):
                continue
            output = trainer.predict(dataset)
            logits = output.predictions[0] if isinstance(output.predictions, tuple) else output.predictions
            if logits is None or output.label_ids is None:
                continue
            labels = output.label_ids.reshape(-1)
            own = {
                "split": pa.repeat(f"eval_{name}" if name == "train" else name, len(labels)),
                **standing(logits, labels),
            }
            columns = {PREFIX + key: values for key, values in own.items()} | {"label": labels.astype(np.int64)}
            columns[PREFIX + "id"] = np.arange(len(labels))
            texts = _decoded(trainer, dataset)
            parts.append(pa.table(columns | ({"text": texts} if texts else {})).filter(labels >= 0))
    finally:
        trainer.args.train_sampling_strategy = strategy
        trainer.compute_metrics, trainer.preprocess_logits_for_metrics = hooks
    return parts


def write_report(trainer_or_folder: Any, texts: Sequence[str] | None = None, *, table_format: str = "csv") -> Path:
    """Write `_iwfit/report.html` and a table of all rows beside it, and return the page's path.

    Args:
        trainer_or_folder: An `InstanceWeightedTrainer` after `train()`, or its `output_dir`. With several processes,
            call this with the trainer in all of them.
        texts: One text for each training row. By default those that `iwfit train` saved, or the decoded `input_ids`.
        table_format: `"csv"` or `"parquet"`.
    """
    if table_format not in ("csv", "parquet"):
        raise ValueError(f'table_format={table_format!r} is unknown. Choose "csv" or "parquet".')
    trainer: Any = None if isinstance(trainer_or_folder, str | os.PathLike) else trainer_or_folder
    if trainer is not None and not hasattr(trainer, "loss_history"):
        raise TypeError(f"A {type(trainer).__name__} keeps no loss history. Train with InstanceWeightedTrainer.")
    folder = Path(trainer_or_folder if trainer is None else trainer.args.output_dir)
    folder = folder.parent if folder.name == PRIVATE_FOLDER else folder
    history = LossHistory.load(folder) if trainer is None else trainer.loss_history
    if not history._arrays["visits"].any():
        raise ValueError("The loss history is empty. Call train() first; on a stream, with an id_column.")
    single_label = bool((history._arrays["label"] >= 0).any())
    saved = load_rows(folder, history)
    from_trainer = trainer is not None and saved is None
    rows = with_history(
        saved, history, _decoded(trainer, trainer.train_dataset) if from_trainer and texts is None else texts
    )
    if from_trainer and single_label:
        rows = stack([rows, *_validation_rows(trainer)])
    page = folder / PRIVATE_FOLDER / "report.html"
    if trainer is None or trainer.args.should_save:
        table, name = ranked(rows, history._notes.get("labels", [])), f"report.{table_format}"
        page.parent.mkdir(parents=True, exist_ok=True)
        write_table(table, page.with_name(name))
        page.write_text(render(table, history, folder.resolve().name, name, single_label), encoding="utf-8")
    return page
