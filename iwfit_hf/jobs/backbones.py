"""Opens a saved or Hub model as a classifier."""

import copy
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer, logging

from ..files import require_intact
from ..messages import listing, warn
from .heads import Scale, rescale


@dataclass(frozen=True)
class Backbone:
    model: Any
    tokenizer: Any
    labels: Sequence[str] = ()  # what the model's outputs have been trained for
    plain_adam: bool = False  # L2 in the gradient, rather than AdamW's decay


@contextmanager
def _opening(name: str | Path) -> Iterator[None]:
    """The loaders' errors name no file, and their report on a new head is for --log_level info."""
    level = logging.get_verbosity()
    logging.set_verbosity(logging.ERROR if level == logging.WARNING else level)
    try:
        yield
    except Exception:
        require_intact(sorted(Path(name).glob("*")), "Copy the model again.")
        raise
    finally:
        logging.set_verbosity(level)


def open_config(name: str, trust_remote_code: bool) -> Any:
    try:
        with _opening(name):
            return AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
    except OSError as error:
        raise ValueError(
            f"{name} is no model folder, and did not load from the Hub. Check the name. {error}"
        ) from error


def is_classifier(config: Any) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in config.architectures or [])


def classifier_config(name: str, trust_remote_code: bool) -> Any:
    if not is_classifier(config := open_config(name, trust_remote_code)):
        raise ValueError(f"{name} is not a trained text classifier. Make one with iwfit train.")
    return config


def output_names(config: Any) -> list[str]:
    return [name for _, name in sorted(config.id2label.items())]


def classes(model: Any) -> list[str]:
    return output_names(model.config)


def require_classes(checkpoint: str, wanted: Sequence[str]) -> None:
    """Its weights would load under any names."""
    if (path := Path(checkpoint, "config.json")).exists():
        names = json.loads(path.read_bytes()).get("id2label", {})
        if (saved := [names[row] for row in sorted(names, key=int)]) and saved != list(wanted):
            raise ValueError(
                f"{path} has the labels {listing(saved)}, and the data now gives {listing(wanted)}. Resume with the "
                "data and the --problem_type that it was trained on, or start anew in another --output_dir."
            )


def _positions(config: Any, pad_token_id: int | None, trust_remote_code: bool) -> int:
    """How many tokens the model can read."""
    limit = getattr(config, "max_position_embeddings", None)
    if not limit or limit < 0:  # XLNet has no limit, and says -1
        return 10**9
    config = copy.deepcopy(config)
    config.pad_token_id = pad_token_id
    with torch.device("meta"):
        model = AutoModelForSequenceClassification.from_config(config, trust_remote_code=trust_remote_code)
    for name, module in model.named_modules():
        if name.endswith(".position_embeddings") and getattr(module, "padding_idx", None) is not None:
            return limit - module.padding_idx - 1  # as in RoBERTa, positions start after the one for padding
    return limit


def saved_tokenizer(name: str | Path, trust_remote_code: bool = False) -> Any:
    with _opening(name):
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
    if len(tokenizer) <= len(tokenizer.all_special_tokens):  # which is what a folder without its files gives
        raise ValueError(f"{name} has no vocabulary. Copy tokenizer.json and tokenizer_config.json there.")
    return tokenizer


def open_tokenizer(name: str, config: Any, max_length: int | None, trust_remote_code: bool) -> Any:
    """Without `max_length`, keep the tokenizer's own limit, which is the training length of a folder saved here."""
    tokenizer = saved_tokenizer(name, trust_remote_code)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    positions = _positions(config, tokenizer.pad_token_id, trust_remote_code)
    if max_length and max_length > positions:
        raise ValueError(f"--max_seq_length {max_length} is more than {name} can read. Use at most {positions}.")
    tokenizer.model_max_length = max_length or min(tokenizer.model_max_length, positions)
    return tokenizer


def open_model(kind: Any, name: str | Path, trust_remote_code: bool, **overrides: Any) -> Any:
    with _opening(name):
        model, found = kind.from_pretrained(
            name, dtype=torch.float32, trust_remote_code=trust_remote_code, output_loading_info=True, **overrides
        )
    base = f"{model.base_model_prefix}."
    if new := sorted(key for key in found["missing_keys"] if key.startswith(base) and "pooler" not in key):
        warn(f"{name} lacks {listing(new, most=3)}, which start from random values.")
    if not Path(name).is_dir():
        model.config.iwfit_base_model = name  # for the card
    return model


def open_classifier(name: str | Path, tokenizer: Any, trust_remote_code: bool) -> Any:
    model = open_model(
        AutoModelForSequenceClassification, name, trust_remote_code, pad_token_id=tokenizer.pad_token_id
    )
    rescale(model, Scale())  # a checkpoint, or an early stage, may have standard units
    return model
