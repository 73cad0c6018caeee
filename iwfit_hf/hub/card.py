"""Corrects Trainer's model card, and adds the weighting, the test results and the pipeline tag."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from numbers import Real
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard
from torch.optim import Optimizer
from transformers import PreTrainedModel, Trainer

from ..finetuning.config import FineTuningConfig
from ..utils.files import write_text
from ..utils.workarounds import replaced
from ..weighting.config import WeightingConfig

LogHistory = list[dict[str, Any]]

_PIPELINE_TAGS = {  # by the end of the model's class name
    "ForSequenceClassification": "text-classification",
    "ForTokenClassification": "token-classification",
    "ForImageClassification": "image-classification",
    "ForAudioClassification": "audio-classification",
    "ForMaskedLM": "fill-mask",
    "ForCausalLM": "text-generation",
    "LMHeadModel": "text-generation",
}


def escape_markup(value: object) -> str:
    """Escape a value for the card: whatever Markdown or HTML could act on becomes a character reference."""
    return re.sub(r"[^\w .,:/%+='(){}-]", lambda match: f"&#{ord(match[0])};", str(value))


def _list_item(name: str, value: object) -> str:
    escaped = escape_markup(value)
    if escaped == str(value):
        return f"- {name}: `{value}`"
    return f"- {name}: {escaped}"  # within backticks, character references would show as they are


def _log_for_card(trainer: Trainer) -> LogHistory:
    """Return a copy of the log from which Trainer builds a correct table and reports the right results."""
    state = trainer.state
    log = []
    for entry in state.log_history:
        # The table's columns follow the order of the keys, which a checkpoint changes.
        keys = sorted(entry, key=lambda key: (key != "eval_loss", key))
        log.append({escape_markup(key): entry[key] for key in keys if isinstance(entry[key], Real)})

    # The table needs the same keys in every evaluation.
    evaluations = [entry for entry in log if "eval_loss" in entry]
    for entry in evaluations:
        for key in list(entry):
            if not all(key in other for other in evaluations):
                del entry[key]

    # Trainer reports the last evaluation as the model's results, even if it has loaded an earlier model.
    if trainer.args.load_best_model_at_end and state.best_model_checkpoint and _ends_with_training(log):
        log += [entry for entry in evaluations if entry["step"] == state.best_global_step]
    return log


def _ends_with_training(log: LogHistory) -> bool:
    """Whether training has finished, and there has been no evaluation since."""
    for entry in reversed(log):
        if "train_runtime" in entry:
            return True
        if "eval_loss" in entry:
            return False
    return False


def _corrections(trainer: Trainer, finetuning: FineTuningConfig, from_local_model: bool) -> Iterator[tuple[str, str]]:
    """Yield (pattern, replacement) for the statements that Trainer gets wrong, as it reads only the arguments."""
    yield r"is a fine-tuned version of \[\]\(\S+\)", "was trained from scratch"
    if from_local_model:
        yield "was trained from scratch", "was fine-tuned from a local model"

    optimizer = trainer.optimizer
    while hasattr(optimizer, "optimizer"):  # Accelerate and DeepSpeed each wrap it
        optimizer = optimizer.optimizer
    if isinstance(optimizer, Optimizer):
        settings = [f"{name}={optimizer.defaults[name]}" for name in ("betas", "eps") if name in optimizer.defaults]
        weight_decay = max(group.get("weight_decay", 0) for group in optimizer.param_groups)
        settings.append(f"weight_decay={weight_decay}")
        yield r"(?s)- optimizer: .*?(?=\n- )", f"- optimizer: {type(optimizer).__name__} with {', '.join(settings)}"

    if finetuning.slanted_triangular:
        yield "- lr_scheduler_type: linear", "- lr_scheduler_type: slanted_triangular"


def _weighting_section(trainer: Trainer, weighting: WeightingConfig, finetuning: FineTuningConfig) -> list[str]:
    """Return the lines that name the rule, each setting that is not at its default, and the best step."""
    lines = [
        "## Instance weighting\n",
        "Trained with `iwfit_hf`, which implements IW-Fit (Wang, Bi, Wang and Liu 2019).\n",
        _list_item("rule", weighting.rule_name),
    ]
    for config in (weighting, finetuning):
        for field in fields(config):
            value = getattr(config, field.name)
            if field.name == "rule" or value == field.default:
                continue
            if field.name == "weights_from":  # a local path, which must not be published
                value = "an earlier run"
            lines.append(_list_item(field.name, value))
    state = trainer.state
    if state.best_model_checkpoint:
        lines.append(f"\nValidation was best at step {state.best_global_step}, with {state.best_metric:.4f}.")
    return lines


def _test_results_section(log: LogHistory) -> list[str]:
    """Return the lines with each test metric's latest value, leaving out timings. There are none without a test."""
    metrics = {}
    for entry in log:
        for key, value in entry.items():
            if key.startswith("test_") and not key.endswith(("second", "time")):
                metrics[key] = value
    if not metrics:
        return []
    return ["\n## Test results\n", *(f"- {key}: {value:.4f}" for key, value in metrics.items())]


def _pipeline_tag(model: PreTrainedModel) -> str | None:
    for suffix, tag in _PIPELINE_TAGS.items():
        if type(model).__name__.endswith(suffix):
            return tag
    return None


@contextmanager
def amended_card(
    trainer: Trainer, model: PreTrainedModel, weighting: WeightingConfig, finetuning: FineTuningConfig
) -> Iterator[None]:
    """Wrap `Trainer.create_model_card`: give it a cleaned log, and then amend the README.md that it wrote."""
    config = model.config
    log = _log_for_card(trainer)
    from_local_model = os.path.isdir(getattr(config, "name_or_path", ""))
    config_changes = {}
    if from_local_model and hasattr(config, "iwfit_base_model"):
        # A job's later stage starts from a folder, so the job notes the Hub model that it first started from.
        config_changes["name_or_path"] = config.iwfit_base_model
    with replaced(trainer.state, log_history=log), replaced(config, **config_changes):
        yield

    path = Path(trainer.args.output_dir, "README.md")
    card = ModelCard.load(path)
    if not card.data.pipeline_tag:
        card.data.pipeline_tag = _pipeline_tag(model)
    card.data.tags = list(dict.fromkeys([*(card.data.tags or []), "iwfit"]))
    # The title is the name of a folder, which may hold markup.
    text = re.sub(r"(?m)^# (.*)", lambda match: f"# {escape_markup(match[1])}", card.text, count=1)
    for pattern, replacement in _corrections(trainer, finetuning, from_local_model):
        text = re.sub(pattern, replacement, text, count=1)
    sections = _weighting_section(trainer, weighting, finetuning) + _test_results_section(log)
    card.text = "\n".join([text.rstrip(), "", *sections, ""])
    write_text(path, str(card))
