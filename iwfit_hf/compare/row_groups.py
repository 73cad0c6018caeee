"""Groups of test rows that are scored separately: by their words, as in the paper's Figure 2, and a rare class."""

import re
from collections import Counter

import datasets
import numpy as np

from ..data.labels import label_names
from ..data.options import require_column
from ..data.repeats import column_values
from ..jobs.encoding import all_texts
from ..utils.messages import InputError
from ..weighting.groups import group_names

FREQUENT_WORD_COUNT = 1000
RARE_CLASS_RATIO = 5  # a class is rare if the largest has this many times its training rows


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())


def _frequent_words(split: datasets.Dataset) -> set[str]:
    counts = Counter(word for text in all_texts(split) for word in _words(text))
    return {word for word, _ in counts.most_common(FREQUENT_WORD_COUNT)}


def source_words(source: datasets.Dataset, target: datasets.Dataset) -> list[str]:
    """Return the words that are frequent in the source and not in the target."""
    return sorted(_frequent_words(source) - _frequent_words(target))


def by_words(test: datasets.Dataset, words: list[str]) -> dict[str, np.ndarray]:
    """Return masks of the rows that have none of the source's words, and of those that have some."""
    vocabulary = set(words)
    names = [name for name in ("text", "text_pair") if name in test.column_names]
    texts = map(" ".join, zip(*(column_values(test, name) for name in names)))
    target_only = np.array([vocabulary.isdisjoint(_words(text)) for text in texts])
    return {"target-only": target_only, "overlap": ~target_only}


def subgroups(test: datasets.Dataset, column: str) -> dict[str, np.ndarray]:
    """Return a mask of the rows for each pair of a value of the column and a class."""
    groups = group_names(column_values(test, require_column(test.column_names, column, "--by")))
    labels = np.array(label_names(test))[column_values(test, "label")]
    if len(set(groups)) > len(groups) / 2:
        raise InputError(
            f'--by "{column}" has {len(set(groups)):,} different values in the {len(groups):,} scored rows. Choose a '
            "column of few values, such as a source or a language."
        )
    return {
        f"{column} {group}, class {label}": (groups == group) & (labels == label)
        for group, label in sorted(set(zip(groups, labels)))
    }


def rare_class(train: datasets.Dataset, test: datasets.Dataset) -> dict[str, np.ndarray]:
    """Return a mask of the rarest class's rows, if that class is rare."""
    classes, counts = np.unique(column_values(train, "label"), return_counts=True)
    rarest = int(classes[counts.argmin()])
    if counts.min() * RARE_CLASS_RATIO > counts.max():
        return {}
    return {f"rare class {train.features['label'].names[rarest]}": column_values(test, "label") == rarest}
