"""Ranks single-label rows. The model, the row's words and any equal texts each give evidence about its label."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse, special
from sklearn.isotonic import IsotonicRegression

from ..data.repeats import table_keys
from .table import PREFIX, Columns, is_held_out, is_training, label_margins

# This quantile of some rows' losses is that of a rightly labelled row, even if most of their labels are wrong.
BASELINE_QUANTILE = 0.1
WORTH_A_LOOK = 0.75  # the score above which a row is marked, as a share of the loss of a uniform guess
MIN_HELD_OUT_ROWS = 100  # for an estimate of how many training rows to mark

# Naive Bayes
HASH_BUCKETS = 2**22
MAX_CHARACTERS = 2000
MAX_TRAINING_ROWS = 200_000
# The logits are multiplied by the one that fits best. Words may say little, as about a pair of sentences.
INVERSE_TEMPERATURES = np.array([0, 0.25, 0.5, 1])
_UNSPACED_SCRIPTS = r"([\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{So}])"


def _bag_of_words(rows: pa.Table) -> sparse.csr_array:
    """Return a matrix of which hashed words each row has. In scripts without spaces, each character is a word."""
    parts = [rows[name].fill_null("").cast(pa.string()) for name in ("text", "text_pair") if name in rows.column_names]
    texts = pc.binary_join_element_wise(*(pc.utf8_slice_codeunits(part, 0, MAX_CHARACTERS) for part in parts), " ")
    texts = pc.replace_substring_regex(pc.utf8_lower(texts), _UNSPACED_SCRIPTS, r" \1 ")
    texts = pc.replace_substring_regex(texts, r"\p{P}+", " ")
    word_lists = pc.utf8_split_whitespace(texts).combine_chunks()
    words = pc.list_flatten(word_lists)
    encoded = words.dictionary_encode()
    buckets = pd.util.hash_array(encoded.dictionary.to_numpy(zero_copy_only=False)) % HASH_BUCKETS
    indices = (pc.list_parent_indices(word_lists).to_numpy(), buckets.astype(np.int32)[encoded.indices.to_numpy()])
    is_word = pc.not_equal(words, "").to_numpy(zero_copy_only=False)
    counts = sparse.csr_array((is_word.astype(np.float32), indices), shape=(len(rows), HASH_BUCKETS))
    return (counts > 0).astype(np.float32)


def leave_one_out_losses(
    rows: pa.Table, labels: np.ndarray, teaches: np.ndarray, num_classes: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the loss of each row's label under naive Bayes, and the class that its words favour.

    A row is left out of its own counts, so naive Bayes cannot memorize a wrong label as the model does. It takes all
    classes as equally likely, so it does not favour the large ones. scikit-learn has no leave-one-out form of it.
    """
    if teaches.sum() > MAX_TRAINING_ROWS:
        is_sampled = np.random.default_rng(0).random(len(rows)) < MAX_TRAINING_ROWS / teaches.sum()
        teaches = teaches & is_sampled
    chunk_size = min(20_000, 10**7 // num_classes)
    chunks = [slice(start, start + chunk_size) for start in range(0, len(rows), chunk_size)]

    counts = sparse.csr_array((num_classes, HASH_BUCKETS), dtype=np.float32)
    for chunk in chunks:
        classes = labels[chunk][teaches[chunk]]
        if len(classes):
            ones = np.ones(len(classes), np.float32)
            one_hot = sparse.csr_array((ones, (classes, np.arange(len(classes)))), shape=(num_classes, len(classes)))
            counts += one_hot @ _bag_of_words(rows[chunk].filter(teaches[chunk]))

    # Smoothing adds `num_classes` sightings of each word, spread over the classes as all words are.
    smoothing = num_classes * counts.sum(1) / max(counts.sum(), 1)
    weights = counts.T.tocsr()
    weights_without_row = weights.copy()
    weights_without_row.data = np.log1p((weights.data - 1) / smoothing[weights.indices])
    weights.data = np.log1p(weights.data / smoothing[weights.indices])

    losses = np.zeros((len(INVERSE_TEMPERATURES), len(rows)))
    predictions = np.zeros(len(rows), int)
    for chunk in chunks:
        words = _bag_of_words(rows[chunk])
        at_label = (np.arange(words.shape[0]), labels[chunk])
        logits = (words @ weights).toarray()
        left_out = (words @ weights_without_row).toarray()[at_label]
        logits[at_label] = np.where(teaches[chunk], left_out, logits[at_label])
        logits /= np.sqrt(1 + words.sum(1))[:, None]  # Words are far from independent.
        for index, scale in enumerate(INVERSE_TEMPERATURES):
            losses[index, chunk] = special.logsumexp(scale * logits, 1) - scale * logits[at_label]
        predictions[chunk] = logits.argmax(1)
    best = losses.mean(1).argmin()
    return losses[best], predictions if INVERSE_TEMPERATURES[best] > 0 else labels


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
    marked: np.ndarray, scores: np.ndarray, word_losses: np.ndarray, unseen: np.ndarray
) -> np.ndarray:
    """Also mark the top training rows, up to as many as would be marked had the model not trained on them.

    Training lowers the loss of a wrong label, so one threshold marks too few training rows. Naive Bayes treats all
    splits alike. The held-out rows show how the chance of a mark grows with its loss, and that gives the count.
    """
    held_out = np.flatnonzero(unseen & ~np.isnan(scores))
    training = np.flatnonzero(~unseen & ~np.isnan(scores))
    if len(held_out) < MIN_HELD_OUT_ROWS or not len(training):
        return marked
    chance = IsotonicRegression(out_of_bounds="clip").fit(word_losses[held_out], marked[held_out].astype(float))
    count = round(chance.predict(word_losses[training]).sum())
    marked = marked.copy()
    marked[training[np.argsort(-scores[training], kind="stable")[:count]]] = True
    return marked


def judge_labels(rows: pa.Table, losses: np.ndarray, label_names: list[str], strata: np.ndarray | None) -> Columns:
    """Return the report's columns about each label, given the model's `losses`. Rows are judged within `strata`."""
    labels = rows["label"].fill_null(-1).to_numpy()
    rivals = rows[PREFIX + "rival_label"].fill_null(-1).to_numpy()
    splits = rows[PREFIX + "split"].to_numpy()
    num_classes = max(len(label_names), labels.max() + 1, rivals.max() + 1)
    teaches = is_training(rows) & (labels >= 0)
    is_disputed = label_margins(rows) < 0

    losses = np.where(labels >= 0, losses, np.nan)
    is_unscored = np.isnan(losses)
    if strata is not None:
        losses = _align_strata(losses, strata, [splits, labels])
    scores = _subtract_class_baseline(losses, splits, labels)

    suggestions = rivals
    word_losses = np.zeros(len(rows))
    if "text" in rows.column_names and not rows["text"].null_count:
        word_losses, word_classes = leave_one_out_losses(rows, labels.clip(0), teaches, num_classes)
        if strata is not None:
            word_losses = _align_strata(word_losses, strata, [labels])
        scores = (scores + word_losses) / 2 + _duplicate_losses(rows, labels)
        suggestions = np.where(is_disputed | (word_classes == labels), rivals, word_classes)
    marked = scores > WORTH_A_LOOK * np.log(num_classes)
    marked = _mark_as_if_held_out(marked, scores, word_losses, is_held_out(rows))

    names = pa.array(label_names + [str(label) for label in range(len(label_names), num_classes)])
    return {
        "label": names.take(pa.array(labels, mask=labels < 0)),
        "preferred_label": names.take(pa.array(np.where(is_disputed, rivals, labels), mask=is_unscored)),
        "suggestion": names.take(pa.array(suggestions, mask=is_unscored)),
        "error_score": scores,
        "likely_wrong": marked,
    }
