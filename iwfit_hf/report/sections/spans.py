"""Extractive question answering: the given answer, and the model's."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...tasks.base import Answers
from ...tasks.spans import Spans
from .base import Section, Source


class Answered(Section):
    def figures(self, outputs: Any, labels: Any) -> Tensor:
        starts, ends = (one.float() for one in outputs[:2])
        given = torch.stack([one.reshape(-1) for one in labels], 1)
        loss = Spans().score(Answers(torch.stack([starts, ends], 1), given, len(given))).losses
        best_start = starts.cummax(1)  # up to each end
        end = (best_start.values + ends).argmax(1, keepdim=True)
        return torch.cat([loss[:, None], given, best_start.indices.gather(1, end), end], 1)

    def columns(self, figures: Sequence[np.ndarray], labels: Sequence[Any], source: Source) -> dict[str, Any]:
        rows = np.concatenate(figures)
        loss, spans = rows[:, 0].copy(), rows[:, 1:].astype(int).reshape(-1, 2, 2)
        ids = (source.dataset[number].get("input_ids", []) for number in range(len(loss)))
        texts = [[source.decode(own[start : end + 1]) for start, end in pair] for own, pair in zip(ids, spans)]
        given, suggested = map(list, zip(*texts))
        return {"mean_loss": loss, "final_loss": loss, "given": given, "suggestion": suggested}
