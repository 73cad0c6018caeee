"""Chooses the pre-trained encoder of a job that is given a target and no model."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from transformers import PreTrainedTokenizerBase

from ..utils.messages import InputError, say
from . import backbones

ENGLISH = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
MAX_UNKNOWN_SHARE = 0.3  # docs/results.md has the shares of several languages
MAX_UNREADABLE_SHARE = 0.05


def vocabulary_fit(tokenizer: PreTrainedTokenizerBase, texts: Sequence[str]) -> tuple[float, float]:
    """Return the share of a text's words that the vocabulary lacks, and of its letters that become the unknown token.

    Both are means over the texts, since a script without spaces has one long word for each. Numbers and symbols do not
    count.
    """
    normalize = tokenizer.backend_tokenizer.normalizer.normalize_str
    vocabulary = tokenizer.get_vocab()
    shares = []
    for text in texts:
        words = re.findall(r"[^\W\d_]+", normalize(text[:1000]))
        if words:
            unknown = [word for word in words if word not in vocabulary]
            unreadable = [word for word in unknown if tokenizer.unk_token in tokenizer.tokenize(word)]
            shares.append((len(unknown) / len(words), len("".join(unreadable)) / len("".join(words))))
    unknown_share, unreadable_share = np.mean(shares or [(0, 0)], axis=0)
    return unknown_share, unreadable_share


def choose_encoder(texts: Sequence[str]) -> str:
    """Return the English encoder, or the multilingual one where the English vocabulary fits the texts badly."""
    with downloading(ENGLISH):
        unknown, unreadable = vocabulary_fit(backbones.load_saved_tokenizer(ENGLISH), texts)
    if unknown > MAX_UNKNOWN_SHARE or unreadable > MAX_UNREADABLE_SHARE:
        say(f"Model: {MULTILINGUAL}, for many languages, since an English vocabulary lacks {unknown:.0%} of the words")
        return MULTILINGUAL
    say(f"Model: {ENGLISH}, a small English encoder, since its vocabulary has {1 - unknown:.0%} of the words")
    return ENGLISH


@contextmanager
def downloading(name: str) -> Iterator[None]:
    """Explain a failure to load a default model, whose name the user has never typed."""
    try:
        yield
    except backbones.NotDownloaded as error:
        raise InputError(
            f"The default model, {name}, could not be downloaded. Check the connection to the Hub, or pass "
            f"--model_name_or_path cnn, which needs no download and is less accurate. The cause: {error.__cause__}"
        ) from error
