"""A row's way through a step: score, recall, weigh, descend, record."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..finetuning.technique import Technique
from ..history.table import Past, Visits
from ..messages import warn
from ..rows.columns import check_weights
from ..rows.training_set import Rows
from ..tasks.base import Answers, RowScores
from ..tensors import each_field, on_device, widest_float
from ..weighting.weigher import Weigher
from .alarms import Alarms
from .exchange import Exchange
from .extras import Extras, Forward
from .objective import Normaliser
from .recording import Recorder, Seen
from .scoring import Scorer, loss_and_logits

_FALLBACK = (
    "{}, so under gradient accumulation each step is normalised by the previous step's mean weight. Rows keep their "
    "weights relative to each other, and a step's length is approximate. gradient_accumulation_steps=1 is exact."
)


@dataclass(frozen=True)
class Piece:
    """The inputs of one forward pass: a micro-batch, or some of a step's rows without their padding."""

    inputs: Mapping[str, Any]
    rows: Rows
    batches: np.ndarray  # the micro-batch that each row came from, or one number for all


@dataclass(frozen=True)
class _Weighed:
    """What a piece's first forward pass settles. A subclass may make more than one."""

    past: Past
    coefficients: Tensor
    offset: Tensor


@dataclass
class Stepper:
    scorer: Scorer
    extras: Extras
    weigher: Weigher
    techniques: Sequence[Technique]
    normaliser: Normaliser
    exchange: Exchange
    recorder: Recorder
    alarms: Alarms
    gradient_owner: str | None  # why accumulated gradients cannot be rescaled, if they cannot
    watch_labels: bool  # for a data set that was reordered before a resume

    def __post_init__(self) -> None:
        self.device = self.normaliser.device
        self.waiting: deque[Piece] = deque()
        self._weighed: _Weighed | None = None
        self._own: list[Seen] = []
        self.met_extra_term = False
        self.repeats = 1 + sum(technique.extra_passes for technique in self.techniques)
        self._clear()

    def _clear(self) -> None:
        self._all: Seen | None = None
        self._obstructed = torch.zeros((), dtype=torch.bool, device=self.device)
        self._reported: Tensor | float = 0.0

    def open(self, pieces: Sequence[Piece], accumulating: bool, epoch: int, num_epochs: int) -> None:
        """`accumulating` says whether Trainer made several micro-batches of the step, whatever its pieces are."""
        self.waiting, self.passes = deque(pieces), len(pieces) * self.repeats
        self._accumulating, self._schedule = accumulating, (epoch, num_epochs)

    def loss(self, forward: Forward, summed: bool) -> Tensor:
        """The loss of the next piece. The step descends the mean of its passes' losses, or their sum if `summed`."""
        rows = self.waiting[0].rows
        answers = self.scorer.answers(forward.inputs, forward.outputs, len(rows.slots))
        own = loss_and_logits(forward.outputs)[0] if forward.declared is None else None
        scores = self.scorer.score(answers, own)
        assert self.scorer.task is not None
        extra = self.extras.of(forward, scores, self.scorer.task.name)
        if extra.term is not None:
            self.met_extra_term = True
            cause = "The model's auxiliary loss" if forward.parents_loss is None else "The other parent's term"
            self.obstruct(extra.term.detach().abs() > 1e-7, f"{cause} shares the gradients")

        slots = on_device(rows.slots, self.device)
        past = self._weighed.past if self._weighed else self.recorder.table.recall(slots)
        terms = (technique.row_term(answers, scores, past) for technique in self.techniques)
        descended = sum((term for term in terms if term is not None), scores.losses)
        if self._weighed is None:
            seen = self._weigh(rows, slots, answers, scores, past, descended.detach())
            self._weighed = _Weighed(past, *self._normalise(seen))
        share = (descended * self._weighed.coefficients.to(descended)).sum() + self._weighed.offset.to(descended)
        loss = share * (self.passes // self.repeats) * extra.factor
        loss = loss if extra.term is None else loss + extra.term
        # A parent class that asks for the sum, and has scaled the loss, has divided it by the passes itself.
        return loss / torch.where(torch.as_tensor(extra.factor) == 1, self.passes, 1) if summed else loss

    def obstruct(self, condition: Tensor, cause: str) -> None:
        """Note that the gradients hold an unweighted term, which a rescaling would distort."""
        if self._accumulating:
            self._obstructed = self._obstructed | condition.to(self.device)
            self.alarms.warn_if(condition, _FALLBACK.format(cause))

    @torch.no_grad()
    def _weigh(
        self, rows: Rows, slots: Tensor, answers: Answers, scores: RowScores, past: Past, descended: Tensor
    ) -> Seen:
        scores = each_field(lambda values: values.detach().to(self.device), scores)
        targets = scores.targets.to(widest_float(self.device)) * on_device(rows.real, self.device)
        weights = self.weigher.weigh(answers, scores, past, *self._schedule)
        values = weights.values.where(targets > 0, 0)
        self._check(values, rows, slots, past, scores)
        probs = answers.logits.float().softmax(1).to(self.device) if self.weigher.config.prediction_pull else None
        visits = Visits(slots, scores.losses, values * on_device(rows.weights, self.device), scores.rivalry, probs)
        return Seen(visits, weights, targets, descended.to(targets), self._obstructed.expand(len(slots)))

    def _check(self, weights: Tensor, rows: Rows, slots: Tensor, past: Past, scores: RowScores) -> None:
        rule = f'The rule "{self.weigher.config.rule_name}"'
        if self.alarms.eager or self.weigher.spec.needs_cpu:
            check_weights(weights.cpu().numpy(), rows.names, rule)

        def refuse(weight: float) -> None:
            raise ValueError(f"{rule} gave a row the weight {weight:g}. Check that every label is in its range.")

        def relabelled(number: float) -> None:
            warn(
                f"Row {number - 1:.0f} has another label than before the resume. If the data set was reordered, rows "
                "now get other rows' histories: restore the order, or train with an id_column."
            )

        self.alarms.check("weights", weights.min().clamp(max=0), refuse)
        if self.watch_labels and scores.rivalry:
            changed = (past.label >= 0) & (past.label != scores.rivalry.labels)
            self.alarms.check("labels", ((slots + 1) * changed).max(), relabelled)

    @torch.no_grad()
    def _normalise(self, seen: Seen) -> tuple[Tensor, Tensor]:
        """The coefficients of the rows' losses, and a constant for the log."""
        normaliser, last = self.normaliser, len(self.waiting) == 1
        # Processes may have different numbers of pieces, so they meet only at the first and the last.
        if normaliser.divisor is None and (self._accumulating or not last):
            real = ((piece.inputs, on_device(piece.rows.real, self.device)) for piece in self.waiting)
            planned = sum(self.scorer.count_targets(*pair) for pair in real)
            sums = torch.stack([seen.shares.sum(), seen.targets.sum(), torch.as_tensor(planned).to(seen.targets)])
            normaliser.estimate(*self.exchange.summed(sums) if self._accumulating else sums * self.exchange.processes)
        self._own.append(seen)
        if last:  # every process learns of every row, and so keeps the same history and takes the same decisions
            rows, self._own = self.exchange.gathered(_joined(self._own)), []
            self._all = everyone = _joined([self._all, rows]) if self._all else rows
            if owned := bool(self.gradient_owner and self._accumulating):
                self.alarms.warn_if(torch.tensor(True), _FALLBACK.format(self.gradient_owner))
            normaliser.settle(everyone.shares.sum(), owned or everyone.obstructed.any())
        assert normaliser.divisor is not None
        # DDP averages the processes' gradients, where their sum is wanted.
        coefficients = seen.shares * self.exchange.processes / normaliser.divisor
        self._reported = self._reported + coefficients @ seen.descended
        if not last:
            return coefficients, coefficients.new_zeros(())
        # With it, the values that Trainer adds up for its log come to the whole step's loss, in each process.
        whole = everyone.shares @ everyone.descended / normaliser.divisor
        offset, self._reported = whole - self._reported, whole
        return coefficients, offset.nan_to_num(0, 0, 0)

    def close_piece(self) -> None:
        if self._weighed is None:
            raise RuntimeError(
                "A training batch did not pass through InstanceWeightedTrainer.compute_loss, so it would be "
                "unweighted. A subclass must call super().compute_loss(), with the model in training mode."
            )
        self.waiting.popleft()
        self._weighed = None

    @torch.no_grad()
    def record(self, epoch: int) -> None:
        """After the optimizer's step, since a SIGTERM checkpoint just before it must not hold these visits."""
        seen = self._all
        assert seen is not None
        self.recorder.record(seen, epoch)
        self.weigher.add_step(seen.weights, seen.visits.rivalry, seen.kept)
        self.normaliser.finish(seen.shares.sum(), seen.targets.sum())
        self._clear()


def _joined(parts: list[Seen]) -> Seen:
    return parts[0] if len(parts) == 1 else each_field(lambda *values: torch.cat(values), *parts)
