"""Keeps each class's share of the weight, so that distrust of misfit rows does not starve a rare or hard class."""

from typing import Any

import numpy as np

DECAY = 0.9  # by the step, not by the class's rows: a rare class's mean would lag by whole epochs
MOST = 4.0


class ClassBalance:
    """Divides a row's metric by the mean of its own and those of its class in earlier steps.

    Earlier steps alone keep the result independent of how a batch is cut up. A class that they have not seen lately
    gets 1. The state lies in `notes`, which a checkpoint holds.
    """

    def __init__(self, notes: dict[str, Any], classes: int) -> None:
        self.notes = notes
        self.state = np.array(notes.get("class_balance", np.zeros((2, classes))))  # decayed sums and counts

    def balanced(self, metric: np.ndarray, labels: np.ndarray) -> np.ndarray:
        total, count = self.state[:, labels.clip(min=0)]
        return np.minimum(metric * (count + 1) / (total + metric), MOST)

    def add_step(self, metric: np.ndarray, labels: np.ndarray) -> None:
        self.state *= DECAY
        np.add.at(self.state[0], labels, metric)
        np.add.at(self.state[1], labels, 1)
        self.notes["class_balance"] = self.state.tolist()
