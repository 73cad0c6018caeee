"""Adds a finished step to the history, and to the figures of the log."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..history.table import SPARE, HistoryTable, Visits
from ..weighting.weigher import Weights

_LOGGED = ("plain_loss", "weight_std", "effective_sample_size")


@dataclass(frozen=True)
class Seen:
    """All that a step learns of some rows."""

    visits: Visits  # with r as the weights
    weights: Weights
    targets: Tensor  # 0 for a filler
    descended: Tensor  # the loss with the techniques' terms
    obstructed: Tensor  # whether this row's process has an unweighted term among its gradients

    @property
    def shares(self) -> Tensor:
        return self.visits.weights * self.targets

    @property
    def kept(self) -> Tensor:
        return (self.targets > 0) & self.visits.losses.isfinite()


class Recorder:
    def __init__(self, table: HistoryTable, has_slots: bool) -> None:
        self.table, self.has_slots = table, has_slots
        self._sums: Tensor | None = None

    def record(self, seen: Seen, epoch: int) -> None:
        visits, kept, total = seen.visits, seen.kept, seen.shares.sum()
        weights = (visits.weights * (seen.targets.sum() / total).where(total > 0, 1)).where(kept, 0)
        self.table.count_weights(weights, kept, epoch)
        if self.has_slots:
            slots = visits.slots.where(kept, SPARE)
            self.table.record(Visits(slots, visits.losses, weights, visits.rivalry, visits.probs))
        targets, count = seen.targets * kept, kept.sum()
        plain = visits.losses.where(kept, 0).to(targets) @ targets / targets.sum()
        std = ((weights - weights.sum() / count).square() @ kept.to(weights) / count).sqrt()
        effective = (weights.sum().square() / (weights @ weights)).nan_to_num(0)
        figures = torch.stack([plain, std, effective, torch.ones_like(std)]).where(count > 0, 0)
        self._sums = figures if self._sums is None else self._sums + figures

    def take_statistics(self) -> dict[str, float]:
        """The means over the steps since the last call."""
        *sums, steps = [0] if self._sums is None else self._sums.tolist()
        self._sums = None
        return {name: total / steps for name, total in zip(_LOGGED, sums) if steps}
