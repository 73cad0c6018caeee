"""Trains a language model by truncated backpropagation through time.

The text is one stream of tokens, cut into a lane for each row of a batch. Each batch has the next window of each lane,
so that an LSTM can carry its state from one batch to the next.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import Dataset
from transformers import (
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    DataCollatorForLanguageModeling,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    Trainer,
    TrainingArguments,
    default_data_collator,
)

from ..finetuning.layer_groups import find_layer_groups
from ..finetuning.schedules import slanted_triangular_factor, split_by_layer
from ..jobs.backbones import load_model
from ..jobs.callbacks import set_callbacks
from ..models import AWDLSTMForCausalLM
from ..utils.messages import InputError
from ..utils.workarounds import add_extra_callbacks

WINDOW = 70  # tokens


def is_masked(config: PreTrainedConfig) -> bool:
    """Whether the model reads in both directions, as BERT does, and so learns by filling in masked tokens."""
    decodes = getattr(config, "is_decoder", False) or getattr(config, "is_encoder_decoder", False)
    return type(config) in MODEL_FOR_MASKED_LM_MAPPING and not decodes


def load_language_model(name: str, config: PreTrainedConfig, trust_remote_code: bool) -> PreTrainedModel:
    return load_model(AutoModelForMaskedLM if is_masked(config) else AutoModelForCausalLM, name, trust_remote_code)


def token_stream(tokenizer: PreTrainedTokenizerBase, texts: Sequence[str]) -> np.ndarray:
    """Concatenate the tokens of all the texts, with an end-of-text token after each."""
    end = tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id
    parts = []
    for start in range(0, len(texts), 1000):
        for ids in tokenizer(list(texts[start : start + 1000]), verbose=False)["input_ids"]:
            parts.append(np.array(ids if ids[-1:] == [end] else [*ids, end], np.int32))
    return np.concatenate(parts)


class StreamWindows(Dataset):
    """The windows of a stream's lanes. Read in order, each batch goes on where the one before it stopped."""

    def __init__(self, stream: np.ndarray, lanes: int, recurrent: bool) -> None:
        length = (len(stream) - 1) // lanes
        if length < 2:
            raise InputError(f"{len(stream)} tokens cannot fill {lanes} rows. Add text, or lower --lm_batch_size.")
        self.windows = math.ceil(length / WINDOW)
        self.width = length // self.windows  # equal windows, so that the mean of their losses is the mean over tokens
        self.stream = torch.from_numpy(stream.astype(np.int64))
        self.lanes = lanes
        self.recurrent = recurrent

    def __len__(self) -> int:
        return self.windows * self.lanes

    def __getitem__(self, index: int) -> dict[str, Any]:
        window, lane = divmod(index, self.lanes)
        start = (lane * self.windows + window) * self.width
        ids = self.stream[start : start + self.width + 1]
        if self.recurrent:
            return {"input_ids": ids[:-1], "shift_labels": ids[1:], "window": window}
        return {"input_ids": ids, "labels": ids}


@contextmanager
def carried_state(model: nn.Module) -> Iterator[None]:
    """Pass each window the state of the one before. Trainer has no place for that, so hooks do it."""
    state = None

    def pass_state(_: nn.Module, args: tuple, kwargs: dict) -> tuple:
        return args, kwargs | {"lstm_state": state if kwargs["window"][0] > 0 else None}

    def keep_state(_: nn.Module, __: tuple, output: Any) -> None:
        nonlocal state
        state = output.lstm_state

    with model.register_forward_pre_hook(pass_state, with_kwargs=True), model.register_forward_hook(keep_state):
        yield


def _unigram(stream: np.ndarray, vocab_size: int) -> np.ndarray:
    """Return each token's log probability by its frequency, with add-one smoothing."""
    counts = np.bincount(stream, minlength=vocab_size) + 1
    return np.log(counts / counts.sum())


def start_from_unigram(model: AWDLSTMForCausalLM, stream: np.ndarray) -> None:
    """Set the output bias to the words' frequencies, which a short run would spend its first steps on learning."""
    with torch.no_grad():
        model.lm_head.bias.copy_(torch.from_numpy(_unigram(stream, model.config.vocab_size)))


def train_language_model(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    train: np.ndarray,
    validation: np.ndarray,
    args: TrainingArguments,
    layerwise_lr_decay: float | None,
) -> tuple[Trainer, dict[str, float]]:
    """Train on a stream of tokens with the slanted triangular schedule, and measure the validation perplexity."""
    recurrent = isinstance(model, AWDLSTMForCausalLM)
    if getattr(model.config, "direction", None) == "backward":
        train = train[::-1]
        validation = validation[::-1]
    # DataParallel's replicas would share one carried state, and Trainer has no public switch for it.
    args._n_gpu = min(args.n_gpu, 1)  # noqa: SLF001
    args.per_device_eval_batch_size = min(
        args.per_device_train_batch_size, max(len(validation) // (WINDOW * args.world_size), 1)
    )
    vars(args).update(
        train_sampling_strategy="sequential",
        gradient_accumulation_steps=1,
        remove_unused_columns=False,
        label_names=["shift_labels" if recurrent else "labels"],
        prediction_loss_only=True,
        label_smoothing_factor=0.0,
        eval_strategy="no",
        save_strategy="no",
        load_best_model_at_end=False,
        fp16_full_eval=False,  # under which Trainer's evaluation would leave the model in half precision
        bf16_full_eval=False,
    )
    train_set = StreamWindows(train, args.per_device_train_batch_size * args.world_size, recurrent)
    eval_set = StreamWindows(validation, args.per_device_eval_batch_size * args.world_size, recurrent)
    betas = (args.adam_beta1, args.adam_beta2)
    model.to(args.device)
    optimizer = torch.optim.AdamW(
        model.parameters(), args.learning_rate, betas, weight_decay=args.weight_decay, fused=True
    )
    if layerwise_lr_decay:
        split_by_layer(optimizer, find_layer_groups(model), layerwise_lr_decay)
    steps = math.ceil(args.num_train_epochs * train_set.windows)
    schedule = LambdaLR(optimizer, partial(slanted_triangular_factor, total=steps))
    collator = DataCollatorForLanguageModeling(tokenizer) if is_masked(model.config) else default_data_collator
    set_callbacks(args)
    trainer = Trainer(model, args, collator, train_set, eval_set, tokenizer, optimizers=(optimizer, schedule))
    trainer.model_accepts_loss_kwargs = False  # GPT-2's first position would count among the targets
    add_extra_callbacks(trainer)
    with carried_state(model) if recurrent else nullcontext():
        metrics = trainer.train().metrics
        metrics["perplexity"] = math.exp(trainer.evaluate()["eval_loss"])
    scored_tokens = validation[1 : len(eval_set) * eval_set.width + 1]
    metrics["unigram_perplexity"] = math.exp(-_unigram(train, len(tokenizer))[scored_tokens].mean())
    return trainer, metrics | {"train_tokens": len(train), "vocab_size": len(tokenizer)}


def grow_embedding(model: AWDLSTMForCausalLM, size: int) -> None:
    """Resize the vocabulary. Known words keep their embeddings, and new ones start from the mean."""
    known = model.config.vocab_size
    model.resize_token_embeddings(size, mean_resizing=False)
    with torch.no_grad():
        for values in (model.model.embedding.weight, model.lm_head.bias):
            values[known:] = values[:known].mean(0)
