"""Pretrained word vectors in GloVe's text format."""

import io
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..utils.files import detect_encoding, open_unpacked
from ..utils.messages import InputError


def _read_lines(path: str | os.PathLike) -> Iterator[tuple[int, list[str]]]:
    """Yield the number and the fields of each line, except for blank lines and word2vec's header."""
    with open_unpacked(Path(path)) as stream:
        encoding = detect_encoding(stream.read(2**18))  # The whole file can take gigabytes.
    # word2vec cuts long words in the middle of a character. Such a word matches no token, and does no harm.
    with open_unpacked(Path(path)) as stream, io.TextIOWrapper(stream, encoding, errors="replace") as lines:
        for line_number, line in enumerate(lines, start=1):
            # Not `split()`: some words hold a no-break space.
            fields = [field for field in line.rstrip("\n").replace("\t", " ").split(" ") if field]
            is_header = line_number == 1 and len(fields) == 2 and all(field.isdigit() for field in fields)
            if fields and not is_header:
                yield line_number, fields


def _parse_vector(fields: list[str]) -> np.ndarray | None:
    """Return the fields as a vector, or None unless all are finite numbers."""
    try:
        vector = np.array(fields, dtype=np.float32)
    except ValueError:
        return None
    return vector if np.isfinite(vector).all() else None


def vector_size(path: str | os.PathLike) -> int:
    """Return the size of the file's first vector."""
    for _, fields in _read_lines(path):
        if len(fields) > 1:
            return len(fields) - 1
    raise InputError(f"{path} holds no word vectors. Each line must be a word and its numbers, separated by spaces.")


def load_word_vectors(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, path: str | os.PathLike) -> int:
    """Copy pretrained word vectors into a model's input embedding.

    A word's lower-case entry is preferred to its other spellings. Words that the file lacks keep their vectors.

    Args:
        model: A model whose embedding is as wide as the vectors.
        tokenizer: The model's tokenizer.
        path: A file in the text format of GloVe, word2vec or fastText. It may be gzipped.

    Returns:
        The number of the tokenizer's words that got a vector.

    Raises:
        InputError: If the file is malformed, has vectors of another size, or has none of the tokenizer's words.

    Example:
        ```python
        model = LSTMForSequenceClassification(LSTMConfig(vocab_size=len(tokenizer), embedding_size=100))
        load_word_vectors(model, tokenizer, "glove.6B.100d.txt")
        ```
    """
    weight = model.get_input_embeddings().weight
    size = vector_size(path)
    if size != weight.shape[1]:
        raise InputError(
            f"{path} has vectors of size {size}, and the model's embedding has {weight.shape[1]}. "
            f"Build the model with embedding_size={size}."
        )
    vocabulary = tokenizer.get_vocab()
    vectors: dict[int, np.ndarray] = {}
    for line_number, fields in _read_lines(path):
        word = " ".join(fields[:-size])
        token_id = vocabulary.get(word, vocabulary.get(word.lower()))
        is_further_spelling = token_id in vectors and word not in vocabulary
        if word and (token_id is None or is_further_spelling):
            continue
        vector = _parse_vector(fields[-size:])
        if not word or vector is None:
            raise InputError(f"Line {line_number} of {path} is not a word and {size} numbers. Fix or remove it.")
        vectors[token_id] = vector
    if not vectors:
        raise InputError(f"No word in {path} is in the tokenizer's vocabulary. Use vectors for the texts' language.")
    with torch.no_grad():
        weight[list(vectors)] = torch.from_numpy(np.stack(list(vectors.values()))).to(weight)
    return len(vectors)
