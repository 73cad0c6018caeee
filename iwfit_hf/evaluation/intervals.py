"""95% intervals for a score, and for two models' difference.

They cover the sampling of the rows, not the variation between seeds. Rows of one *cluster*, such as near copies or the
messages of one ticket, are not independent, so the intervals count clusters.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse, stats

Z = stats.norm.ppf(0.975)
# The folds' models share their training rows, so their mistakes are not independent. The correction of Nadeau and
# Bengio (2003) multiplies the variance by 1 + K / (K - 1), here for five folds.
OUT_OF_FOLD_VARIANCE = 2.25
RESAMPLES = 2000
MAX_BLOCKS = 1000  # Beyond this many, clusters are resampled in random blocks, so the time does not grow with them.


def effective_rows(values: np.ndarray, clusters: np.ndarray | None) -> float:
    """Return how many independent rows would tell the mean of `values` as precisely as these clustered ones do.

    If all values are equal, nothing shows how alike a cluster's rows are, and they are taken to be the same.
    """
    if clusters is None:
        return len(values)
    ids = pd.factorize(clusters)[0]
    sizes = np.bincount(ids)
    if values.min() == values.max() or len(sizes) == 1:
        return float(len(values) ** 2 / (sizes**2).sum())
    deviations = values - values.mean()
    # The variance is itself estimated, from as many observations as there are clusters.
    uncertainty = (stats.t.ppf(0.975, len(sizes) - 1) / stats.t.ppf(0.975, len(values) - 1)) ** 2
    design_effect = uncertainty * (np.bincount(ids, deviations) ** 2).sum() / (deviations**2).sum()
    return float(len(values) / np.clip(design_effect, 1, len(values)))


def wilson_interval(share: float, rows: float) -> list[float]:
    """Return Wilson's interval. SciPy's takes only whole numbers of rows."""
    margin = Z * np.sqrt(share * (1 - share) * rows + Z**2 / 4)
    return np.clip((share * rows + Z**2 / 2 + np.array([-margin, margin])) / (rows + Z**2), 0, 1).tolist()


def accuracy_interval(
    correct: np.ndarray, clusters: np.ndarray | None = None, variance_factor: float = 1
) -> list[float]:
    return wilson_interval(correct.mean(), effective_rows(correct.astype(float), clusters) / variance_factor)


def paired_accuracy_interval(
    first: np.ndarray, second: np.ndarray, clusters: np.ndarray | None = None, variance_factor: float = 1
) -> list[float]:
    """Return the interval of Agresti and Min (2005) for two models' difference, from the rows each gets right."""
    rows = effective_rows(first.astype(float) - second, clusters) / variance_factor
    wins = (first & ~second).mean() * rows + 0.5
    losses = (second & ~first).mean() * rows + 0.5
    margin = Z * np.sqrt(wins + losses - (wins - losses) ** 2 / (rows + 2))
    return np.clip((wins - losses + np.array([-margin, margin])) / (rows + 2), -1, 1).tolist()


class Totals(NamedTuple):
    """A metric as a function of sums over the rows, so that all resamples are one matrix product."""

    terms: sparse.csr_array  # (rows, sums)
    metric: Callable[[np.ndarray], np.ndarray]  # from (resamples, sums) to (resamples,)


def macro_f1_totals(true: np.ndarray, predicted: np.ndarray) -> Totals:
    """Express macro F1, given a boolean for each row and class."""

    def macro_f1(sums: np.ndarray) -> np.ndarray:
        hits, mistakes = np.split(sums, 2, axis=1)
        occurs = hits + mistakes > 0
        return (2 * hits / np.maximum(2 * hits + mistakes, 1)).sum(1) / np.maximum(occurs.sum(1), 1)

    return Totals(sparse.csr_array(np.hstack([true & predicted, true ^ predicted])), macro_f1)


def error_totals(errors: np.ndarray, power: int) -> Totals:
    """Express the mean absolute error, with a power of 1, or the RMSE, with 2."""
    terms = np.stack([np.abs(errors) ** power, np.ones(len(errors))], axis=1)
    return Totals(sparse.csr_array(terms), lambda sums: (sums[:, 0] / sums[:, 1]) ** (1 / power))


def resampled_interval(
    first: Totals, second: Totals | None, clusters: np.ndarray | None, variance_factor: float
) -> list[float]:
    """Return the percentile bootstrap's interval for a metric, or for its difference from a second model's."""
    rows = np.arange(first.terms.shape[0])
    ids = rows if clusters is None else pd.factorize(clusters)[0]
    random = np.random.default_rng(0)
    count = min(ids.max() + 1, MAX_BLOCKS)
    blocks = random.permutation(ids.max() + 1)[ids] % count
    membership = sparse.csr_array((np.ones(len(rows)), (blocks, rows)))
    draws = random.multinomial(count, np.full(count, 1 / count), RESAMPLES)
    draws = np.vstack([np.ones(count), draws])  # first the rows as they are

    def resample(totals: Totals) -> np.ndarray:
        return totals.metric(draws @ (membership @ totals.terms))

    estimate, *values = resample(first) - (0 if second is None else resample(second))
    ends = estimate + (np.quantile(values, [0.025, 0.975]) - estimate) * variance_factor**0.5
    return (ends.clip(min=0) if second is None else ends).tolist()
