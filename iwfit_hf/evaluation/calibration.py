"""What a job fits on held-out rows after training: a temperature, thresholds for rare classes, and `needs_review`."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import numpy as np
from scipy import optimize, special
from transformers import PreTrainedConfig

from ..utils.messages import refuse_newer_format

FORMAT_VERSION = 1
MAX_TEMPERATURE = 20.0
MAX_SHIFT = 100.0
MIN_DIRECTION = 0.1  # class weights that differ less than this, in their logarithms, move nothing
TARGET_ACCURACIES = [*np.arange(50, 100) / 100, 0.995, 0.999]
MIN_CONFIDENCE = 0.5  # a prediction that is more likely wrong than right always needs review
F1_TOLERANCE = 0.002  # a smaller gain in macro F1 is not worth a larger shift of the thresholds


@dataclass(frozen=True)
class Calibration:
    """How to read a saved model's logits. It is stored in the model's config, as `iwfit_calibration`.

    Attributes:
        temperature: What the output layer has been divided by, or None if the model is not calibrated.
        decision_offsets: Added to a label's logit before predicting. Only an output layer without a bias needs them.
        probability_offsets: Added to a label's logit for its probability. They undo a threshold or class weights.
        at_least_one_label: Whether a multi-label model gives its likeliest label to a text that would have none.
        review_thresholds: For a target accuracy, the confidence from which held-out rows reached it.
    """

    temperature: float | None = None
    decision_offsets: Mapping[str, float] = field(default_factory=dict)
    probability_offsets: Mapping[str, float] = field(default_factory=dict)
    at_least_one_label: bool = False
    review_thresholds: Mapping[str, float] = field(default_factory=dict)

    @classmethod
    def from_config(cls, config: PreTrainedConfig) -> "Calibration":
        if hasattr(config, "iwfit_temperature"):
            # Version 0 has no record of its held-out rows, so each row must be as sure as the target by itself.
            thresholds = {str(target): float(target) for target in TARGET_ACCURACIES}
            return cls(config.iwfit_temperature, review_thresholds=thresholds)
        stored = dict(getattr(config, "iwfit_calibration", {}))
        refuse_newer_format(Path(config.name_or_path, "config.json"), stored.pop("format_version", 0), FORMAT_VERSION)
        return cls(**stored)

    def store(self, config: PreTrainedConfig) -> None:
        """Write it into the config, in place of any earlier one. The default calibration leaves no trace."""
        vars(config).pop("iwfit_temperature", None)
        vars(config).pop("iwfit_calibration", None)
        if self != Calibration():
            config.iwfit_calibration = {"format_version": FORMAT_VERSION, **asdict(self)}

    def with_decisions_in_layer(self) -> "Calibration":
        """Return what is left to do once `decision_offsets` have been added to the output layer's bias."""
        names = dict.fromkeys([*self.probability_offsets, *self.decision_offsets])
        offsets = {name: self.probability_offsets.get(name, 0) - self.decision_offsets.get(name, 0) for name in names}
        return replace(self, decision_offsets={}, probability_offsets={name: by for name, by in offsets.items() if by})

    def review_threshold(self, target_accuracy: float) -> float:
        """Return the confidence below which a row needs review. It is infinite if no held-out rows were so good."""
        enough = [value for target, value in self.review_thresholds.items() if float(target) >= target_accuracy]
        return min(enough, default=np.inf)


def fit_scaling(classes: np.ndarray, logits: np.ndarray, direction: np.ndarray) -> tuple[float, float]:
    """Find the `temperature` and `shift` that give `logits / temperature + shift * direction` the least cross-entropy.

    This is temperature scaling (Guo et al. 2017), with one more number to mend the classes' shares. The labels are
    smoothed as in Platt (1999), by two more rows, which are spread over the classes by their shares. Otherwise a few
    rows that are all predicted rightly would drive every probability to 0 or 1.
    """
    rows, width = logits.shape
    shares = (np.bincount(classes, minlength=width) + 1) / (rows + width)
    targets = np.tile(shares * 2 / (rows + 2), (rows, 1))
    targets[np.arange(rows), classes] += rows / (rows + 2)
    logits = logits.astype(float)
    can_shift = np.ptp(direction) > MIN_DIRECTION

    def cross_entropy(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        log_probabilities = special.log_softmax(parameters[0] * logits + parameters[1] * direction, axis=1)
        errors = np.exp(log_probabilities) - targets
        gradient = np.array([(errors * logits).sum(), (errors * direction).sum()])
        return -(targets * log_probabilities).sum(), gradient

    bounds = [(1 / MAX_TEMPERATURE, MAX_TEMPERATURE), (-MAX_SHIFT, MAX_SHIFT) if can_shift else (0, 0)]
    sharpness, shift = optimize.minimize(cross_entropy, [1.0, 0.0], jac=True, bounds=bounds, tol=1e-12).x
    return float(1 / sharpness), float(shift)


def fit_rare_class_offsets(
    probabilities: np.ndarray, rarity: np.ndarray, predict: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """Return the multiple of `rarity` that gives the best macro F1 when it is added to the logits.

    This is logit adjustment (Menon et al. 2021). The F1 is the one to expect from the calibrated probabilities, since
    the F1 that is counted on a handful of rare rows is mostly chance.

    Args:
        probabilities: The calibrated probability of each class, for each held-out row.
        rarity: The logarithm of how many times rarer each class is than the commonest.
        predict: Gives a boolean for each row and class, under the offsets that it is called with.
    """
    multiples = np.linspace(0, 1, 41)
    expected_rows = probabilities.sum(0)
    scores = []
    for multiple in multiples:
        predicted = predict(multiple * rarity)
        hits = (probabilities * predicted).sum(0)
        scores.append(np.mean(2 * hits / np.maximum(predicted.sum(0) + expected_rows, 1e-9)))
    return multiples[np.argmax(np.array(scores) >= max(scores) - F1_TOLERANCE)] * rarity


def fit_review_thresholds(confidence: np.ndarray, correct: np.ndarray) -> dict[str, float]:
    """For each target accuracy, find the lowest confidence such that the rows which reach it are that accurate.

    They must be so both by count and by their mean confidence, since a few rows may reach either by chance. Of the
    targets that share a threshold, only the highest is kept.
    """
    values, inverse, counts = np.unique(-confidence.astype(float), return_inverse=True, return_counts=True)
    values = -values  # the surest first
    right = np.minimum(np.cumsum(values * counts), np.cumsum(np.bincount(inverse, correct)))
    accuracies = right / np.cumsum(counts)
    targets = {}
    for target in TARGET_ACCURACIES:
        if (accuracies >= target).any():
            lowest = np.floor(values[accuracies >= target].min() * 1e6) / 1e6
            targets[max(float(lowest), MIN_CONFIDENCE)] = str(target)
    return {target: threshold for threshold, target in targets.items()}
