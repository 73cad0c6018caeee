"""The trainers. This is the only file that overrides methods of `Trainer`."""

import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial, wraps
from pathlib import Path
from typing import Any

import datasets
import torch
from accelerate.data_loader import IterableDatasetShard
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader, IterableDataset
from transformers import Seq2SeqTrainer, Trainer
from transformers.trainer_utils import TrainOutput, unwrap_peft_model

from . import compatibility
from .finetuning.averaging import ParameterAverage
from .finetuning.config import FineTuningConfig
from .finetuning.freezing import GradualUnfreezing, frozen
from .finetuning.groups import LayerGroups, find_layer_groups
from .finetuning.schedules import slanted_triangle, split_by_layer
from .weighting import rows
from .weighting.callback import LossHistoryCallback
from .weighting.card import extend_card
from .weighting.config import WeightingConfig
from .weighting.history import LossHistory
from .weighting.losses import RowLossReader, autocast_rounding
from .weighting.resuming import last_complete_checkpoint, resumed_history
from .weighting.rules import Rule
from .weighting.storage import PRIVATE_FOLDER
from .weighting.training_set import TrainingSet
from .weighting.weigher import MicroBatch, Weigher


class InstanceWeightedTrainer(Trainer):
    """`Trainer`, with each training row weighted by its loss and by the history of that loss (Wang et al. 2019).

    It takes all of `Trainer`'s arguments, and:

    Args:
        weighting: A rule's name, a custom rule, or a `WeightingConfig`.
        finetuning: A `FineTuningConfig`, for ULMFiT's techniques, to freeze a part, or to average the parameters.

    Example:
        trainer = InstanceWeightedTrainer(model=model, args=args, train_dataset=train, processing_class=tokenizer)
        trainer.train()
        trainer.loss_history.to_dataset()
    """

    lr_scheduler: Any

    def __init__(
        self,
        *args: Any,
        weighting: str | Rule | WeightingConfig = "soft_mixing",
        finetuning: FineTuningConfig | None = None,
        **kwargs: Any,
    ) -> None:
        self.weighting = weighting if isinstance(weighting, WeightingConfig) else WeightingConfig(weighting)
        self.finetuning = FineTuningConfig() if finetuning is None else finetuning
        if not isinstance(self.finetuning, FineTuningConfig):
            raise TypeError(f"finetuning={finetuning!r} must be a FineTuningConfig or None.")
        super().__init__(*args, **kwargs)
        compatibility.refuse_unsupported(self, self.finetuning)
        # Trainer takes **kwargs in `forward` as a sign that the loss is already scaled for accumulation.
        self.model_accepts_loss_kwargs = False
        if self.finetuning.gradual_unfreezing:
            self.accelerator.ddp_handler.find_unused_parameters = True
        self._keeper = self.pop_callback(LossHistoryCallback) or LossHistoryCallback()
        self._weigher: Weigher | None = None
        self._average: ParameterAverage | None = None
        self._tagging: rows.TaggingCollator | None = None
        self._own_share: Tensor | None = None  # what training_step returns, unless a subclass adds to the loss
        self._slanted: LambdaLR | None = None
        self._saved: tuple[int, str] | None = None
        self.add_callback(self._keeper)

    @property
    def loss_history(self) -> LossHistory:
        """The history of the current or latest `train()`."""
        return self._keeper.history

    def layer_groups(self) -> LayerGroups:
        """The groups that discriminative rates and gradual unfreezing act on. Print them for a table."""
        with frozen(self._bare_model, self.finetuning.freeze):
            return find_layer_groups(self._bare_model, self.finetuning.layer_groups)

    @property
    def _bare_model(self) -> nn.Module:
        return unwrap_peft_model(self.accelerator.unwrap_model(self.model, keep_torch_compile=False))

    # A run

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> TrainOutput:
        if resume_from_checkpoint is True:
            resume_from_checkpoint = last_complete_checkpoint(self.args.output_dir)
            if resume_from_checkpoint is None:
                raise ValueError(f"{self.args.output_dir} has no complete checkpoint. Train without resuming.")
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def _inner_training_loop(self, batch_size: int | None = None, **kwargs: Any) -> TrainOutput:
        # Every run comes through here with its final model: a second `train()`, a trial, a retry at a smaller batch.
        model, checkpoint = self._bare_model, kwargs.get("resume_from_checkpoint")
        data = TrainingSet(self.train_dataset, self.data_collator, model, self.weighting)
        history = data.blank_history(self._keeper.keep_traces)
        if checkpoint:
            history = resumed_history(checkpoint, history, data.stream)
        compatibility.warn_of_side_effects(self, resuming=bool(checkpoint))
        self._keeper._start(history, watch_labels=bool(checkpoint) and self.weighting.id_column is None)
        rounding = autocast_rounding(self.args.device, self.accelerator.mixed_precision)
        reader = RowLossReader(model, self.label_names, self.args.label_smoothing_factor, rounding)
        owner = compatibility.gradient_owner(self)
        self._weigher = Weigher(self.weighting, data, reader, self._keeper, self.accelerator.num_processes, owner)
        resume_from = Path(checkpoint, PRIVATE_FOLDER) if checkpoint else None
        self._average = ParameterAverage(model, self.finetuning.average_parameters, resume_from)
        self._saved = None

        # Ours come first, so that users' callbacks see the history with the step in it.
        temporary = [self._weigher, self._average]
        if self.finetuning.gradual_unfreezing:
            temporary.append(GradualUnfreezing(self.layer_groups()))
        others = [callback for callback in self.callback_handler.callbacks if callback is not self._keeper]
        self.callback_handler.callbacks = [*temporary, self._keeper, *others]
        try:
            with frozen(model, self.finetuning.freeze):
                output = super()._inner_training_loop(batch_size, **kwargs)
        finally:
            self._weigher = self._average = None
            for callback in temporary:
                self.remove_callback(callback)
        labels = getattr(getattr(model, "config", None), "id2label", None) or {}
        history._notes |= {"labels": [labels[row] for row in sorted(labels)], "log_history": self.state.log_history}
        self._save_history(self._get_output_dir(kwargs.get("trial")))
        return output

    def _run_epoch(self, **kwargs: Any) -> None:
        self._require_finetuning_applied()
        super()._run_epoch(**kwargs)
        # A step checkpoint precedes the epoch's evaluation, which draws a random number that a resume would not.
        late = self.args.eval_strategy == "epoch" and self.args.save_strategy == "steps"
        if late and self._saved and self._saved[0] == self.state.global_step and not self.args.save_only_model:
            self._save_rng_state(self._saved[1])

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
        collator, config = self.data_collator, self.weighting
        if isinstance(dataset, datasets.Dataset):
            dataset = self._remove_unused_columns(dataset, description=description)
        else:
            collator = self._get_collator_with_removed_columns(collator, description=description)
        self._set_signature_columns_if_needed()
        hidden = {name for name in (config.id_column, config.weight_column) if name} - set(self._signature_columns)
        stream = isinstance(dataset, IterableDataset)
        sampler = sampler_fn(dataset) if sampler_fn and not stream else None
        self._tagging = rows.TaggingCollator(collator, hidden, *([config.id_column, config.weight_column] * stream))
        try:
            numbered = rows.numbered(dataset, sampler)
            return super()._get_dataloader(numbered, description, batch_size, lambda _: sampler, True, dataloader_key)
        finally:
            self._tagging = None

    def _get_collator_with_removed_columns(self, data_collator: Callable, description: str | None = None) -> Callable:
        return self._tagging or super()._get_collator_with_removed_columns(data_collator, description)

    def get_batch_samples(self, epoch_iterator: Iterator, num_batches: int, device: torch.device) -> tuple[list, Any]:
        assert self._weigher is not None
        sharded = isinstance(getattr(self.callback_handler.train_dataloader, "dataset", None), IterableDatasetShard)
        micro_batches = []

        def untagged(batch: Any) -> Any:
            tags = rows.take_tags(batch)
            if not tags:
                raise ValueError(
                    "The training batches do not say which rows they hold, so they cannot be weighted. Build on "
                    "super().get_train_dataloader(), or override _get_train_sampler() to choose the rows."
                )
            micro_batches.append(MicroBatch(tags, rows.real_rows(tags["position"], self.accelerator, sharded)))
            return batch

        batches, num_items = super().get_batch_samples(map(untagged, epoch_iterator), num_batches, device)
        self._weigher.open_step(batches, micro_batches)
        return batches, num_items

    # The loss

    def compute_loss(
        self, model: nn.Module, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        if self._weigher is None or not self._weigher.window or not model.training:
            inputs = {name: value for name, value in inputs.items() if not name.startswith(rows.PREFIX)}
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        self._weigher.check(inputs)
        outputs = model(**inputs)
        weighted, auxiliary = self._weigher.loss(inputs, outputs)
        # `training_step` takes the mean over the micro-batches, which suits every term but the weighted one.
        count = self.current_gradient_accumulation_steps
        loss = weighted * count if auxiliary is None else weighted * count + auxiliary
        if getattr(self, "loss_is_scaled_for_ga", None):
            loss = loss / count
        self._own_share = weighted.detach() + (0 if auxiliary is None else auxiliary.detach() / count)
        if not return_outputs:
            return loss
        if isinstance(outputs, Mapping):
            outputs["loss"] = loss  # type: ignore[index]
            return loss, outputs
        return loss, (loss, *outputs[1:])

    def training_step(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        self._own_share = None
        share = super().training_step(model, inputs, num_items_in_batch)
        weigher, own = self._weigher, self._own_share
        if (
            weigher
            and len(weigher.window) > 1
            and own is not None
            and not share.isclose(own.to(share), equal_nan=True)
        ):
            weigher.obstacle = "The subclass's compute_loss adds a term that shares the gradients"
        return share

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if self._weigher and "loss" in logs:
            logs.update(self._weigher.take_statistics())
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
            schedule = partial(slanted_triangle, total=num_training_steps)
            self.lr_scheduler = self._slanted = LambdaLR(optimizer or self.optimizer, schedule)
            self._created_lr_scheduler = True
        return super().create_scheduler(num_training_steps, optimizer)

    def _require_finetuning_applied(self) -> None:
        unsplit = self.finetuning.layerwise_lr_decay and "depth" not in self.optimizer.param_groups[0]
        if unsplit or (self.finetuning.slanted_triangular and self.lr_scheduler is not self._slanted):
            raise ValueError(
                "The optimizer or the scheduler was built elsewhere, so FineTuningConfig's rates would be ignored. "
                "Call super().create_optimizer() and super().create_scheduler(), or turn those settings off."
            )

    # What sees the average. After training, the model holds it for good.

    def _averaged(self) -> AbstractContextManager:
        return self._average.applied() if self._average else nullcontext()

    @wraps(Trainer.evaluate)
    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        with self._averaged():  # for the callbacks' on_evaluate too
            return super().evaluate(*args, **kwargs)

    @wraps(Trainer.evaluation_loop)
    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        with self._averaged():
            return super().evaluation_loop(*args, **kwargs)

    @wraps(Trainer.save_model)
    def save_model(self, *args: Any, **kwargs: Any) -> None:
        with self._averaged():
            super().save_model(*args, **kwargs)

    # Saving

    def _save_history(self, folder: str) -> None:
        self.loss_history._notes["global_step"] = self.state.global_step
        if self.args.should_save:
            self.loss_history.save(folder)

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        # First, so that it is there before the checkpoint counts as complete or is pushed.
        step = self.state.global_step
        self._saved = step, str(Path(self._get_output_dir(trial), f"checkpoint-{step}"))
        self._save_history(self._saved[1])
        if self._average and self.args.should_save:
            self._average.save(Path(self._saved[1], PRIVATE_FOLDER), resumable=not self.args.save_only_model)
        super()._save_checkpoint(model, trial)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if self.is_world_process_zero():
            for code in Path(checkpoint_folder).glob("*.py"):  # Trainer copies the config, but not the code it names
                shutil.copy(code, self.args.output_dir)
        super()._push_from_checkpoint(checkpoint_folder)

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        super().create_model_card(*args, **kwargs)
        if self.is_world_process_zero():
            card = Path(self.args.output_dir, "README.md")
            extend_card(card, self._bare_model, self.weighting, self.finetuning, self.state)


class InstanceWeightedSeq2SeqTrainer(InstanceWeightedTrainer, Seq2SeqTrainer):
    """The same for `Seq2SeqTrainer`."""
