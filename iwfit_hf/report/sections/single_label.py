"""Single-label classification: the model, the row's words and any equal texts each give evidence about its label."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from sklearn.isotonic import IsotonicRegression
from torch import Tensor
from torch.nn import functional as F

from ...data.repeats import table_keys
from ...step.tasks import LabelMargins
from ..naive_bayes import leave_one_out_losses
from .base import PREFIX, Columns, RowDecoder, Section, float_column

# This quantile of some rows' losses is that of a rightly labelled row, even if most of their labels are wrong.
BASELINE_QUANTILE = 0.1
WORTH_A_LOOK = 0.75  # the score above which a row is marked, as a share of the loss of a uniform guess
MIN_HELD_OUT_ROWS = 100  # for an estimate of how many training rows to mark


def _subtract_class_baseline(losses: np.ndarray, splits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Subtract the loss that is usual for the class, since a rare or hard class has high losses throughout."""
    by_class = pd.Series(losses).groupby([splits, labels])
    shrinkage = 1 - 1 / by_class.transform("size")  # A class of one row says nothing of what is usual.
    return losses - (by_class.transform("quantile", BASELINE_QUANTILE) * shrinkage).to_numpy()


def _align_strata(losses: np.ndarray, strata: np.ndarray, classes: list[np.ndarray]) -> np.ndarray:
    """Shift each stratum's losses until its baseline is that of the easiest stratum in its class.

    A shortcut adds a constant to the logits of a group, so the shift is made on the scale of logits.
    """
    log_odds = pd.Series(np.log(np.expm1(losses.clip(1e-6, 50))))
    baselines = log_odds.groupby([*classes, strata]).transform("quantile", BASELINE_QUANTILE)
    shifts = baselines - baselines.groupby(classes).transform("min")
    return np.log1p(np.exp(log_odds - shifts)).to_numpy()


def _duplicate_losses(rows: pa.Table, labels: np.ndarray) -> np.ndarray:
    """Return the loss of each label as a draw from the labels of all rows with the same text."""
    keys = table_keys(rows)
    ones = pd.Series(np.ones(len(rows)))
    return np.log(ones.groupby(keys).transform("size") / ones.groupby([keys, labels]).transform("size")).to_numpy()


def _mark_as_if_held_out(
    marked: np.ndarray, scores: np.ndarray, word_losses: np.ndarray, is_training: np.ndarray
) -> np.ndarray:
    """Also mark the top training rows, up to as many as would be marked had the model not trained on them.

    Training lowers the loss of a wrong label, so one threshold marks too few training rows. Naive Bayes treats all
    splits alike. The held-out rows show how the chance of a mark grows with its loss, and that gives the count.
    """
    held_out = np.flatnonzero(~is_training & ~np.isnan(scores))
    training = np.flatnonzero(is_training & ~np.isnan(scores))
    if len(held_out) < MIN_HELD_OUT_ROWS or not len(training):
        return marked
    chance = IsotonicRegression(out_of_bounds="clip").fit(word_losses[held_out], marked[held_out].astype(float))
    count = round(chance.predict(word_losses[training]).sum())
    marked = marked.copy()
    marked[training[np.argsort(-scores[training], kind="stable")[:count]]] = True
    return marked


class SingleLabelSection(Section):
    explanation = (
        "A row ranks high if the model fits it worse than others of its class, if its words point to another class, "
        "or if an equal text has another label."
    )

    def reduce_outputs(self, logits: Tensor, labels: Tensor) -> Tensor:
        logits = logits.float()
        margins = LabelMargins.from_logits(logits, labels)
        loss = F.cross_entropy(logits, margins.labels, reduction="none")
        return torch.stack([loss, margins.margins, margins.label_probs, margins.rivals.float()], 1)

    def to_columns(self, reduced: Sequence[np.ndarray], labels: Sequence[np.ndarray], decoder: RowDecoder) -> Columns:
        """Return the loss history's columns, as if this pass were each row's only visit."""
        loss, margin, probability, rival = np.concatenate(reduced).T.copy()
        return {
            "mean_loss": loss,
            "final_loss": loss,
            "mean_margin": margin,
            "mean_prob": probability,
            "rival_label": rival.astype(np.int64),
            "label": np.concatenate(labels).reshape(-1).astype(int),
        }

    def label_columns(self, rows: pa.Table, label_names: list[str]) -> Columns:
        labels = rows["label"].fill_null(-1).to_numpy()
        rivals = rows[PREFIX + "rival_label"].fill_null(-1).to_numpy()
        splits = rows[PREFIX + "split"].to_numpy()
        strata = rows[PREFIX + "stratum"].to_numpy() if PREFIX + "stratum" in rows.column_names else None
        num_classes = max(len(label_names), labels.max() + 1, rivals.max() + 1)
        is_training = (splits == "train") & (labels >= 0)
        is_disputed = float_column(rows, "mean_margin") < 0

        losses = np.where(labels >= 0, self.error_scores(rows), np.nan)
        is_unscored = np.isnan(losses)
        if strata is not None:
            losses = _align_strata(losses, strata, [splits, labels])
        scores = _subtract_class_baseline(losses, splits, labels)

        suggestions = rivals
        word_losses = np.zeros(len(rows))
        if "text" in rows.column_names and not rows["text"].null_count:
            word_losses, word_classes = leave_one_out_losses(rows, labels.clip(0), is_training, num_classes)
            if strata is not None:
                word_losses = _align_strata(word_losses, strata, [labels])
            scores = (scores + word_losses) / 2 + _duplicate_losses(rows, labels)
            suggestions = np.where(is_disputed | (word_classes == labels), rivals, word_classes)
        marked = _mark_as_if_held_out(scores > WORTH_A_LOOK * np.log(num_classes), scores, word_losses, is_training)

        names = pa.array(label_names + [str(label) for label in range(len(label_names), num_classes)])
        return {
            "label": names.take(pa.array(labels, mask=labels < 0)),
            "preferred_label": names.take(pa.array(np.where(is_disputed, rivals, labels), mask=is_unscored)),
            "suggestion": names.take(pa.array(suggestions, mask=is_unscored)),
            "error_score": scores,
            "likely_wrong": marked,
        }
