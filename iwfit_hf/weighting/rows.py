"""Carries each row's identity past any collator, by wrapping the data set and the collator inside the loader."""

import copy
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sized
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from .columns import as_id, as_weight, cell

PREFIX = "_iwfit_"
MAX_ID_BYTES = 255


@dataclass
class _Numbered:
    """Not a dict, so that Trainer's own column filter lets it pass."""

    position: int
    row: Any


class _Wrapper:
    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)


class _IndexedRows(_Wrapper, Dataset):
    total_dataset_length: int

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> _Numbered:
        return _Numbered(int(index), self.dataset[index])

    def __getitems__(self, indices: list[int]) -> list[_Numbered]:
        fetch = getattr(self.dataset, "__getitems__", None)
        rows = fetch(indices) if fetch else [self.dataset[index] for index in indices]
        return [_Numbered(int(index), row) for index, row in zip(indices, rows, strict=True)]


class _StreamedRows(_Wrapper, IterableDataset):
    def __iter__(self) -> Iterator[_Numbered]:
        return (_Numbered(*numbered) for numbered in enumerate(self.dataset))


class _SizedStreamedRows(_StreamedRows):
    def __len__(self) -> int:
        return len(self.dataset)


def numbered(dataset: Any, sampler: Any) -> Dataset:
    if isinstance(dataset, IterableDataset):
        return (_SizedStreamedRows if isinstance(dataset, Sized) else _StreamedRows)(dataset)
    rows = _IndexedRows(dataset)
    # Accelerate counts the real rows of the last batch from this, and a sampler may draw more or fewer than all.
    rows.total_dataset_length = len(sampler if isinstance(sampler, Sized) else dataset)
    return rows


@dataclass
class TaggingCollator:
    """Runs the user's collator on the bare rows, and adds tensors that say which rows they were."""

    collate: Callable[[list], Any]
    hidden_columns: set[str]
    id_column: str | None = None  # these two are for streams; other data sets' columns are read once, up front
    weight_column: str | None = None

    def __call__(self, items: list[_Numbered]) -> Any:
        rows = [item.row for item in items]
        tags = {"position": torch.tensor([item.position for item in items])}
        if self.id_column:
            tags["id"] = _encode_ids([as_id(cell(row, "id_column", self.id_column)) for row in rows])
        if self.weight_column:
            weights = [as_weight(cell(row, "weight_column", self.weight_column)) for row in rows]
            tags["weight"] = torch.tensor(weights, dtype=torch.float32)
        if self.hidden_columns:
            rows = [{key: row[key] for key in row if key not in self.hidden_columns} for row in rows]
        before = _traits(rows)
        batch = self.collate(rows)
        if not isinstance(batch, Mapping):
            raise ValueError(f"The collator returned a {type(batch).__name__}. Trainer needs a mapping of inputs.")
        _refuse_reordering(before, batch)
        tagged = copy.copy(batch) if isinstance(batch, MutableMapping) else dict(batch)  # a BatchEncoding stays one
        tagged.update({PREFIX + name: tag for name, tag in tags.items()})
        return tagged


def _traits(rows: list) -> dict[str, list[int]]:
    """What can be compared with the batch to see whether the collator kept the order."""
    if not isinstance(rows[0], Mapping):
        return {}
    traits = {}
    name = "label" if "label" in rows[0] else "labels"
    if all(isinstance(row.get(name), Integral) for row in rows):
        traits["labels"] = [int(row[name]) for row in rows]
    if all(isinstance(row.get("input_ids"), Sized) for row in rows):
        traits["attention_mask"] = [len(row["input_ids"]) for row in rows]
    return traits


def _refuse_reordering(before: dict[str, list[int]], batch: Mapping) -> None:
    for name, expected in before.items():
        value = batch.get(name)
        if isinstance(value, Tensor) and value.ndim == (1 if name == "labels" else 2):
            found = (value if name == "labels" else value.sum(1)).tolist()
            if found != expected and sorted(found) == sorted(expected):
                raise ValueError(
                    "The collator changed the order of the rows, so losses would go to the wrong ones. Keep the "
                    'order in the collator; train_sampling_strategy="group_by_length" batches rows by length.'
                )


def _encode_ids(ids: list[int | str]) -> Tensor:
    """Only tensors of one width survive Accelerate's dispatching of a stream."""
    if all(isinstance(one, int) for one in ids):
        return torch.tensor(ids)
    packed = bytearray()
    for one in ids:
        text = str(one).encode()
        if len(text) > MAX_ID_BYTES:
            raise ValueError(f"The id {str(one)[:40]!r}... is over {MAX_ID_BYTES} bytes long. Use a hash of it.")
        packed += bytes([len(text)]) + text.ljust(MAX_ID_BYTES)
    return torch.frombuffer(packed, dtype=torch.uint8).view(len(ids), -1)


def decode_ids(ids: Tensor) -> list:
    return ids.tolist() if ids.ndim == 1 else [bytes(row[1 : 1 + row[0]]).decode() for row in ids.tolist()]


def take_tags(batch: MutableMapping) -> dict[str, Tensor]:
    return {key.removeprefix(PREFIX): batch.pop(key).cpu() for key in list(batch) if key.startswith(PREFIX)}


def real_rows(positions: Tensor, accelerator: Any, sharded_stream: bool) -> Tensor:
    """Tell the batch just fetched from the repeats that Accelerate adds to give every process as many rows."""
    count = len(positions)
    places = torch.arange(count) + accelerator.process_index * count
    loader = accelerator.gradient_state
    if sharded_stream:
        return positions % (count * accelerator.num_processes) == places
    filled = accelerator.even_batches or hasattr(loader.active_dataloader, "slice_fn")  # a dispatcher always fills
    if accelerator.num_processes > 1 and filled and loader.end_of_dataloader and loader.remainder > 0:
        return places < loader.remainder
    return torch.ones(count, dtype=torch.bool)
