"""The callback that manages the loss history, and the join between a history and a data set's rows."""

import numpy as np
import pandas as pd
from torch import Tensor
from transformers import TrainerCallback

from ..checkpoints import read_trainer_state
from ..utils.messages import InputError, warn
from . import columns
from .history import LossHistory
from .storage import RunNotes, history_path
from .table import Visits
from .tagging import TrainingSet


class LossHistoryCallback(TrainerCallback):
    """Starts or restores a `LossHistory`, and adds each optimizer step to it before the user's callbacks run.

    `InstanceWeightedTrainer` adds one itself, so pass one only to change `keep_traces`.

    Args:
        keep_traces: Keep every loss of every row, and not only their statistics. Memory then grows with the epochs.

    Attributes:
        history: The `LossHistory` of the current or latest run.

    Example:
        ```python
        callbacks = [LossHistoryCallback(keep_traces=True)]
        trainer = InstanceWeightedTrainer(model, args, train_dataset=train, callbacks=callbacks)
        trainer.train()
        trainer.loss_history.to_dataset()[0]["losses"]  # the first row's loss in each epoch
        ```
    """

    def __init__(self, keep_traces: bool = False) -> None:
        self.keep_traces = keep_traces
        self.history = LossHistory()
        self._pending: tuple[Visits, Tensor, int, bool] | None = None
        self._has_rows = True  # False on a stream without ids, of which only the weights are counted

    def start(self, rows: TrainingSet, notes: RunNotes, checkpoint: str | None) -> None:
        """Begin a run with an empty history of `rows`, or with the checkpoint's."""
        self._pending = None
        self._has_rows = rows.has_history
        if checkpoint and history_path(checkpoint).exists():
            self.history = self._restore(checkpoint, rows, notes)
            return
        if checkpoint:
            warn(f"{checkpoint} has no loss history, as with the stock Trainer's. The history starts empty from here.")
        self.history = LossHistory(rows.size, rows.ids, self.keep_traces)
        self.history.notes = notes

    def _restore(self, checkpoint: str, rows: TrainingSet, notes: RunNotes) -> LossHistory:
        """Return the checkpoint's history, with its rows in the order of the current training set."""
        history = LossHistory.load(checkpoint)
        if history.notes.global_step != read_trainer_state(checkpoint).get("global_step"):
            mismatch: str | None = f"is from step {history.notes.global_step}, which is not this checkpoint's"
        elif not rows.is_stream:
            mismatch = _describe_mismatch(history, rows.dataset, rows.ids, notes.order_digest)
        elif (history.table.ids is None) != (rows.ids is None) or (rows.ids is None and len(history) > 0):
            mismatch = "was not kept by this stream's ids"
        else:
            mismatch = None
        if mismatch:
            raise InputError(
                f"The loss history {history_path(checkpoint)} {mismatch}. Resume with the data and id_column that it "
                "was made with, or delete the file to go on with an empty history."
            )

        if rows.ids is not None and not rows.is_stream:
            if history.table.ids is None:  # it was kept by position, and the rows are the same
                history.table.ids = rows.ids
            elif not history.table.ids.equals(rows.ids):
                history.table.reorder(rows.ids)
                warn("The rows are in another order than at the checkpoint. Their histories follow their ids.")
        if self.keep_traces and history.table.traces is None:
            warn(f"{checkpoint} was saved without keep_traces, so this run keeps none either.")
        history.notes.rule = notes.rule
        history.notes.group_column = notes.group_column
        history.notes.order_digest = notes.order_digest
        return history

    def record_after_step(self, visits: Visits, kept: Tensor, epoch: int, may_repeat: bool) -> None:
        """Hold a step's visits until the optimizer has stepped. SIGTERM may ask for a checkpoint just before that."""
        self._pending = (visits, kept, epoch, may_repeat)

    def on_optimizer_step(self, *args: object, **kwargs: object) -> None:
        """Add the step's visits to the history."""
        if self._pending is not None:
            visits, kept, epoch, may_repeat = self._pending
            self._pending = None
            self.history.table.count_weights(visits.weights, kept, epoch)
            if self._has_rows:
                self.history.table.record(visits, may_repeat)


def find_rows(history: LossHistory, dataset: columns.AnyDataset, id_column: str | None = None) -> np.ndarray:
    """Return the index in `history` of each of the data set's rows. Raise `InputError` if it is of other rows."""
    ids = columns.find_ids(dataset, id_column)
    digest = None if columns.has_transform(dataset) else columns.order_digest(dataset)
    mismatch = _describe_mismatch(history, dataset, ids, digest)
    if mismatch:
        raise InputError(f"The loss history {mismatch}. Use the data and id_column that it was made with.")
    if ids is None or history.table.ids is None:
        return np.arange(len(dataset))
    return history.table.ids.get_indexer(ids)


def _describe_mismatch(
    history: LossHistory, dataset: columns.AnyDataset, ids: pd.Index | None, order_digest: int | None
) -> str | None:
    """Return why the history is not that of these rows, or None if it is."""
    if history.table.ids is not None and ids is None:
        return "was kept by an id_column"
    if len(history) != len(dataset):
        return f"has {len(history):,} rows, and the training set has {len(dataset):,}"
    if ids is not None and history.table.ids is not None:
        known_ids = history.table.ids
        unknown = [] if known_ids.equals(ids) else ids[known_ids.get_indexer(ids) < 0]
        return f"has other ids than the training set: it lacks {columns.as_id(unknown[0])!r}" if len(unknown) else None
    digests = {history.notes.order_digest, order_digest} - {None}  # a data set without stored token ids has none
    if len(digests) > 1:
        return (
            "is kept by position, and the training rows were changed or reordered, so they would get other rows' "
            "histories. With an id_column, the rows may come in any order"
        )
    return None
