"""Tags each training batch with the rows that it holds, whatever the user's collator does.

Inside the data loader, `number_rows` pairs each row with its position, and `TaggingCollator` adds the positions to the
collated batch. The trainer removes them with `pop_tags`, and `TrainingSet.identify` turns them into each row's id,
slot and fixed weight.
"""

import copy
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence, Sized
from dataclasses import dataclass, replace
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset, IterableDataset
from transformers import DataCollatorWithPadding, DefaultDataCollator, default_data_collator

from ..step.tasks import IGNORE_INDEX
from ..utils.messages import InputError
from . import columns
from .columns import AnyDataset, as_id, as_weight, get_value

TAG_PREFIX = "_iwfit_"
TOKEN_ROWS = TAG_PREFIX + "token_rows"  # the row of each token, in a batch whose sequences hold several
ORIGIN_COLUMN = "_iwfit_origin"  # the user's row of each sequence, or of each token if the rows are packed
MAX_ID_BYTES = 255
_CHANGE_REMEDY = "Call train() again after each change, or use a stream with an id_column."


@dataclass(frozen=True)
class RowTags:
    """Which rows a batch holds, as the collator saw them. The arrays stay on the host.

    Attributes:
        positions: Each row's position in the data set. A filler that repeats position n has ~n.
        ids: The rows' own ids, where a position could come to stand for another row: in anything but an Arrow table.
        weights: The `weight_column` of a stream.
        labels: The labels, if they are one integer a row.
    """

    positions: np.ndarray
    ids: list[int | str] | None = None
    weights: np.ndarray | None = None
    labels: np.ndarray | None = None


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
    tags = {name: tag.cpu().numpy() if isinstance(tag, Tensor) else tag for name, tag in tags.items()}
    if "ids" in tags:
        tags["ids"] = tags["ids"].tolist() if tags["ids"].dtype == object else _decode_ids(tags["ids"])
    return RowTags(**tags)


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
    id_column: str | None = None
    weight_column: str | None = None

    def __call__(self, items: list[_NumberedRow]) -> Mapping:
        rows = [item.row for item in items]
        tags = {"positions": np.array([item.position for item in items])}
        if self.id_column:
            ids = [as_id(get_value(row, "id_column", self.id_column)) for row in rows]
            tags["ids"] = _encode_ids(ids) if self.as_tensors else np.array(ids, object)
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
    if all(isinstance(row.get(label_name), int | np.integer) for row in rows):
        labels = [int(row[label_name]) for row in rows]
    lengths = None
    if all(hasattr(row.get("input_ids"), "__len__") for row in rows):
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
    """Encode each id as JSON in bytes, since Accelerate can only dispatch tensors of one width to other processes."""
    width = MAX_ID_BYTES + len('""')
    encoded = [json.dumps(row_id, ensure_ascii=False).encode().ljust(width) for row_id in ids]
    for row_id, text in zip(ids, encoded):
        if len(text) > width:
            raise InputError(f"The id {str(row_id)[:40]!r}... is over {MAX_ID_BYTES} bytes long. Use a hash of it.")
    return np.frombuffer(b"".join(encoded), np.uint8).reshape(len(ids), width)


def _decode_ids(encoded: np.ndarray) -> list[int | str]:
    return [json.loads(row.tobytes()) for row in encoded]


@dataclass(frozen=True)
class BatchRows:
    """The rows of a micro-batch. The arrays are on the host."""

    ids: Sequence[int | str]  # each row's id, or else its position. Errors name rows by these
    slots: np.ndarray  # in the `HistoryTable`
    is_real: np.ndarray  # False for a filler
    fixed_weights: np.ndarray | None


def _num_classes(model: nn.Module) -> int | None:
    """Return the number of classes if the model's class name says that it classifies whole rows, and else None."""
    name = type(model).__name__
    num_labels = getattr(getattr(model, "config", None), "num_labels", 0)
    if name.endswith("Classification") and "ForToken" not in name and num_labels > 1:
        return num_labels
    return None


def _is_stock_collator(collator: Callable) -> bool:
    return collator is default_data_collator or type(collator) in (DataCollatorWithPadding, DefaultDataCollator)


class TrainingSet:
    """The ids and fixed weights of a run's training rows.

    Ids and labels are read and checked once, on construction. A stream's are checked as its rows arrive.

    Attributes:
        ids: Each row's id, or None if the rows have none. It is empty for a stream, whose ids are not yet known.
    """

    def __init__(
        self,
        dataset: AnyDataset,
        collator: Callable,
        model: nn.Module,
        id_column: str | None,
        weight_column: str | None,
        fixed_weights: np.ndarray | None,
    ) -> None:
        self.dataset = dataset
        self.weight_column = weight_column
        self.fixed_weights = fixed_weights
        self.is_stream = isinstance(dataset, IterableDataset)
        self.has_history = not self.is_stream or id_column is not None
        self.num_classes = _num_classes(model)
        self.size = 0 if self.is_stream else len(dataset)
        self.ids = columns.find_ids(dataset, id_column, explain=True)
        self._first_order = list(dataset) if isinstance(dataset, list) and self.ids is None else None
        # A transform, or a collator of the user's, may renumber the labels.
        if self.num_classes and _is_stock_collator(collator) and not columns.has_transform(dataset):
            for labels in columns.stored_labels(dataset):
                class_ids = np.where(np.isfinite(labels), labels, IGNORE_INDEX).astype(int)
                columns.check_labels(class_ids, self.num_classes, range(self.size) if self.ids is None else self.ids)

    def identify(self, tags: RowTags, check_labels: bool) -> BatchRows:
        """Return the rows that `tags` stand for. On a stream the slots are positions, which the caller replaces."""
        slots = unmark_fillers(tags.positions)
        ids = slots.tolist() if tags.ids is None else tags.ids
        weights = tags.weights
        if weights is not None:
            columns.check_weights(weights, ids, f'weight_column="{self.weight_column}"')
        if not self.is_stream:
            self._require_same_length()
            if self.ids is not None:
                ids = self.ids[slots].tolist()
                if tags.ids is not None and tags.ids != ids:  # the rows have been reordered in place
                    ids = tags.ids
                    slots = self.ids.get_indexer(columns.as_ids(ids))
                    if (slots < 0).any():
                        raise InputError(f"The row {ids[slots.argmin()]!r} is new. {_CHANGE_REMEDY}")
            weights = None if self.fixed_weights is None else self.fixed_weights[slots]
        if check_labels and self.num_classes and tags.labels is not None:  # a wrong one would crash the model
            columns.check_labels(tags.labels, self.num_classes, ids)
        return BatchRows(ids, slots, tags.positions >= 0, weights)

    def require_same_order(self) -> None:
        """Refuse a list without ids that has been shuffled in place."""
        if self._first_order is None:
            return
        before = list(map(id, self._first_order))
        now = list(map(id, self.dataset))
        if now != before and sorted(now) == sorted(before):
            raise InputError(
                "The training rows were reordered during training, so they would get other rows' weights and "
                'histories. Leave the shuffling to Trainer, or give each row an "id".'
            )

    def _require_same_length(self) -> None:
        if len(self.dataset) != self.size:
            change = "grew" if len(self.dataset) > self.size else "shrank"
            raise InputError(
                f"The training set {change} from {self.size:,} to {len(self.dataset):,} rows during training, and "
                f"weights and histories are kept for the first ones. {_CHANGE_REMEDY}"
            )


def _find_segments(column: pa.ChunkedArray) -> np.ndarray:
    """Return three values for each segment: whether it starts a sequence, its row, and its length (0 if unpacked)."""
    if pa.types.is_integer(column.type):
        return np.stack([np.ones(len(column), int), column.to_numpy(), np.zeros(len(column), int)])
    rows = pc.list_flatten(column).to_numpy()
    starts_sequence = np.diff(pc.list_parent_indices(column).to_numpy(), prepend=-1) != 0
    starts = np.flatnonzero(starts_sequence | (np.diff(rows, prepend=-1) != 0))
    return np.stack([starts_sequence[starts], rows[starts], np.diff(starts, append=len(rows))])


class PackedRowIndex:
    """Knows which rows each sequence holds.

    Args:
        rows: The user's data set.
        prepared: The sequences that were made from it, with an `ORIGIN_COLUMN`.

    Attributes:
        dataset: `prepared` without that column, to be trained on.
        first_segments: The index of each sequence's first segment, and then the number of segments.
    """

    def __init__(self, rows: datasets.Dataset, prepared: datasets.Dataset) -> None:
        self.rows = rows
        self.dataset = prepared.remove_columns(ORIGIN_COLUMN)
        batches = prepared.with_format("arrow", columns=[ORIGIN_COLUMN]).iter(1000)
        segments = np.concatenate([_find_segments(batch[ORIGIN_COLUMN]) for batch in batches], axis=1)
        starts_sequence, self.segment_rows, self.segment_lengths = segments
        self.first_segments = np.append(np.flatnonzero(starts_sequence), len(starts_sequence))
        self.max_rows_per_sequence = int(np.diff(self.first_segments).max())
        if not self.segment_lengths.any():
            self.segment_lengths = pc.list_value_length(prepared.with_format("arrow")["input_ids"]).to_numpy()

    def expand(self, tags: RowTags, batch: MutableMapping[str, Tensor]) -> RowTags:
        """Turn the tags of a batch's sequences into those of their rows.

        If the batch joins several rows in one sequence, each token's row is added to it under `TOKEN_ROWS`.
        """
        segments_by_sequence = [
            np.arange(self.first_segments[sequence], self.first_segments[sequence + 1])
            for sequence in unmark_fillers(tags.positions)
        ]
        segment_counts = [len(segments) for segments in segments_by_sequence]
        segments = np.concatenate(segments_by_sequence)
        rows = self.segment_rows[segments]
        is_real = np.repeat(tags.positions >= 0, segment_counts)

        batch_size, width = batch["input_ids"].shape
        if batch_size != len(segments):
            is_padding_free = batch_size != len(segment_counts)  # the collator has joined all the sequences
            ends = np.array([len(segments)]) if is_padding_free else np.cumsum(segment_counts)
            starts = np.append(0, ends[:-1])
            lengths = self.segment_lengths[segments].astype(int)
            # A sequence's padding, which has no targets, goes with its last row.
            lengths[ends - 1] += width - np.add.reduceat(lengths, starts)
            batch[TOKEN_ROWS] = torch.from_numpy(np.repeat(np.arange(len(segments)), lengths))
        return replace(tags, positions=np.where(is_real, rows, ~rows))
