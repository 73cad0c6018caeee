"""Where a data set was filtered, shuffled or packed: which of the user's rows each of its lines holds."""

from collections.abc import MutableMapping
from dataclasses import replace
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from .tagging import OWNERS, Tags

ORIGIN = "_iwfit_origin"  # a column with the user's row of each line, or of each token if the lines are packed


def _segments(column: pa.ChunkedArray) -> np.ndarray:
    """For each run of one row's tokens within a line: whether it starts the line, the row, and the run's length."""
    if pa.types.is_integer(column.type):
        return np.stack([np.ones(len(column), int), column.to_numpy(), np.zeros(len(column), int)])
    rows, lines = pc.list_flatten(column).to_numpy(), pc.list_parent_indices(column).to_numpy()
    first = np.diff(lines, prepend=-1) != 0
    starts = np.flatnonzero(first | (np.diff(rows, prepend=-1) != 0))
    return np.stack([first[starts], rows[starts], np.diff(starts, append=len(rows))])


class Lines:
    def __init__(self, rows: datasets.Dataset, prepared: datasets.Dataset) -> None:
        self.rows, self.dataset = rows, prepared.remove_columns(ORIGIN)
        batches = prepared.with_format("arrow", columns=[ORIGIN]).iter(1000)
        first, self.origins, self.lengths = np.concatenate([_segments(one[ORIGIN]) for one in batches], axis=1)
        self.bounds = np.append(np.flatnonzero(first), len(first))
        self.most = int(np.diff(self.bounds).max())  # rows in one line
        if not self.lengths.any():
            self.lengths = pc.list_value_length(prepared.with_format("arrow")["input_ids"]).to_numpy()

    def expand(self, tags: Tags, batch: MutableMapping[str, Any]) -> Tags:
        """The tags of the rows in place of those of the lines. A batch that joins rows learns each token's row."""
        groups = [np.arange(*self.bounds[line : line + 2]) for line in np.maximum(tags.positions, ~tags.positions)]
        segments, real = np.concatenate(groups), np.repeat(tags.positions >= 0, list(map(len, groups)))
        tags = replace(tags, positions=np.where(real, self.origins[segments], ~self.origins[segments]))
        height, width = batch["input_ids"].shape
        if height == len(segments):
            return tags
        lengths = self.lengths[segments].astype(int)
        ends = np.cumsum(list(map(len, groups))) if height == len(groups) else np.array([len(segments)])
        # A line's padding, which has no targets, goes with its last row.
        lengths[ends - 1] += width - np.add.reduceat(lengths, np.append(0, ends[:-1]))
        batch[OWNERS] = torch.from_numpy(np.repeat(np.arange(len(segments)), lengths))
        return replace(tags, extents=None)
