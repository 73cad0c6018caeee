"""The trainers. sft.py has the one for TRL.

A training row passes these methods: `_get_dataloader` tags it with its position, `get_batch_samples` looks up its
history, and `compute_loss` weights its loss and hands that to `LossHistoryCallback`, which manages the history.
"""

import os
from collections.abc import Callable, Iterator, Mapping, Sized
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import asdict, replace
from functools import partial, wraps
from pathlib import Path
from typing import Any, Literal

import datasets
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset
from transformers import Seq2SeqTrainer, Trainer, TrainingArguments
from transformers.trainer_utils import TrainOutput

from . import checkpoints
from .evaluation.epochs import scoring_worst_group
from .finetuning import config as recipe
from .finetuning.config import FineTuningConfig
from .finetuning.head_fitting import fit_head
from .finetuning.layer_groups import LayerGroups, find_layer_groups, frozen
from .finetuning.schedules import SlantedTriangularLR, split_by_layer
from .finetuning.upper_layers import upper_layers
from .history import columns, samplers, tagging
from .history.callback import LossHistoryCallback
from .history.columns import AnyDataset
from .history.history import LossHistory
from .history.storage import RunNotes, read_notes
from .hub.upload import PublishingTrainer
from .padding import packed_logits, skipping_padding
from .step.optimizer_step import OptimizerStep, TrackedBatches
from .step.run import TrainingRun
from .step.scoring import ForwardPass, find_aux_loss
from .step.setup import TrainingSetup, refuse_other_libraries, refuse_unsupported
from .step.tasks import Task, find_logits
from .utils import workarounds
from .utils.files import follow_umask, weight_files
from .utils.messages import InputError, say
from .utils.workarounds import model_of, replaced
from .weighting.config import (
    WeightingConfig,
    default_rule,
    describe_rule,
    expected_task,
    refuse_on_streams,
    resumed_config,
)
from .weighting.fixed import fixed_weights
from .weighting.rules import Rule

Batch = dict[str, Any]


class InstanceWeightedTrainer(PublishingTrainer):
    """A `Trainer` that weights each training row by its loss and by the history of that loss (Wang et al. 2019).

    It takes all of `Trainer`'s arguments, and two more.

    Args:
        weighting: A rule's name, a custom rule, or a `WeightingConfig`. `"uniform"` trains as `Trainer` does.
            The default is `"soft_mixing"`, except for the tasks that `WeightingConfig` lists.
        finetuning: A `FineTuningConfig`, or `"recommended"` for the best one that was measured for this kind of model.

    Example:
        ```python
        trainer = InstanceWeightedTrainer(model, args, train_dataset=train, processing_class=tokenizer)
        trainer.train()
        trainer.loss_history.to_dataset()  # each row's losses and its last weight
        ```
    """

    lr_scheduler: torch.optim.lr_scheduler.LRScheduler | None
    model_wrapped: nn.Module
    _run: TrainingRun | None = None  # set during `train()`
    _evaluates_stock_loss = False  # set during an evaluation in which nobody else reads the logits
    _packed_rows: tagging.PackedRowIndex | None = None  # set where `train_dataset` no longer lists the user's rows

    def __init__(
        self,
        *args: Any,
        weighting: str | Rule | WeightingConfig | None = None,
        finetuning: FineTuningConfig | Literal["recommended"] | None = None,
        **kwargs: Any,
    ) -> None:
        self.weighting = weighting if isinstance(weighting, WeightingConfig) else WeightingConfig(weighting)
        self.finetuning = recipe.initial_config(finetuning)
        refuse_other_libraries(self, args[0] if args else kwargs.get("model"))
        super().__init__(*args, **kwargs)
        self._default_rule_for: Task | None = None  # the task, if it has chosen the rule
        if self.weighting.rule is None:
            self._default_rule_for = expected_task(model_of(self), self.train_dataset)
            self.weighting = replace(self.weighting, rule=default_rule(self._default_rule_for))
        if finetuning == "recommended":
            self.finetuning = recipe.recommended(model_of(self))
            say(recipe.describe(self.finetuning))
        refuse_unsupported(self, self.finetuning)
        # Trainer takes **kwargs in `forward` as a sign that the loss is already scaled for accumulation.
        self.model_accepts_loss_kwargs = False
        if self.finetuning.gradual_unfreezing:
            self.accelerator.ddp_handler.find_unused_parameters = True
        self._history_callback = self.pop_callback(LossHistoryCallback) or LossHistoryCallback()
        self.callback_handler.callbacks.insert(0, self._history_callback)  # so that the others see each step recorded
        self._has_announced_rule = False
        self._step: OptimizerStep | None = None
        self._run_cleanup = ExitStack()
        self._resumed_from: str | None = None
        self._latest_checkpoint: str | None = None
        workarounds.add_extra_callbacks(self)

    @property
    def loss_history(self) -> LossHistory:
        """The history of the current or latest `train()`. Set it to a saved one to report on a saved model."""
        return self._history_callback.history

    @loss_history.setter
    def loss_history(self, history: LossHistory) -> None:
        if not isinstance(history, LossHistory):
            raise InputError(f"loss_history takes a LossHistory, not {history!r}. Use LossHistory.load(folder).")
        if self._run:
            raise InputError("loss_history cannot be replaced during training. Resume from a checkpoint instead.")
        self._history_callback.history = history

    def layer_groups(self) -> LayerGroups:
        """Return the groups that `layerwise_lr_decay` and `gradual_unfreezing` act on. Print them for a table."""
        if self._run:
            return self._run.layer_groups()
        with frozen(self._unwrapped_model, self.finetuning.freeze):
            return find_layer_groups(self._unwrapped_model, self.finetuning.layer_groups)

    @property
    def _unwrapped_model(self) -> nn.Module:
        return self._run.model if self._run else self.accelerator.unwrap_model(self.model, keep_torch_compile=False)

    @property
    def _setup(self) -> TrainingSetup:
        return self._run.setup if self._run else TrainingSetup(self)

    def _skipping_padding(self, training: bool) -> AbstractContextManager:
        if not self.finetuning.skip_padding or not self._setup.can_change_passes:
            return nullcontext()
        setup = self._setup
        model = self._unwrapped_model
        reruns_layers = setup.uses_ddp and workarounds.has_reentrant_checkpointing(model.modules())
        fixed_passes = setup.is_sharded or reruns_layers
        custom_loss = setup.has_custom_loss(training)
        return skipping_padding(model, fixed_passes=fixed_passes, custom_loss=custom_loss, training=training)

    def _upper_layers(self) -> AbstractContextManager:
        if self._setup.is_sharded or not self._setup.can_change_passes:
            return nullcontext()
        return upper_layers(self._unwrapped_model, self.finetuning)

    # Starting a run

    def train(
        self, resume_from_checkpoint: str | bool | None = None, trial: Any = None, *args: Any, **kwargs: Any
    ) -> TrainOutput:
        self._resumed_from = checkpoints.checkpoint_to_resume(resume_from_checkpoint, self.args.output_dir)
        if self._resumed_from:
            is_named = self._default_rule_for is None
            self.weighting = resumed_config(self.weighting, is_named, read_notes(self._resumed_from))
        if self._setup.uses_ddp:
            workarounds.allow_ddp_after_evaluation(self)
        if not self._has_announced_rule and not workarounds.has_own_console(self.args):
            say(describe_rule(self.weighting, self._default_rule_for))
            self._has_announced_rule = True
        on_train_begin = self._showing_settings()(self.callback_handler.on_train_begin)
        with self._run_cleanup, replaced(self.callback_handler, on_train_begin=on_train_begin):
            output = super().train(self._resumed_from, trial, *args, **kwargs)
            assert self._run is not None
            self._run.save(self._get_output_dir(trial), self._total_loss_scalar, finished=True)
        return output._replace(training_loss=output.metrics["train_loss"])

    def set_initial_training_values(self, args: TrainingArguments, dataloader: DataLoader) -> tuple:
        # Every run comes through here with its final model: a second `train()`, a trial, a retry at a smaller batch.
        if self.is_in_train:
            self._run_cleanup.close()
            workarounds.restore_pad_token_id(model_of(self))
            self._begin_run(dataloader)
            if self.finetuning.fit_head_first and not self._resumed_from:
                collator = self._get_collator_with_removed_columns(self._user_collator(), "training")
                with self._skipping_padding(training=False):
                    table = self.loss_history.table
                    scale = self.finetuning.head_scale
                    fit_head(self._unwrapped_model, self.train_dataset, collator, self.weighting, args, table, scale)
        return super().set_initial_training_values(args, dataloader)

    def _begin_run(self, loader: DataLoader) -> None:
        rows = self._training_set()
        notes = RunNotes(
            rule=self.weighting.rule_name,
            group_column=self.weighting.group_column,
            order_digest=columns.order_digest(self.train_dataset),
        )
        self._history_callback.start(rows, notes, self._resumed_from)
        run = TrainingRun(
            setup=self._setup,
            weighting=self.weighting,
            finetuning=self.finetuning,
            model=self._unwrapped_model,
            data=rows,
            packed_rows=self._packed_rows,
            history=self.loss_history,
            loader=loader,
            checkpoint=self._resumed_from,
        )
        self._latest_checkpoint = None
        self._run_cleanup.enter_context(replaced(self, _run=run, _step=None))
        self._run_cleanup.enter_context(run.attached_to(self.callback_handler))
        self._run_cleanup.enter_context(self._upper_layers())

    def _training_set(self) -> tagging.TrainingSet:
        """Read and check the ids, labels and fixed weights of the user's rows."""
        rows = self.train_dataset
        if self._packed_rows:
            if self._packed_rows.dataset is not rows:
                raise InputError("train_dataset was replaced after it was prepared. Build a new trainer for it.")
            rows = self._packed_rows.rows
        if isinstance(rows, IterableDataset):
            refuse_on_streams(self.weighting, isinstance(rows, Sized))
        model = model_of(self)
        id_column = self.weighting.id_column
        weights = fixed_weights(rows, model, self.weighting)
        return tagging.TrainingSet(rows, self.data_collator, model, id_column, self.weighting.weight_column, weights)

    # Tagging each batch with its rows

    def _get_dataloader(
        self,
        dataset: Dataset,
        description: str,
        batch_size: int,
        sampler_fn: Callable | None = None,
        is_training: bool = False,
        dataloader_key: str | None = None,
    ) -> DataLoader:
        collator = self._user_collator()
        if not is_training:
            with replaced(self, data_collator=collator):
                return super()._get_dataloader(dataset, description, batch_size, sampler_fn, False, dataloader_key)
        if isinstance(dataset, Sized) and len(dataset) == 0:
            raise InputError("The training set is missing or empty. Pass a train_dataset with at least one row.")
        if isinstance(dataset, datasets.Dataset):
            dataset = self._remove_unused_columns(dataset, description=description)
            id_column = None  # its rows cannot move, so their positions are enough
        else:
            id_column = self.weighting.id_column or getattr(columns.find_ids(dataset), "name", None)
            collator = self._get_collator_with_removed_columns(collator, description=description)
        is_stream = isinstance(dataset, IterableDataset)
        sampler = samplers.adapt_sampler(sampler_fn(dataset), self.args) if sampler_fn and not is_stream else None
        dispatched = is_stream if self.accelerator.dispatch_batches is None else self.accelerator.dispatch_batches
        collator = tagging.TaggingCollator(
            collator,
            as_tensors=dispatched or not self.is_in_train,
            id_column=id_column,
            weight_column=self.weighting.weight_column if is_stream else None,
        )
        rows = tagging.number_rows(dataset, sampler)
        with replaced(self, data_collator=collator):
            loader = super()._get_dataloader(rows, description, batch_size, lambda _: sampler, True, dataloader_key)
        if self.is_in_train and not dispatched:
            samplers.synchronize_sampler(loader, self.args.device)
        return loader

    def _user_collator(self) -> Callable:
        """Return `data_collator`, with the columns that only `weighting` reads hidden from it."""
        self._set_signature_columns_if_needed()
        hidden = self.weighting.columns - set(self._signature_columns)
        return tagging.ColumnHidingCollator(self.data_collator, hidden) if hidden else self.data_collator

    # The weighted step. step/optimizer_step.py explains it.

    def get_batch_samples(self, epoch_iterator: Iterator, num_batches: int, device: torch.device) -> tuple[list, Any]:
        if self._resumed_from and self.state.global_step >= self.state.max_steps:
            return [], None  # from a last checkpoint within an epoch, Trainer would take one step more
        run = self._run
        assert run is not None, "A subclass must call super().set_initial_training_values()."
        rows = []

        def identify_rows(batch: Batch) -> Batch:
            tags = tagging.pop_tags(batch)
            tags = samplers.mark_fillers(tags, self.callback_handler.train_dataloader, self.accelerator)
            rows.append(run.identify(tags, batch))
            return batch

        batches, num_items = super().get_batch_samples(map(identify_rows, epoch_iterator), num_batches, device)
        self._step = OptimizerStep(run, batches, rows)
        return TrackedBatches(self._step), num_items

    @property
    def _pending_step(self) -> OptimizerStep | None:
        """The step that is under way. Between two steps, a callback that computes a loss gets the plain one."""
        step = self._step
        return step if step and step.batches and step.number == step.run.steps_taken else None

    def training_step(self, model: nn.Module, inputs: Batch, num_items_in_batch: Tensor | None = None) -> Tensor:
        step = self._pending_step
        if step is None:
            return super().training_step(model, inputs, num_items_in_batch)

        def preview(batch: Mapping[str, Any]) -> None:
            model.train()
            with self.compute_loss_context_manager():
                self.compute_loss(model, self._prepare_inputs(batch), num_items_in_batch=num_items_in_batch)

        losses = []
        num_passes = step.run.passes_per_batch  # the adversarial pass is a second one
        with self._skipping_padding(training=True):
            step.weigh_ahead(inputs, preview)
            for pass_index in range(num_passes):
                with (
                    replaced(self, current_gradient_accumulation_steps=len(step.batches) * num_passes),
                    self.accelerator.no_sync(model) if pass_index + 1 < num_passes else nullcontext(),
                    step.run.around_pass(pass_index, inputs),
                ):
                    losses.append(super().training_step(model, inputs, num_items_in_batch))
        return losses[0] if num_passes == 1 else losses[0] * num_passes

    def compute_loss_context_manager(self) -> ExitStack:
        stack = super().compute_loss_context_manager()
        if self.args.n_gpu > 1 and self.accelerator.native_amp:
            stack.enter_context(workarounds.autocast_in_replicas(self.model, self.accelerator))
        return stack

    def compute_loss(
        self, model: nn.Module, inputs: Batch, return_outputs: bool = False, num_items_in_batch: Tensor | None = None
    ) -> Any:
        step = self._pending_step
        # With a compute_loss_func, Trainer would multiply the loss by the number of processes.
        with replaced(self.args, average_tokens_across_devices=False) if self.compute_loss_func else nullcontext():
            if step is None or not model.training:
                inputs = tagging.without_tags(inputs)
                return super().compute_loss(model, inputs, return_outputs, num_items_in_batch=num_items_in_batch)
            may_pack = not return_outputs and step.may_pack_logits(inputs)
            forward = self._forward(model, inputs, num_items_in_batch, may_pack)
        loss = step.loss(forward)  # Σ weight × loss / Σ weight, with both sums over the whole step
        if step.is_ready_to_finish:
            visits, kept = step.finish()
            self._history_callback.record_after_step(visits, kept, step.run.epoch, step.run.rows_may_repeat)
        if not step.run.setup.trainer_averages_losses:
            loss = loss / self.current_gradient_accumulation_steps
        return (loss, forward.outputs_with(loss)) if return_outputs else loss

    def _forward(self, model: nn.Module, inputs: Batch, num_items: Tensor | None, may_pack: bool) -> ForwardPass:
        untagged = tagging.without_tags(inputs)  # the parent class may pop the labels, or change them
        with (
            replaced(self, label_smoother=None),  # the rows' losses are smoothed instead
            packed_logits() if may_pack else nullcontext() as packed,
        ):
            loss, outputs = super().compute_loss(model, untagged, return_outputs=True, num_items_in_batch=num_items)
        return ForwardPass(
            inputs={**inputs, **untagged},
            outputs=outputs,
            loss=loss,
            logits=find_logits(outputs),
            aux_loss=find_aux_loss(outputs, self._unwrapped_model),
            packed=packed,
        )

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if self._run and "loss" in logs:
            logs.update(self._run.pop_statistics())
        if self._run and "train_loss" in logs and self._run.earlier_loss_sum:  # Trainer's omits the earlier steps
            logs["train_loss"] = (self._run.earlier_loss_sum + self._total_loss_scalar) / self.state.global_step
        with self._showing_settings():  # a tracker starts here if evaluation comes first
            super().log(logs, start_time)

    @contextmanager
    def _showing_settings(self) -> Iterator[None]:
        """Add our settings to `args.to_dict()`, which TensorBoard, MLflow and W&B record as the run's parameters."""
        settings = {f"weighting_{name}": value for name, value in self.weighting.to_dict().items()}
        settings |= {f"finetuning_{name}": value for name, value in asdict(self.finetuning).items()}
        with replaced(self.args, to_dict=partial(workarounds.extended_dict, self.args.to_dict, settings)):
            yield

    # Learning rates

    def create_optimizer(self, model: nn.Module | None = None) -> torch.optim.Optimizer:
        is_new = self.optimizer is None
        optimizer = super().create_optimizer(model)
        if is_new and self.finetuning.layerwise_lr_decay:
            split_by_layer(optimizer, self.layer_groups(), self.finetuning.layerwise_lr_decay)
        return optimizer

    def create_scheduler(self, num_training_steps: int, optimizer: torch.optim.Optimizer | None = None) -> Any:
        if self.lr_scheduler is None and self.finetuning.slanted_triangular:
            self.lr_scheduler = SlantedTriangularLR(optimizer or self.optimizer, num_training_steps)
            self._created_lr_scheduler = True
        return super().create_scheduler(num_training_steps, optimizer)

    # Evaluating. During a run, this and saving see the average of the parameters, if one is kept.

    def _for_evaluation(self) -> AbstractContextManager:
        return self._run.for_evaluation() if self._run else nullcontext()

    @wraps(Trainer.evaluate)
    def evaluate(self, eval_dataset: AnyDataset = None, *args: Any, **kwargs: Any) -> dict[str, float]:
        with (
            self._for_evaluation(),  # for the callbacks' on_evaluate too
            scoring_worst_group(self, eval_dataset, self.weighting.group_column, self._run_cleanup),
        ):
            metrics = super().evaluate(eval_dataset, *args, **kwargs)
        if self._run and samplers.has_stale_random_state(self._latest_checkpoint, self.args, self.state.global_step):
            self._save_rng_state(self._latest_checkpoint)
        return metrics

    @wraps(Trainer.evaluation_loop)
    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        casts_model = (self.args.fp16_full_eval or self.args.bf16_full_eval) and not self.is_in_train
        setup = self._setup
        keeps_precision = casts_model and not setup.is_sharded
        with (
            replaced(self, _evaluates_stock_loss=not setup.has_custom_loss(training=False)),
            workarounds.precision_kept(self.model) if keeps_precision else nullcontext(),
            self._for_evaluation(),
            self._upper_layers(),
            self._skipping_padding(training=False),
        ):
            return super().evaluation_loop(*args, **kwargs)

    def prediction_step(
        self, model: nn.Module, inputs: Batch, prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> tuple:
        with packed_logits() if prediction_loss_only and self._evaluates_stock_loss else nullcontext():
            return super().prediction_step(model, inputs, prediction_loss_only, *args, **kwargs)

    def reporting(self) -> AbstractContextManager:
        """Return the context in which the report runs the model over the rows."""
        return self._skipping_padding(training=False)  # before the report's step could be taken for a user's own

    # Loading and saving

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        load_as_trainer = partial(super()._load_from_checkpoint, resume_from_checkpoint, model)
        self._load_weights(resume_from_checkpoint, load_as_trainer)

    def _load_best_model(self) -> None:
        self._load_weights(self.state.best_model_checkpoint, super()._load_best_model)

    def _load_weights(self, checkpoint: str, load_as_trainer: Callable[[], None]) -> None:
        is_on_another_node = not self.args.should_save and not os.path.isdir(checkpoint)
        if self._setup.is_sharded or is_on_another_node:
            load_as_trainer()
        elif checkpoints.whole_model_files(checkpoint):
            checkpoints.load_weights(self._unwrapped_model, checkpoint)
        else:
            with checkpoints.requiring_trained_weights(self._unwrapped_model, checkpoint):
                load_as_trainer()

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False, **kwargs: Any) -> None:
        with self._for_evaluation():
            super().save_model(output_dir, _internal_call, **kwargs)
        if self.args.should_save:
            follow_umask(weight_files(Path(output_dir or self.args.output_dir)))

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        folder = os.path.join(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
        self._latest_checkpoint = folder
        if self.args.should_save:  # An earlier attempt's state file would make this checkpoint look complete.
            Path(folder, checkpoints.STATE_FILE).unlink(missing_ok=True)
        # The history goes first, so that it is there before the checkpoint counts as complete or is pushed.
        if self._run:
            self._run.save(folder, self._total_loss_scalar + self._tr_loss.item())
        elif self.args.should_save:
            self.loss_history.save(folder)
        super()._save_checkpoint(model, trial)


class InstanceWeightedSeq2SeqTrainer(InstanceWeightedTrainer, Seq2SeqTrainer):
    """A `Seq2SeqTrainer` with the arguments `weighting` and `finetuning` of `InstanceWeightedTrainer`.

    Example:
        ```python
        InstanceWeightedSeq2SeqTrainer(model, args, collator, train_dataset=train, weighting="loss").train()
        ```
    """
