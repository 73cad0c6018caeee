"""The section for any task: it ranks rows by their losses."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from torch import Tensor

PREFIX = "iwfit:"  # marks our columns among the user's
_SHOWN = {name: name for name in ("prompt", "marked_text", "suspect_position", "suggestion")} | {"given": "label"}


def logits_of(outputs: Any) -> Tensor:
    return (outputs[0] if isinstance(outputs, tuple | list) else outputs).float()


def numbers(rows: pa.Table, name: str) -> np.ndarray:
    """NaN where a row, or the whole table, has none."""
    present = PREFIX + name in rows.column_names
    return rows[PREFIX + name].cast(pa.float64()).to_numpy() if present else np.full(len(rows), np.nan)


@dataclass(frozen=True)
class Source:
    """The rows that were scored, and the means to put them in words."""

    dataset: Any = None
    tokenizer: Any = None
    labels: Sequence[str] = ()

    def name(self, label: int) -> str:
        return self.labels[label] if label < len(self.labels) else str(label)

    def decode(self, ids: Any, special: bool = False) -> str:
        ids = [int(one) for one in ids]
        if not hasattr(self.tokenizer, "decode"):
            return " ".join(map(str, ids))
        return self.tokenizer.decode(ids, skip_special_tokens=not special, clean_up_tokenization_spaces=False)


class Section:
    explanation = "Rows are ranked by their loss in the early epochs and under the final model, where each is known."

    def figures(self, outputs: Any, labels: Any) -> Tensor:
        """The little that is kept of a batch's outputs."""
        raise NotImplementedError

    def columns(self, figures: Sequence[np.ndarray], labels: Sequence[Any], source: Source) -> dict[str, Any]:
        """From all the batches' figures to `final_loss`, `label`, and whatever else `judge` needs."""
        raise NotImplementedError

    def score(self, rows: pa.Table, names: list[str]) -> np.ndarray:
        """Early visits come before a wrong label is learnt by heart, and the final model is the better judge."""
        early, final = numbers(rows, "early_loss"), numbers(rows, "final_loss")
        return (np.where(np.isnan(early), final, early) + np.where(np.isnan(final), early, final)) / 2

    def judge(self, rows: pa.Table, names: list[str]) -> dict[str, Any]:
        """The table's columns about a row's label, with `error_score` among them."""
        own = {title: rows[PREFIX + name] for name, title in _SHOWN.items() if PREFIX + name in rows.column_names}
        return own | {"error_score": self.score(rows, names)}
