"""Means, standard errors, and intervals for paired differences that cover both seeds and test rows."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import stats

MIN_MARGIN = 0.01  # A smaller difference in accuracy is not worth more runs.


@dataclass
class Difference:
    """A mean difference in accuracy and its interval. With one seed or one row, there is no interval."""

    mean: float
    low: float | None = None
    high: float | None = None
    needs: dict[str, float] | None = None  # if undecided, the `seeds` and `rows` that would give ± `margin`

    @property
    def verdict(self) -> str:
        if self.low is None or self.high is None:
            return "too few runs to tell"
        if self.low > 0:
            return "better"
        return "worse" if self.high < 0 else "no measurable difference"


def mean_and_error(values: list[float]) -> dict[str, float | None]:
    return {"mean": float(np.mean(values)), "standard_error": float(stats.sem(values)) if len(values) > 1 else None}


def paired_difference(correct: np.ndarray, baseline: np.ndarray, level: float = 0.95) -> Difference:
    """Compute the difference in accuracy between a method and the baseline, with a confidence interval.

    Both arrays have the shape (seeds, test rows), and say which rows each seed got right.

    Their difference is a table with seeds and test rows as crossed random effects. The variance of its mean has one
    part that the seeds' means show, with few degrees of freedom, and one from the rows on which the methods differ
    whatever the seed. Each part gets its own quantile of Student's t, and the two margins add in quadrature (Banerjee
    1961). Satterthwaite's pooled degrees of freedom give too many false alarms with two or three seeds.
    """
    differences = correct.astype(float) - baseline
    seeds, rows = differences.shape
    mean = float(differences.mean())
    if min(seeds, rows) < 2:
        return Difference(mean)
    by_seed = differences.mean(axis=1)
    by_row = differences.mean(axis=0)
    residual = np.square(differences - by_seed[:, None] - by_row + mean).sum() / ((seeds - 1) * (rows - 1))
    row_variance = max(stats.sem(by_row) ** 2 - residual / differences.size, 0)

    def margin_with(num_seeds: np.ndarray | int, num_rows: int) -> np.ndarray:
        seed_margin = stats.t.ppf((1 + level) / 2, num_seeds - 1) * by_seed.std(ddof=1) / np.sqrt(num_seeds)
        row_margin = stats.t.ppf((1 + level) / 2, num_rows - 1) * np.sqrt(row_variance * rows / num_rows)
        # The floor is the rule of three, for methods that hardly ever disagree.
        return np.maximum(np.hypot(seed_margin, row_margin), 3 / num_rows)

    margin = float(margin_with(seeds, rows))
    goal = max(abs(mean), MIN_MARGIN)
    needs = _sample_sizes(margin_with, seeds, rows, goal) if margin > goal else None
    return Difference(mean, max(mean - margin, -1.0), min(mean + margin, 1.0), needs)


def _sample_sizes(
    margin_with: Callable[[np.ndarray, int], np.ndarray], seeds: int, rows: int, goal: float
) -> dict[str, float] | None:
    """Find sizes whose margin is below the goal: more seeds alone if a hundred are enough, and else more rows too."""
    for max_seeds in (100, 10_000):
        seed_counts = np.arange(seeds, max(max_seeds, seeds) + 1)
        for num_rows in (rows * 2**power for power in range(12)):
            is_enough = margin_with(seed_counts, num_rows) < goal
            if is_enough.any():
                return {"seeds": int(seed_counts[is_enough.argmax()]), "rows": num_rows, "margin": goal}
    return None
