"""Turns a batch's tags into each row's id, slot and fixed weight."""

from collections.abc import Callable, MutableMapping, Sequence
from dataclasses import dataclass, replace

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor, nn
from torch.utils.data import IterableDataset
from transformers import DataCollatorWithPadding, DefaultDataCollator, default_data_collator

from ..utils.messages import InputError
from . import columns
from .tagging import TOKEN_ROWS, RowTags, unmark_fillers

ORIGIN_COLUMN = "_iwfit_origin"  # the user's row of each sequence, or of each token if the rows are packed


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


@dataclass(frozen=True)
class BatchRows:
    """The rows of a micro-batch. The arrays are on the host."""

    ids: list[int | str]  # each row's id, or else its position. Errors name rows by these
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
    """

    def __init__(
        self,
        dataset: columns.AnyDataset,
        collator: Callable,
        model: nn.Module,
        id_column: str | None,
        weight_column: str | None,
        fixed_weights: np.ndarray | None,
    ) -> None:
        self.dataset = dataset
        self.weight_column = weight_column
        self.is_stream = isinstance(dataset, IterableDataset)
        self.has_history = not self.is_stream or id_column is not None
        self.num_classes = _num_classes(model)
        self.ids: Sequence = []
        self.fixed_weights = fixed_weights
        if self.is_stream:
            return
        self.ids = columns.read_ids(dataset, id_column) if id_column else range(len(dataset))
        if self.num_classes and _is_stock_collator(collator):  # another collator may renumber the labels
            columns.check_stored_labels(dataset, self.num_classes, self.ids)

    def identify(self, tags: RowTags, check_labels: bool) -> BatchRows:
        """Return the rows that `tags` stand for. Each slot is the row's position, which a stream's caller replaces."""
        positions = unmark_fillers(tags.positions)
        if self.is_stream:
            ids = positions.tolist() if tags.ids is None else tags.decoded_ids()
            weights = tags.weights
            if weights is not None:
                columns.check_weights(weights, ids, f'weight_column="{self.weight_column}"')
        else:
            self._require_same_length()
            ids = [self.ids[position] for position in positions.tolist()]
            weights = None if self.fixed_weights is None else self.fixed_weights[positions]
        if check_labels and self.num_classes and tags.labels is not None:  # one out of range would crash the model
            columns.check_labels(tags.labels, self.num_classes, ids)
        return BatchRows(ids, positions, tags.positions >= 0, weights)

    def _require_same_length(self) -> None:
        if len(self.dataset) != len(self.ids):
            change = "grew" if len(self.dataset) > len(self.ids) else "shrank"
            raise InputError(
                f"The training set {change} from {len(self.ids):,} to {len(self.dataset):,} rows during training, and "
                "weights and histories are kept by position. Call train() again after each change, or use a stream "
                "with an id_column."
            )
