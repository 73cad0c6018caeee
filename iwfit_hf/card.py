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

from .files import write_text
from .swapping import replaced

_PIPELINES = {
    "ForSequenceClassification": "text-classification",
    "ForTokenClassification": "token-classification",
    "ForImageClassification": "image-classification",
    "ForAudioClassification": "audio-classification",
    "ForMaskedLM": "fill-mask",
    "ForCausalLM": "text-generation",
    "LMHeadModel": "text-generation",
}


def _text(value: Any) -> str:
    """Whatever Markdown or HTML could act on becomes a character reference."""
    return re.sub(r"[^\w .,:/%+='(){}-]", lambda found: f"&#{ord(found[0])};", str(value))


def _item(name: str, value: Any) -> str:
    return f"- {name}: `{value}`" if _text(value) == str(value) else f"- {name}: {_text(value)}"


def _log(trainer: Any) -> list[dict[str, Any]]:
    """Trainer's table needs the same keys in each evaluation, and it gives the last one as the model's results."""
    state = trainer.state
    log = [{_text(key): value for key, value in one.items() if isinstance(value, Real)} for one in state.log_history]
    scored = [entry for entry in log if "eval_loss" in entry]
    for entry in scored:
        for key in [key for key in entry if not all(key in other for other in scored)]:
            del entry[key]
    last = next((entry for entry in reversed(log) if entry.keys() & {"eval_loss", "train_runtime"}), {})
    if trainer.args.load_best_model_at_end and state.best_model_checkpoint and "train_runtime" in last:
        log += [entry for entry in scored if entry["step"] == state.best_global_step]
    return log


def _corrections(trainer: Any, local_start: bool) -> Iterator[tuple[str, str]]:
    """Patterns in Trainer's text, which goes by the arguments alone, and what is true in their place."""
    yield r"is a fine-tuned version of \[\]\(\S+\)", "was trained from scratch"
    if local_start:
        yield "was trained from scratch", "was fine-tuned from a local model"
    if optimizer := getattr(trainer.optimizer, "optimizer", trainer.optimizer):
        used = [f"{name}={optimizer.defaults[name]}" for name in ("betas", "eps") if name in optimizer.defaults]
        used.append(f"weight_decay={max(group.get('weight_decay', 0) for group in optimizer.param_groups)}")
        yield r"(?s)- optimizer: .*?(?=\n- )", f"- optimizer: {type(optimizer).__name__} with {', '.join(used)}"
    if trainer.finetuning.slanted_triangular:
        yield "- lr_scheduler_type: linear", "- lr_scheduler_type: slanted_triangular"


def _sections(trainer: Any, log: list[dict[str, Any]]) -> Iterator[str]:
    yield "## Instance weighting\n\nTrained with `iwfit_hf`, which implements IW-Fit (Wang, Bi, Wang and Liu 2019).\n"
    yield _item("rule", trainer.weighting.rule_name)
    for config in (trainer.weighting, trainer.finetuning):
        pairs = [(field, getattr(config, field.name)) for field in fields(config) if field.name != "rule"]
        yield from (_item(field.name, value) for field, value in pairs if value != field.default)
    if trainer.state.best_model_checkpoint:
        yield f"\nValidation was best at step {trainer.state.best_global_step}, with {trainer.state.best_metric:.4f}."
    tested = {key: value for entry in log for key, value in entry.items() if key.startswith("test_")}
    if scores := [f"- {key}: {value:.4f}" for key, value in tested.items() if not key.endswith(("second", "time"))]:
        yield from ["\n## Test results\n", *scores]


@contextmanager
def amended_card(trainer: Any, model: Any) -> Iterator[None]:
    """Around Trainer's writing of the card."""
    config, log = model.config, _log(trainer)
    local_start = os.path.isdir(getattr(config, "name_or_path", ""))
    # A job notes the Hub model that it started from, since a later stage starts from a folder.
    base = {"name_or_path": config.iwfit_base_model} if local_start and hasattr(config, "iwfit_base_model") else {}
    with replaced(trainer.state, log_history=log), replaced(config, **base):
        yield
    card = ModelCard.load(path := Path(trainer.args.output_dir, "README.md"))
    tags = [tag for ending, tag in _PIPELINES.items() if type(model).__name__.endswith(ending)]
    if getattr(config, "is_encoder_decoder", False) and model.main_input_name == "input_ids":
        tags.append("text-generation")
    card.data.pipeline_tag = card.data.pipeline_tag or next(iter(tags), None)
    card.data.tags = list(dict.fromkeys([*(card.data.tags or []), "iwfit"]))
    text = re.sub(r"(?m)^# (.*)", lambda found: f"# {_text(found[1])}", card.text, count=1)
    for pattern, truth in _corrections(trainer, local_start):
        text = re.sub(pattern, truth, text, count=1)
    card.text = "\n".join([text.rstrip(), "", *_sections(trainer, log), ""])
    write_text(path, str(card))
