"""Trains a language model on ordered lanes of text, carrying an LSTM's state from one window to the next."""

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
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
    default_data_collator,
)

from ..finetuning.groups import find_layer_groups
from ..finetuning.schedules import slanted_triangle, split_by_layer
from ..models import AWDLSTMForCausalLM
from .watching import watch

WINDOW = 70


def is_masked(config: Any) -> bool:
    """Whether the model reads in both directions, as BERT does, and so learns by filling in masked tokens."""
    decodes = getattr(config, "is_decoder", False) or getattr(config, "is_encoder_decoder", False)
    return type(config) in MODEL_FOR_MASKED_LM_MAPPING and not decodes


def token_stream(tokenizer: Any, texts: Sequence[str]) -> np.ndarray:
    """All the texts end to end, uncut, each closed by the end-of-text token."""
    parts, end = [], tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id
    for start in range(0, len(texts), 1000):
        for ids in tokenizer(list(texts[start : start + 1000]), verbose=False)["input_ids"]:
            parts.append(np.array(ids if ids[-1:] == [end] else [*ids, end], np.int32))
    return np.concatenate(parts)


class Lanes(Dataset):
    """The stream cut into equal lanes. Read in order, each batch goes on where the one before it stopped."""

    def __init__(self, stream: np.ndarray, lanes: int, recurrent: bool) -> None:
        length = (len(stream) - 1) // lanes
        if length < 2:
            raise ValueError(
                f"{len(stream)} tokens are too few for {lanes} lanes. Add text, or lower --lm_batch_size."
            )
        self.windows = math.ceil(length / WINDOW)
        self.width = length // self.windows  # equal windows, so that the mean of their losses is the mean over tokens
        self.stream, self.lanes, self.recurrent = torch.from_numpy(stream.astype(np.int64)), lanes, recurrent

    def __len__(self) -> int:
        return self.windows * self.lanes

    def __getitem__(self, index: int) -> dict[str, Any]:
        window, lane = divmod(index, self.lanes)
        start = (lane * self.windows + window) * self.width
        ids = self.stream[start : start + self.width + 1]
        if self.recurrent:
            return {"input_ids": ids[:-1], "shift_labels": ids[1:], "window": window}
        return {"input_ids": ids, "labels": ids}

    def targets(self) -> np.ndarray:
        return self.stream[1 : len(self) * self.width + 1].numpy()


@contextmanager
def carried_state(model: nn.Module) -> Iterator[None]:
    """Pass each window the state of the one before. Trainer has no place for that, so hooks do it."""
    state = None

    def before(_: nn.Module, args: tuple, kwargs: dict) -> tuple:
        return args, kwargs | {"lstm_state": state if kwargs["window"][0] > 0 else None}

    def after(_: nn.Module, __: tuple, output: Any) -> None:
        nonlocal state
        state = output.lstm_state

    with model.register_forward_pre_hook(before, with_kwargs=True), model.register_forward_hook(after):
        yield


def _unigram(stream: np.ndarray, vocab_size: int) -> np.ndarray:
    """Log probabilities, with add-one smoothing."""
    counts = np.bincount(stream, minlength=vocab_size) + 1
    return np.log(counts / counts.sum())


def start_from_unigram(model: AWDLSTMForCausalLM, stream: np.ndarray) -> None:
    """A short run would otherwise spend its first steps on learning how common each word is."""
    with torch.no_grad():
        model.lm_head.bias.copy_(torch.from_numpy(_unigram(stream, model.config.vocab_size)))


def train_language_model(
    model: Any, tokenizer: Any, train: np.ndarray, held_out: np.ndarray, args: TrainingArguments, decay: float | None
) -> tuple[Trainer, dict[str, float]]:
    """Train unweighted under the slanted triangle, and measure the perplexity of `held_out`."""
    recurrent = isinstance(model, AWDLSTMForCausalLM)
    if getattr(model.config, "direction", None) == "backward":
        train, held_out = train[::-1], held_out[::-1]
    # DataParallel's replicas would share one carried state, and Trainer has no public switch for it.
    args._n_gpu = min(args.n_gpu, 1)  # noqa: SLF001
    args.per_device_eval_batch_size = min(
        args.per_device_train_batch_size, max(len(held_out) // (WINDOW * args.world_size), 1)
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
    lanes = Lanes(train, args.per_device_train_batch_size * args.world_size, recurrent)
    validation = Lanes(held_out, args.per_device_eval_batch_size * args.world_size, recurrent)
    betas = (args.adam_beta1, args.adam_beta2)
    model.to(args.device)
    optimizer = torch.optim.AdamW(
        model.parameters(), args.learning_rate, betas, weight_decay=args.weight_decay, fused=True
    )
    if decay:
        split_by_layer(optimizer, find_layer_groups(model), decay)
    schedule = LambdaLR(optimizer, partial(slanted_triangle, total=math.ceil(args.num_train_epochs * lanes.windows)))
    collator = DataCollatorForLanguageModeling(tokenizer) if is_masked(model.config) else default_data_collator
    trainer = Trainer(model, args, collator, lanes, validation, tokenizer, optimizers=(optimizer, schedule))
    trainer.model_accepts_loss_kwargs = False  # GPT-2's first position would count among the targets
    watch(trainer)
    with carried_state(model) if recurrent else nullcontext():
        metrics = trainer.train().metrics
        metrics["perplexity"] = math.exp(trainer.evaluate()["eval_loss"])
    metrics["unigram_perplexity"] = math.exp(-_unigram(train, len(tokenizer))[validation.targets()].mean())
    return trainer, metrics | {"train_tokens": len(train), "vocab_size": len(tokenizer)}


def grow_embedding(model: AWDLSTMForCausalLM, size: int) -> None:
    """Known words keep their rows, and new ones start from the mean row."""
    known = model.config.vocab_size
    model.resize_token_embeddings(size, mean_resizing=False)
    with torch.no_grad():
        for values in (model.model.embedding.weight, model.lm_head.bias):
            values[known:] = values[:known].mean(0)
