"""One name for each class, however its label was typed."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping
from decimal import Decimal

# A comma before exactly three digits may separate thousands, so such a label stays text.
_NUMBER = re.compile(r"[+-]?(\d+(\.\d*|,\d{1,2}|,\d{4,})?|\.\d+)([eE][+-]\d\d?)?", re.ASCII)
NO_NUMBER = {"na", "n/a", "nan", "inf", "null", "none", "-", "?"}
ERROR_CELL = r"#(?:DIV/0!|N/A|NAME\?|NULL!|NUM!|REF!|VALUE!|SPILL!|CALC!)"  # of a spreadsheet's formula


def as_number(text: str) -> Decimal | None:
    return Decimal(text.replace(",", ".")) if _NUMBER.fullmatch(text) else None


def spelling(value: object) -> str:
    """The label tidied: `5`, `5.0` and ` 5,0` all give "5". An absent one gives ""."""
    if value is None or value != value or re.fullmatch(ERROR_CELL, str(value)):
        return ""
    text = " ".join(unicodedata.normalize("NFKC", str(value)).replace("\N{MINUS SIGN}", "-").split())
    number = as_number(text)
    if number is None:
        return text
    return str(int(number)) if number == number.to_integral_value() else f"{number:f}".rstrip("0")


def label_key(value: object) -> str:
    """Two labels are the same class when their keys are equal."""
    return re.sub(r"(?<=[^\W\d])\.$", "", spelling(value).casefold())


def in_order(names: Iterable[str]) -> list[str]:
    """Numbers by value, then words, with the numbers inside those by value too."""

    def key(name: str) -> tuple:
        parts = re.split(r"([0-9]+)", name.casefold())
        number = as_number(name)
        return number is None, number or 0, [int(part) if n % 2 else part for n, part in enumerate(parts)]

    return sorted(names, key=key)


def class_names(counts: Mapping[str, int]) -> list[str]:
    """Each class under its most common spelling. Among numbers, words such as "N/A" stand for no label."""
    spellings: Counter[str] = Counter()
    for value, count in counts.items():
        spellings[spelling(value)] += count
    names: dict[str, str] = {}
    for name in sorted(spellings, key=lambda name: (-spellings[name], name)):
        names.setdefault(label_key(name), name)
    names.pop("", None)
    others = [key for key in names if key not in NO_NUMBER]
    if others and all(as_number(key) is not None for key in others):
        return in_order(others)
    return in_order(names.values())
