"""Pretrained word vectors in GloVe's text format."""

import gzip
import os
from collections.abc import Iterator

import numpy as np
import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase


def _entries(path: str | os.PathLike) -> Iterator[tuple[int, list[str]]]:
    opener = gzip.open if os.fspath(path).endswith(".gz") else open
    with opener(path, "rb") as raw:
        encoding = "utf-16" if raw.read(2) in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    with opener(path, "rt", encoding=encoding, errors="replace") as lines:
        for number, line in enumerate(lines, start=1):
            # Not `split()`: some words hold a no-break space.
            fields = [field for field in line.rstrip("\n").replace("\t", " ").split(" ") if field]
            is_header = number == 1 and len(fields) == 2 and all(field.isdigit() for field in fields)
            if fields and not is_header:
                yield number, fields


def vector_size(path: str | os.PathLike) -> int:
    for _, fields in _entries(path):
        if len(fields) > 1:
            return len(fields) - 1
    raise ValueError(f"{path} holds no word vectors. Each line must be a word and its numbers, separated by spaces.")


def load_word_vectors(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, path: str | os.PathLike) -> int:
    """Copy the vectors of the tokenizer's words into the model's embedding, and return how many were found.

    word2vec's and fastText's text files work too. A word's lower-case entry is preferred to its other spellings.
    """
    weight = model.get_input_embeddings().weight
    size = vector_size(path)
    if size != weight.shape[1]:
        raise ValueError(
            f"{path} has vectors of size {size}, and the model's embedding has {weight.shape[1]}. "
            f"Build the model with embedding_size={size}."
        )
    vocabulary = tokenizer.get_vocab()
    found: dict[int, np.ndarray] = {}
    for number, fields in _entries(path):
        word = " ".join(fields[:-size])
        row = vocabulary.get(word, vocabulary.get(word.lower()))
        if word and (row is None or (row in found and word not in vocabulary)):
            continue
        try:
            found[row] = np.array(fields[-size:], dtype=np.float32)
            if not word or not np.isfinite(found[row]).all():
                raise ValueError
        except ValueError:
            raise ValueError(f"Line {number} of {path} is not a word and {size} numbers. Mend or remove it.") from None
    if not found:
        raise ValueError(f"No word in {path} is in the tokenizer's vocabulary. Use vectors for the texts' language.")
    with torch.no_grad():
        weight[list(found)] = torch.from_numpy(np.stack(list(found.values()))).to(weight)
    return len(found)
