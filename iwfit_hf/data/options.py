"""What governs reading: the options that override the readers' guesses, and the limits on an input's size."""

from collections import Counter
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..utils.messages import InputError, listing, suggestion

TEXT_NAMES = {
    *("text", "texts", "review", "reviews", "reviewtext", "reviewbody", "sentence", "content", "body", "comment"),
    *("commenttext", "tweet", "message", "question", "document", "description", "feedback", "utterance"),
}
LABEL_NAMES = {
    *("label", "labels", "class", "category", "rating", "stars", "starrating", "sentiment", "overall", "score"),
    *("target", "liked", "polarity", "intent", "topic"),
}

# These are far above real use, and refuse an input before it can exhaust the memory.
MAX_TEXT_CHARACTERS = 1_000_000
MAX_LINE_CHARACTERS = 16_000_000
MAX_COLUMNS = 2_000
MAX_CLASSES = 10_000
MAX_WORKBOOK_BYTES = 4 * 2**30
EXPANSION_RATIO = 200  # Text compresses about threefold.
MIN_BUDGET_BYTES = 2**28


def normalize_name(name: object) -> str:
    """Return a column's name without its case, spacing and punctuation."""
    return "".join(filter(str.isalnum, str(name).casefold()))


def require_column(names: Sequence[str], query: str, flag: str) -> str:
    """Return the column that a flag names, in any case and spacing."""
    matches = [name for name in names if normalize_name(name) == normalize_name(query)]
    if not matches:
        raise InputError(f'{flag} "{query}" is not among the columns: {listing(names)}.{suggestion(query, names)}')
    return query if query in matches else matches[0]


def unique_name(name: str, taken: Container[str]) -> str:
    """Return the name, with a suffix such as `_2` if it is taken."""
    candidate = name
    number = 1
    while candidate in taken:
        number += 1
        candidate = f"{name}_{number}"
    return candidate


@dataclass
class ReadOptions:
    """How to read a source. `load_text_dataset` describes the options, and each that is None is guessed."""

    text_column: str | Sequence[str] | None = None
    label_column: str | list[str] | None = None
    text_pair_column: str | None = None
    weight_column: str | None = None
    split_column: str | None = None
    problem_type: str | None = None
    encoding: str | None = None
    separator: str | None = None
    header: int | None = None
    sheet: str | None = None
    config_name: str | None = None
    txt_as_lines: bool = False  # a .txt file is lines of text, never a table
    verbatim: bool = False  # keep every row, and each cell as it was typed
    flag_prefix: str = ""  # so that a message about the source names --source_text_column

    def __post_init__(self) -> None:
        if self.separator in ("tab", "\\t"):
            self.separator = "\t"
        if self.separator is not None and len(self.separator) != 1:
            raise InputError(f'{self.flag("separator")} {self.separator!r} must be one character, or "tab".')
        if self.header is not None and self.header < 0:
            raise InputError(f"{self.flag('header')} must be the header's row number, from 1, or 0 for no header.")
        try:
            "a".encode(self.encoding or "utf-8")
        except LookupError:
            raise InputError(f"{self.flag('encoding')} {self.encoding} is unknown. Try utf-8 or cp1252.") from None

    def flag(self, name: str) -> str:
        return f"--{self.flag_prefix}{name}"

    @property
    def text_columns(self) -> list[str]:
        return as_names(self.text_column)

    @property
    def label_columns(self) -> list[str]:
        return as_names(self.label_column)

    def is_column_name(self, cell: str) -> bool:
        """Return whether the cell is a common column name, or one that the user named."""
        requested = {normalize_name(name) for name in self.text_columns + self.label_columns if not name.isdigit()}
        return normalize_name(cell) in TEXT_NAMES | LABEL_NAMES | requested


def as_names(columns: str | Sequence[str] | None) -> list[str]:
    return [str(columns)] if isinstance(columns, str | int) else [str(name) for name in columns or []]


class Budget:
    """Counts the bytes and columns of one input. Its files share the limits, so splitting a file gains nothing."""

    def __init__(self, files: Iterable[Path]) -> None:
        self.limit = max(MIN_BUDGET_BYTES, EXPANSION_RATIO * sum(file.stat().st_size for file in files))
        self._spent: Counter[str] = Counter()
        self._columns: set[str] = set()

    def spend(self, form: str, size: int, cap: int | None = None) -> None:
        """Count `size` bytes. Each `form`, such as "unpacked" or "in memory", has its own total."""
        self._spent[form] += size
        limit = min(cap or self.limit, self.limit)
        if self._spent[form] > limit:
            raise InputError(
                f"The input grows to over {limit // 2**20:,} MiB {form}, which is the limit for its size. Save the "
                "columns that are needed as plain CSV."
            )

    def add_columns(self, names: Iterable[str]) -> None:
        self._columns.update(names)
        if len(self._columns) > MAX_COLUMNS:
            raise InputError(f"The input has over {MAX_COLUMNS:,} columns. Keep the ones that are needed.")
