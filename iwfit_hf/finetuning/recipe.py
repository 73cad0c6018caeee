"""What `finetuning="recommended"` stands for. docs/recipe.md has the search and the results."""

from dataclasses import fields
from typing import Any

from .config import FineTuningConfig


def is_word_model(config: Any) -> bool:
    """Whether the model is this package's LSTM, CNN or AWD-LSTM."""
    return str(getattr(config, "model_type", "")).startswith("iwfit")


def recommended(word_model: bool) -> FineTuningConfig:
    return FineTuningConfig(adversarial=0.2 if word_model else 0.08, adversarial_easing=2.0)


def changed_fields(config: FineTuningConfig) -> dict[str, Any]:
    """Those that are not at their defaults."""
    return {one.name: getattr(config, one.name) for one in fields(config) if getattr(config, one.name) != one.default}


def describe(config: FineTuningConfig) -> str:
    shown = ", ".join(f"{name}={value!r}" for name, value in changed_fields(config).items())
    return f"Fine-tuning with FineTuningConfig({shown})"
