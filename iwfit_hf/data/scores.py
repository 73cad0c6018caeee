"""Tells a column of numeric scores from one of classes that are numbered."""

import re
from collections import Counter
from collections.abc import Mapping

from .labels import NO_NUMBER, as_number, label_key

MOST_STARS, MOST_GRADES = 11, 21  # values of a scale in half steps from 0 to 5, and in whole ones from 0 to 20
_OF_CLASSES = re.compile(r"(?i:class|categor|intent|topic|code)|(^|[\W_])(?i:id)$|[a-z]I[Dd]$")
_OF_SCORES = re.compile(r"(?i)score|rating|point|price|amount|percent|similarity|(^|[\W_])age$")


def is_missing(cell: str) -> bool:
    return label_key(cell) in {"", *NO_NUMBER}


def as_score(cell: str) -> float | None:
    number = as_number(label_key(cell))
    return None if number is None or abs(number) > 1e30 else float(number)


def are_scores(counts: Mapping[str, int], column: str) -> bool:
    """By each distinct cell's number of rows. A few cells that are no numbers are taken for mistakes."""
    values: Counter[float | None] = Counter()
    for cell, count in counts.items():
        values[as_score(cell)] += 0 if is_missing(cell) else count
    others, numbers = values.pop(None, 0), [value for value in values if value is not None]
    if others > values.total() / 4 or len(values) <= MOST_STARS:
        return False
    if _OF_CLASSES.search(column) and not _OF_SCORES.search(column):
        return False
    if not all(number.is_integer() for number in numbers):
        return True
    numbered = min(numbers) in (0, 1) and max(numbers) - min(numbers) < len(values)
    scattered = 5 * len(values) > values.total() and not numbered
    return len(values) > MOST_GRADES and bool(_OF_SCORES.search(column) or scattered)
