"""One run of training: builds the parts of its steps, follows Trainer's events, and saves the parts' state."""

from collections.abc import Iterator, Mapping, Sequence, Sized
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object
from torch import nn
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import unwrap_peft_model

from ..epochs import steps_per_epoch
from ..finetuning.adversarial import Adversary
from ..finetuning.averaging import ParameterAverage
from ..finetuning.config import FineTuningConfig
from ..finetuning.freezing import frozen
from ..finetuning.groups import find_layer_groups
from ..finetuning.pull import PredictionPull
from ..finetuning.technique import Technique
from ..finetuning.unfreezing import GradualUnfreezing
from ..history.history import LossHistory
from ..history.resuming import resumed_history
from ..history.storage import PRIVATE_FOLDER
from ..history.table import SPARE
from ..messages import warn
from ..rows import columns, replaying, sharing
from ..rows.extents import Layout
from ..rows.lines import Lines
from ..rows.tagging import Tags
from ..rows.training_set import Rows, TrainingSet
from ..tensors import each_field
from ..weighting import advice
from ..weighting.config import WeightingConfig
from ..weighting.weigher import Weigher
from . import refusals, scoring
from .alarms import Alarms
from .exchange import Exchange
from .extras import Extras, Parent, ParentsLoss
from .objective import Normaliser
from .padding.lookups import adding_rows, lookup_tables
from .padding.skipper import Skipper
from .recording import Recorder
from .stepper import Piece, Stepper

FIRST_STEPS = 2  # in which every check is read at once
PATIENCE = 20  # steps without any weight, after which the user is told


def _techniques(
    model: nn.Module, finetuning: FineTuningConfig, weighting: WeightingConfig, checkpoint: str | None
) -> Iterator[Technique]:
    stored = Path(checkpoint, PRIVATE_FOLDER) if checkpoint else None
    yield ParameterAverage(model, finetuning.average_parameters, stored)
    if finetuning.gradual_unfreezing:
        with frozen(model, finetuning.freeze):
            groups = find_layer_groups(model, finetuning.layer_groups)
        yield GradualUnfreezing(groups)
    if weighting.prediction_pull:
        yield PredictionPull(weighting.prediction_pull)
    if finetuning.adversarial:
        yield Adversary(model, finetuning.adversarial, finetuning.adversarial_easing)


def _chosen(rows: Sequence[Rows], places: np.ndarray) -> Rows:
    return each_field(lambda *parts: np.concatenate(parts)[places], *rows)


class Run(TrainerCallback):
    def __init__(
        self,
        trainer: Any,
        model: nn.Module,
        loader: Any,
        checkpoint: str | None,
        keep_traces: bool,
        parents_loss: ParentsLoss | None,
        subclassed: bool,
        skipper: Skipper | None,
        lines: Lines | None,
    ) -> None:
        """`subclassed` says whether any class but ours has a say in the step."""
        args, config, bare = trainer.args, trainer.weighting, unwrap_peft_model(model)
        self.config, self.finetuning, self.checkpoint = config, trainer.finetuning, checkpoint
        self.model_config, self.subclassed = getattr(bare, "config", None), subclassed
        if lines and lines.dataset is not trainer.train_dataset:
            raise ValueError("train_dataset was replaced after it was prepared. Pass the new one to a new trainer.")
        self.most_in_a_line = lines.most if lines else 1
        rows = lines.rows if lines else trainer.train_dataset
        self.data = TrainingSet(rows, trainer.data_collator, bare, config.id_column, config.weight_column)
        if self.data.stream:
            advice.refuse_on_streams(config, isinstance(self.data.dataset, Sized))
        self.history = self._open_history(keep_traces, columns.order_digest(trainer.train_dataset))
        self.history.table.to(args.device)
        self.skipper, self.is_cut, self.grouped = skipper, False, model
        if "global_step" in self.history.notes and "may_cut" not in self.history.notes:
            self._go_on_as_the_first_release(model, bare)
        else:
            self.history.notes["may_cut"] = True
        self.techniques = list(_techniques(self.grouped, self.finetuning, config, checkpoint))

        self.alarms = Alarms()
        rounding = scoring.autocast_rounding(args.device, trainer.accelerator.mixed_precision)
        smoothing = args.label_smoothing_factor if trainer.label_smoother else 0.0
        most_rows = sharing.most_rows(loader, args.gradient_accumulation_steps)
        most_rows = most_rows and most_rows * self.most_in_a_line
        self.parent = Parent(parents_loss, rounding)
        self.stepper = Stepper(
            scoring.Scorer(model, Layout.of(model, trainer.label_names), smoothing, rounding, self.alarms),
            Extras(rounding, self.alarms),
            Weigher(config, self.data.dataset, self._label_names(), args.device),
            self.techniques,
            Normaliser([], args.device),
            Exchange(trainer.accelerator.num_processes, most_rows),
            Recorder(self.history.table, has_slots=not self.data.stream or config.id_column is not None),
            self.alarms,
            refusals.gradient_owner(trainer),
            watch_labels=bool(checkpoint) and config.id_column is None,
        )
        self.stateful: list[Any] = [self.stepper.weigher, self.stepper.normaliser]
        for part in self.stateful:
            part.load_state_dict(self.history.notes)
        self.steps = self.batches_left = 0

    def _go_on_as_the_first_release(self, model: nn.Module, bare: nn.Module) -> None:
        """Its checkpoints resume to the parameters that it would have reached."""
        self.grouped = bare
        if self.skipper:
            self.skipper.obstacle = "the checkpoint's run had whole batches, and pieces would change its dropout"
        if self.finetuning.layerwise_lr_decay and len(list(model.parameters())) > len(list(bare.parameters())):
            warn("The checkpoint's optimizer lacks the PEFT prompt, which stays untrained. Start anew to train it.")

    def _label_names(self) -> Mapping[int, str]:
        return getattr(self.model_config, "id2label", None) or {}

    def _open_history(self, keep_traces: bool, order_digest: int | None) -> LossHistory:
        history = LossHistory(len(self.data.ids), self.data.ids if self.config.id_column else None, keep_traces)
        history.notes = {"rule": self.config.rule_name, "order_digest": order_digest}
        return resumed_history(self.checkpoint, history, self.data.stream) if self.checkpoint else history

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kw: Any) -> None:
        refusals.require_rates_applied(kw["optimizer"], kw["lr_scheduler"], self.finetuning)
        self.stepper.normaliser.parameters = list(kw["model"].parameters())  # FSDP may have replaced them
        self.tables = lookup_tables(kw["model"])
        self.state, self.epoch_length = state, steps_per_epoch(args, kw["train_dataloader"])
        # `state.epoch` is a share of the steps on a stream, and is left mid-way by an epoch that was cut short.
        self.epoch = state.global_step // self.epoch_length if self.epoch_length else 0
        rows_per_step = state.train_batch_size * args.gradient_accumulation_steps * self.stepper.exchange.processes
        epochs = state.num_train_epochs if self.epoch_length else None
        rows_per_step *= self.most_in_a_line
        for message in advice.surprises(self.config, epochs, rows_per_step, self.stepper.recorder.has_slots):
            warn(message)
        if args.push_to_hub and args.hub_strategy in ("checkpoint", "all_checkpoints"):
            warn(
                "This hub_strategy uploads whole checkpoints, with each row's id, label and losses, so that they can "
                'be resumed. hub_strategy="every_save" keeps those on this machine.'
            )
        if self.checkpoint and state.global_step < state.max_steps:
            within = not self.epoch_length or bool(state.global_step % self.epoch_length)
            causes = list(replaying.differences(args, kw["train_dataloader"], self.checkpoint, within))
            if not self.epoch_length and len(self.history.table.weight_counts) > 1:
                causes.append("Trainer skips no further than a stream's first pass. Give the stream a length.")
            for cause in causes:
                warn(f"This resume may not end as the unbroken run would: {cause}")

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        self.epoch += 1

    def open_step(self, batches: Sequence[Mapping], tags: Sequence[Tags]) -> None:
        rows = [self.data.identify(one, check_labels=not self.subclassed) for one in tags]
        rows = list(map(self._with_slots, rows)) if self.data.stream else rows
        if self.skipper and self.stepper.met_extra_term:
            self.skipper.obstacle = self.skipper.obstacle or "the loss has a term that may depend on the whole batch"
        cuts = self.skipper.pieces(batches, [one.extents for one in tags]) if self.skipper else None
        self.batches_left, self.is_cut = len(batches), bool(cuts)
        numbers = np.arange(len(batches))
        origins = numbers.repeat([len(one.slots) for one in rows])
        whole = map(Piece, batches, rows, numbers[:, None])
        pieces = [Piece(cut.inputs, _chosen(rows, cut.rows), origins[cut.rows]) for cut in cuts] if cuts else whole
        if self.epoch_length:
            self.stepper.open(list(pieces), len(batches) > 1, self.epoch, self.state.num_train_epochs)
        else:
            self.stepper.open(list(pieces), len(batches) > 1, self.state.global_step + 1, self.state.max_steps)

    def _with_slots(self, rows: Rows) -> Rows:
        """A stream's rows get their slots as they come, in the same order in every process."""
        if self.config.id_column is None:
            return replace(rows, slots=np.full(len(rows.slots), SPARE))
        self.history.table.find(gather_object(rows.names.tolist()), add=True)
        return replace(rows, slots=self.history.table.find(rows.names.tolist()))

    @contextmanager
    def around_pass(self, number: int, inputs: Mapping[str, Any]) -> Iterator[None]:
        with adding_rows(self.tables if self.is_cut or number else ()), ExitStack() as stack:
            for technique in self.techniques:
                stack.enter_context(technique.around_pass(number, inputs))
            yield

    def on_substep_end(self, *_: Any, **__: Any) -> None:
        self.batches_left -= 1
        if not (self.is_cut and self.batches_left):  # a cut step's pieces all run with its last micro-batch
            self.stepper.close_piece()

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        self.on_substep_end()

    def on_optimizer_step(self, *_: Any, **__: Any) -> None:
        self.stepper.record(self.epoch)
        self.steps += 1
        self.alarms.eager = self.steps < FIRST_STEPS
        if self.steps == min(PATIENCE, self.epoch_length or PATIENCE, self.state.max_steps):
            self.alarms.warn_if(
                self.stepper.normaliser.mean_weight == 0,
                f"No row of the first {self.steps} steps had both a target and a weight, so nothing was learnt from "
                "them. Check that the labels are not all -100, and that truncation leaves some.",
            )

    def statistics(self) -> dict[str, float]:
        self.alarms.read()
        return self.stepper.recorder.take_statistics()

    @contextmanager
    def for_evaluation(self) -> Iterator[None]:
        self.alarms.read()
        with ExitStack() as stack:
            for technique in self.techniques:
                stack.enter_context(technique.for_evaluation())
            yield

    def save(self, folder: str, args: TrainingArguments, finished: bool = False) -> None:
        self.alarms.read()
        notes, labels = self.history.notes, self._label_names()
        notes["global_step"] = self.state.global_step
        for part in self.stateful:
            notes |= part.state_dict()
        if finished:
            notes["task"] = getattr(self.stepper.scorer.task, "name", None)
            notes |= {"labels": [labels[row] for row in sorted(labels)], "log_history": self.state.log_history}
        if args.should_save:
            self.history.save(folder)
            for technique in [] if finished else self.techniques:
                technique.save(Path(folder, PRIVATE_FOLDER), resumable=not args.save_only_model)

    def close(self) -> None:
        self.history.table.to(torch.device("cpu"))
