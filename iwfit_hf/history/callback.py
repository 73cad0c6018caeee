"""The callback that holds the loss history."""

from transformers import TrainerCallback

from .history import LossHistory


class LossHistoryCallback(TrainerCallback):
    """Holds the `history`, to which each optimizer step's losses are added before any other callback hears of it.

    `InstanceWeightedTrainer` adds one itself. To keep every loss of every row as well, pass it
    `callbacks=[LossHistoryCallback(keep_traces=True)]`.
    """

    def __init__(self, keep_traces: bool = False) -> None:
        self.keep_traces = keep_traces
        self.history = LossHistory()
