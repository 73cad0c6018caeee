"""Means, standard errors, and intervals for paired differences that cover both seeds and test rows."""

from dataclasses import dataclass

import numpy as np
from scipy import stats


@dataclass
class Difference:
    """The interval's ends are None with one seed or one row, which show nothing of the spread."""

    mean: float
    low: float | None = None
    high: float | None = None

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
    seed_quantile, row_quantile = stats.t.ppf((1 + level) / 2, [seeds - 1, rows - 1])
    margin = np.hypot(seed_quantile * stats.sem(by_seed), row_quantile * np.sqrt(from_rows))
    margin = float(max(margin, 3 / rows))  # the rule of three, for methods that hardly ever disagree
    return Difference(mean, mean - margin, mean + margin)
