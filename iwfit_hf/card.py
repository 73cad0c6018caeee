"""Adds the weighting, the metrics and the pipeline tag to Trainer's model card."""

from dataclasses import fields
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard

from .weighting.config import WeightingConfig

_PIPELINES = {
    "ForSequenceClassification": "text-classification",
    "ForTokenClassification": "token-classification",
    "ForImageClassification": "image-classification",
    "ForAudioClassification": "audio-classification",
    "ForMaskedLM": "fill-mask",
    "ForCausalLM": "text-generation",
    "LMHeadModel": "text-generation",
}


def _chosen(config: Any) -> list[str]:
    pairs = [(field, getattr(config, field.name)) for field in fields(config) if field.name != "rule"]
    return [f"- {field.name}: `{value}`" for field, value in pairs if value != field.default]


def extend_card(path: Path, model: Any, weighting: WeightingConfig, finetuning: Any, state: Any) -> None:
    card = ModelCard.load(path)
    tags = [tag for ending, tag in _PIPELINES.items() if type(model).__name__.endswith(ending)]
    if getattr(model.config, "is_encoder_decoder", False) and model.main_input_name == "input_ids":
        tags.append("text-generation")
    card.data.pipeline_tag = card.data.pipeline_tag or next(iter(tags), None)
    card.data.tags = list(dict.fromkeys([*(card.data.tags or []), "iwfit"]))
    lines = [
        "## Instance weighting",
        "",
        "Trained with `iwfit_hf`, which implements IW-Fit (Wang, Bi, Wang and Liu 2019).",
        "",
        f"- rule: `{weighting.rule_name}`",
        *_chosen(weighting),
        *_chosen(finetuning),
    ]
    if state.best_model_checkpoint:
        lines += ["", f"Validation was best at step {state.best_global_step}, with {state.best_metric:.4f}."]
    tested = {key: value for entry in state.log_history for key, value in entry.items() if key.startswith("test_")}
    scores = [f"- {key}: {value:.4f}" for key, value in tested.items() if not key.endswith(("second", "time"))]
    if scores:
        lines += ["", "## Test results", "", *scores]
    card.text = "\n".join([card.text.rstrip(), "", *lines, ""])
    card.save(path)
