"""The settings of instance weighting."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from torch import Tensor

from ..messages import listing, suggestion
from . import rules


def _is_weight(value: Any) -> bool:
    return isinstance(value, Real) and 0 <= float(value) < math.inf


@dataclass
class WeightingConfig:
    """How rows are weighted. A step descends Σ r·f / Σ r, with r = (metric + ε) × fixed weight × class weight.

    Args:
        rule: `uniform`, `loss`, `variance`, `hard_mixing`, `soft_mixing`, `focal` or `noise_robust`; or a function
            from `RuleInputs` to one metric a row, which must not depend on the other rows.
        epsilon: ε. By default a moving average of earlier steps' mean metric for the paper's rules, and else 0.
        burn_in_epochs: How long `hard_mixing` uses the loss. By default a fifth of the epochs, and at least 2.
        metric_bounds: `(low, high)` limits on metric + ε.
        focal_gamma: The exponent of `focal`.
        weight_column: A column of fixed weights.
        class_weights: One weight a class, a mapping from label names or ids (others get 1), or `"balanced"`.
        id_column: A column of stable ids, integers or strings. A stream needs one for rules that use the history.
        prediction_pull: Adds this many times a row's cross-entropy against its own earlier predictions. 2 suits data
            with many wrong labels. It can erase a rare class.
    """

    rule: str | rules.Rule = "soft_mixing"
    epsilon: float | None = None
    burn_in_epochs: int | None = None
    metric_bounds: tuple[float, float] | None = None
    focal_gamma: float = 2.0
    weight_column: str | None = None
    class_weights: Sequence[float] | Mapping[Any, float] | str | None = None
    id_column: str | None = None
    prediction_pull: float = 0.0

    def __post_init__(self) -> None:
        if not callable(self.rule) and self.rule not in list(rules.RULES):
            raise ValueError(
                f"rule={self.rule!r} is unknown. Choose one of: {listing(rules.RULES)}."
                + suggestion(self.rule, rules.RULES)
            )
        if self.epsilon is not None and not _is_weight(self.epsilon):
            raise ValueError(f"epsilon={self.epsilon!r} must be a finite number of at least 0, or None.")
        for name in ("focal_gamma", "prediction_pull"):
            if not _is_weight(getattr(self, name)):
                raise ValueError(f"{name}={getattr(self, name)!r} must be a finite number of at least 0.")
        epochs = self.burn_in_epochs
        if epochs is not None and not (isinstance(epochs, Integral) and epochs >= 0):
            raise ValueError(f"burn_in_epochs={epochs!r} must be a whole number of at least 0, or None.")
        match self.metric_bounds:
            case None:
                pass
            case (low, high) if _is_weight(low) and isinstance(high, Real) and high >= low and high > 0:
                self.metric_bounds = (float(low), float(high))
            case bounds:
                raise ValueError(f"metric_bounds={bounds!r} must be (low, high) with 0 <= low <= high and high > 0.")
        for name in ("weight_column", "id_column"):
            if not isinstance(getattr(self, name), str | None):
                raise ValueError(f"{name} must be the name of a column, not a {type(getattr(self, name)).__name__}.")
        self._check_class_weights()

    def _check_class_weights(self) -> None:
        if hasattr(self.class_weights, "tolist"):
            self.class_weights = self.class_weights.tolist()  # type: ignore[union-attr]
        weights = self.class_weights
        if weights is None or weights == "balanced":
            return
        if isinstance(weights, str) or not isinstance(weights, Sequence | Mapping):
            raise ValueError(f'class_weights={weights!r} must be a sequence, a mapping by label, or "balanced".')
        for label, weight in weights.items() if isinstance(weights, Mapping) else enumerate(weights):
            if not _is_weight(weight):
                raise ValueError(f"class_weights gives class {label!r} {weight!r}. Use a finite number of at least 0.")

    @property
    def rule_name(self) -> str:
        return self.rule if isinstance(self.rule, str) else getattr(self.rule, "__name__", type(self.rule).__name__)

    def metric(self, rows: rules.RuleInputs) -> Tensor:
        spec = rules.spec_of(self.rule)
        return spec.metric(rows, *(getattr(self, name) for name in spec.settings))
