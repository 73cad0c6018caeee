"""Fits a linear layer to fixed features, by a weighted loss and an L2 penalty.

Training applies dropout to the features, which adds noise to the logits. A layer that relies on small differences
between large features would be ruined by it. So each loss here is a convex upper bound on the expected loss under
noise of that variance (for cross-entropy, that of Wang et al. 2019, "Implicit Semantic Data Augmentation").
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F

INVERSE_PENALTY = 10.0  # scikit-learn's C, for centred features with a mean squared norm of 1
MIN_ROWS_PER_CLASS = 20  # with fewer, a new layer is penalized as if it had this many, or it would underfit
MAX_ITERATIONS = 100
NUM_FOLDS = 5
FOLD_ITERATIONS = 15
MAX_ABSENT_PROBABILITY = 0.01  # the mean probability that is left to a class without rows

# From the logits and the layer's weight, with each column scaled by its feature's noise, to one loss a row.
RowLosses = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Head:
    """The weight and the bias of a linear layer, in the shapes of `nn.Linear`'s."""

    weight: Tensor
    bias: Tensor

    def logits(self, features: Tensor) -> Tensor:
        return F.linear(features, self.weight, self.bias)


@dataclass(frozen=True)
class HeadData:
    """The rows that a layer is fitted to.

    Attributes:
        features: The layer's input for each row.
        labels: A class id for each row, or a number for each row and output.
        weights: A positive weight for each row.
        dropout: The rate of the dropout that training applies to the features.
        has_bias: Whether the layer has a bias. If not, the fitted one is 0.
        logit_offsets: What training adds to the logits of each row and class.
        class_weights: For multi-label rows, the weight of each label's positive term.
    """

    features: Tensor
    labels: Tensor
    weights: Tensor
    dropout: float = 0.0
    has_bias: bool = True
    logit_offsets: Tensor | None = None
    class_weights: Tensor | None = None

    def select(self, rows: Tensor) -> "HeadData":
        offsets = None if self.logit_offsets is None else self.logit_offsets[rows]
        features, labels, weights = self.features[rows], self.labels[rows], self.weights[rows]
        return replace(self, features=features, labels=labels, weights=weights, logit_offsets=offsets)


def _zero_head(data: HeadData, num_outputs: int) -> Head:
    return Head(torch.zeros(num_outputs, data.features.shape[1]), torch.zeros(num_outputs))


@torch.enable_grad()
def _minimize(
    data: HeadData, row_losses: RowLosses, start: Head, iterations: int = MAX_ITERATIONS, min_rows: int = 0
) -> Head:
    """Return the layer that minimizes the weighted loss, plus a penalty on its weight's distance from `start`."""
    shares = data.weights / data.weights.sum()
    mean = shares @ data.features if data.has_bias else torch.zeros(data.features.shape[1])
    centred = data.features - mean
    scale = (shares @ centred.square().sum(1)).sqrt().item() or 1.0  # so that one penalty suits every model
    squares = shares @ data.features.square()
    squares = squares.clamp(min=squares.mean())  # a feature near 0 has no noise, but training soon moves it
    noise = (squares * data.dropout / (1 - data.dropout)).sqrt()
    penalty = 0.5 / INVERSE_PENALTY / max(len(shares), min_rows)

    # L-BFGS needs far fewer steps in coordinates where the loss curves about equally in all directions.
    curvature = 0.25 / len(start.bias)
    covariance = (centred.T * shares) @ centred + noise.square().diag()
    variances, axes = torch.linalg.eigh(covariance / scale**2)
    basis = axes / (curvature * variances.clamp(min=0) + 2 * penalty).sqrt()
    features = centred @ basis / scale
    lengths = basis.norm(dim=0)
    start_logits = start.logits(data.features)
    change = torch.zeros_like(start.weight, requires_grad=True)
    shift = torch.zeros_like(start.bias, requires_grad=data.has_bias)

    def weight() -> Tensor:
        return start.weight + change @ basis.T / scale

    def loss() -> Tensor:
        optimizer.zero_grad()
        logits = start_logits + F.linear(features, change, shift / curvature**0.5)
        total = shares @ row_losses(logits, weight() * noise) + penalty * (change * lengths).square().sum()
        total.backward()
        return total

    optimizer = torch.optim.LBFGS(
        [change, shift], max_iter=iterations, history_size=8, tolerance_change=1e-7, line_search_fn="strong_wolfe"
    )
    optimizer.step(loss)
    fitted = weight().detach()
    return Head(fitted, start.bias + shift.detach() / curvature**0.5 - (fitted - start.weight) @ mean)


def _fit_classes(data: HeadData, start: Head, iterations: int = MAX_ITERATIONS, min_rows: int = 0) -> Head:
    """Fit a multinomial logistic regression over the classes that have rows. The others keep `start`'s outputs."""
    classes, labels = data.labels.unique(return_inverse=True)
    offsets = 0.0 if data.logit_offsets is None else data.logit_offsets[:, classes]

    def row_losses(logits: Tensor, noise: Tensor) -> Tensor:
        if data.dropout:
            products = noise @ noise.T
            margin_variances = products.diag()[:, None] + products.diag() - 2 * products
            logits = logits + margin_variances[labels] / 2
        return F.cross_entropy(logits + offsets, labels, reduction="none")

    fitted = _minimize(data, row_losses, Head(start.weight[classes], start.bias[classes]), iterations, min_rows)
    return Head(start.weight.index_copy(0, classes, fitted.weight), start.bias.index_copy(0, classes, fitted.bias))


def _excess_log_odds(log_odds: Tensor) -> Tensor:
    """Return about how far each column must fall for its mean probability to be at most `MAX_ABSENT_PROBABILITY`."""
    return (log_odds.sigmoid().mean(0).logit(1e-6) - torch.tensor(MAX_ABSENT_PROBABILITY).logit()).clamp(min=0)


def _beats_a_guess(data: HeadData, head: Head) -> bool:
    logits = head.logits(data.features) + (0.0 if data.logit_offsets is None else data.logit_offsets)
    loss = data.weights @ F.cross_entropy(logits, data.labels, reduction="none") / data.weights.sum()
    return loss.item() < 0.99 * math.log(len(head.bias))


def fit_single_label(data: HeadData, current: Head) -> Head:
    """Fit a multinomial logistic regression.

    If a class has no rows, the `current` layer may be all that knows it. The fit then corrects that layer instead of
    replacing it, and such a class only gives way as far as the rows demand. It also stays if the features tell
    nothing.
    """
    is_absent = data.labels.bincount(minlength=len(current.bias)) == 0
    if not is_absent.any():
        head = _fit_classes(data, _zero_head(data, len(current.bias)), min_rows=MIN_ROWS_PER_CLASS * len(current.bias))
        return head if _beats_a_guess(data, head) else current
    head = _fit_classes(data, current)
    logits = head.logits(data.features)
    log_odds = logits[:, is_absent] - logits[:, ~is_absent].logsumexp(1, keepdim=True)
    head.bias[is_absent] -= _excess_log_odds(log_odds)
    return head


def out_of_fold_margins(data: HeadData, num_classes: int) -> Tensor:
    """Return each row's label logit minus the best other logit, under a layer that was fitted without the row.

    In those fits each class has the same total weight, so that a rare label is not doubted for being rare. The margin
    is NaN for the only row of a class.
    """
    folds = data.labels.argsort(stable=True).argsort() % NUM_FOLDS  # each class is spread evenly over them
    margins = torch.full((len(folds),), torch.nan)
    for fold in folds.unique():
        held_out, others = data.select(folds == fold), data.select(folds != fold)
        totals = others.labels.bincount(others.weights, minlength=num_classes)
        if totals.count_nonzero() < 2:
            continue
        balanced = replace(others, weights=others.weights / totals[others.labels], logit_offsets=None)
        logits = _fit_classes(balanced, _zero_head(data, num_classes), FOLD_ITERATIONS).logits(held_out.features)
        logits[:, totals == 0] = -torch.inf
        index = held_out.labels[:, None]
        margins[folds == fold] = logits.gather(1, index)[:, 0] - logits.scatter(1, index, -torch.inf).amax(1)
    return margins.nan_to_num(torch.nan, neginf=torch.nan)


def fit_multi_label(data: HeadData, current: Head) -> Head:
    """Fit a logistic regression for each label.

    A label that no row has keeps its `current` weight, and its bias only falls as far as the rows demand.
    """
    is_absent = data.labels.sum(0) == 0
    labels = data.labels[:, ~is_absent]
    smoothing = 0.5 / len(labels) * (labels == 1).all(0)  # or the bias of a label that all rows have would never stop
    labels = labels - smoothing
    positives = labels if data.class_weights is None else labels * data.class_weights[~is_absent]

    def row_losses(logits: Tensor, noise: Tensor) -> Tensor:
        half_variance = noise.square().sum(1) / 2
        losses = positives * F.softplus(half_variance - logits) + (1 - labels) * F.softplus(half_variance + logits)
        return losses.sum(1)

    head = Head(current.weight.clone(), current.bias - _excess_log_odds(current.logits(data.features)))
    if not is_absent.all():
        fitted = _minimize(data, row_losses, _zero_head(data, labels.shape[1]))
        head.weight[~is_absent] = fitted.weight
        head.bias[~is_absent] = fitted.bias
    return head


def fit_regression(data: HeadData, current: Head) -> Head:
    """Fit a ridge regression, with scikit-learn's default penalty. Nothing is kept of the `current` layer."""
    scores = data.labels
    centre = scores.mean(0) if data.has_bias else torch.zeros(scores.shape[1])
    unit = (scores - centre).square().mean().sqrt().item() or 1.0  # the solver's tolerances are absolute
    standardized = (scores - centre) / unit

    def row_losses(logits: Tensor, noise: Tensor) -> Tensor:
        return ((logits - standardized).square().sum(1) + noise.square().sum()) * 0.5 / INVERSE_PENALTY

    head = _minimize(data, row_losses, _zero_head(data, scores.shape[1]))
    return Head(head.weight * unit, head.bias * unit + centre)
