"""Temperature scaling (Guo et al. 2017), and which predictions are sure enough to go unreviewed."""

import numpy as np
from scipy import optimize, special

MAX_TEMPERATURE = 20.0


def fit_temperature(classes: np.ndarray, logits: np.ndarray) -> float:
    """Find the divisor of the logits that minimises their cross-entropy. It changes no predicted label.

    The labels are smoothed as in Platt (1999), by one wrong answer in N + 2. Otherwise a few rows that are all
    predicted rightly would drive every probability to 0 or 1.
    """
    rows, width = logits.shape
    smoothing = 1 / (rows + 2)
    targets = np.full(logits.shape, smoothing / (width - 1))
    targets[np.arange(rows), classes] = 1 - smoothing

    def cross_entropy(log_temperature: float) -> float:
        return -(targets * special.log_softmax(logits.astype(float) / np.exp(log_temperature), axis=1)).sum() / rows

    limit = np.log(MAX_TEMPERATURE)
    return float(np.exp(optimize.minimize_scalar(cross_entropy, bounds=(-limit, limit), method="bounded").x))


def review_threshold(confidences: np.ndarray, target_accuracy: float) -> float:
    """Find the lowest threshold such that the rows which reach it have a mean confidence of `target_accuracy`.

    With calibrated probabilities, that mean is their expected accuracy. If no row is so sure, return infinity.
    """
    values, counts = np.unique(confidences.astype(float), return_counts=True)
    means = np.cumsum((values * counts)[::-1]) / np.cumsum(counts[::-1])
    return float(values[::-1][means >= target_accuracy].min(initial=np.inf))
