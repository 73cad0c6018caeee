"""Carries each row's identity past any collator, by wrapping the data set and the collator inside the loader."""

import copy
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sized
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from .columns import as_id, as_weight, cell
from .extents import Layout

PREFIX = "_iwfit_"
OWNERS = PREFIX + "owners"  # the row of each token, in a batch whose lines hold several
MAX_ID_BYTES = 255


@dataclass(frozen=True)
class Tags:
    """What the collator noted of a batch's rows. It stays on the host."""

    positions: np.ndarray  # in the data set. A filler, which repeats row n only to fill a batch, has ~n.
    ids: np.ndarray | None = None  # these two are for streams; other data sets' columns are read once, up front
    weights: np.ndarray | None = None
    labels: np.ndarray | None = None  # if they are one integer a row
    extents: np.ndarray | None = None  # the columns that each row uses

    def decoded_ids(self) -> list:
        assert self.ids is not None
        return self.ids.tolist() if self.ids.ndim == 1 else [bytes(row[1:][: row[0]]).decode() for row in self.ids]


def take_tags(batch: MutableMapping) -> Tags:
    found = {key.removeprefix(PREFIX): batch.pop(key) for key in list(batch) if key.startswith(PREFIX)}
    if not found:
        raise ValueError(
            "The training batches do not say which rows they hold, so they cannot be weighted. Build on "
            "super().get_train_dataloader(), or override _get_train_sampler() to choose the rows."
        )
    return Tags(**{name: tag.cpu().numpy() if isinstance(tag, Tensor) else tag for name, tag in found.items()})


def without_tags(batch: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in batch.items() if not name.startswith(PREFIX)}


@dataclass
class _Numbered:
    """Not a dict, so that Trainer's own column filter lets it pass."""

    position: int
    row: Any


class _Wrapper:
    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __getattr__(self, name: str) -> Any:
        """Accelerate looks for these, and seeds a stream's `generator` only if it has no `set_epoch`."""
        if name in ("set_epoch", "generator"):
            return getattr(self.dataset, name)
        raise AttributeError(name)


class _IndexedRows(_Wrapper, Dataset):
    total_dataset_length: int

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> _Numbered:
        return _Numbered(int(index), self.dataset[max(index, ~index)])

    def __getitems__(self, indices: list[int]) -> list[_Numbered]:
        fetch, wanted = getattr(self.dataset, "__getitems__", None), [max(index, ~index) for index in indices]
        rows = fetch(wanted) if fetch else [self.dataset[index] for index in wanted]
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
    """Runs the user's collator on the bare rows, and adds the `Tags` of those rows to the batch."""

    collate: Callable[[list], Any]
    hidden_columns: set[str]
    layout: Layout
    as_tensors: bool  # Accelerate leaves arrays on the host, but can only dispatch tensors to other processes
    id_column: str | None = None
    weight_column: str | None = None

    def __call__(self, items: list[_Numbered]) -> Any:
        rows = [item.row for item in items]
        tags = {"positions": np.array([item.position for item in items])}
        if self.id_column:
            tags["ids"] = _encode_ids([as_id(cell(row, "id_column", self.id_column)) for row in rows])
        if self.weight_column:
            weights = [as_weight(cell(row, "weight_column", self.weight_column)) for row in rows]
            tags["weights"] = np.array(weights, np.float32)
        if self.hidden_columns:
            rows = [{key: row[key] for key in row if key not in self.hidden_columns} for row in rows]
        before = _traits(rows)
        batch = self.collate(rows)
        if not isinstance(batch, Mapping):
            raise ValueError(f"The collator returned a {type(batch).__name__}. Trainer needs a mapping of inputs.")
        _refuse_reordering(before, batch)
        labels = batch.get("labels")
        if isinstance(labels, Tensor) and labels.shape == (len(rows),) and not labels.is_floating_point():
            tags["labels"] = labels.cpu().numpy().copy()  # a worker moves the tensor's own memory
        if (extents := self.layout.extents(batch)) is not None and len(extents) == len(rows):
            tags["extents"] = extents
        tagged = copy.copy(batch) if isinstance(batch, MutableMapping) else dict(batch)  # a BatchEncoding stays one
        tagged.update({PREFIX + name: torch.tensor(tag) if self.as_tensors else tag for name, tag in tags.items()})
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


def _encode_ids(ids: list[int | str]) -> np.ndarray:
    """Only tensors of one width survive Accelerate's dispatching of a stream."""
    if all(isinstance(one, int) for one in ids):
        return np.array(ids)
    packed = bytearray()
    for one in ids:
        text = str(one).encode()
        if len(text) > MAX_ID_BYTES:
            raise ValueError(f"The id {str(one)[:40]!r}... is over {MAX_ID_BYTES} bytes long. Use a hash of it.")
        packed += bytes([len(text)]) + text.ljust(MAX_ID_BYTES)
    return np.frombuffer(packed, np.uint8).reshape(len(ids), -1)
