"""Adapts Trainer's samplers, so that their order can be replayed and the fillers of a last batch are marked."""

import pickle
import random
from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.data_loader import (
    BatchSamplerShard,
    DataLoaderDispatcher,
    DataLoaderShard,
    IterableDatasetShard,
    SeedableRandomSampler,
)
from accelerate.utils import broadcast
from torch.utils.data import DataLoader, IterableDataset, RandomSampler, SequentialSampler
from transformers import TrainingArguments
from transformers.trainer_pt_utils import BatchRebalanceSampler, LengthGroupedSampler

from ..utils.tensors import preserved_random_state
from ..utils.workarounds import MarkingRebalanceSampler
from .tagging import RowTags


class SynchronizedSampler:
    """Gives a sampler the same order in every process, and appends marked fillers so that Accelerate adds none."""

    def __init__(self, sampler: Any, pad_to_multiple_of: int, device: torch.device) -> None:
        self.sampler = sampler
        self.pad_to_multiple_of = pad_to_multiple_of
        self.device = device

    def __getattr__(self, name: str) -> Callable[[int], None]:
        # Accelerate looks for `set_epoch`, which must exist only if the wrapped sampler has it.
        if name == "set_epoch":
            return self.sampler.set_epoch
        raise AttributeError(name)

    def __len__(self) -> int:
        return len(self.sampler) + self._num_fillers(len(self.sampler))

    def _num_fillers(self, num_rows: int) -> int:
        return -num_rows % self.pad_to_multiple_of

    def __iter__(self) -> Iterator[int]:
        order = [int(index) for index in self.sampler]
        if not isinstance(self.sampler, SEEDED_SAMPLERS):
            # It may draw on the global random numbers, in which the processes drift apart.
            order = broadcast(torch.tensor(order, device=self.device)).tolist()
        yield from order
        for index in islice(cycle(order), self._num_fillers(len(order))):
            yield ~index


class SeededLengthGroupedSampler(LengthGroupedSampler):
    """A `LengthGroupedSampler` whose order follows from the seed and the epoch, so that a resume can replay it."""

    def __init__(self, sampler: LengthGroupedSampler, seed: int) -> None:
        super().__init__(sampler.batch_size, lengths=sampler.lengths, generator=torch.Generator())
        self.seed = seed
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[int]:
        self.generator.manual_seed(self.seed + self.epoch)
        return super().__iter__()


# These give the same order in every process and after a resume.
SEEDED_SAMPLERS = (SeedableRandomSampler, SeededLengthGroupedSampler, SequentialSampler, MarkingRebalanceSampler)


def adapt_sampler(sampler: Iterable | None, args: TrainingArguments) -> Iterable | None:
    """Return this package's version of one of Trainer's samplers, or the sampler itself if it needs none."""
    if type(sampler) is BatchRebalanceSampler:
        return MarkingRebalanceSampler(sampler)
    if type(sampler) is LengthGroupedSampler and sampler.generator is None:  # type: ignore[union-attr]
        return SeededLengthGroupedSampler(sampler, args.seed if args.data_seed is None else args.data_seed)
    return sampler


def innermost_sampler(loader: DataLoader) -> Iterable:
    """Return the loader's sampler of rows, without Accelerate's wrappers or ours."""
    sampler: Any = getattr(loader, "base_dataloader", loader)
    while getattr(sampler, "batch_sampler", None) is not None:
        sampler = sampler.batch_sampler
    sampler = getattr(sampler, "sampler", sampler)
    return sampler.sampler if isinstance(sampler, SynchronizedSampler) else sampler


def draws_each_row_once(loader: DataLoader) -> bool:
    """Whether it is certain that no row comes up twice in an epoch, apart from marked fillers."""
    sampler = innermost_sampler(loader)
    if isinstance(sampler, RandomSampler):
        return not sampler.replacement and sampler.num_samples <= len(sampler.data_source)
    return type(sampler) in SEEDED_SAMPLERS


def synchronize_sampler(loader: DataLoaderShard, device: torch.device) -> None:
    """Wrap the sampler of a loader that Accelerate has sharded in a `SynchronizedSampler`.

    Fillers are then known by their positions, in whatever order the batches arrive.
    """
    shard = getattr(loader, "batch_sampler", None)
    if isinstance(shard, BatchSamplerShard) and isinstance(getattr(shard.batch_sampler, "sampler", None), Sized):
        pad_to_multiple_of = loader.total_batch_size if shard.even_batches and not shard.drop_last else 1
        sampler = SynchronizedSampler(shard.batch_sampler.sampler, pad_to_multiple_of, device)
        loader.set_sampler(sampler)
        loader.dataset.total_dataset_length = len(sampler)


def mark_fillers(tags: RowTags, loader: DataLoader, accelerator: Accelerator) -> RowTags:
    """Mark the fillers in the batch just fetched, where Accelerate added them itself, as it does to a stream."""
    batch_size = len(tags.positions)
    state = accelerator.gradient_state
    global_indices = np.arange(batch_size) + accelerator.process_index * batch_size  # in all processes' joint batch
    adds_fillers = accelerator.even_batches or isinstance(loader, DataLoaderDispatcher)
    if isinstance(getattr(loader, "dataset", None), IterableDatasetShard):
        is_real = tags.positions % (batch_size * accelerator.num_processes) == global_indices
    elif accelerator.num_processes > 1 and adds_fillers and state.end_of_dataloader and state.remainder > 0:
        is_real = global_indices < state.remainder
    else:
        return tags
    return replace(tags, positions=np.where(is_real, tags.positions, ~tags.positions))


def max_rows_per_process(loader: DataLoader, accumulation_steps: int) -> int | None:
    """Return the most rows that one process can have in an optimizer step, or None if the loader does not say."""
    shard = getattr(loader, "batch_sampler", None)
    if not isinstance(shard, BatchSamplerShard):
        return None
    if isinstance(shard.batch_sampler, BatchRebalanceSampler):
        return shard.batch_sampler.effective_batch_size
    return None if shard.batch_size is None else shard.batch_size * accumulation_steps


def _draws_random_numbers(loader: DataLoader) -> bool:
    """Whether fetching and collating a row uses a global random number generator."""

    def random_state() -> bytes:
        return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()))

    before = random_state()
    with preserved_random_state(torch.device("cpu")):
        loader.collate_fn(loader.dataset.__getitems__([0]))  # type: ignore[attr-defined]
        return random_state() != before


def has_stale_random_state(checkpoint: str | None, args: TrainingArguments, step: int) -> bool:
    """Whether the random state in `checkpoint` must be saved again, after an evaluation at `step`.

    A checkpoint that is saved by steps precedes the epoch's evaluation. That evaluation draws a random number, which a
    resumed run would not draw.
    """
    is_of_this_step = checkpoint is not None and checkpoint.endswith(f"checkpoint-{step}")
    evaluates_after_saving = args.eval_strategy == "epoch" and args.save_strategy == "steps"
    return is_of_this_step and evaluates_after_saving and not args.save_only_model


def inexact_resume_causes(
    args: TrainingArguments, loader: DataLoader, checkpoint: str, within_epoch: bool
) -> Iterator[str]:
    """Yield each reason why a resume may differ from the unbroken run, with its remedy."""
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
    sampler = innermost_sampler(loader)
    if not isinstance(sampler, (*SEEDED_SAMPLERS, list, range)):
        yield (
            f"the order of a {type(sampler).__name__} is not saved. Keep use_seedable_sampler on; a sampler of your "
            "own is exact only if its order follows from set_epoch alone."
        )
    if within_epoch and _draws_random_numbers(loader):
        yield (
            "the data set or the collator draws random numbers, which come out otherwise in this epoch. Checkpoints "
            "at the end of an epoch avoid that."
        )
