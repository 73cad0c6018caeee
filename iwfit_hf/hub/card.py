"""Amends Trainer's model card, so that it says what the model is, how it was trained, and how to run it."""

import json
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from numbers import Real
from pathlib import Path
from typing import Any

from huggingface_hub import EvalResult, ModelCard
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id
from torch.optim import Optimizer
from transformers import PreTrainedConfig, PreTrainedModel, Trainer

from ..evaluation.baseline import BASELINE
from ..evaluation.problems import output_names, problem_for
from ..finetuning.config import FineTuningConfig, changed_fields
from ..finetuning.mean_pooling import reads_mean
from ..utils.files import write_text
from ..utils.messages import counted, listing
from ..utils.workarounds import model_of, replaced
from ..weighting.config import WeightingConfig

LogHistory = list[dict[str, Any]]
Results = Mapping[str, Any]  # what a job writes to all_results.json

_PIPELINE_TAGS = {  # by the end of the model's class name
    "ForSequenceClassification": "text-classification",
    "ForTokenClassification": "token-classification",
    "ForImageClassification": "image-classification",
    "ForAudioClassification": "audio-classification",
    "ForMaskedLM": "fill-mask",
    "ForCausalLM": "text-generation",
    "LMHeadModel": "text-generation",
}
_TEXT_PIPELINES = ("text-classification", "token-classification", "text-generation")
_MODEL_LINE = re.compile(r"(?m)^MODEL = .*$")


def _escape(value: object) -> str:
    """Escape a value for the card: whatever Markdown or HTML could act on becomes a character reference."""
    return re.sub(r"[^\w .,:/%+='(){}-]", lambda match: f"&#{ord(match[0])};", str(value))


def _list_item(name: str, value: object) -> str:
    escaped = _escape(value)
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
        log.append({_escape(key): entry[key] for key in keys if isinstance(entry[key], Real)})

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


def _is_hub_id(name: str) -> bool:
    try:
        validate_repo_id(name)
    except HFValidationError:
        return False
    return not os.path.isdir(name)


def _base_model(config: PreTrainedConfig) -> str:
    """Return the Hub model that training began from, or "". A job notes it, since later stages start from folders."""
    name = getattr(config, "name_or_path", "")
    return name if _is_hub_id(name) else getattr(config, "iwfit_base_model", "")


def _introduction(model: PreTrainedModel, base_model: str | None, stages: Sequence[str]) -> str:
    """Name the architecture, and what the model had learnt before this training."""
    size = sum(parameter.numel() for parameter in model.parameters())
    kind = f"This model is a `{type(model).__name__}`" + (f" with {size:,} parameters." if size else ".")
    if base_model:
        return f"{kind} It is a fine-tuned version of [{base_model}](https://huggingface.co/{base_model})."
    if stages:
        return f"{kind} It was pre-trained as described below, and then fine-tuned."
    is_loaded = getattr(model.config, "name_or_path", "")
    return f"{kind} It was {'fine-tuned from a local model' if is_loaded else 'trained from scratch'}."


def _epochs(trainer: Trainer) -> str:
    state = trainer.state
    if not state.epoch:
        return ""
    ran = f"Training ran for {counted(round(state.epoch, 2), 'epoch')}"
    if not (trainer.args.load_best_model_at_end and state.best_model_checkpoint):
        return f"{ran}, and this is the model at its end."
    kept = state.epoch * state.best_global_step / state.global_step
    return f"{ran}. This is the model of epoch {round(kept, 2):g}, the best on the validation rows."


def _description(trainer: Trainer, model: PreTrainedModel, stages: Sequence[str], results: Results | None) -> str:
    config = model.config
    sentences = []
    if results:
        limit = trainer.processing_class.model_max_length
        sentences.append(f"It predicts {problem_for(config).description}, from up to {limit:,} tokens of text.")
    if reads_mean(config):
        sentences.append("It reads a text by the mean of its tokens, which the last layer in its config computes.")
    if (_pipeline_tag(model) or "").endswith("classification") and config.num_labels > 1:
        labels = [_escape(name) for name in output_names(config)]
        sentences.append(f"The labels are: {listing(labels, max_items=1000)}.")
    elif results:
        sentences.append("Scores are in the data's units, but the losses in the table of training results are not.")
    paragraphs = [" ".join(sentences), "\n".join(f"- {_escape(stage)}" for stage in stages), _epochs(trainer)]
    return "\n\n".join(filter(None, paragraphs))


def _model_line(name: str) -> str:
    return f"MODEL = {json.dumps(name)}".replace("<", r"\u003c")  # A folder's name may hold markup.


def _usage(model: PreTrainedModel, name: str) -> str:
    """Write the lines that run the model without this package, if it reads text."""
    task = _pipeline_tag(model)
    if task not in _TEXT_PIPELINES:
        return ""
    config = model.config
    requirements = "It needs `pip install transformers torch`"
    pipeline_arguments = f'"{task}", model=MODEL'
    if hasattr(config, "auto_map"):
        requirements += ", and runs the code in this folder"
        pipeline_arguments += ", trust_remote_code=True"
    is_pair = getattr(config, "iwfit_columns", {}).get("text_pair")
    call_arguments = '{"text": "A first text.", "text_pair": "A second text."}' if is_pair else '"A text."'
    if task == "text-classification":
        call_arguments += ", truncation=True" + problem_for(config).pipeline_arguments
    return f"""{requirements}.

```python
from transformers import pipeline

{_model_line(name)}
run = pipeline({pipeline_arguments})
print(run({call_arguments}))
```

Its scores hold for texts like those it was trained on."""


def _score(results: Results, key: str) -> str:
    if results.get(f"{key}_interval"):
        return "{:.4f} (95% interval: {:.4f} to {:.4f})".format(results[key], *results[f"{key}_interval"])
    return f"{results[key]:.4f}"


def _data_and_scores(trainer: Trainer, config: PreTrainedConfig, results: Results | None) -> str:
    if not results:
        rows = trainer.train_dataset
        return f"It was trained on {len(rows):,} rows." if isinstance(rows, Sized) else ""
    data = f"It was fine-tuned on {results['train_samples']:,} rows"
    if results.get("folds"):
        data += (
            f". Its scores come from {results['folds']}-fold cross-validation: each of {results['test_samples']:,} "
            "rows was predicted by a model that was trained in the same way, without that row's fold."
        )
    else:
        data += f", and tested on {results['test_samples']:,} others."
    metric = problem_for(config).main_metric
    scores = {"this model": _score(results, f"test_{metric}")}
    if "test_samples_as_given" in results:
        data += f" A review corrected the scored rows; there were {results['test_samples_as_given']:,} before it."
        scores["this model, on the rows before their correction"] = _score(results, f"test_{metric}_as_given")
    others = {
        f"baseline_{metric}": BASELINE,
        "test_majority_baseline": "always the commonest answer",
        "test_mean_baseline_rmse": "always the mean score",
    }
    scores |= {title: _score(results, key) for key, title in others.items() if key in results}
    return "\n".join([data, "", f"| | {metric} |", "|---|---|", *(f"| {k} | {v} |" for k, v in scores.items())])


def _corrections(trainer: Trainer, results: Results | None) -> Iterator[tuple[str, str]]:
    """Yield (pattern, replacement) for the statements that Trainer gets wrong, as it reads only the arguments."""
    optimizer = trainer.optimizer
    while hasattr(optimizer, "optimizer"):  # Accelerate and DeepSpeed each wrap it
        optimizer = optimizer.optimizer
    if isinstance(optimizer, Optimizer):
        settings = [f"{name}={optimizer.defaults[name]}" for name in ("betas", "eps") if name in optimizer.defaults]
        weight_decay = max(group.get("weight_decay", 0) for group in optimizer.param_groups)
        settings.append(f"weight_decay={weight_decay}")
        yield r"(?s)- optimizer: .*?(?=\n- )", f"- optimizer: {type(optimizer).__name__} with {', '.join(settings)}"
    if trainer.finetuning.slanted_triangular:
        yield "- lr_scheduler_type: linear", "- lr_scheduler_type: slanted_triangular"
    planned = trainer.args.num_train_epochs
    if 0 < (trainer.state.epoch or 0) < planned:
        yield r"(?m)^- num_epochs: .*", f"- num_epochs: {round(trainer.state.epoch, 2):g}, of at most {planned:g}"
    if results and "eval_loss" in results:  # The log has the loss before calibration, and in standard units.
        yield r"(?m)^- Loss: .*", f"- Loss: {results['eval_loss']:.4f}"


def _weighting_section(weighting: WeightingConfig, finetuning: FineTuningConfig) -> list[str]:
    """Return the lines that name the rule, and each setting that is not at its default."""
    settings = changed_fields(weighting) | changed_fields(finetuning) | {"rule": weighting.rule_name}
    if "weights_from" in settings:  # a local path, which must not be published
        settings["weights_from"] = "an earlier run"
    about = "Trained with `iwfit_hf`, which implements IW-Fit (Wang, Bi, Wang and Liu 2019).\n"
    return ["## Instance weighting\n", about, *(_list_item(name, value) for name, value in settings.items())]


def _test_scores(log: LogHistory, config: PreTrainedConfig, results: Results | None) -> dict[str, Any]:
    """Return a job's test metrics, or else the latest value of each in the log, without timings."""
    if results:
        keys = [f"test_{name}" for name in [*problem_for(config).metrics, "worst_group_accuracy", "loss"]]
        return {key: results[key] for key in keys if results.get(key) is not None and not math.isnan(results[key])}
    logged = {key: value for entry in log for key, value in entry.items()}
    return {key: value for key, value in logged.items() if re.fullmatch("test_.*(?<!second)(?<!time)", key)}


def _pipeline_tag(model: PreTrainedModel) -> str | None:
    return next((tag for suffix, tag in _PIPELINE_TAGS.items() if type(model).__name__.endswith(suffix)), None)


def _fill_metadata(card: ModelCard, model: PreTrainedModel, scores: Mapping[str, float], name: str) -> None:
    data = card.data
    data.base_model = data.base_model or None
    data.datasets = [dataset for dataset in data.datasets or [] if dataset] or None
    data.pipeline_tag = data.pipeline_tag or _pipeline_tag(model)
    data.tags = list(dict.fromkeys([*(data.tags or []), "iwfit"]))
    if scores and data.pipeline_tag and not data.eval_results:
        data.model_name = data.model_name or name
        data.eval_results = [
            EvalResult(data.pipeline_tag, "private", "Rows not trained on", key.removeprefix("test_"), float(value))
            for key, value in scores.items()
        ]


@contextmanager
def completed_card(trainer: Trainer, results: Results | None = None, stages: Sequence[str] = ()) -> Iterator[None]:
    """Wrap `Trainer.create_model_card`: give it a cleaned log, and then amend the README.md that it wrote.

    A job adds its `results`, and a sentence for each of the `stages` before fine-tuning.
    """
    model = model_of(trainer)
    log = _log_for_card(trainer)
    with replaced(trainer.state, log_history=log), replaced(model.config, name_or_path=_base_model(model.config)):
        yield

    path = Path(trainer.args.output_dir, "README.md")
    name = trainer.hub_model_id or path.absolute().parent.name
    scores = _test_scores(log, model.config, results)
    card = ModelCard.load(path)
    _fill_metadata(card, model, scores, name)

    # The title is the name of a folder, which may hold markup.
    text = re.sub(r"(?m)^# (.*)", lambda match: f"# {_escape(match[1])}", card.text, count=1)
    text = re.sub(r" on (an unknown|the None) dataset\.", ".", text, count=1)
    introduction = _introduction(model, card.data.base_model, stages)
    text = re.sub(
        r"(?m)^This model (?:was trained from scratch|is a fine-tuned version of \S+\))(?:\.$| on (.*))",
        lambda match: introduction + (f" Its data is {match[1]}" if match[1] else ""),
        text,
        count=1,
    )
    for pattern, replacement in _corrections(trainer, results):
        text = re.sub(pattern, replacement, text, count=1)
    sections = {
        "Model description": _description(trainer, model, stages, results),
        "Intended uses & limitations": _usage(model, name),
        "Training and evaluation data": _data_and_scores(trainer, model.config, results),
    }
    for title, content in sections.items():
        if content:
            text = text.replace(f"## {title}\n\nMore information needed", f"## {title}\n\n{content}")
    lines = [text.rstrip(), "", *_weighting_section(trainer.weighting, trainer.finetuning)]
    if scores:
        lines += ["\n## Test results\n", *(f"- {key}: {_score(results or scores, key)}" for key in scores)]
    card.text = "\n".join([*lines, ""])
    write_text(path, str(card))


def set_model_name(folder: Path, name: str) -> None:
    """Have the card's lines load that repository."""
    path = folder / "README.md"
    if path.exists():
        write_text(path, _MODEL_LINE.sub(lambda _: _model_line(name), path.read_text(encoding="utf-8")))
