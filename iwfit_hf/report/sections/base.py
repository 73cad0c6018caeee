"""The base class of the report's sections. By itself it ranks the rows of any task by their losses."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import pyarrow as pa
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ...history.columns import AnyDataset

PREFIX = "iwfit:"  # marks our columns among the user's
Columns: TypeAlias = dict[str, np.ndarray | pa.Array | pa.ChunkedArray | list]

# The columns that a section may have made, each with its title in the report's table.
_TITLES = {
    "prompt": "prompt",
    "marked_text": "marked_text",
    "suspect_position": "suspect_position",
    "suggestion": "suggestion",
    "given": "label",
}


def float_column(rows: pa.Table, name: str) -> np.ndarray:
    """Return one of our columns as floats, with NaN where a row, or the whole table, has no value."""
    if PREFIX + name not in rows.column_names:
        return np.full(len(rows), np.nan)
    return rows[PREFIX + name].cast(pa.float64()).to_numpy()


@dataclass(frozen=True)
class RowDecoder:
    """Turns the token ids and class ids of a data set's rows back into text."""

    dataset: AnyDataset = ()
    tokenizer: PreTrainedTokenizerBase | None = None
    label_names: Sequence[str] = ()

    def label_name(self, label: int) -> str:
        return self.label_names[label] if label < len(self.label_names) else str(label)

    def decode(self, token_ids: Iterable, skip_special_tokens: bool = True) -> str:
        ids = [int(token_id) for token_id in token_ids]
        if self.tokenizer is None or not hasattr(self.tokenizer, "decode"):
            return " ".join(map(str, ids))
        return self.tokenizer.decode(ids, skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False)


class Section:
    """The part of a report that depends on the task.

    The final model's outputs pass through `reduce_outputs` batch by batch, and then through `to_columns`. Once the
    loss history has been joined to those columns, `label_columns` makes the ones that users see.
    """

    explanation = "Rows are ranked by their loss in the early epochs and under the final model, where each is known."

    def reduce_outputs(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Reduce a batch's outputs to a few numbers for each row, so that all the logits are never held at once."""
        raise NotImplementedError

    def to_columns(self, reduced: Sequence[np.ndarray], labels: Sequence[np.ndarray], decoder: RowDecoder) -> Columns:
        """Turn all batches' reduced outputs into `final_loss`, and any other columns that `label_columns` needs."""
        raise NotImplementedError

    def error_scores(self, rows: pa.Table) -> np.ndarray:
        """Average the early and the final loss, or take whichever a row has.

        The early epochs come before a wrong label is memorized, and the final model is the more accurate.
        """
        early = float_column(rows, "early_loss")
        final = float_column(rows, "final_loss")
        return (np.where(np.isnan(early), final, early) + np.where(np.isnan(final), early, final)) / 2

    def label_columns(self, rows: pa.Table, label_names: list[str]) -> Columns:
        """Return the report's columns about each row's label. `error_score` is always among them."""
        columns = {title: rows[PREFIX + name] for name, title in _TITLES.items() if PREFIX + name in rows.column_names}
        return columns | {"error_score": self.error_scores(rows)}
