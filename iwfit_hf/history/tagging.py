"""Tags each training batch with the rows that it holds, whatever the user's collator does.

Inside the data loader, `number_rows` pairs each row with its position, and `TaggingCollator` adds the positions to the
collated batch. The trainer then removes them with `pop_tags`.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sized
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from ..utils.messages import InputError
from .columns import AnyDataset, as_id, as_weight, get_value

TAG_PREFIX = "_iwfit_"
TOKEN_ROWS = TAG_PREFIX + "token_rows"  # the row of each token, in a batch whose sequences hold several
MAX_ID_BYTES = 255


@dataclass(frozen=True)
class RowTags:
    """Which rows a batch holds, as the collator saw them. The arrays stay on the host.

    Attributes:
        positions: Each row's position in the data set. A filler that repeats position n has ~n.
        ids: The encoded `id_column` of a stream. Other data sets' columns are read once, before training.
        weights: The `weight_column` of a stream.
        labels: The labels, if they are one integer a row.
    """

    positions: np.ndarray
    ids: np.ndarray | None = None
    weights: np.ndarray | None = None
    labels: np.ndarray | None = None

    def decoded_ids(self) -> list:
        """Return the ids as integers or strings. This undoes `_encode_ids`."""
        assert self.ids is not None
        if self.ids.ndim == 1:
            return self.ids.tolist()
        return [bytes(row[1:][: row[0]]).decode() for row in self.ids]


def unmark_fillers(positions: np.ndarray) -> np.ndarray:
    """Return the positions, with each filler's replaced by that of the row that it repeats."""
    return np.maximum(positions, ~positions)


def pop_tags(batch: MutableMapping) -> RowTags:
    """Remove the tags from a batch, and return them."""
    tags = {key.removeprefix(TAG_PREFIX): batch.pop(key) for key in list(batch) if key.startswith(TAG_PREFIX)}
    if not tags:
        raise InputError(
            "The training batches do not say which rows they hold, so they cannot be weighted. Build on "
            "super().get_train_dataloader(), or override _get_train_sampler() to choose the rows."
        )
    return RowTags(**{name: tag.cpu().numpy() if isinstance(tag, Tensor) else tag for name, tag in tags.items()})


def without_tags(batch: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of the batch that holds only the model's inputs."""
    return {name: value for name, value in batch.items() if not name.startswith(TAG_PREFIX)}


@dataclass
class _NumberedRow:
    """A row and its position. It is not a dict, so that Trainer's removal of unused columns leaves it alone."""

    position: int
    row: object


class _DatasetWrapper:
    """Forwards the reading and setting of attributes to the user's data set, as callbacks and Accelerate expect."""

    def __init__(self, dataset: AnyDataset, **wrapper_attributes: int) -> None:
        vars(self).update(_wrapped=dataset, **wrapper_attributes)

    def __getattr__(self, name: str) -> Any:
        if name == "_wrapped" or name.startswith("__"):  # unpickling asks before there is a data set
            raise AttributeError(name)
        return getattr(self._wrapped, name)

    def __setattr__(self, name: str, value: object) -> None:
        if name in vars(self):
            vars(self)[name] = value
        else:
            setattr(self._wrapped, name, value)


class _NumberedDataset(_DatasetWrapper, Dataset):
    def __len__(self) -> int:
        return len(self._wrapped)

    def __getitem__(self, index: int) -> object:
        return self._wrapped[index]

    def __getitems__(self, indices: list[int]) -> list[_NumberedRow]:
        """Fetch a batch. A `DataLoader` calls this in place of `__getitem__`. A negative index marks a filler."""
        positions = [max(index, ~index) for index in indices]
        fetch = getattr(self._wrapped, "__getitems__", None)
        rows = fetch(positions) if fetch else [self._wrapped[position] for position in positions]
        return [_NumberedRow(int(index), row) for index, row in zip(indices, rows, strict=True)]


class _NumberedStream(_DatasetWrapper, IterableDataset):
    def __iter__(self) -> Iterator[_NumberedRow]:
        return (_NumberedRow(position, row) for position, row in enumerate(self._wrapped))


class _SizedNumberedStream(_NumberedStream):
    def __len__(self) -> int:
        return len(self._wrapped)


def number_rows(dataset: AnyDataset, sampler: Iterable | None) -> Dataset:
    """Wrap a data set so that a `DataLoader` fetches each row together with its position."""
    if isinstance(dataset, IterableDataset):
        return _SizedNumberedStream(dataset) if isinstance(dataset, Sized) else _NumberedStream(dataset)
    # Accelerate counts the real rows of the last batch from this, and a sampler may draw more or fewer than all.
    return _NumberedDataset(dataset, total_dataset_length=len(sampler if isinstance(sampler, Sized) else dataset))


@dataclass
class ColumnHidingCollator:
    """Removes the `hidden` columns, such as ids and weights, from the rows before it calls the user's collator."""

    collate: Callable[[list], Any]
    hidden: set[str]

    def __call__(self, rows: list) -> Any:
        if isinstance(rows[0], Mapping):
            rows = [{name: row[name] for name in row if name not in self.hidden} for row in rows]
        return self.collate(rows)


@dataclass
class TaggingCollator:
    """Runs the user's collator on the rows of a data set from `number_rows`, and adds their `RowTags` to the batch."""

    collate: Callable[[list], Any]
    as_tensors: bool  # Accelerate leaves arrays on the host, but can only dispatch tensors to other processes
    id_column: str | None = None  # these two are read here only for a stream
    weight_column: str | None = None

    def __call__(self, items: list[_NumberedRow]) -> Mapping:
        rows = [item.row for item in items]
        tags = {"positions": np.array([item.position for item in items])}
        if self.id_column:
            tags["ids"] = _encode_ids([as_id(get_value(row, "id_column", self.id_column)) for row in rows])
        if self.weight_column:
            weights = [as_weight(get_value(row, "weight_column", self.weight_column)) for row in rows]
            tags["weights"] = np.array(weights, np.float32)
        labels_before, lengths_before = _labels_and_lengths(rows)  # the collator may change the rows in place
        batch = self.collate(rows)
        if not isinstance(batch, Mapping):
            raise InputError(f"The collator returned a {type(batch).__name__}. Trainer needs a mapping of inputs.")
        _check_row_order(batch, labels_before, lengths_before)
        labels = batch.get("labels")
        if isinstance(labels, Tensor) and labels.shape == (len(rows),) and not labels.is_floating_point():
            tags["labels"] = labels.cpu().numpy().copy()  # a worker moves the tensor's own memory
        tagged = copy.copy(batch) if isinstance(batch, MutableMapping) else dict(batch)  # a BatchEncoding stays one
        tagged.update({TAG_PREFIX + name: torch.tensor(tag) if self.as_tensors else tag for name, tag in tags.items()})
        return tagged


def _labels_and_lengths(rows: list) -> tuple[list[int] | None, list[int] | None]:
    """Return the rows' class ids and their numbers of tokens. Either is None if the rows do not have them."""
    if not isinstance(rows[0], Mapping):
        return None, None
    labels = None
    label_name = "label" if "label" in rows[0] else "labels"
    if all(isinstance(row.get(label_name), Integral) for row in rows):
        labels = [int(row[label_name]) for row in rows]
    lengths = None
    if all(isinstance(row.get("input_ids"), Sized) for row in rows):
        lengths = [len(row["input_ids"]) for row in rows]
    return labels, lengths


def _check_row_order(batch: Mapping, labels_before: list[int] | None, lengths_before: list[int] | None) -> None:
    """Raise `InputError` if the batch's labels or lengths are a permutation of those that the collator was given."""
    comparisons = []
    labels = batch.get("labels")
    if labels_before is not None and isinstance(labels, Tensor) and labels.ndim == 1:
        comparisons.append((labels_before, labels.tolist()))
    mask = batch.get("attention_mask")
    if lengths_before is not None and isinstance(mask, Tensor) and mask.ndim == 2:
        comparisons.append((lengths_before, mask.sum(1).tolist()))
    for before, after in comparisons:
        if after != before and sorted(after) == sorted(before):
            raise InputError(
                "The collator changed the order of the rows, so losses would go to the wrong ones. Keep the order in "
                'the collator; train_sampling_strategy="group_by_length" batches rows by length.'
            )


def _encode_ids(ids: list[int | str]) -> np.ndarray:
    """Encode ids as an array, since Accelerate can only dispatch tensors of one width to other processes.

    A string becomes its length in bytes, followed by its UTF-8 padded to `MAX_ID_BYTES`.
    """
    if all(isinstance(row_id, int) for row_id in ids):
        return np.array(ids)
    packed = bytearray()
    for row_id in ids:
        text = str(row_id).encode()
        if len(text) > MAX_ID_BYTES:
            raise InputError(f"The id {str(row_id)[:40]!r}... is over {MAX_ID_BYTES} bytes long. Use a hash of it.")
        packed += bytes([len(text)]) + text.ljust(MAX_ID_BYTES)
    return np.frombuffer(packed, np.uint8).reshape(len(ids), -1)
