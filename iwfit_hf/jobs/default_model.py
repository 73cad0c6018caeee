"""Chooses the pre-trained encoder of a job that is given a target and no model."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from transformers import PreTrainedTokenizerBase

from ..utils.messages import InputError, say
from . import backbones

ENGLISH = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
MAX_UNKNOWN_SHARE = 0.3  # docs/results.md has the shares of several languages


def unknown_word_share(tokenizer: PreTrainedTokenizerBase, texts: Sequence[str]) -> float:
    """Return the share of the texts' words that the vocabulary lacks. Numbers and symbols do not count."""
    normalize = tokenizer.backend_tokenizer.normalizer.normalize_str
    words = [word for text in texts for word in re.findall(r"[^\W\d_]+", normalize(text[:1000]))]
    vocabulary = tokenizer.get_vocab()
    return sum(word not in vocabulary for word in words) / max(len(words), 1)


def choose_encoder(texts: Sequence[str]) -> str:
    """Return the English encoder, or the multilingual one where the English vocabulary fits the texts badly."""
    with downloading(ENGLISH):
        share = unknown_word_share(backbones.load_saved_tokenizer(ENGLISH), texts)
    if share > MAX_UNKNOWN_SHARE:
        say(f"Model: {MULTILINGUAL}, for many languages, since an English vocabulary lacks {share:.0%} of the words")
        return MULTILINGUAL
    say(f"Model: {ENGLISH}, a small English encoder, since its vocabulary has {1 - share:.0%} of the words")
    return ENGLISH


@contextmanager
def downloading(name: str) -> Iterator[None]:
    """Explain a failure to load a default model, whose name the user has never typed."""
    try:
        yield
    except InputError as error:
        cause = error.__cause__ or error
        raise InputError(
            f"The default model, {name}, could not be downloaded. Check the connection to the Hub, or pass "
            f"--model_name_or_path cnn, which needs no download and is less accurate. The cause: {cause}"
        ) from error
