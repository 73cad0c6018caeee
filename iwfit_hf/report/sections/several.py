"""Several labels a row: the one that looks missing or extra."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from .base import PREFIX, Section, Source, logits_of


class SeveralLabels(Section):
    explanation = Section.explanation + " The suggestion adds or removes the one label that fits worst."

    def figures(self, outputs: Any, labels: Tensor) -> Tensor:
        logits = logits_of(outputs)
        losses = torch.nn.functional.binary_cross_entropy_with_logits(logits, labels.to(logits), reduction="none")
        return torch.stack([losses.mean(1), losses.argmax(1).float()], 1)

    def columns(self, figures: Sequence[np.ndarray], labels: Sequence[Any], source: Source) -> dict[str, Any]:
        loss, worst = np.concatenate(figures).T.copy()
        sets = pa.array([np.flatnonzero(row > 0.5) for batch in labels for row in batch], pa.list_(pa.int64()))
        return {"mean_loss": loss, "final_loss": loss, "suspect_label": worst.astype(np.int64), "label": sets}

    def judge(self, rows: pa.Table, names: list[str]) -> dict[str, Any]:
        name = Source(labels=names).name

        def spelt(labels: Any) -> str:
            return "; ".join(map(name, sorted(labels))) or "[]"

        pairs = list(zip(rows["label"].to_pylist(), rows[PREFIX + "suspect_label"].to_pylist()))
        return {
            "label": [spelt(given) for given, _ in pairs],
            "suspect_label": [name(worst) for _, worst in pairs],
            "suspect_is": ["extra" if worst in given else "missing" for given, worst in pairs],
            "suggestion": [spelt({*given} ^ {worst}) for given, worst in pairs],
        } | super().judge(rows, names)
