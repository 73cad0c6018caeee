"""The trainer for TRL. It is apart from the others, so that importing the package never needs TRL."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import datasets
import numpy as np
import torch
from torch import Tensor, nn

from .rows.lines import ORIGIN, Lines
from .step.padding.skipper import Skipper
from .step.scoring import loss_and_logits
from .swapping import replaced
from .tensors import on_device
from .trainer import InstanceWeightedTrainer

try:
    from trl import SFTTrainer, pack_dataset
    from trl.trainer.sft_trainer import add_fused_lm_head  # noqa: F401 (the head that this is built on)
except ImportError as error:
    raise ImportError('InstanceWeightedSFTTrainer needs TRL 1.20 or newer: pip install "iwfit_hf[trl]"') from error


class InstanceWeightedSFTTrainer(InstanceWeightedTrainer, SFTTrainer):
    """TRL's `SFTTrainer`, with `weighting` and `finetuning` as in `InstanceWeightedTrainer`.

    Weights and the history belong to the rows of `train_dataset`, in its order, however they are shuffled or packed.
    Each of a row's target tokens counts with the row's weight.

    Attributes:
        tokenized_rows: Those rows as `input_ids` and `labels`, for the report. None for a stream.
    """

    tokenized_rows: datasets.Dataset | None = None
    _has_prepared = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.args.loss_type != "nll" or self.args.label_smoothing_factor:
            raise ValueError(
                f'loss_type="{self.args.loss_type}" with label_smoothing_factor={self.args.label_smoothing_factor} '
                'cannot be weighted by row. Use loss_type="nll" without smoothing, or train with SFTTrainer.'
            )
        self._sums: list[Tensor] = []  # what TRL's metrics need of each pass of this step, by micro-batch

    @property
    def _known_classes(self) -> set[type]:
        return set(InstanceWeightedSFTTrainer.__mro__)

    def _prepare_dataset(
        self, dataset: Any, processing_class: Any, args: Any, packing: bool, formatting_func: Any, dataset_name: str
    ) -> Any:
        """TRL's own steps, with each row's number carried through them."""
        prepare = super()._prepare_dataset
        training = dataset_name == "train" and not self._has_prepared  # an evaluation set may have that name too
        self._has_prepared = True
        if not training or not isinstance(dataset, datasets.Dataset):
            if training and packing:
                raise ValueError("The rows of a packed stream cannot be told apart. Use padding_free=True instead.")
            return prepare(dataset, processing_class, args, packing, formatting_func, dataset_name)
        with replaced(args, max_length=None, shuffle_dataset=False):
            whole = prepare(dataset, processing_class, args, False, formatting_func, dataset_name)
        kept = (
            slice(args.max_length)
            if packing or args.truncation_mode == "keep_start"
            else slice(-(args.max_length or 0), None)
        )
        self.tokenized_rows = whole.select_columns(["input_ids", "labels"]).with_transform(
            lambda rows: {name: [row[kept] for row in column] for name, column in rows.items()}
        )
        if not packing or args.max_length is None:
            numbered = whole.add_column(ORIGIN, np.arange(len(whole)))
            lines = prepare(numbered, processing_class, args, packing, None, dataset_name)
        else:

            def shuffled(rows: datasets.Dataset) -> datasets.Dataset:
                return rows.shuffle(seed=args.seed) if args.shuffle_dataset else rows

            numbered = whole.select_columns(["input_ids", "labels"]).map(
                lambda row, number: {ORIGIN: [number] * len(row["input_ids"])}, with_indices=True
            )
            options = {"num_proc": args.dataset_num_proc}
            lines = shuffled(pack_dataset(shuffled(numbered), args.max_length, args.packing_strategy, options))
        if not len(lines):
            raise ValueError(f"No training row has a target within max_length={args.max_length}. Raise it.")
        self._lines = Lines(dataset, lines)
        return self._lines.dataset

    # The step. TRL's compute_loss is not called in training, since each call waits for all the other processes.

    def get_batch_samples(self, epoch_iterator: Iterator, num_batches: int, device: torch.device) -> tuple[list, Any]:
        def fused(batch: Any) -> Any:
            batch.update(fused_lm_head=True, router_aux_loss_coef=self.router_aux_loss_coef)
            batch.update({"output_router_logits": True} if self.aux_loss_enabled else {})
            return batch

        batches, num_items = super().get_batch_samples(map(fused, epoch_iterator), num_batches, device)
        self._sums, self._batches = [], len(batches)
        return batches, num_items

    def compute_loss(
        self, model: nn.Module, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        if not inputs.get("fused_lm_head"):
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        tokens = inputs["attention_mask"] if "attention_mask" in inputs else torch.ones_like(inputs["input_ids"])
        aux_loss = outputs.get("aux_loss", loss * 0).expand(len(tokens), 1) / len(tokens)
        parts = [tokens, outputs.label_mask, outputs.entropy, outputs.is_top1, aux_loss]
        lines = torch.stack([part.detach().float().sum(1) for part in parts], 1)
        batches = on_device(self._running().stepper.waiting[0].batches, lines.device).expand(len(lines))
        self._sums.append(lines.new_zeros(self._batches, len(parts)).index_add(0, batches, lines))
        return (loss, outputs) if return_outputs else loss

    def training_step(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        loss, run = super().training_step(model, inputs, num_items_in_batch), self._running()
        if run.batches_left == 1:
            sums = torch.stack(self._sums[:: run.stepper.repeats]).sum(0)
            self._note_metrics(self.accelerator.reduce(sums, "sum").tolist())
        return loss

    def _note_metrics(self, batches: list[list[float]]) -> None:
        metrics = self._metrics["train"]
        for _, targets, entropy, right, aux_loss in batches:
            metrics["entropy"].append(entropy / (targets or 1))
            metrics["mean_token_accuracy"].append(right / (targets or 1))
            if self.aux_loss_enabled:
                metrics["aux_loss"].append(aux_loss / self.accelerator.num_processes)
        self._total_train_tokens += round(sum(sums[0] for sums in batches))
        metrics["num_tokens"] = [self._total_train_tokens]

    def _skipper(self, training: bool) -> Skipper | None:
        return super()._skipper(training) if training else None

    # The report's pass over `tokenized_rows`, which holds no logits either

    def predict(self, test_dataset: Any, *args: Any, **kwargs: Any) -> Any:
        if test_dataset is not self.tokenized_rows:
            return super().predict(test_dataset, *args, **kwargs)
        unjoined = replace(self.data_collator, padding_free=False) if self.padding_free else self.data_collator
        with replaced(self, data_collator=unjoined, prediction_step=self._log_probs):
            return super().predict(test_dataset, *args, **kwargs)

    @torch.no_grad()
    def _log_probs(self, model: nn.Module, inputs: dict[str, Any], *_: Any, **__: Any) -> tuple:
        inputs = self._prepare_inputs(inputs)
        return None, loss_and_logits(model(**inputs, fused_lm_head=True))[1], inputs["labels"]
