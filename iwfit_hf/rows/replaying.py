"""Says where a resume will not get the rows, or the random numbers, that the unbroken run would have had."""

import pickle
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.data_loader import SeedableRandomSampler
from torch.utils.data import IterableDataset, SequentialSampler
from transformers import TrainingArguments
from transformers.trainer_pt_utils import BatchRebalanceSampler, LengthGroupedSampler

from ..tensors import same_random_state
from .sharing import SharedOrder


def _sampler(loader: Any) -> Any:
    """The innermost one."""
    sampler = getattr(loader, "base_dataloader", loader)
    while (inner := getattr(sampler, "batch_sampler", None)) is not None:
        sampler = inner
    sampler = getattr(sampler, "sampler", sampler)
    return sampler.sampler if isinstance(sampler, SharedOrder) else sampler


def _draws_random_numbers(loader: Any) -> bool:
    def state() -> bytes:
        return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()))

    before = state()
    with same_random_state(torch.device("cpu")):
        loader.collate_fn([loader.dataset[0]])
        return state() != before


def differences(args: TrainingArguments, loader: Any, checkpoint: str, within_epoch: bool) -> Iterator[str]:
    """Each is a cause and its remedy."""
    at_epochs = "Checkpoints at the end of an epoch avoid that."
    if not any(Path(checkpoint).glob("rng_state*.pth")):
        yield "the checkpoint has no random state. Save without save_only_model."
    if args.dataloader_persistent_workers:
        yield "persistent workers start anew, which moves the random numbers. Turn dataloader_persistent_workers off."
    if within_epoch and args.ignore_data_skip:
        yield "ignore_data_skip starts the epoch's rows again. Turn it off."
    if args.dataloader_num_workers > 1 and not args.dataloader_in_order:
        yield "batches arrive in any order. Turn dataloader_in_order on."
    if isinstance(loader.dataset, IterableDataset):
        return
    sampler = _sampler(loader)
    if isinstance(sampler, LengthGroupedSampler) and sampler.generator is None:
        if within_epoch:
            yield f"Trainer draws a new length grouping, so this epoch repeats some rows and skips others. {at_epochs}"
    elif not isinstance(sampler, SeedableRandomSampler | SequentialSampler | BatchRebalanceSampler | list | range):
        yield (
            f"the order of a {type(sampler).__name__} is not saved. Keep use_seedable_sampler on; a sampler of your "
            "own is exact only if its order follows from set_epoch alone."
        )
    if within_epoch and _draws_random_numbers(loader):
        yield f"the data set or the collator draws random numbers, which come out otherwise in this epoch. {at_epochs}"
