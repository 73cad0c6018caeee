"""Says, before the first step, where ordinary settings undo the chosen rule."""

from collections.abc import Iterator

from .config import WeightingConfig
from .rules import burn_in, spec_of


def refuse_on_streams(config: WeightingConfig, known_length: bool) -> None:
    if spec_of(config.rule).needs_history and config.id_column is None:
        raise ValueError(
            f'The rule "{config.rule}" needs each row\'s history, and a stream has no row positions. Pass '
            'weighting=WeightingConfig(id_column=...), or use the rule "loss".'
        )
    if config.prediction_pull and config.id_column is None:
        raise ValueError(
            "prediction_pull needs each row's history, and a stream has no row positions. Give an id_column."
        )
    if config.rule == "hard_mixing" and config.burn_in_epochs is not None and not known_length:
        raise ValueError(
            "burn_in_epochs cannot be counted on a stream of unknown length. Leave it out, and the burn-in is a fifth "
            "of the steps."
        )


def refuse_without_classes(config: WeightingConfig) -> None:
    needing = {
        f"The rule {config.rule}": spec_of(config.rule).needs_classes,
        "class_weights": config.class_weights is not None,
        "prediction_pull": config.prediction_pull,
    }
    for setting in filter(needing.get, needing):
        raise ValueError(
            f"{setting} needs one class a row, which this task does not have. Use another rule or a weight_column."
        )


def surprises(config: WeightingConfig, epochs: int | None, rows_per_step: int, has_history: bool) -> Iterator[str]:
    """`epochs` is None for a stream of unknown length."""
    rule = config.rule
    if rows_per_step == 1 and (rule != "uniform" or config.weight_column or config.class_weights is not None):
        yield (
            "Weights are normalised within a step, and a step has one row, so training will be unweighted. Raise the "
            "batch size or gradient_accumulation_steps."
        )
    if callable(rule) and not has_history:
        yield "A stream without an id_column has no history: the rule will see 0 for visits, mean_loss and loss_std."
    if config.prediction_pull and epochs == 1:
        yield "A single pass has no earlier predictions, so prediction_pull will do nothing."
    if rule == "noise_robust":
        if epochs == 1:
            yield 'A single pass has no history, so "noise_robust" will be uniform.'
    elif epochs is None:
        if spec_of(rule).needs_history:
            yield f'"{rule}" needs two earlier visits to a row. Unless the stream repeats, the weights end up equal.'
    elif rule == "variance":
        span = "the whole run" if epochs <= 2 else f"the first 2 of {epochs} epochs"
        yield f'"variance" needs two earlier losses of a row, so it is uniform for {span}.'
    elif rule == "soft_mixing" and epochs == 1:
        yield 'A single pass has no history, so "soft_mixing" will weigh by the loss alone, as the rule "loss" does.'
    elif rule == "soft_mixing" and epochs == 2:
        yield 'With two epochs, "soft_mixing" weighs the first by the loss and the second uniformly. It needs three.'
    elif rule == "hard_mixing":
        switch = burn_in(config.burn_in_epochs, epochs)
        if switch >= epochs:
            yield f'The burn-in of {switch} epochs covers the run, so "hard_mixing" will weigh by the loss alone.'
        elif switch < 2:
            yield f'"hard_mixing" needs two earlier losses, so it is uniform from epoch {switch + 1} through epoch 2.'
