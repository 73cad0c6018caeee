"""The defaults of `iwfit train`: the model, how it is read, and how it is trained. docs/finetuning.md says why."""

import math
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from accelerate import PartialState
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from ..finetuning.config import MIN_CLASSES_TO_FIT_HEAD
from ..finetuning.mean_pooling import POOLERS, add_mean_layer, can_read_mean, reads_mean
from ..finetuning.upper_layers import is_faster_in_bf16
from ..utils.messages import InputError, listing, say
from ..utils.workarounds import is_sharded
from . import backbones
from .backbones import Backbone
from .encoding import Labelled
from .flags import Flags, TransferSettings
from .settings import AUTO, Settings

WORD_MODEL_DEFAULTS = {  # those of the paper, for the LSTM and the CNN
    "learning_rate": 1e-3,
    "weight_decay": 1e-4,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0.0,
    "num_train_epochs": 5.0,
    "source_epochs": 2.0,
}
TRANSFORMER_DEFAULTS = {"learning_rate": 5e-5, "weight_decay": 0.01, "num_train_epochs": 3.0, "source_epochs": 1.0}
# These replace the epochs above wherever the job can keep its best epoch.
WORD_MODEL_STOPPING = {"num_train_epochs": 50.0, "early_stopping_patience": 5}
TRANSFORMER_STOPPING = {"num_train_epochs": 8.0, "early_stopping_patience": 2}

# The default encoders, and their recipe
ENGLISH = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
MAX_UNKNOWN_SHARE = 0.3  # docs/results.md has the shares of English data sets, which are well below it
MAX_UNREADABLE_SHARE = 0.05
LEARNING_RATE = 4e-4
MIN_HEAD_SCALE = 0.25
EPOCHS = 4
MIN_STEPS = 50  # a small file gets more epochs
MIN_ROWS_FOR_FULL_BATCHES = 1000  # a smaller file gets batches of 16, and so more steps for the same work


def _may_stop_early(flags: Flags) -> bool:
    """Whether the user's flags leave the length of training open, and let the job keep its best epoch."""
    if "num_train_epochs" in flags or "max_steps" in flags or flags.get("load_best_model_at_end") is False:
        return False
    return "no" not in (flags.get("eval_strategy"), flags.get("save_strategy"))


def _gains_from_averaging(flags: Flags, word_model: bool) -> bool:
    """Whether a run that stops early should average its parameters, in place of the low rates at a schedule's end."""
    if is_sharded(flags) or flags.get("optim", "").startswith("schedule_free"):
        return False
    if word_model:  # At their constant rate, a few heavy rows swing them from one class to another.
        return "group_column" in flags or "weights_from" in flags
    return True


def transfer_settings(given: Flags, stored: Flags, job_class: type[TransferSettings] = TransferSettings) -> Settings:
    """Complete the user's flags with the defaults that suit their model, or with a resumed job's `stored` ones."""
    needs_encoder = "target" in given and not given.keys() & {"source", "pooling", "word_vectors"}
    name = {**stored, **given}.get("model_name_or_path", AUTO if needs_encoder else "lstm")
    word_model = name != AUTO and backbones.is_word_model_name(name, given.get("trust_remote_code", False))
    defaults = {"model_name_or_path": name, "fit_head_first": AUTO}
    defaults |= WORD_MODEL_DEFAULTS if word_model else TRANSFORMER_DEFAULTS
    if name == "lstm":
        defaults["source_epochs"] = 4.0  # it learns more slowly than the CNN
    if _may_stop_early(given):
        defaults |= WORD_MODEL_STOPPING if word_model else TRANSFORMER_STOPPING
        defaults["average_parameters"] = _gains_from_averaging(given, word_model)
    return Settings.from_flags(job_class, given, defaults, stored)


def vocabulary_fit(tokenizer: PreTrainedTokenizerBase, texts: Sequence[str]) -> tuple[float, float]:
    """Return the share of a text's words that the vocabulary lacks, and of its letters that become the unknown token.

    Both are means over the texts, since a script without spaces has one long word for each. Numbers and symbols do not
    count.
    """
    normalize = tokenizer.backend_tokenizer.normalizer.normalize_str
    vocabulary = tokenizer.get_vocab()
    shares = []
    for text in texts:
        words = re.findall(r"[^\W\d_]+", normalize(text[:1000]))
        if words:
            unknown = [word for word in words if word not in vocabulary]
            unreadable = [word for word in unknown if tokenizer.unk_token in tokenizer.tokenize(word)]
            shares.append((len(unknown) / len(words), len("".join(unreadable)) / len("".join(words))))
    unknown_share, unreadable_share = np.mean(shares or [(0, 0)], axis=0)
    return unknown_share, unreadable_share


def choose_encoder(texts: Sequence[str]) -> str:
    """Return the English encoder, or the multilingual one where the English vocabulary fits the texts badly."""
    with downloading(ENGLISH):
        unknown, unreadable = vocabulary_fit(backbones.load_saved_tokenizer(ENGLISH), texts)
    if unknown > MAX_UNKNOWN_SHARE or unreadable > MAX_UNREADABLE_SHARE:
        say(f"Model: {MULTILINGUAL}, for many languages, since an English vocabulary lacks {unknown:.0%} of the words")
        return MULTILINGUAL
    say(f"Model: {ENGLISH}, a small English encoder, since its vocabulary has {1 - unknown:.0%} of the words")
    return ENGLISH


@contextmanager
def downloading(name: str) -> Iterator[None]:
    """Explain a failure to load a default model, whose name the user has never typed."""
    try:
        yield
    except backbones.NotDownloaded as error:
        raise InputError(
            f"The default model, {name}, could not be downloaded. Check the connection to the Hub, or pass "
            f"--model_name_or_path cnn, which needs no download and is less accurate. The cause: {error.__cause__}"
        ) from error


def is_default_encoder(name: str, config: PreTrainedConfig) -> bool:
    """Whether the model is a default encoder, or was trained from one."""
    return bool({name, getattr(config, "iwfit_base_model", None)} & {ENGLISH, MULTILINGUAL})


def with_pooling(start: Backbone, name: str, pooling: str) -> Backbone:
    """Make the model read its encoder as `--encoder_pooling` says. By default that is as it was trained to be read."""
    config = start.model.config
    if reads_mean(config):
        if pooling == "first":
            raise InputError(f"{name} was trained to read the mean of its tokens. Leave out --encoder_pooling.")
        return start
    if pooling == AUTO and can_read_mean(config) and not backbones.is_classifier(config):
        pooling = "mean" if name in (ENGLISH, MULTILINGUAL) or backbones.was_trained_by_mean(name) else "first"
    if pooling != "mean":
        return start
    if not can_read_mean(config):
        raise InputError(f"--encoder_pooling mean is for encoders of the types {listing(POOLERS)}. Leave it out.")
    add_mean_layer(start.model)
    return replace(start, labels=[])  # an output layer that it had was trained on other features


def uses_recipe(settings: Settings) -> bool:
    """Whether the job gets `recipe`: it names no model, or goes on from an earlier job's that such an encoder made."""
    job = settings.job
    name = job.model_name_or_path
    if job.encoder_pooling == "first" or name in backbones.WORD_MODELS:
        return False
    if name in (AUTO, ENGLISH, MULTILINGUAL):
        return "model_name_or_path" not in settings.given
    config = backbones.load_config(name, job.trust_remote_code)
    return reads_mean(config) and is_default_encoder(name, config)


def recipe(settings: Settings, config: PreTrainedConfig, target: Labelled) -> dict[str, Any]:
    """Return the flags that train the upper half of the layers, from a fitted head, on a short schedule."""
    num_rows = len(target.splits["train"])
    batch_size = 32 if num_rows >= MIN_ROWS_FOR_FULL_BATCHES else 16
    training = settings.with_defaults(per_device_train_batch_size=batch_size).training
    rows_per_step = training["per_device_train_batch_size"] * training["gradient_accumulation_steps"]
    steps_per_epoch = math.ceil(num_rows / rows_per_step / PartialState().num_processes)
    flags = {
        "fit_head_first": True,
        "freeze": (config.num_hidden_layers - 1) // 2,  # the mean's layer does not count
        "bf16_steps": _gains_from_bf16(settings),
        "learning_rate": LEARNING_RATE,
        "per_device_train_batch_size": batch_size,
        "num_train_epochs": float(max(EPOCHS, math.ceil(MIN_STEPS / steps_per_epoch))),
        "early_stopping_patience": 0,
        "average_parameters": False,
    }
    if target.problem.task.has_margins and settings.finetuning.freeze != "encoder":
        flags["head_scale"] = min(max(len(target.labels) / MIN_CLASSES_TO_FIT_HEAD, MIN_HEAD_SCALE), 1.0)
    if not settings.finetuning.slanted_triangular and "lr_scheduler_type" not in settings.given:
        flags["warmup_steps"] = 0.1
    return flags


def _gains_from_bf16(settings: Settings) -> bool:
    """Whether the user has left the precision open, and `bf16_steps` would apply and be faster."""
    if settings.given & {"bf16", "fp16"} or os.environ.get("ACCELERATE_MIXED_PRECISION", "no") != "no":
        return False
    state = PartialState()
    uses_data_parallel = state.device.type == "cuda" and state.num_processes == 1 and torch.cuda.device_count() > 1
    if uses_data_parallel or is_sharded(settings.training) or settings.training["torch_compile"]:
        return False
    return is_faster_in_bf16(state.device)
