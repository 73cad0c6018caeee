"""How processes share an epoch's rows. Each gets as many as the others, so the last batch is filled with repeats."""

from collections.abc import Iterator, Sized
from dataclasses import replace
from itertools import cycle, islice
from typing import Any

import numpy as np
import torch
from accelerate.data_loader import BatchSamplerShard, DataLoaderDispatcher, IterableDatasetShard, SeedableRandomSampler
from accelerate.utils import broadcast
from torch.utils.data import SequentialSampler
from transformers.trainer_pt_utils import BatchRebalanceSampler

from .tagging import Tags


class SharedOrder:
    """A sampler's order, the same in every process, and filled up with marked repeats so that Accelerate adds none."""

    def __init__(self, sampler: Any, multiple: int, device: torch.device) -> None:
        self.sampler, self.multiple, self.device = sampler, multiple, device

    def __getattr__(self, name: str) -> Any:
        if name == "set_epoch":
            return self.sampler.set_epoch
        raise AttributeError(name)

    def __len__(self) -> int:
        return len(self.sampler) + -len(self.sampler) % self.multiple

    def __iter__(self) -> Iterator[int]:
        order = [int(index) for index in self.sampler]
        if not isinstance(self.sampler, SeedableRandomSampler | SequentialSampler):
            # It may draw on the global random numbers, in which the processes drift apart.
            order = broadcast(torch.tensor(order, device=self.device)).tolist()
        yield from order
        yield from (~index for index in islice(cycle(order), -len(order) % self.multiple))


class MarkingRebalancer(BatchRebalanceSampler):
    """Marks the repeats with which `batch_rebalance` fills a last step that has fewer rows than micro-batches."""

    def __init__(self, sampler: BatchRebalanceSampler) -> None:
        self.__dict__.update(vars(sampler))

    def __iter__(self) -> Iterator[list[int]]:
        self.left = len(self.lengths)
        return super().__iter__()

    def _assign(self, indices: list[int], lengths: list[int]) -> Any:
        real, self.left = self.left, self.left - len(indices)
        return super()._assign([*indices[:real], *(~index for index in indices[real:])], lengths)


def share_order(loader: Any, device: torch.device) -> None:
    """Make a prepared loader's fillers known by their positions, in whatever order its batches arrive."""
    shard = getattr(loader, "batch_sampler", None)
    if isinstance(shard, BatchSamplerShard) and isinstance(getattr(shard.batch_sampler, "sampler", None), Sized):
        multiple = loader.total_batch_size if shard.even_batches and not shard.drop_last else 1
        loader.set_sampler(order := SharedOrder(shard.batch_sampler.sampler, multiple, device))
        loader.dataset.total_dataset_length = len(order)


def mark_fillers(tags: Tags, loader: Any, accelerator: Any) -> Tags:
    """Mark the fillers of the batch just fetched, where Accelerate added them itself, as it does to a stream."""
    count, state = len(tags.positions), accelerator.gradient_state
    places = np.arange(count) + accelerator.process_index * count
    filled = accelerator.even_batches or isinstance(loader, DataLoaderDispatcher)
    if isinstance(getattr(loader, "dataset", None), IterableDatasetShard):
        real = tags.positions % (count * accelerator.num_processes) == places
    elif accelerator.num_processes > 1 and filled and state.end_of_dataloader and state.remainder > 0:
        real = places < state.remainder
    else:
        return tags
    return replace(tags, positions=np.where(real, tags.positions, ~tags.positions))


def most_rows(loader: Any, accumulation: int) -> int | None:
    """How many rows one process can have in a step, if the loader tells."""
    shard = getattr(loader, "batch_sampler", None)
    if not isinstance(shard, BatchSamplerShard):
        return None
    if isinstance(shard.batch_sampler, BatchRebalanceSampler):
        return shard.batch_sampler.effective_batch_size
    return shard.batch_size and shard.batch_size * accumulation
