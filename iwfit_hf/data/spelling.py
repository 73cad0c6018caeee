"""Decides which labels are the same class, what that class is called, and which cells mean no label."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable
from decimal import Decimal

# A comma before exactly three digits may separate thousands, so such a label stays text.
_NUMBER = re.compile(r"[+-]?(\d+(\.\d*|,\d{1,2}|,\d{4,})?|\.\d+)([eE][+-]\d\d?)?", re.ASCII)
_DOTTED_CODE = re.compile(r"\d+\.(?!50+$)\d*[1-9]0+")  # 1.10 is not 1.1, though 4.50 stars are 4.5.
ZERO_PADDED = re.compile(r"0\d")
ERROR_CELL = r"#(?:DIV/0!|N/A|NAME\?|NULL!|NUM!|REF!|VALUE!|SPILL!|CALC!)"  # of a spreadsheet's formula
MISSING = {"", "null", "nan", "n/a", "<na>", r"\n"}
TICKED = {"1", "true", "yes", "y", "x", "✓", "✔"}  # in a column that stands for one label
UNTICKED = {"0", "false", "no", "n"}
MISSING_NUMBER = MISSING | {"na", "none", "inf", "-inf", "infinity", "-", "?"}


def as_number(text: str) -> Decimal | None:
    """Parse a number with a decimal point or comma, or return None."""
    text = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-").strip()
    return Decimal(text.replace(",", ".")) if _NUMBER.fullmatch(text) else None


def label_key(label: object) -> str:
    """Normalize a label's case, spacing, final period and number format: `5`, `5.0` and `5,0` all give "5"."""
    text = str(label).strip()
    number = as_number(text)
    if number is None or _DOTTED_CODE.fullmatch(text):
        return _text_key(text)
    return str(int(number)) if number == number.to_integral_value() else f"{number:f}".rstrip("0")


def label_finder(names: Iterable[str]) -> Callable[[str], str | None]:
    """Return a function that finds a label among the names: by its spelling, or else by its `label_key`."""
    exact = list(names)
    by_key = {label_key(name): name for name in reversed(exact)}
    return lambda label: label if label in exact else by_key.get(label_key(label))


def _text_key(text: str) -> str:
    if re.fullmatch(ERROR_CELL, text):
        return ""
    text = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    return re.sub(r"(?<=[^\W\d])\.$", "", text)


def sort_labels(names: Iterable[str]) -> list[str]:
    """Sort numbers by value, then words, with the numbers inside those by value too."""

    def key(name: str) -> tuple:
        parts = re.split(r"([0-9]+)", name.casefold())
        number = as_number(name)
        return number is None, number or 0, [int(part) if index % 2 else part for index, part in enumerate(parts)]

    return sorted(names, key=key)


def name_classes(counts: Counter[str]) -> dict[str, str]:
    """Map each label to its class's name, leaving out those that stand for no label.

    In a column of plain numbers the name is the number. In any other, it is the most common spelling as typed.
    """
    labels = [label for label in counts if label_key(label) not in MISSING_NUMBER]
    if not labels or any(as_number(label) is None for label in labels):
        missing = MISSING if all(map(str.isupper, labels)) else MISSING | {"na"}  # NA may be a code, like EU.
        labels = [label for label in counts if label_key(label) not in missing]
    elif not any(ZERO_PADDED.match(label) or _DOTTED_CODE.fullmatch(label) for label in labels):
        return {label: label_key(label) for label in labels}
    names: dict[str, str] = {}
    for label in sorted(labels, key=lambda label: (-counts[label], label)):
        names.setdefault(_text_key(label), " ".join(label.split()))
    return {label: names[_text_key(label)] for label in labels}
