"""How to read a data set, where the guesses are not wanted."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass

from .names import LABEL_NAMES, TEXT_NAMES, plain_name


@dataclass
class ReadOptions:
    text_column: str | Sequence[str] | None = None
    label_column: str | None = None
    text_pair_column: str | None = None
    weight_column: str | None = None
    encoding: str | None = None
    separator: str | None = None
    header: int | None = None
    sheet: str | None = None
    config_name: str | None = None
    prose: bool = False  # a .txt file is then lines of text, never a table
    flag_prefix: str = ""  # so that a message about the source names --source_text_column
    verbatim: bool = False  # keep every row, and each cell as it was typed
    problem_type: str | None = None
    split_column: str | None = None

    def __post_init__(self) -> None:
        if self.separator in ("tab", "\\t"):
            self.separator = "\t"
        if self.separator is not None and len(self.separator) != 1:
            raise ValueError(f'{self.flag("separator")} {self.separator!r} must be one character, or "tab".')
        if self.header is not None and self.header < 0:
            raise ValueError(f"{self.flag('header')} must be the header's row number, from 1, or 0 for no header.")
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise ValueError(f"{self.flag('encoding')} {self.encoding} is unknown. Try utf-8 or cp1252.") from None

    def flag(self, name: str) -> str:
        return f"--{self.flag_prefix}{name}"

    @property
    def text_columns(self) -> list[str]:
        return [self.text_column] if isinstance(self.text_column, str) else list(self.text_column or [])

    def known_names(self, cells: Sequence[str]) -> int:
        """How many of the cells are a familiar column name, or one that was asked for."""
        asked = {plain_name(name) for name in [*self.text_columns, self.label_column] if name}
        known = TEXT_NAMES | LABEL_NAMES | {name for name in asked if not name.isdigit()}
        return sum(plain_name(cell) in known for cell in cells)
