"""Extractive question answering: the report shows each row's answer beside the model's."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ...step.tasks import LossInputs, Spans
from .base import Columns, RowDecoder, Section


class SpanSection(Section):
    def reduce_outputs(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Keep the loss, the label's start and end, and the start and end of the model's best span."""
        loss = Spans().score(LossInputs(logits, labels, len(labels))).losses
        start_logits, end_logits = logits.float().unbind(1)
        best_start = start_logits.cummax(1)  # for each possible end
        end = (best_start.values + end_logits).argmax(1, keepdim=True)
        return torch.cat([loss[:, None], labels, best_start.indices.gather(1, end), end], 1)

    def to_columns(self, reduced: Sequence[np.ndarray], labels: Sequence[np.ndarray], decoder: RowDecoder) -> Columns:
        rows = np.concatenate(reduced)
        answers = []
        suggestions = []
        for index, (start, end, predicted_start, predicted_end) in enumerate(rows[:, 1:].astype(int)):
            input_ids = decoder.dataset[index].get("input_ids", [])
            answers.append(decoder.decode(input_ids[start : end + 1]))
            suggestions.append(decoder.decode(input_ids[predicted_start : predicted_end + 1]))
        loss = rows[:, 0].copy()
        return {"mean_loss": loss, "final_loss": loss, "given": answers, "suggestion": suggestions}
