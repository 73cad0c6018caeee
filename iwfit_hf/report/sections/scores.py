"""Regression: the given and the predicted value."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from .base import PREFIX, Section, Source, logits_of


def _column(values: np.ndarray) -> Any:
    """A list a row only where there are several outputs."""
    return values[:, 0].copy() if values.shape[1] == 1 else pa.array(list(values))


class Scores(Section):
    def figures(self, outputs: Any, labels: Tensor) -> Tensor:
        predicted = logits_of(outputs).reshape(len(labels), -1)
        return torch.cat(
            [(predicted - labels.view_as(predicted)).square().mean(1, keepdim=True).float(), predicted], 1
        )

    def columns(self, figures: Sequence[np.ndarray], labels: Sequence[Any], source: Source) -> dict[str, Any]:
        loss, predicted = np.split(np.concatenate(figures), [1], axis=1)
        given = np.concatenate(labels).reshape(predicted.shape)
        own = {"mean_loss": loss, "final_loss": loss, "prediction": predicted, "label": given}
        return {name: _column(values) for name, values in own.items()}

    def judge(self, rows: pa.Table, names: list[str]) -> dict[str, Any]:
        return {"label": rows["label"], "prediction": rows[PREFIX + "prediction"]} | super().judge(rows, names)
