"""One weighted optimizer step.

With r a row's weight and f its loss, the step minimizes Σ r·f / Σ r over the rows of all micro-batches and processes.
A row with n targets, such as tokens, counts n times. A row goes through these stages:

1. `OptimizerStep.__init__` looks up its history.
2. `OptimizerStep.loss` gets its loss f from `RowScorer.score`, and its weight from `Weigher.weigh`.
3. The same method returns the micro-batch's normalized loss, which Trainer backpropagates.
4. `OptimizerStep.finish` hands f to `LossHistoryCallback`, which records it after the optimizer has stepped.

Trainer averages over the micro-batches, and DDP over the processes. So each micro-batch returns its own Σ r·f, divided
by the mean Σ r of all of them. That divisor is found in one of two ways:

- As the step goes. The divisor is the mean so far, and the accumulated gradients are rescaled whenever it changes.
- Ahead of the step, where the gradients cannot be rescaled. See `OptimizerStep.weigh_ahead`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from accelerate.utils import reduce
from torch import Tensor

from ..history.table import SCRATCH_SLOT, RowHistory, Visits
from ..history.tagging import BatchRows
from ..utils.messages import InputError
from ..utils.tensors import (
    concatenate_fields,
    gather_fields,
    map_fields,
    on_device,
    preserved_random_state,
    widest_float,
)
from ..utils.workarounds import replaced, running_statistics_kept, scale_gradients
from ..weighting.weigher import RowWeights, rule_inputs
from .run import BYPASSED_MESSAGE, TrainingRun
from .scoring import ForwardPass, ScoredBatch
from .tasks import LabelMargins

Preview = Callable[[Mapping[str, Tensor]], None]


@dataclass
class MicroBatch:
    """A micro-batch and its rows. The last three fields are set once, and reused by any further pass over it."""

    inputs: Mapping[str, Tensor]
    rows: BatchRows
    slots: Tensor  # the rows' places in the history, on the device
    history: RowHistory
    weights: RowWeights | None = None
    coefficients: Tensor | None = None  # what each row's loss is multiplied by: its r over the divisor
    logged_loss_correction: Tensor | None = None


@dataclass(frozen=True)
class StepRecords:
    """What a step has computed for some rows. Every tensor has one entry a row."""

    slots: Tensor
    weights: RowWeights
    losses: Tensor
    train_losses: Tensor  # the losses, with any terms that techniques add
    margins: LabelMargins | None
    probs: Tensor | None  # every class's probability, under `prediction_pull`


class OptimizerStep:
    """Computes the weighted loss of each micro-batch of one optimizer step.

    The trainer builds one in `get_batch_samples`, and calls `loss` and at last `finish` from `compute_loss`.
    """

    def __init__(self, run: TrainingRun, batches: Sequence[Mapping[str, Tensor]], rows: Sequence[BatchRows]) -> None:
        self.run = run
        self.number = run.steps_taken
        self.device = run.setup.args.device
        self.batches: list[MicroBatch] = []
        for inputs, batch_rows in zip(batches, rows):
            slots = on_device(batch_rows.slots, self.device)
            self.batches.append(MicroBatch(inputs, batch_rows, slots, run.history.table.recall(slots)))
        self.position = 0  # of the micro-batch that Trainer is at
        self._previewing = False
        self._weighed_ahead = False
        self._divisor: Tensor | None = None
        self._records: list[StepRecords] = []  # this process's, for each micro-batch so far
        self._returned_losses: list[Tensor] = []  # the losses of those micro-batches
        self._all_records: StepRecords | None = None  # every process's, from the last micro-batch on

    @property
    def is_first_pass(self) -> bool:
        """Whether the next forward pass is the one that is recorded for the current micro-batch."""
        return not self._previewing and self.batches[self.position].coefficients is None

    def may_pack_logits(self, inputs: Mapping[str, Tensor]) -> bool:
        """Whether the model may leave the padding out of its logits: only we read them, and no rows are joined."""
        num_rows = len(self.batches[self.position].slots)
        return len(inputs.get("attention_mask", ())) == num_rows and not self.run.setup.has_custom_loss(training=True)

    def loss(self, forward: ForwardPass) -> Tensor:
        """Return the weighted loss of the current micro-batch. The step minimizes the mean of these."""
        batch = self.batches[self.position]
        scored = self.run.scorer.score(forward, batch.rows)
        if batch.weights is None:
            batch.weights = self._weigh_scored(batch, scored, self.run.scorer.labels(forward.inputs, len(batch.slots)))
        if self._previewing:
            return scored.train_losses.mean()

        for technique in self.run.techniques:
            technique.on_scored(scored.inputs, scored.scores)
        train_losses = sum(
            self.run.weigher.extra_losses(scored.inputs, batch.slots, batch.history), scored.train_losses
        )

        if batch.coefficients is None:
            self._keep_records(batch, batch.weights, scored, train_losses.detach())
            batch.coefficients = (batch.weights.totals / self._update_divisor()).to(train_losses)
        loss = (batch.coefficients * train_losses).sum()
        if len(self._returned_losses) == self.position:  # the first pass over this micro-batch
            self._returned_losses.append(loss.detach())
            batch.logged_loss_correction = self._logged_loss_correction()
        if batch.logged_loss_correction is not None:
            loss = loss + batch.logged_loss_correction
        return loss if scored.aux_loss is None else loss + scored.aux_loss

    # Weighing

    @torch.no_grad()
    def _weigh_scored(self, batch: MicroBatch, scored: ScoredBatch, labels: Tensor) -> RowWeights:
        """Weigh a micro-batch from the scores of its forward pass."""
        scores = map_fields(lambda values: values.detach().to(self.device), scored.scores)
        assert self.run.scorer.task is not None
        self.run.weigher.set_task(self.run.scorer.task, scored.inputs.logits.shape[-1:].numel())
        if scores.margins and self.run.checks_labels:
            self.run.reads.defer(
                partial(_refuse_changed_labels, batch.rows), batch.history.label, scores.margins.labels
            )
        return self._weigh(batch, labels, scores.num_targets, scores.losses, scores.margins)

    def _weigh(
        self, batch: MicroBatch, labels: Tensor, num_targets: Tensor, losses: Tensor, margins: LabelMargins | None
    ) -> RowWeights:
        inputs = rule_inputs(labels.to(self.device), losses, margins, batch.history, *self.run.progress())
        num_targets = num_targets.to(self.device, widest_float(self.device))
        if not batch.rows.is_real.all():  # a repeat that only fills up the last batch counts for nothing
            num_targets = num_targets * on_device(batch.rows.is_real, self.device)
        weights = self.run.weigher.weigh(inputs, num_targets, batch.rows.fixed_weights)
        self.run.check_weights(weights.values, batch.rows)
        return weights

    @property
    def _cannot_rescale(self) -> bool:
        return len(self.batches) > 1 and (self.run.scorer.has_aux_loss or not self.run.setup.can_rescale_gradients)

    def weigh_ahead(self, first_inputs: Mapping[str, Tensor], preview: Preview) -> None:
        """Before the first backward pass, weigh every row, if the accumulated gradients could not be rescaled.

        That is so where an engine such as FSDP owns them, or where they also hold a term that is not weighted.
        `preview` runs a micro-batch through `compute_loss`. It is not needed for a rule that ignores the present loss.
        """
        run = self.run
        if len(self.batches) == 1 or self._divisor is not None:
            return
        if run.steps_taken > 0 and not self._cannot_rescale:
            return

        totals = []
        # The passes that follow get the same dropout, so the weights are those that they would have given.
        with torch.no_grad(), preserved_random_state(self.device), running_statistics_kept(run.model):
            for position, batch in enumerate(self.batches):
                inputs = first_inputs if position == 0 else batch.inputs
                weights = self._weigh_before_step(position, inputs, preview)
                if not self._cannot_rescale:  # the run's first pass has shown that there is no auxiliary loss
                    batch.weights = None
                    return
                totals.append(weights.totals)
        total = reduce(torch.cat(totals).sum(), "sum")
        self._divisor = _positive_mean(total, len(self.batches) * run.setup.num_processes)
        self._weighed_ahead = True
        run.decide_on_previews()

    def _weigh_before_step(self, position: int, inputs: Mapping[str, Tensor], preview: Preview) -> RowWeights:
        """Weigh one micro-batch from its labels alone if the rule allows that, and otherwise from a preview."""
        batch = self.batches[position]
        if self.run.can_weigh_from_labels:
            labels = self.run.scorer.labels(inputs, len(batch.slots))
            num_targets = self.run.scorer.count_targets(inputs, len(batch.slots))
            batch.weights = self._weigh(
                batch, labels, num_targets, torch.zeros(len(num_targets), device=self.device), None
            )
        else:
            copied = {name: value.clone() if isinstance(value, Tensor) else value for name, value in inputs.items()}
            with replaced(self, position=position, _previewing=True):
                preview(copied)  # a subclass may change its inputs in place
        if batch.weights is None:
            raise RuntimeError(BYPASSED_MESSAGE.format("compute_loss"))
        return batch.weights

    # Normalizing

    def _keep_records(self, batch: MicroBatch, weights: RowWeights, scored: ScoredBatch, train_losses: Tensor) -> None:
        """Keep the micro-batch's records for `finish`. After the last one, exchange them between the processes."""
        if len(self._records) != self.position:
            raise RuntimeError(BYPASSED_MESSAGE.format("compute_loss"))
        probs = scored.inputs.logits.detach().float().softmax(1) if self.run.weighting.prediction_pull else None
        records = StepRecords(
            batch.slots, weights, scored.scores.losses.detach(), train_losses, scored.scores.margins, probs
        )
        self._records.append(map_fields(lambda values: values.to(self.device), records))
        if len(self._records) == len(self.batches):
            # Every process learns of every row, and so all keep the same history.
            self._all_records = gather_fields(concatenate_fields(self._records), self.run.max_rows_per_process)

    def _update_divisor(self) -> Tensor:
        """Return the mean Σ r of the micro-batches so far, and rescale the accumulated gradients to match it.

        At the last micro-batch, the mean covers those of all processes.
        """
        if self._weighed_ahead and self._divisor is not None:
            return self._divisor
        if self._cannot_rescale:
            raise RuntimeError(
                BYPASSED_MESSAGE.format("training_step") + ' A model that returns "aux_loss" must do so in every pass.'
            )
        if self._all_records is None:
            total = torch.cat([records.weights.totals for records in self._records]).sum()
            divisor = _positive_mean(total, len(self._records))
        else:
            divisor = _positive_mean(
                self._all_records.weights.totals.sum(), len(self.batches) * self.run.setup.num_processes
            )
        if self._divisor is not None:
            scale_gradients(self.run.model.parameters(), self._divisor / divisor)
        self._divisor = divisor
        return divisor

    def _logged_loss_correction(self) -> Tensor | None:
        """Return a constant that makes the loss which Trainer logs the whole step's, in every process.

        The earlier micro-batches were divided by provisional divisors. It is added to the last, and None otherwise.
        """
        processes = self.run.setup.num_processes
        if self._all_records is None or self._divisor is None or len(self.batches) * processes == 1:
            return None
        total = (self._all_records.weights.totals * self._all_records.train_losses).sum()
        returned = torch.stack(self._returned_losses).sum()
        return ((total / self._divisor / processes).to(returned) - returned).nan_to_num(0, 0, 0)

    # Recording

    @property
    def is_ready_to_finish(self) -> bool:
        """Whether every micro-batch has been weighted, and `finish` has not been called yet."""
        return self._all_records is not None and self.run.commit_step is None

    @torch.no_grad()
    def finish(self) -> tuple[Visits, Tensor]:
        """Return the visits of all processes, and which of them count: those with a target and a finite loss.

        The weigher and the log's statistics get them too, once the optimizer has stepped.
        """
        run = self.run
        records = self._all_records
        assert records is not None
        weights = records.weights
        kept = (weights.num_targets > 0) & (records.losses.abs() < torch.inf)
        # Over the step's targets, these have the mean 1.
        normalized = weights.values / _positive_mean(weights.totals.sum(), 1) * weights.num_targets.sum()

        def commit() -> None:
            run.weigher.add_step(weights, records.margins, kept)
            run.reads.defer(run.statistics.add_step, kept, records.losses, weights.num_targets, normalized)

        run.commit_step = commit
        slots = records.slots.where(kept, SCRATCH_SLOT)
        return Visits(slots, records.losses, normalized, records.margins, records.probs), kept


class TrackedBatches(list):
    """The micro-batches as Trainer gets them. Its loop over them tells the step which one is current.

    A count of calls would not do, since a subclass may replace `training_step`, or call it twice for one batch.
    """

    def __init__(self, step: OptimizerStep) -> None:
        super().__init__(batch.inputs for batch in step.batches)
        self.step = step

    def __iter__(self) -> Iterator[Mapping[str, Tensor]]:
        for position, inputs in enumerate(super().__iter__()):
            self.step.position = position
            yield inputs


def _positive_mean(total: Tensor, count: int) -> Tensor:
    """Return `total / count`, but never 0, so that weights which are all 0 can be divided by it."""
    if count > 1:
        total = total / count
    return total.clamp(min=torch.finfo(total.dtype).tiny)


def _refuse_changed_labels(rows: BatchRows, before: Sequence[float], now: Sequence[float]) -> None:
    for row_id, old, new in zip(rows.ids, before, now):
        if old >= 0 and old != new:  # a row without a visit has the label -1
            raise InputError(
                f"Row {row_id} has another label than before the resume, so the rows may have been reordered, and "
                "would get other rows' histories. Restore the data, or delete the checkpoint's loss history to go on "
                "with an empty one. With an id_column, histories follow their rows."
            )
