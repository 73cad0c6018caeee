"""Cuts batches into pieces where that pays and the probe allows it, and puts an evaluation's pieces together again."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...messages import warn
from ...tasks.base import IGNORE
from ...tensors import on_device
from .cutting import Inexact, Window, within
from .planning import MULTIPLE, Costs, plan, rounded
from .probe import Probe


@dataclass(frozen=True)
class Cut:
    rows: np.ndarray  # their places in the window
    inputs: dict[str, Any]


class Skipper:
    """Serves one run of training, or one evaluation."""

    def __init__(self, probe: Probe, obstacle: str | None, told: set[str]) -> None:
        """`obstacle` is a reason for whole batches that is known already. Each is `told` once, when padding is met."""
        self.probe, self.obstacle, self.told, self.layout = probe, obstacle, told, probe.scorer.layout
        self.costs = Costs.of(probe.model, probe.args.device, probe.training)
        self._tried: dict[tuple, tuple[int, int]] = {}  # for each kind of batch, the narrowest and the widest

    def pieces(self, batches: Sequence[Mapping], extents: Sequence[np.ndarray | None]) -> list[Cut] | None:
        """None leaves the batches whole."""
        window = self._window(batches, extents)
        return self._cut(window, full_shape=False) if window else None

    def _window(self, batches: Sequence[Mapping], extents: Sequence[np.ndarray | None]) -> Window | None:
        known = [one for one in extents if one is not None]
        if not batches or len(known) < len(batches):
            return None
        window = Window(batches, known, self.layout)
        return window if window.joins else None

    def _cut(self, window: Window, full_shape: bool) -> list[Cut] | None:
        """With `full_shape`, the first piece keeps all columns if that is the only way to learn the outputs' shape."""
        tokens, full = window.axes[0], window.widest
        needed = rounded(tokens.lengths, full[0])
        if not (groups := plan(needed, tokens.widths, window.sizes, self.costs)):
            return None
        try:
            if self.obstacle:
                raise Inexact(self.obstacle)
            if tokens.left and self.layout.encoder_decoder:
                raise Inexact("the encoder's inputs are padded on the left, and the decoder's are not")
            self._try(window, int(needed.min()), full[0] + -full[0] % MULTIPLE)
            if full_shape := full_shape and self.probe.per_token:
                needed[needed.argmax()] = full[0]
                groups = plan(needed, tokens.widths, window.sizes, self.costs) or []
            widths = [[rounded(a.lengths[rows].max(), most) for a, most in zip(window.axes, full)] for rows in groups]
            widths[:1] = [full] if full_shape else widths[:1]
            return [Cut(rows, window.take(rows, own)) for rows, own in zip(groups, widths)] or None
        except Inexact as cause:
            self.obstacle = str(cause)
            if self.obstacle not in self.told:
                self.told.add(self.obstacle)
                warn(f"Padding is not skipped, since {cause}. FineTuningConfig(skip_padding=False) silences this.")
            return None

    def _try(self, window: Window, narrowest: int, widest: int) -> None:
        """Again at each new extreme, since some models change their ways beyond a certain width."""
        kind = (window.axes[0].left, *window.batches[0], *(tuple(axis.names) for axis in window.axes))
        low, high = self._tried.get(kind, (widest + 1, 0))
        if narrowest < low or widest > high:
            self.probe.check(window, thorough=kind not in self._tried)
            self._tried[kind] = min(low, narrowest), max(high, widest)

    def predict(
        self, inputs: Mapping, step: Callable[[Any], tuple], loss_only: bool, ignored: list[str] | None
    ) -> tuple:
        """What `step`, which is Trainer's `prediction_step`, gives for the whole batch."""
        self.probe.ignored = ignored
        window = self._window([inputs], [self.layout.extents(inputs)])
        if not window or not (cuts := self._cut(window, full_shape=not loss_only)):
            return step(inputs)
        losses, counts, outputs = [], [], None
        for cut in cuts:
            loss, *found = step(cut.inputs)
            outputs = _placed(outputs, found, cut.rows, int(window.sizes[0]), window.axes[0].left)
            if loss is not None:
                assert self.probe.scorer.task is not None
                targets = (
                    self.probe.scorer.task.count_targets(self.probe.scorer.labels(cut.inputs)).sum().to(loss.device)
                )
                losses.append(loss.float().where(targets > 0, 0) * targets)
                counts.append(targets)
        return (sum(losses) / sum(counts) if losses else None), *(outputs or ())


def _placed(whole: Any, piece: Any, rows: np.ndarray, size: int, left: bool) -> Any:
    """Put a piece's outputs into the batch's, which take their shape from the first piece."""
    if isinstance(piece, Mapping):
        return {name: _placed(whole and whole[name], part, rows, size, left) for name, part in piece.items()}
    if isinstance(piece, tuple | list):
        return type(piece)(_placed(whole and whole[n], part, rows, size, left) for n, part in enumerate(piece))
    if not isinstance(piece, Tensor):
        return piece
    if whole is None:  # with the value by which Trainer pads one batch's outputs to another's
        whole = torch.full((size, *piece.shape[1:]), IGNORE, dtype=piece.dtype, device=piece.device)
    within(whole, piece, left)[on_device(rows, piece.device)] = piece
    return whole
