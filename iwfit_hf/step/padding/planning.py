"""Decides where to cut. The plan follows from the lengths and the model alone, so that a run can be repeated."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from .lookups import lookup_tables

MULTIPLE = 8  # of a piece's width, which suits matrix kernels and their caches
WORTHWHILE = 0.9  # batches stay whole unless pieces promise at most this share of their time


@dataclass(frozen=True)
class Machine:
    """Rough seconds for each thing in a training pass. Only their ratios matter, and the best plan is a broad one."""

    module: float  # Python, and starting the kernels
    gradient: float  # writing a trainable parameter's gradient, and adding it to the earlier pieces'
    product: float  # one token and one parameter
    activation: float  # one token and one module
    attention: float  # two tokens and one head


CPU = Machine(module=8e-5, gradient=1.5e-9, product=6e-11, activation=3e-7, attention=2.5e-8)
# Unmeasured, and so that of a very fast GPU behind a slow host: it cuts only where the gain is beyond doubt.
ACCELERATOR = Machine(module=2e-4, gradient=1e-11, product=6e-15, activation=0.0, attention=0.0)


@dataclass(frozen=True)
class Costs:
    """A pass takes `fixed` + rows × width × (`token` + width × `pair`) seconds."""

    fixed: float
    token: float
    pair: float

    @classmethod
    def of(cls, model: Any, device: torch.device, training: bool) -> "Costs":
        machine, modules = CPU if device.type == "cpu" else ACCELERATOR, list(model.modules())
        multiplied = (
            one for module in modules if not isinstance(module, nn.Embedding) for one in module.parameters(False)
        )
        tables = lookup_tables(model)
        dense = {one for module in modules if module not in tables for one in module.parameters(False)}
        trainable = sum(one.numel() for one in dense if one.requires_grad and training)
        config = getattr(model, "config", None)
        heads = np.prod(
            [np.sum(getattr(config, name, 0) or 0) for name in ("num_hidden_layers", "num_attention_heads")]
        )
        return cls(
            machine.module * len(modules) + machine.gradient * trainable,
            machine.product * sum(one.numel() for one in multiplied) + machine.activation * len(modules),
            machine.attention * float(heads) * (1 if training else 0.3),  # much of it is dropout
        )

    def row(self, widths: np.ndarray) -> np.ndarray:
        return widths * (self.token + widths * self.pair)


def rounded(lengths: Any, widest: int) -> Any:
    return np.minimum(lengths + -lengths % MULTIPLE, widest)


def plan(needed: np.ndarray, widths: np.ndarray, sizes: np.ndarray, costs: Costs) -> list[np.ndarray] | None:
    """The rows of each piece, widest first, or None if the batches are best left whole.

    Each row needs a width, and has that of its batch. No piece has more cells than the largest batch, so that
    regrouping a step's micro-batches takes no more memory than they do.
    """
    order = np.argsort(-needed, kind="stable")
    needed, row_costs = needed[order], costs.row(needed[order])
    enough = WORTHWHILE * (costs.fixed * len(sizes) + costs.row(widths).sum())
    if costs.fixed + row_costs.sum() > enough or (np.sort(widths)[::-1] == needed).all():
        return None
    most_cells = (sizes * widths[sizes.cumsum() - 1]).max()
    best, starts = (
        np.zeros(len(order) + 1),
        [0],
    )  # for the first n rows: the least cost, and where its last piece starts
    for end in range(1, len(order) + 1):
        counts = end - np.arange(end)
        options = np.where(counts * needed[:end] > most_cells, np.inf, best[:end] + counts * row_costs[:end])
        starts.append(int(options.argmin()))
        best[end] = options[starts[end]] + costs.fixed
    if best[-1] > enough:
        return None
    cuts = [len(order)]
    while cuts[0]:
        cuts.insert(0, starts[cuts[0]])
    return np.split(order, cuts[1:-1])
