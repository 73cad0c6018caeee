"""Keeps each class's share of the weight, so that distrust of misfit rows does not starve a rare or hard class."""

import torch
from torch import Tensor

DECAY = 0.9  # by the step, not by the class's rows: a rare class's mean would lag by whole epochs
MOST = 4.0


class ClassBalance:
    """Divides a row's metric by the mean of its own and those of its class in earlier steps.

    Earlier steps alone keep the result independent of how a batch is cut up. A class that they have not seen lately
    gets 1.
    """

    def __init__(self, state: Tensor) -> None:
        self.state = state  # two lines: each class's decayed sum, and its decayed count

    def balanced(self, metric: Tensor, labels: Tensor) -> Tensor:
        total, count = self.state[:, labels.clamp(min=0)]
        return (metric * (count + 1) / (total + metric)).clamp(max=MOST)

    def add_step(self, metric: Tensor, labels: Tensor, kept: Tensor) -> None:
        added = torch.stack([metric.where(kept, 0), kept.to(metric)])
        self.state = (self.state * DECAY).index_add(1, labels.clamp(min=0), added).where(kept.any(), self.state)
