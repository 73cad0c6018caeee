"""What processes tell each other during a step."""

from typing import Any

import torch
from accelerate.utils import gather, reduce
from torch import Tensor
from torch.nn import functional as F

from ..tensors import Bundle, each_field, widest_float


class Exchange:
    def __init__(self, processes: int, most_rows: int | None) -> None:
        self.processes, self.most_rows = processes, most_rows

    def summed(self, values: Tensor) -> Tensor:
        return values if self.processes == 1 else reduce(values, "sum")

    def gathered(self, rows: Bundle) -> Bundle:
        """All processes' rows, sent as one tensor of fixed shape. Rows of zeros fill it up."""
        if self.processes == 1:
            return rows
        columns: list[Tensor] = []
        each_field(columns.append, rows)
        count, device = len(columns[0]), columns[0].device
        lines = [column.reshape(count, -1).to(widest_float(device)) for column in columns]
        # Only where the loader does not tell the size of its batches must the processes agree on one, and wait.
        height = self.most_rows or int(gather(torch.tensor([count], device=device)).max())
        assert count <= height
        table = gather(F.pad(torch.cat(lines, 1), (0, 0, 0, height - count)))
        parts = iter(table.split([line.shape[1] for line in lines], 1))

        def unpacked(like: Tensor) -> Any:
            return next(parts).reshape(-1, *like.shape[1:]).to(like.dtype)

        return each_field(unpacked, rows)
