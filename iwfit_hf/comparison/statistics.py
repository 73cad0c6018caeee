"""Means, standard errors, and intervals for paired differences that cover both seeds and test rows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import stats

SMALLEST = 0.01  # a difference in accuracy that is worth more runs


@dataclass
class Difference:
    """The interval's ends are None with one seed or one row, which show nothing of the spread."""

    mean: float
    low: float | None = None
    high: float | None = None
    needs: dict[str, float] | None = None  # if it is open: the `seeds` and `rows` for an interval of ± `margin`

    @property
    def verdict(self) -> str:
        if self.low is None or self.high is None:
            return "too few runs to tell"
        return "better" if self.low > 0 else "worse" if self.high < 0 else "no measurable difference"


def mean_and_error(values: list[float]) -> dict[str, float | None]:
    return {"mean": float(np.mean(values)), "standard_error": float(stats.sem(values)) if len(values) > 1 else None}


def paired_difference(correct: np.ndarray, baseline: np.ndarray, level: float = 0.95) -> Difference:
    """Both arrays say which test rows (columns) each seed (row) got right.

    Their difference is a table with seeds and test rows as crossed random effects. The variance of its mean has one
    part that the seeds' means show, with few degrees of freedom, and one from the rows on which the methods differ
    whatever the seed. Each part gets its own quantile of Student's t, and the two margins add in quadrature (Banerjee
    1961). Satterthwaite's pooled degrees of freedom give too many false alarms with two or three seeds.
    """
    table = correct.astype(float) - baseline
    (seeds, rows), mean = table.shape, float(table.mean())
    if min(seeds, rows) < 2:
        return Difference(mean)
    by_seed, by_row = table.mean(1), table.mean(0)
    residual = np.square(table - by_seed[:, None] - by_row + mean).sum() / ((seeds - 1) * (rows - 1))
    from_rows = max(stats.sem(by_row) ** 2 - residual / table.size, 0)

    def margin(n: Any, m: int) -> Any:
        """With n seeds and m rows. The floor is the rule of three, for methods that hardly ever disagree."""
        of_seeds = stats.t.ppf((1 + level) / 2, n - 1) * by_seed.std(ddof=1) / np.sqrt(n)
        return np.maximum(
            np.hypot(of_seeds, stats.t.ppf((1 + level) / 2, m - 1) * np.sqrt(from_rows * rows / m)), 3 / m
        )

    now, wanted = float(margin(seeds, rows)), max(abs(mean), SMALLEST)
    needs = _needs(margin, seeds, rows, wanted) if now > wanted else None
    return Difference(mean, max(mean - now, -1.0), min(mean + now, 1.0), needs)


def _needs(margin: Callable[[Any, int], Any], seeds: int, rows: int, wanted: float) -> dict[str, float] | None:
    """More seeds alone, if a hundred are enough. Else the rows are doubled until they are."""
    for most in (100, 10_000):
        counts = np.arange(seeds, max(most, seeds) + 1)
        for more in (rows * 2**power for power in range(12)):
            if (enough := margin(counts, more) < wanted).any():
                return {"seeds": int(counts[enough.argmax()]), "rows": more, "margin": wanted}
    return None
