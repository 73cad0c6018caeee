"""A second opinion on each label: naive Bayes on the words of all the other training rows.

A row never votes for itself, so this judge cannot learn a wrong label by heart, as the model does. It takes all
classes as equally likely, so it does not favour the large ones.
"""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse, special

BUCKETS, MOST_CHARACTERS, MOST_TEACHING = 2**22, 2000, 200_000
TRUST = np.array([0, 0.25, 0.5, 1])  # the one that fits best is used: words may say little, as between two sentences
_UNSPACED = r"([\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{So}])"


def _words(rows: pa.Table) -> sparse.csr_array:
    """Which words each row has. In scripts without spaces, each character is one."""
    parts = [rows[name].fill_null("").cast(pa.string()) for name in ("text", "text_pair") if name in rows.column_names]
    texts = pc.binary_join_element_wise(*(pc.utf8_slice_codeunits(part, 0, MOST_CHARACTERS) for part in parts), " ")
    texts = pc.replace_substring_regex(pc.utf8_lower(texts), _UNSPACED, r" \1 ")
    lists = pc.utf8_split_whitespace(pc.replace_substring_regex(texts, r"\p{P}+", " ")).combine_chunks()
    words = pc.list_flatten(lists).dictionary_encode()
    buckets = (pd.util.hash_array(words.dictionary.to_numpy(zero_copy_only=False)) % BUCKETS).astype(np.int32)
    places = pc.list_parent_indices(lists).to_numpy(), buckets[words.indices.to_numpy()]
    real = pc.not_equal(pc.list_flatten(lists), "").to_numpy(zero_copy_only=False)
    found = sparse.csr_array((real.astype(np.float32), places), shape=(len(rows), BUCKETS))
    return (found > 0).astype(np.float32)


def judge_by_words(rows: pa.Table, labels: np.ndarray, teaching: np.ndarray, classes: int) -> tuple[np.ndarray, ...]:
    """Each label's loss, and the class that the row's words favour."""
    if teaching.sum() > MOST_TEACHING:
        teaching = teaching & (np.random.default_rng(0).random(len(rows)) < MOST_TEACHING / teaching.sum())
    size = min(20_000, 10**7 // classes)
    chunks = [(rows.slice(start, size), slice(start, start + size)) for start in range(0, len(rows), size)]
    counts = sparse.csr_array((classes, BUCKETS), dtype=np.float32)
    for part, span in chunks:
        if (own := teaching[span]).any():
            ones = np.ones(own.sum(), np.float32), (labels[span][own], np.arange(own.sum()))
            counts += sparse.csr_array(ones, shape=(classes, own.sum())) @ _words(part.filter(own))
    # Each word is taken to have been seen `classes` times more, spread over the classes as all words are.
    prior = classes * counts.sum(1) / max(counts.sum(), 1)
    votes = counts.T.tocsr()
    without_one = votes.copy()
    without_one.data = np.log1p((votes.data - 1) / prior[votes.indices])
    votes.data = np.log1p(votes.data / prior[votes.indices])

    losses, best = np.zeros((len(TRUST), len(rows))), np.zeros(len(rows), int)
    for part, span in chunks:
        words, given = _words(part), (np.arange(len(part)), labels[span])
        logits = (words @ votes).toarray()
        logits[given] = np.where(teaching[span], (words @ without_one).toarray()[given], logits[given])
        logits /= np.sqrt(1 + words.sum(1))[:, None]  # words are far from independent
        losses[:, span] = [special.logsumexp(trust * logits, 1) - trust * logits[given] for trust in TRUST]
        best[span] = logits.argmax(1)
    chosen = losses.mean(1).argmin()
    return losses[chosen], best if chosen else labels
