"""What lasts for one run of training: the parts that its steps use, and their saved state."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import ExitStack, contextmanager
from dataclasses import InitVar, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object, reduce
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_callback import CallbackHandler
from transformers.trainer_utils import unwrap_peft_model

from ..finetuning import Technique
from ..finetuning.adversarial import AdversarialPass
from ..finetuning.averaging import ParameterAverage
from ..finetuning.config import FineTuningConfig
from ..finetuning.layer_groups import LayerGroups, find_layer_groups, frozen
from ..finetuning.schedules import GradualUnfreezing
from ..history import columns, samplers
from ..history.history import LossHistory
from ..history.storage import PRIVATE_FOLDER, model_to_group
from ..history.table import SCRATCH_SLOT
from ..history.tagging import BatchRows, PackedRowIndex, RowTags, TrainingSet
from ..padding.cpu import KeptEmbeddingGradients
from ..utils.messages import warn
from ..utils.tensors import DeferredReads, on_device
from ..utils.workarounds import steps_per_epoch
from ..weighting import config as checks
from ..weighting.config import WeightingConfig
from ..weighting.weigher import Weigher
from .scoring import RowScorer
from .setup import TrainingSetup, require_rates_applied

IMMEDIATE_CHECK_STEPS = 2  # in this many first steps, no check is deferred
CHECK_INTERVAL = 50  # later checks wait at most this many steps
WARN_IF_NO_WEIGHT_AFTER = 20  # steps
BYPASSED_MESSAGE = (
    "A training batch did not pass through InstanceWeightedTrainer.{0}, so it cannot be weighted. A subclass must "
    "call super().{0}(), with the model in training mode."
)


class WeightStatistics:
    """Averages over the steps between two log entries: the unweighted loss, the weights' std, and (Σ w)² / Σ w²."""

    NAMES = ("plain_loss", "weight_std", "effective_sample_size")

    def __init__(self) -> None:
        self.has_seen_weight = False  # whether any row of the run had both a target and a weight
        self._sums = np.zeros(len(self.NAMES))
        self._steps = 0

    def add_step(self, kept: np.ndarray, losses: np.ndarray, num_targets: np.ndarray, weights: np.ndarray) -> None:
        rows = np.flatnonzero(kept)
        if len(rows) == 0:
            return
        weights = weights[rows]
        effective_size = 0.0
        if weights.any():
            self.has_seen_weight = True
            effective_size = weights.sum() ** 2 / (weights @ weights)
        self._sums += [np.average(losses[rows], weights=num_targets[rows]), weights.std(), effective_size]
        self._steps += 1

    def pop_means(self) -> dict[str, float]:
        """Return the means over the steps since the last call."""
        means = dict(zip(self.NAMES, (self._sums / self._steps).tolist())) if self._steps else {}
        self._sums = np.zeros(len(self.NAMES))
        self._steps = 0
        return means


@dataclass(kw_only=True, eq=False, repr=False)
class TrainingRun(TrainerCallback):
    """The objects that one call of `train()` shares between its steps: history, scorer, weigher and techniques."""

    setup: TrainingSetup
    weighting: WeightingConfig
    finetuning: FineTuningConfig
    model: nn.Module  # without DDP's or DeepSpeed's wrapper
    data: TrainingSet
    packed_rows: PackedRowIndex | None  # set where the loader gives TRL's sequences, and not the user's rows
    history: LossHistory
    loader: InitVar[DataLoader]
    checkpoint: str | None  # that the run resumes from

    def __post_init__(self, loader: DataLoader) -> None:
        setup = self.setup
        base_model = unwrap_peft_model(self.model)
        self.rows_per_sequence = self.packed_rows.max_rows_per_sequence if self.packed_rows else 1
        max_sequences = samplers.max_rows_per_process(loader, setup.args.gradient_accumulation_steps)
        self.max_rows_per_process = None if max_sequences is None else max_sequences * self.rows_per_sequence
        self.rows_may_repeat = self.packed_rows is not None or not samplers.draws_each_row_once(loader)
        # Without ids, a label that differs from the history's shows that the rows were reordered before a resume.
        self.checks_labels = self.checkpoint is not None and self.data.ids is None
        self.history.table.to(setup.args.device)

        self.reads = DeferredReads()
        self.statistics = WeightStatistics()
        self.scorer = RowScorer(self.model, setup, self.weighting.is_unweighted, self.reads)
        self.weigher = Weigher(self.weighting, self.data.dataset, base_model, setup.args.device, self.history.notes)
        self.techniques = list(self._build_techniques())
        self.passes_per_batch = 1 + sum(technique.extra_passes for technique in self.techniques)
        keeps_gradients = self.finetuning.skip_padding and setup.owns_gradients
        self.kept_gradients = KeptEmbeddingGradients(self.model) if keeps_gradients else None

        self.steps_taken = 0  # since this run began or resumed
        self.earlier_loss_sum = self.history.notes.loss_sum
        self.commit_step: Callable[[], None] | None = None  # set once all of a step's micro-batches are weighted
        self.can_weigh_from_labels = False  # whether `OptimizerStep.weigh_ahead` can do without a forward pass

    def layer_groups(self) -> LayerGroups:
        """Return the layer groups. After a resume they are those that the optimizer was saved with."""
        model = model_to_group(self.model, self.history.notes, bool(self.finetuning.layerwise_lr_decay))
        with frozen(model, self.finetuning.freeze):
            return find_layer_groups(model, self.finetuning.layer_groups)

    def _build_techniques(self) -> Iterator[Technique]:
        finetuning = self.finetuning
        private_folder = Path(self.checkpoint, PRIVATE_FOLDER) if self.checkpoint else None
        yield ParameterAverage(self.model, finetuning.average_parameters, private_folder)
        if finetuning.gradual_unfreezing:
            yield GradualUnfreezing(self.layer_groups())
        if finetuning.adversarial:
            yield AdversarialPass(self.model, finetuning.adversarial, finetuning.adversarial_easing)

    # Trainer's events

    @contextmanager
    def attached_to(self, handler: CallbackHandler) -> Iterator[None]:
        """Within this context, the run and its techniques are the handler's first callbacks, and `freeze` applies."""
        with ExitStack() as stack:
            stack.callback(self.history.table.to, torch.device("cpu"))
            for callback in reversed([self, *self.techniques]):
                handler.callbacks.insert(0, callback)
                stack.callback(handler.remove_callback, callback)
            stack.enter_context(frozen(self.model, self.finetuning.freeze))
            yield

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        require_rates_applied(kwargs["optimizer"], kwargs["lr_scheduler"], self.finetuning)
        loader = kwargs["train_dataloader"]
        self.state = state
        self.epoch_length = steps_per_epoch(args, loader)
        # `state.epoch` is a share of the steps on a stream, and is left mid-way by an epoch that was cut short.
        self.epoch = state.global_step // self.epoch_length if self.epoch_length else 0

        rows_per_step = state.train_batch_size * args.gradient_accumulation_steps * self.rows_per_sequence
        if not args.accelerator_config.split_batches:
            rows_per_step *= self.setup.num_processes
        checks.refuse_cancelled_weights(self.weighting, rows_per_step)
        epochs = state.num_train_epochs if self.epoch_length else None
        for message in checks.rule_warnings(
            self.weighting, epochs, rows_per_step, self.data.has_history, self.finetuning.fit_head_first
        ):
            warn(message)
        if args.push_to_hub and args.hub_strategy in ("checkpoint", "all_checkpoints"):
            warn(
                "This hub_strategy uploads whole checkpoints, with each row's id, label and losses, so that they can "
                'be resumed. hub_strategy="every_save" keeps those on this machine.'
            )
        if self.checkpoint and state.global_step < state.max_steps:
            self._warn_of_inexact_resume(self.checkpoint, loader)

    def _warn_of_inexact_resume(self, checkpoint: str, loader: DataLoader) -> None:
        within_epoch = not self.epoch_length or self.state.global_step % self.epoch_length > 0
        causes = list(samplers.inexact_resume_causes(self.setup.args, loader, checkpoint, within_epoch))
        if not self.epoch_length and len(self.history.table.weight_counts) > 1:
            causes.append("Trainer skips no further than a stream's first pass. Give the stream a length.")
        for cause in causes:
            warn(f"This resume may not end as the unbroken run would: {cause}")

    def on_epoch_begin(self, *args: object, **kwargs: object) -> None:
        self.epoch += 1
        self.data.require_same_order()

    def on_pre_optimizer_step(self, *args: object, **kwargs: object) -> None:
        if self.commit_step is None:
            raise RuntimeError(BYPASSED_MESSAGE.format("compute_loss"))

    def on_optimizer_step(self, *args: object, **kwargs: object) -> None:
        """Count the step, and run the deferred checks if they are due."""
        assert self.commit_step is not None
        self.commit_step()
        self.commit_step = None
        self.steps_taken += 1
        self.reads.immediate = self.steps_taken < IMMEDIATE_CHECK_STEPS
        is_time_to_warn = self.steps_taken == min(
            WARN_IF_NO_WEIGHT_AFTER, self.epoch_length or WARN_IF_NO_WEIGHT_AFTER, self.state.max_steps
        )
        if is_time_to_warn or self.steps_taken % CHECK_INTERVAL == 0:
            self.reads.flush()
        if is_time_to_warn and not self.statistics.has_seen_weight:
            warn(
                f"No row of the first {self.steps_taken} steps had both a target and a weight, so nothing was learnt "
                "from them. Check that the labels are not all -100, and that truncation leaves some."
            )

    # For each step

    def progress(self) -> tuple[int, int]:
        """Return the epoch, from 1, and the number of epochs. A stream of unknown length counts steps instead."""
        if self.epoch_length:
            return self.epoch, self.state.num_train_epochs
        return self.state.global_step + 1, self.state.max_steps

    def identify(self, tags: RowTags, batch: MutableMapping[str, Tensor]) -> BatchRows:
        """Return the ids, history slots and fixed weights of the rows that a batch's tags stand for."""
        if self.packed_rows:
            tags = self.packed_rows.expand(tags, batch)
        rows = self.data.identify(tags, check_labels=not self.setup.may_change_labels)
        if not self.data.is_stream:
            return rows
        if not self.data.has_history:
            return replace(rows, slots=np.full(len(rows.slots), SCRATCH_SLOT))
        # A stream's rows get their slots as they come, in the same order in every process.
        self.history.table.slots_of(gather_object(rows.ids), add=True)
        return replace(rows, slots=self.history.table.slots_of(rows.ids))

    @contextmanager
    def around_pass(self, pass_index: int, inputs: Mapping[str, Tensor]) -> Iterator[None]:
        with ExitStack() as stack:
            if self.kept_gradients:
                stack.enter_context(self.kept_gradients.in_use())
            for technique in self.techniques:
                stack.enter_context(technique.around_pass(pass_index, inputs))
            yield

    def check_weights(self, weights: Tensor, rows: BatchRows) -> None:
        """Defer a check that the weights are finite and at least 0."""
        source = f'The rule "{self.weighting.rule_name}"'
        self.reads.defer(partial(columns.check_weights, ids=rows.ids, source=source), weights)
        if self.weigher.spec.needs_cpu:  # the host has waited for this rule already
            self.reads.flush()

    def decide_on_previews(self) -> None:
        """Decide whether later steps can do without a preview. All processes must make the same forward passes."""
        if not (self.can_weigh_from_labels or self.weigher.spec.needs_loss or self.setup.may_change_labels):
            ready = reduce(on_device(int(self.scorer.can_count_targets), self.setup.args.device), "sum")
            self.can_weigh_from_labels = ready.item() == self.setup.num_processes

    # Between steps

    def pop_statistics(self) -> dict[str, float]:
        """Return the figures for Trainer's log, as means over the steps since the last call."""
        self.reads.flush()
        return self.statistics.pop_means() | self.weigher.logged_settings(*self.progress())

    @contextmanager
    def for_evaluation(self) -> Iterator[None]:
        self.reads.flush()
        with ExitStack() as stack:
            for technique in self.techniques:
                stack.enter_context(technique.for_evaluation())
            yield

    def save(self, folder: str, loss_sum: float, finished: bool = False) -> None:
        """Save the history, and for a checkpoint the techniques' state. `loss_sum` is of this call's steps."""
        self.reads.flush()
        notes = self.history.notes
        notes.global_step = self.state.global_step
        notes.loss_sum = self.earlier_loss_sum + loss_sum
        self.weigher.save_to(notes)
        if finished:
            if self.scorer.task:  # a resume from the last step has scored nothing
                notes.task = self.scorer.task.name
            id2label = getattr(self.scorer.config, "id2label", None) or {}
            notes.labels = [id2label[label] for label in sorted(id2label)]
            notes.log_history = self.state.log_history
        if not self.setup.args.should_save:
            return
        self.history.save(folder)
        if not finished:
            for technique in self.techniques:
                technique.save(Path(folder, PRIVATE_FOLDER), resumable=not self.setup.args.save_only_model)
