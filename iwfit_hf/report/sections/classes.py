"""One class a row. The model, the row's words and its copies each judge its label."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from ...data.repeats import table_keys
from ...tasks.base import Rivalry
from ..words import judge_by_words
from .base import PREFIX, Section, Source, logits_of, numbers

USUAL = 0.1  # this quantile of a class's losses is that of rightly labelled rows, even if most of its rows are wrong
EVIDENT = 0.75  # of a blind guess's loss: a row whose score is above that counts as wrong


def _above_usual(losses: np.ndarray, splits: Any, labels: np.ndarray) -> np.ndarray:
    """A rare or hard class has high losses throughout. A class of one row says nothing of what is usual."""
    groups = pd.Series(losses).groupby([splits, labels])
    return losses - (groups.transform("quantile", USUAL) * (1 - 1 / groups.transform("size"))).to_numpy()


def _among_copies(rows: pa.Table, labels: np.ndarray) -> np.ndarray:
    """The loss of a row's label as a draw from those of equal texts."""
    keys, ones = table_keys(rows), pd.Series(np.ones(len(rows)))
    return np.log(ones.groupby(keys).transform("size") / ones.groupby([keys, labels]).transform("size")).to_numpy()


class Classes(Section):
    explanation = (
        "A row ranks high if the model fits it worse than others of its class, if its words point to another class, "
        "or if an equal text has another label."
    )

    def figures(self, outputs: Any, labels: Tensor) -> Tensor:
        found = Rivalry.of(logits := logits_of(outputs), labels)
        loss = torch.nn.functional.cross_entropy(logits, found.labels, reduction="none")
        return torch.stack([loss, found.margins, found.label_probs, found.rivals.float()], 1)

    def columns(self, figures: Sequence[np.ndarray], labels: Sequence[Any], source: Source) -> dict[str, Any]:
        """They are the history's too, as if this were a row's only visit."""
        loss, margin, prob, rival = np.concatenate(figures).T.copy()
        own = {"mean_margin": margin, "mean_prob": prob, "rival_label": rival.astype(np.int64)}
        return {"mean_loss": loss, "final_loss": loss, **own, "label": np.concatenate(labels).reshape(-1).astype(int)}

    def judge(self, rows: pa.Table, names: list[str]) -> dict[str, Any]:
        label, rival = (rows[name].fill_null(-1).to_numpy() for name in ("label", PREFIX + "rival_label"))
        classes, splits = max(len(names), label.max() + 1, rival.max() + 1), rows[PREFIX + "split"]
        known = (label >= 0) & (numbers(rows, "visits") != 0)
        score = _above_usual(np.where(known, self.score(rows, names), np.nan), splits.to_numpy(), label)
        disputed, suggested = numbers(rows, "mean_margin") < 0, rival
        if "text" in rows.column_names and not rows["text"].null_count:
            teaching = pc.equal(splits, "train").to_numpy() & (label >= 0)
            by_words, best = judge_by_words(rows, label.clip(0), teaching, classes)
            score = (score + by_words) / 2 + _among_copies(rows, label)
            suggested = np.where(disputed | (best == label), rival, best)
        spelt = pa.array(names + [str(row) for row in range(len(names), classes)])
        return {
            "label": spelt.take(pa.array(label, mask=label < 0)),
            "preferred_label": spelt.take(pa.array(np.where(disputed, rival, label), mask=~known)),
            "suggestion": spelt.take(pa.array(suggested, mask=~known)),
            "error_score": score,
            "likely_wrong": score > EVIDENT * np.log(classes),
        }
