"""The callback that keeps the loss history."""

from typing import Any

import numpy as np
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..epochs import steps_per_epoch
from ..messages import warn
from .history import LossHistory


class LossHistoryCallback(TrainerCallback):
    """Adds each optimizer step's losses to `history`.

    `InstanceWeightedTrainer` adds one itself. To keep every loss of every row as well, pass it
    `callbacks=[LossHistoryCallback(keep_traces=True)]`.
    """

    def __init__(self, keep_traces: bool = False) -> None:
        self.keep_traces = keep_traces
        self._start(LossHistory(), watch_labels=False)

    def _start(self, history: LossHistory, watch_labels: bool) -> None:
        self.history = history
        self._epoch = 0
        self._watch_labels = watch_labels
        self._staged: dict[str, np.ndarray] | None = None

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kw: Any) -> None:
        # `state.epoch` is a share of the steps on a stream, and is left mid-way by an epoch that was cut short.
        steps = steps_per_epoch(args, kw["train_dataloader"])
        self._epoch = state.global_step // steps if steps else 0

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        self._epoch += 1

    def on_optimizer_step(self, *_: Any, **__: Any) -> None:
        # A SIGTERM checkpoint can come just before the step, or from an earlier callback's `on_step_end`.
        rows, self._staged = self._staged, None
        if rows is None:
            return
        self.history._count_weights(rows["weight"], self._epoch)
        slots = self.history._find(rows["id"].tolist(), add=True) if "id" in rows else rows["slot"]
        if (slots < 0).any():  # a stream without ids
            return
        if self._watch_labels and "label" in rows:
            before = self.history._arrays["label"][slots]
            changed = slots[(before >= 0) & (before != rows["label"])]
            if len(changed):
                self._watch_labels = False
                warn(
                    f"Row {changed[0]} has another label than before the resume. If the data set was reordered, rows "
                    "now get other rows' histories: restore the order, or train with an id_column."
                )
        self.history._record(slots, rows)
