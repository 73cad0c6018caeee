"""Size limits, far above real use, that refuse an input before it can exhaust the memory."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from ..utils.messages import InputError

TEXT_CHARACTERS = 1_000_000
LINE_CHARACTERS = 16_000_000
COLUMNS = 2_000
CLASSES = 10_000
WORKBOOK_BYTES = 4 * 2**30
EXPANSION_RATIO = 200  # Text compresses about threefold.
MIN_BUDGET_BYTES = 2**28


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
        if len(self._columns) > COLUMNS:
            raise InputError(f"The input has over {COLUMNS:,} columns. Keep the ones that are needed.")
