"""Groups of test rows that are scored apart: by their words, as in the paper's Figure 2, and a rare class."""

import re
from collections import Counter

import datasets
import numpy as np

from ..data.repeats import column_values
from ..jobs.encoding import all_texts

FREQUENT = 1000
RARE = 5  # a class is rare if the largest has this many times its training rows


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())


def _frequent(split: datasets.Dataset) -> set[str]:
    return {
        word for word, _ in Counter(word for text in all_texts(split) for word in _words(text)).most_common(FREQUENT)
    }


def source_words(source: datasets.Dataset, target: datasets.Dataset) -> list[str]:
    """The source's frequent words, less those that are frequent in the target too."""
    return sorted(_frequent(source) - _frequent(target))


def by_words(test: datasets.Dataset, words: list[str]) -> dict[str, np.ndarray]:
    """A target-only row has none of the `source_words`."""
    marks = set(words)
    names = [name for name in ("text", "text_pair") if name in test.column_names]
    free = np.array([marks.isdisjoint(_words(" ".join(row))) for row in zip(*(column_values(test, n) for n in names))])
    return {"target-only": free, "overlap": ~free}


def rare_class(train: datasets.Dataset, test: datasets.Dataset) -> dict[str, np.ndarray]:
    classes, counts = np.unique(column_values(train, "label"), return_counts=True)
    rarest = int(classes[counts.argmin()])
    if counts.min() * RARE > counts.max():
        return {}
    return {f"rare class {train.features['label'].names[rarest]}": column_values(test, "label") == rarest}
