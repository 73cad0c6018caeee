"""Limits far above real use, past which an input is refused before it can exhaust the machine."""

from collections import Counter
from collections.abc import Iterable

TEXT_CHARACTERS = 1_000_000
LINE_CHARACTERS = 16_000_000
COLUMNS = 2_000
CLASSES = 10_000
WORKBOOK_BYTES = 4 * 2**30
GROWTH, ALWAYS_ALLOWED = 200, 2**28  # text packs about threefold


class Budget:
    """What the files of one input may grow to. They share it, so that splitting a file gains nothing."""

    def __init__(self, stored_bytes: int) -> None:
        self.most = max(ALWAYS_ALLOWED, GROWTH * stored_bytes)
        self._spent: Counter[str] = Counter()
        self._columns: set[str] = set()

    def spend(self, form: str, size: int, most: int | None = None) -> None:
        self._spent[form] += size
        if self._spent[form] > (most := min(most or self.most, self.most)):
            raise ValueError(
                f"The input grows to over {most // 2**20:,} MiB {form}, which is the limit for its size. Save the "
                "columns that are needed as plain CSV."
            )

    def add_columns(self, names: Iterable[str]) -> None:
        self._columns.update(names)
        if len(self._columns) > COLUMNS:
            raise ValueError(f"The input has over {COLUMNS:,} columns. Keep the ones that are needed.")
