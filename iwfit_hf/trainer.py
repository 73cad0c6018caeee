"""The trainers. Only this file and sft.py override methods of `Trainer`."""

import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sized
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial, wraps
from pathlib import Path
from typing import Any, Literal

import datasets
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, IterableDataset
from transformers import Seq2SeqTrainer, Trainer, TrainingArguments
from transformers.trainer_pt_utils import BatchRebalanceSampler
from transformers.trainer_utils import TrainOutput, unwrap_peft_model

from . import hub
from .card import amended_card
from .files import follow_umask, weights_in
from .finetuning import recipe
from .finetuning.config import FineTuningConfig
from .finetuning.freezing import frozen
from .finetuning.groups import LayerGroups, find_layer_groups
from .finetuning.schedules import SlantedTriangle, split_by_layer
from .history.callback import LossHistoryCallback
from .history.history import LossHistory
from .history.resuming import STATE_FILE, last_complete_checkpoint, require_whole
from .messages import say
from .rows import sharing, tagging
from .rows.extents import Layout
from .rows.lines import Lines
from .step.padding.probe import Probe
from .step.padding.skipper import Skipper
from .step.refusals import needing_whole_batches, refuse_other_libraries, refuse_unsupported
from .step.run import Run
from .swapping import precision_kept, replaced, unprepare
from .weighting.config import WeightingConfig
from .weighting.rules import Rule


class InstanceWeightedTrainer(Trainer):
    """`Trainer`, with each training row weighted by its loss and by the history of that loss (Wang et al. 2019).

    It takes all of `Trainer`'s arguments, and:

    Args:
        weighting: A rule's name, a custom rule, or a `WeightingConfig`.
        finetuning: A `FineTuningConfig`, or `"recommended"` for the best one that was measured for this kind of model.

    Example:
        trainer = InstanceWeightedTrainer(model=model, args=args, train_dataset=train, processing_class=tokenizer)
        trainer.train()
        trainer.loss_history.to_dataset()
    """

    lr_scheduler: Any
    model_wrapped: Any
    upload_only: list[str] | None = None  # a job's patterns for what may go from output_dir to the Hub
    _lines: Lines | None = None  # where the lines of `train_dataset` are not the user's rows

    def __init__(
        self,
        *args: Any,
        weighting: str | Rule | WeightingConfig = "soft_mixing",
        finetuning: FineTuningConfig | Literal["recommended"] | None = None,
        **kwargs: Any,
    ) -> None:
        self.weighting = weighting if isinstance(weighting, WeightingConfig) else WeightingConfig(weighting)
        if not isinstance(finetuning, FineTuningConfig) and finetuning not in (None, "recommended"):
            raise TypeError(f'finetuning={finetuning!r} must be a FineTuningConfig, "recommended" or None.')
        self.finetuning = finetuning if isinstance(finetuning, FineTuningConfig) else FineTuningConfig()
        refuse_other_libraries(self, args[0] if args else kwargs.get("model"))
        super().__init__(*args, **kwargs)
        if finetuning == "recommended":
            self.finetuning = recipe.recommended(recipe.is_word_model(getattr(self._plain_model, "config", None)))
            say(recipe.describe(self.finetuning))
        refuse_unsupported(self, self.finetuning)
        # Trainer takes **kwargs in `forward` as a sign that the loss is already scaled for accumulation.
        self.model_accepts_loss_kwargs = False
        if self.finetuning.gradual_unfreezing:
            self.accelerator.ddp_handler.find_unused_parameters = True
        self._keeper = self.pop_callback(LossHistoryCallback) or LossHistoryCallback()
        self.add_callback(self._keeper)
        self._run: Run | None = None
        self._run_ending = ExitStack()
        self._resumed_from: str | None = None
        self._saved: tuple[int, str] | None = None  # the latest checkpoint's step and folder
        self._evaluating: Skipper | None = None
        self._told: set[str] = set()  # the reasons for whole batches that the user has heard
        self._own_share: Tensor | None = None  # what training_step returns, unless a subclass adds to the loss

    @property
    def loss_history(self) -> LossHistory:
        """The history of the current or latest `train()`."""
        return self._keeper.history

    def layer_groups(self) -> LayerGroups:
        """The groups that discriminative rates and gradual unfreezing act on. Print them for a table."""
        model = self._run.grouped if self._run else self._plain_model
        with frozen(model, self.finetuning.freeze):
            return find_layer_groups(model, self.finetuning.layer_groups)

    @property
    def _plain_model(self) -> nn.Module:
        return self.accelerator.unwrap_model(self.model, keep_torch_compile=False)

    @property
    def _lacks_ddp(self) -> bool:
        """Whether an evaluation before training has left the model prepared, but not to share its gradients."""
        plain = self.accelerator.multi_device or self.accelerator.distributed_type == "MULTI_CPU"
        if not plain or not getattr(self.model, "_is_accelerate_prepared", False):
            return False
        sharded = getattr(self, "is_distributed_loading_by_transformers", False)
        return not sharded and not any(
            isinstance(one, DistributedDataParallel) for one in self.model_wrapped.modules()
        )

    @property
    def _layout(self) -> Layout:
        return Layout.of(self._plain_model, self.label_names)

    @property
    def _known_classes(self) -> set[type]:
        """Those whose part in a step is allowed for."""
        return {InstanceWeightedTrainer, Seq2SeqTrainer, Trainer}

    @property
    def _overridden(self) -> set[str]:
        """The methods of which a subclass or another parent class has its own version."""
        others = set(type(self).__mro__) - self._known_classes
        return {name for owner in [self, *others] for name in vars(owner)}

    # A run

    def train(
        self, resume_from_checkpoint: str | bool | None = None, trial: Any = None, *args: Any, **kwargs: Any
    ) -> TrainOutput:
        if resume_from_checkpoint is True:
            resume_from_checkpoint = last_complete_checkpoint(self.args.output_dir)
            if resume_from_checkpoint is None:
                raise ValueError(f"{self.args.output_dir} has no complete checkpoint. Train without resuming.")
        self._resumed_from = resume_from_checkpoint or None
        if self._resumed_from:
            require_whole(Path(self._resumed_from))
        if self._lacks_ddp:
            unprepare(self.model)
            self.model_wrapped = self.model
        with self._run_ending:
            output = super().train(resume_from_checkpoint, trial, *args, **kwargs)
            self._running().save(self._get_output_dir(trial), self.args, finished=True)
        return output

    def set_initial_training_values(self, args: TrainingArguments, dataloader: DataLoader) -> Any:
        # Every run comes through here with its final model: a second `train()`, a trial, a retry at a smaller batch.
        if self.is_in_train:
            self._run_ending.close()
            self._begin_run(dataloader)
        return super().set_initial_training_values(args, dataloader)

    def _begin_run(self, loader: DataLoader) -> None:
        known = [vars(one).get("compute_loss") for one in self._known_classes]
        has_parent = super().compute_loss.__func__ not in known
        run = Run(
            self,
            self._plain_model,
            loader,
            self._resumed_from,
            self._keeper.keep_traces,
            self._parents_loss if has_parent else None,
            bool(self._overridden & {"training_step", "_prepare_inputs", "compute_loss"}),
            self._skipper(training=True),
            self._lines,
        )
        self._keeper.history, self._saved = run.history, None
        self._run_ending.enter_context(replaced(self, _run=run))
        self._run_ending.callback(run.close)
        for callback in reversed([run, *run.techniques]):  # first, so that users' callbacks see each step recorded
            self.callback_handler.callbacks.insert(0, callback)
            self._run_ending.callback(self.remove_callback, callback)
        self._run_ending.enter_context(frozen(self._plain_model, self.finetuning.freeze))

    def _running(self) -> Run:
        if self._run is None:
            raise RuntimeError("No run has begun. A subclass must call super().set_initial_training_values().")
        return self._run

    # Rows

    def _get_dataloader(
        self,
        dataset: Any,
        description: str,
        batch_size: int,
        sampler_fn: Callable | None = None,
        is_training: bool = False,
        dataloader_key: str | None = None,
    ) -> DataLoader:
        if not is_training:
            return super()._get_dataloader(dataset, description, batch_size, sampler_fn, is_training, dataloader_key)
        if isinstance(dataset, Sized) and len(dataset) == 0:
            raise ValueError("The training set is missing or empty. Pass a train_dataset with at least one row.")
        collator, stream = self.data_collator, isinstance(dataset, IterableDataset)
        if isinstance(dataset, datasets.Dataset):
            dataset = self._remove_unused_columns(dataset, description=description)
        else:
            collator = self._get_collator_with_removed_columns(collator, description=description)
        sampler = sampler_fn(dataset) if sampler_fn and not stream else None
        if type(sampler) is BatchRebalanceSampler:
            sampler = sharing.MarkingRebalancer(sampler)
        self._set_signature_columns_if_needed()
        own = [self.weighting.id_column, self.weighting.weight_column]
        hidden = set(filter(None, own)) - set(self._signature_columns)
        dispatched = stream if self.accelerator.dispatch_batches is None else self.accelerator.dispatch_batches
        collator = tagging.TaggingCollator(
            collator, hidden, self._layout, dispatched or not self.is_in_train, *own * stream
        )
        rows = tagging.numbered(dataset, sampler)
        with replaced(self, data_collator=collator):
            loader = super()._get_dataloader(rows, description, batch_size, lambda _: sampler, True, dataloader_key)
        if self.is_in_train and not dispatched:
            sharing.share_order(loader, self.args.device)
        return loader

    def get_batch_samples(self, epoch_iterator: Iterator, num_batches: int, device: torch.device) -> tuple[list, Any]:
        if self._resumed_from and self.state.global_step >= self.state.max_steps:
            return [], None  # from a last checkpoint within an epoch, Trainer would take one step more
        tags, loader = [], self.callback_handler.train_dataloader

        def untagged(batch: Any) -> Any:
            found = sharing.mark_fillers(tagging.take_tags(batch), loader, self.accelerator)
            tags.append(self._lines.expand(found, batch) if self._lines else found)
            return batch

        batches, num_items = super().get_batch_samples(map(untagged, epoch_iterator), num_batches, device)
        self._running().open_step(batches, tags)
        return batches, num_items

    # The loss

    def _parents_loss(self, model: nn.Module, inputs: dict[str, Any]) -> tuple[Tensor, Any]:
        with replaced(self, label_smoother=None):  # the rows' losses are smoothed already
            return super().compute_loss(model, inputs, return_outputs=True, num_items_in_batch=None)

    def compute_loss(
        self, model: nn.Module, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        run = self._run
        if run is None or not run.stepper.waiting or not model.training:
            inputs = tagging.without_tags(inputs)
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch=num_items_in_batch)
        if run.parent.compute_loss is None:
            run.stepper.scorer.labels(inputs)  # an unsupported task is named before the model can crash on it
        forward = run.parent.forward(model, inputs)
        summed = bool(getattr(self, "loss_is_scaled_for_ga", None))
        loss, outputs = run.stepper.loss(forward, summed), forward.outputs
        self._own_share = loss.detach() / (1 if summed else run.stepper.passes)
        if not return_outputs:
            return loss
        if isinstance(outputs, Mapping):
            outputs["loss"] = loss  # type: ignore[index]
            return loss, outputs
        return loss, (loss, *outputs[1:])

    def training_step(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        run = self._run
        if run is None or not run.stepper.waiting:
            return super().training_step(model, inputs, num_items_in_batch)
        if not run.is_cut:
            return self._descend(model, inputs, num_items_in_batch)
        share = torch.zeros((), device=self.args.device)
        if run.batches_left > 1:
            return share
        while len(run.stepper.waiting) > 1:
            with self.accelerator.no_sync(model):
                share += self._descend(model, run.stepper.waiting[0].inputs, num_items_in_batch)
            run.stepper.close_piece()
        return share + self._descend(model, run.stepper.waiting[0].inputs, num_items_in_batch)

    def _descend(self, model: nn.Module, inputs: Mapping[str, Any], num_items_in_batch: Any) -> Tensor:
        """Run one piece's passes, and return its share of the step's loss."""
        run, shares = self._running(), []
        for number in range(repeats := run.stepper.repeats):
            self._own_share = None
            with (
                replaced(self, current_gradient_accumulation_steps=run.stepper.passes),
                self.accelerator.no_sync(model) if number + 1 < repeats else nullcontext(),
                run.around_pass(number, inputs),
            ):
                shares.append(super().training_step(model, inputs, num_items_in_batch))
            if run.subclassed and self._own_share is not None:
                added = ~shares[-1].isclose(self._own_share.to(shares[-1]), equal_nan=True)
                run.stepper.obstruct(added, "The subclass's compute_loss adds a term that shares the gradients")
        return shares[0] * repeats

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if self._run and "loss" in logs:
            logs.update(self._run.statistics())
        super().log(logs, start_time)

    # Rates

    def create_optimizer(self, model: nn.Module | None = None) -> torch.optim.Optimizer:
        new = self.optimizer is None
        optimizer = super().create_optimizer(model)
        if new and self.finetuning.layerwise_lr_decay:
            split_by_layer(optimizer, self.layer_groups(), self.finetuning.layerwise_lr_decay)
        return optimizer

    def create_scheduler(self, num_training_steps: int, optimizer: torch.optim.Optimizer | None = None) -> Any:
        if self.lr_scheduler is None and self.finetuning.slanted_triangular:
            self.lr_scheduler = SlantedTriangle(optimizer or self.optimizer, num_training_steps)
            self._created_lr_scheduler = True
        return super().create_scheduler(num_training_steps, optimizer)

    # What sees the average of the parameters. After training, the model holds it for good.

    def _for_evaluation(self) -> AbstractContextManager:
        return self._run.for_evaluation() if self._run else nullcontext()

    @wraps(Trainer.evaluate)
    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        with self._for_evaluation():  # for the callbacks' on_evaluate too
            metrics = super().evaluate(*args, **kwargs)
        # A step checkpoint precedes the epoch's evaluation, which draws a random number that a resume would not.
        late = self.args.eval_strategy == "epoch" and self.args.save_strategy == "steps" and self._run
        if late and self._saved and self._saved[0] == self.state.global_step and not self.args.save_only_model:
            self._save_rng_state(self._saved[1])
        return metrics

    @wraps(Trainer.evaluation_loop)
    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        cast = (self.args.fp16_full_eval or self.args.bf16_full_eval) and not self.is_in_train
        with (
            precision_kept(self.model) if cast else nullcontext(),  # Trainer would leave the model in half precision
            self._for_evaluation(),
            replaced(self, _evaluating=self._skipper(training=False)),
        ):
            return super().evaluation_loop(*args, **kwargs)

    # Skipping padding

    def _skipper(self, training: bool) -> Skipper | None:
        model = self._plain_model
        if not self.finetuning.skip_padding or getattr(model, "skips_padding", False):
            return None
        obstacle = needing_whole_batches(self, self._overridden, training)
        return Skipper(Probe(model, self._layout, self.args, training), obstacle, self._told)

    def prediction_step(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        prediction_loss_only: bool,
        ignore_keys: list[str] | None = None,
        **kwargs: Any,
    ) -> Any:
        stock = partial(
            super().prediction_step,
            model,
            prediction_loss_only=prediction_loss_only,
            ignore_keys=ignore_keys,
            **kwargs,
        )
        generating = getattr(self.args, "predict_with_generate", False) and not prediction_loss_only
        if self._evaluating is None or generating:
            return stock(inputs)
        return self._evaluating.predict(inputs, stock, prediction_loss_only, ignore_keys)

    # Saving

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False, **kwargs: Any) -> None:
        if isinstance(self.args.hub_token, str):
            self.args.hub_token = hub.UnsavedToken(self.args.hub_token)
        with self._for_evaluation():
            super().save_model(output_dir, _internal_call, **kwargs)
        if self.args.should_save:
            follow_umask(weights_in(Path(output_dir or self.args.output_dir)))
        if self.args.push_to_hub and self.args.should_save and self._saved and output_dir == self._saved[1]:
            for code in Path(self._saved[1]).glob("*.py"):  # Trainer pushes the config, but not the code that it names
                shutil.copy(code, self.args.output_dir)

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        step = self.state.global_step
        self._saved = step, os.path.join(self._get_output_dir(trial), f"checkpoint-{step}")
        if self.args.should_save:  # an earlier attempt's would make this one look complete
            Path(self._saved[1], STATE_FILE).unlink(missing_ok=True)
        # First, so that it is there before the checkpoint counts as complete or is pushed.
        if self._run:
            self._run.save(self._saved[1], self.args)
        elif self.args.should_save:
            self.loss_history.save(self._saved[1])
        with hub.filtered_uploads(self.args.output_dir, self.upload_only):
            super()._save_checkpoint(model, trial)

    # The Hub

    def init_hf_repo(self, token: str | None = None, *args: Any, **kwargs: Any) -> None:
        super().init_hf_repo(token, *args, **kwargs)
        if self.is_world_process_zero():
            hub.require_write_access(self.hub_model_id, token or self.args.hub_token)

    @wraps(Trainer.push_to_hub)
    def push_to_hub(self, *args: Any, **kwargs: Any) -> Any:
        with hub.filtered_uploads(self.args.output_dir, self.upload_only):
            return super().push_to_hub(*args, **kwargs)

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        if self.is_world_process_zero():
            with amended_card(self, unwrap_peft_model(self._plain_model)):
                super().create_model_card(*args, **kwargs)


class InstanceWeightedSeq2SeqTrainer(InstanceWeightedTrainer, Seq2SeqTrainer):
    """The same for `Seq2SeqTrainer`."""
