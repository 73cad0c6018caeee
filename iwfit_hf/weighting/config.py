"""The settings of instance weighting, the default rule, and the checks of settings against a run."""

import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace
from numbers import Integral, Real

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import IterableDataset

from ..history.columns import AnyDataset
from ..history.history import LossHistory
from ..history.storage import RunNotes
from ..step.tasks import MultiLabel, Regression, SoftLabels, Tagging, Task
from ..utils.messages import InputError, listing, suggestion
from ..utils.tensors import preserved_random_state
from . import rules
from .rules import DEFAULT_RULE, get_rule_spec, resolve_burn_in_epochs


def _is_finite_and_non_negative(value: object) -> bool:
    return isinstance(value, Real) and 0 <= float(value) < math.inf


def _checked_bounds(bounds: object) -> tuple[float, float]:
    if isinstance(bounds, Sequence) and len(bounds) == 2:
        low, high = bounds
        if _is_finite_and_non_negative(low) and isinstance(high, Real) and high >= low and float(high) > 0:
            return float(low), float(high)
    raise InputError(f"metric_bounds={bounds!r} must be (low, high) with 0 <= low <= high and high > 0.")


@dataclass
class WeightingConfig:
    """The settings of instance weighting.

    A row's weight is (metric + ε) × its fixed weights, where the metric is the number that `rule` gives the row.
    Each optimizer step minimizes the weighted mean of its rows' losses, so only the ratios of weights matter.

    Args:
        rule: `uniform`, `loss`, `variance`, `hard_mixing`, `soft_mixing`, `focal` or `noise_robust`; or a function
            from `RuleInputs` to one metric a row, which must not depend on the other rows. By default it is
            `soft_mixing`, or `uniform` for regression, multi-label tasks, soft labels and tagging.
        epsilon: The constant ε that is added to each metric. By default it is a moving average of earlier steps' mean
            metric for the paper's rules, and 0 for `focal`, `noise_robust` and custom rules.
        burn_in_epochs: For how many epochs `hard_mixing` uses the loss. By default a fifth of them, and at least 2.
        mixing_epochs: The number of epochs within which `soft_mixing` and `hard_mixing` go from the loss to the
            spread. By default it is that of the run. Set it for a run that stops early.
        keep_class_shares: Whether the rule only moves weight within a class, which keeps the predicted probabilities
            unbiased. By default `noise_robust` does so always, and the paper's rules where one class has two thirds
            of the rows. `False` gives the paper's equations on any data.
        metric_bounds: `(low, high)` limits on metric + ε.
        focal_gamma: The exponent of `focal`.
        weight_column: A column with a fixed weight for each row.
        class_weights: One weight a class, a mapping from label names or ids (others get 1), or `"balanced"`. In
            a multi-label task it weights each label's positive term, as `pos_weight` does.
        group_column: A column that names each row's group, such as its source. Each group then has the same
            total weight. In a single-label task the model also gains nothing from how common a class is in a group,
            and the worst pair of group and class chooses the best epoch.
        weights_from: The `LossHistory` or the folder of an earlier run on the same rows. Rows that were hard in that
            run count more. That helps groups which no column names, and is refused if many labels look wrong.
        id_column: A column of stable ids, integers or strings. A stream needs one for rules that use the history.
        prediction_pull: The coefficient of an extra loss: a row's cross-entropy against its own earlier predictions,
            which were made before a wrong label was memorized. 2 suits data with many wrong labels. It can erase a
            rare class.

    Example:
        ```python
        weighting = WeightingConfig("noise_robust", class_weights="balanced")
        trainer = InstanceWeightedTrainer(model, args, train_dataset=train, weighting=weighting)
        ```
    """

    rule: str | rules.Rule | None = None
    _: KW_ONLY
    epsilon: float | None = None
    burn_in_epochs: int | None = None
    mixing_epochs: int | None = None
    keep_class_shares: bool | None = None
    metric_bounds: tuple[float, float] | None = None
    focal_gamma: float = 2.0
    weight_column: str | None = None
    class_weights: Sequence[float] | Mapping[int | str, float] | str | None = None
    group_column: str | None = None
    weights_from: LossHistory | str | os.PathLike | None = None
    id_column: str | None = None
    prediction_pull: float = 0.0

    def __post_init__(self) -> None:
        if not callable(self.rule) and self.rule not in [None, *rules.RULES]:
            raise InputError(
                f"rule={self.rule!r} is unknown. Choose one of: {listing(rules.RULES)}."
                + suggestion(self.rule, rules.RULES)
            )
        if self.epsilon is not None and not _is_finite_and_non_negative(self.epsilon):
            raise InputError(f"epsilon={self.epsilon!r} must be a finite number of at least 0, or None.")
        for name in ("focal_gamma", "prediction_pull"):
            if not _is_finite_and_non_negative(getattr(self, name)):
                raise InputError(f"{name}={getattr(self, name)!r} must be a finite number of at least 0.")
        for name, least in (("burn_in_epochs", 0), ("mixing_epochs", 2)):
            epochs = getattr(self, name)
            if epochs is not None and not (isinstance(epochs, Integral) and int(epochs) >= least):
                raise InputError(f"{name}={epochs!r} must be a whole number of at least {least}, or None.")
        if self.keep_class_shares not in (None, True, False):
            raise InputError(f"keep_class_shares={self.keep_class_shares!r} must be True, False or None.")
        if self.metric_bounds is not None:
            self.metric_bounds = _checked_bounds(self.metric_bounds)
        for name in ("weight_column", "group_column", "id_column"):
            if not isinstance(getattr(self, name), str | None):
                raise InputError(f"{name} must be the name of a column, not a {type(getattr(self, name)).__name__}.")
        if not isinstance(self.weights_from, LossHistory | str | os.PathLike | None):
            raise InputError(
                f"weights_from is a {type(self.weights_from).__name__}. Pass the earlier trainer's loss_history, or "
                "its output_dir."
            )
        self._check_class_weights()
        if self.group_column and self.class_weights == "balanced":
            raise InputError('group_column balances the classes too. Leave out class_weights="balanced".')

    def _check_class_weights(self) -> None:
        if hasattr(self.class_weights, "tolist"):  # an array or a tensor
            self.class_weights = self.class_weights.tolist()  # type: ignore[union-attr]
        weights = self.class_weights
        if weights is None or weights == "balanced":
            return
        if isinstance(weights, str) or not isinstance(weights, Sequence | Mapping):
            raise InputError(f'class_weights={weights!r} must be a sequence, a mapping by label, or "balanced".')
        pairs = weights.items() if isinstance(weights, Mapping) else enumerate(weights)
        for label, weight in pairs:
            if not _is_finite_and_non_negative(weight):
                raise InputError(f"class_weights gives class {label!r} {weight!r}. Use a finite number of at least 0.")

    @property
    def rule_name(self) -> str:
        """The name of a built-in rule, or of a custom rule's function or class."""
        if callable(self.rule):
            return getattr(self.rule, "__name__", type(self.rule).__name__)
        return self.rule or DEFAULT_RULE

    def to_dict(self) -> dict[str, object]:
        """Return the settings as plain values, for a tracker. `weights_from` only says whether it is set."""
        values = {item.name: getattr(self, item.name) for item in fields(self)}
        return values | {"rule": self.rule_name, "weights_from": self.weights_from is not None}

    @property
    def columns(self) -> set[str]:
        """The columns of the training set that these settings name. They are meant for the trainer, not the model."""
        return {column for column in (self.id_column, self.weight_column, self.group_column) if column}

    @property
    def fixed_weight_settings(self) -> list[str]:
        """The names of the chosen settings whose weights do not change during training."""
        names = ("weight_column", "class_weights", "group_column", "weights_from")
        return [name for name in names if getattr(self, name) is not None]

    @property
    def is_unweighted(self) -> bool:
        """Whether every row's weight is 1."""
        return self.rule == "uniform" and not self.fixed_weight_settings

    def apply_rule(self, rows: rules.RuleInputs) -> Tensor:
        """Call the rule on `rows`, with its settings."""
        spec = rules.get_rule_spec(self.rule)
        settings = [getattr(self, name) for name in spec.settings]
        return spec.metric(rows, *settings)


def default_rule(task: Task | None) -> str:
    """Return the rule for a task, where the user has named none."""
    return "uniform" if task and task.bias else DEFAULT_RULE


def expected_task(model: nn.Module, dataset: AnyDataset) -> Task | None:
    """Return the task as far as the model and a row show it before any forward pass, or None."""
    config = getattr(model, "config", None)
    class_names = " ".join(cls.__name__ for cls in type(model).__mro__)
    if "ForTokenClassification" in class_names:
        return Tagging()
    if re.search(r"LM\b|LMHead|ConditionalGeneration|QuestionAnswering|MultipleChoice", class_names):
        return None  # whatever their config says of labels is a leftover
    problem_type = getattr(config, "problem_type", None)
    for task in (Regression(), MultiLabel()):
        if task.name == problem_type:
            return task
    num_labels = getattr(config, "num_labels", None)
    if num_labels == 1:
        return Regression()
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__") or len(dataset) == 0:
        return None
    with preserved_random_state(torch.device("cpu")):  # the rows may have random augmentation
        row = dataset[0]
    label = row.get("labels", row.get("label")) if isinstance(row, Mapping) else None
    if isinstance(label, np.ndarray | np.generic | Tensor):
        label = label.tolist()
    if isinstance(label, list) and label and isinstance(label[0], float):
        return SoftLabels() if problem_type else MultiLabel()
    # A model with a number of classes takes a float for a class id.
    return Regression() if isinstance(label, float) and num_labels is None else None


def resumed_config(config: WeightingConfig, is_named: bool, saved: RunNotes | None) -> WeightingConfig:
    """Return the settings for a resume. What the user left open stays as it was in the checkpoint's run."""
    if saved is None:
        return config
    if not is_named and saved.rule == DEFAULT_RULE:
        config = replace(config, rule=DEFAULT_RULE)
    if config.keep_class_shares is None and saved.rule == config.rule_name:
        config = replace(config, keep_class_shares=saved.keep_class_shares)
    return config


def describe_rule(config: WeightingConfig, default_for: Task | None = None) -> str:
    """Return the console line that says how rows are weighted. `default_for` is the task, if no rule was named."""
    text = " and by ".join([f'Weighting rows by the rule "{config.rule_name}"', *config.fixed_weight_settings])
    reason = ""
    if config.rule == "uniform" and default_for and default_for.bias:
        reason = f" That is the default here, since weighting by the loss would {default_for.bias}."
    if config.is_unweighted:
        return f"{text}: all count alike, as in Trainer.{reason}"
    text += f".{reason} The log's `loss` is weighted, and `plain_loss` is what Trainer would show."
    return text if config.fixed_weight_settings else text + ' The rule "uniform" trains as Trainer does.'


def refuse_cancelled_weights(config: WeightingConfig, rows_per_step: int) -> None:
    """Raise `InputError` if a step has one row, since normalization then cancels any fixed weight."""
    if rows_per_step == 1 and config.fixed_weight_settings:
        setting = config.fixed_weight_settings[0]
        raise InputError(
            f"Weights are normalised within a step, and a step has one row, so {setting} would do nothing. Raise "
            "gradient_accumulation_steps or the batch size."
        )


def refuse_on_streams(config: WeightingConfig, known_length: bool) -> None:
    """Raise `InputError` for a setting that cannot work on an `IterableDataset`."""
    if config.group_column or config.weights_from is not None:
        raise InputError(
            "group_column and weights_from need all the rows before the first step, which a stream does not give. "
            "Use a Dataset, or put the weights in a weight_column."
        )
    if (config.prediction_pull or get_rule_spec(config.rule).needs_history) and config.id_column is None:
        setting = "prediction_pull" if config.prediction_pull else f'The rule "{config.rule_name}"'
        raise InputError(
            f"{setting} needs each row's history, and a stream has no row positions. Pass "
            'weighting=WeightingConfig(id_column=...), or only the rule "loss".'
        )
    for name in ("burn_in_epochs", "mixing_epochs"):
        if name in get_rule_spec(config.rule).settings and getattr(config, name) is not None and not known_length:
            raise InputError(
                f"{name} cannot be counted on a stream of unknown length. Leave it out to go by the steps."
            )


def refuse_unsuited(config: WeightingConfig, task: Task) -> None:
    """Raise `InputError` for a setting that the task cannot have."""
    remedy = "task with the stock loss, which this is not. Use another rule or a weight_column."
    need_margins = {
        f"The rule {config.rule}": get_rule_spec(config.rule).needs_classes,
        "keep_class_shares": config.keep_class_shares,
        "prediction_pull": config.prediction_pull,
    }
    for setting, is_chosen in need_margins.items():
        if is_chosen and not task.has_margins:
            raise InputError(f"{setting} needs a single-label {remedy}")
    if config.class_weights is not None and not task.takes_class_weights:
        raise InputError(f"class_weights needs a single-label or multi-label {remedy}")


def rule_warnings(
    config: WeightingConfig, epochs: int | None, rows_per_step: int, has_history: bool, fits_head: bool
) -> Iterator[str]:
    """Yield a warning for each way in which this run makes the rule do less than its name suggests.

    `epochs` is None for a stream of unknown length.
    """
    rule = config.rule or DEFAULT_RULE
    if rows_per_step == 1 and rule != "uniform":
        yield (
            "Weights are normalised within a step, and a step has one row, so training will be unweighted. Raise the "
            "batch size or gradient_accumulation_steps."
        )
    if callable(rule) and not has_history:
        yield "A stream without an id_column has no history: the rule will see 0 for visits, mean_loss and loss_std."
    if config.prediction_pull and epochs == 1:
        yield "A single pass has no earlier predictions, so prediction_pull will do nothing."
    if rule == "noise_robust":
        if epochs == 1 and not fits_head:
            yield 'A single pass has no history, so "noise_robust" will be uniform.'
    elif epochs is None:
        if get_rule_spec(rule).needs_history:
            yield f'"{rule}" needs two earlier visits to a row. Unless the stream repeats, the weights end up equal.'
    elif rule == "variance":
        span = "the whole run" if epochs <= 2 else f"the first 2 of {epochs} epochs"
        yield f'"variance" needs two earlier losses of a row, so it is uniform for {span}.'
    elif rule == "soft_mixing" and epochs == 1:
        yield 'A single pass has no history, so "soft_mixing" will weigh by the loss alone, as the rule "loss" does.'
    elif rule == "soft_mixing" and epochs == 2:
        yield 'With two epochs, "soft_mixing" weighs the first by the loss and the second uniformly. It needs three.'
    elif rule == "hard_mixing":
        burn_in = resolve_burn_in_epochs(config.burn_in_epochs, config.mixing_epochs, epochs)
        if burn_in >= epochs:
            yield f'The burn-in of {burn_in} epochs covers the run, so "hard_mixing" will weigh by the loss alone.'
        elif burn_in < 2:
            yield f'"hard_mixing" needs two earlier losses, so it is uniform from epoch {burn_in + 1} through epoch 2.'
