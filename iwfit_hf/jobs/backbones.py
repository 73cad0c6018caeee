"""Opens a saved or Hub model as a classifier, and matches its classes with the data's by name."""

import copy
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer, logging

from ..data.labels import in_order, label_key
from ..files import require_intact
from ..messages import listing, say, suggestion, warn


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


def classes(model: Any) -> list[str]:
    return [name for _, name in sorted(model.config.id2label.items())]


def require_classes(checkpoint: str, wanted: Sequence[str]) -> None:
    """Its weights would load under any names."""
    if (path := Path(checkpoint, "config.json")).exists():
        names = json.loads(path.read_bytes()).get("id2label", {})
        if (saved := [names[row] for row in sorted(names, key=int)]) and saved != list(wanted):
            raise ValueError(
                f"{path} has the labels {listing(saved)}, and the data now gives {listing(wanted)}. Resume with the "
                "data that it was trained on, or start anew in another --output_dir."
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
    return open_model(AutoModelForSequenceClassification, name, trust_remote_code, pad_token_id=tokenizer.pad_token_id)


def checked_renames(label_map: dict[str, str], earlier: list[str], target: list[str]) -> dict[str, str]:
    """`--label_map` by the key of the earlier label. A pair written from the target's side is turned round."""
    old, new = ({label_key(name): name for name in names} for names in (earlier, target))
    renames = {}
    for left, right in label_map.items():
        if label_key(left) in new.keys() - old.keys() and label_key(right) in old:
            left, right = right, left
        for name, known, owner in [(left, old, "the source or the model"), (right, new, "the target")]:
            if label_key(name) not in known:
                raise ValueError(
                    f'--label_map names "{name}", which is no label of {owner} ({listing(known.values())}).'
                    + suggestion(name, known.values())
                )
        renames[label_key(left)] = new[label_key(right)]
    return renames


def _output_layers(model: nn.Module, width: int) -> list[nn.Linear]:
    layers = [
        module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear)
        and name.split(".")[-1] in ("out_proj", "classifier", "score", "logits_proj")
        and not name.startswith(f"{model.base_model_prefix}.")
        and module.out_features == width
    ]
    if not layers:
        raise ValueError(
            f"The output layer of {type(model).__name__} was not found, so its classes cannot be changed."
        )
    return layers


def match_classes(model: Any, known: Sequence[str], wanted: list[str], stage: str) -> list[int]:
    """Give the model the `wanted` classes, and return the id of each.

    `known` names what the model's outputs were trained for, or is empty. Classes that match by name keep their
    weights, as do the model's others; if none matches, the output layer starts afresh.
    """
    rows = defaultdict(list)
    for row, name in enumerate(known):
        rows[label_key(name)].append(row)
    own = {label_key(name) for name in wanted}
    if not own & set(rows):
        if known:
            say(f"{stage}: no label matches the model's ({listing(known)}). --label_map OLD=NEW would pair them.")
        rows.clear()
    names = [*wanted, *(known[rows[key][0]] for key in rows if key not in own)]
    if len(names) == len(rows):
        names.sort(key=lambda name: rows[label_key(name)])  # nothing is new, so the ids stay
    elif len(names) > len(wanted):
        names = in_order(names)

    for layer in _output_layers(model, model.config.num_labels):
        fresh = nn.Linear(layer.in_features, len(names), bias=layer.bias is not None).to(layer.weight)
        with torch.no_grad():
            for new, old in zip(fresh.parameters(), layer.parameters()):
                new.normal_(std=0.02) if new.ndim > 1 else new.zero_()
                for row, name in enumerate(names):
                    if label_key(name) in rows:
                        new[row] = old[rows[label_key(name)]].mean(0)
        layer.weight, layer.bias, layer.out_features = fresh.weight, fresh.bias, len(names)
    model.config.id2label = dict(enumerate(names))
    model.config.label2id = {name: row for row, name in enumerate(names)}
    model.config.problem_type = "single_label_classification"
    model.num_labels = len(names)

    def origin(name: str) -> str:
        if label_key(name) not in rows:
            return "new"
        return f"keeps output {listing(rows[label_key(name)])}" + ("" if label_key(name) in own else ", no rows here")

    say(
        f"{stage} labels: {listing((f'{row} = {name!r} ({origin(name)})' for row, name in enumerate(names)), most=50)}"
    )
    return [model.config.label2id[name] for name in wanted]
