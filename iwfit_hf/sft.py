"""The trainer for TRL. It has a module of its own, so that importing the package never needs TRL."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import datasets
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import PreTrainedTokenizerBase

from .history.columns import DEFAULT_ID_COLUMN
from .history.tagging import ORIGIN_COLUMN, PackedRowIndex, without_tags
from .step.scoring import ForwardPass
from .step.tasks import IGNORE_INDEX
from .trainer import Batch, InstanceWeightedTrainer
from .utils.messages import InputError
from .utils.workarounds import replaced

try:
    from trl import SFTConfig, SFTTrainer, pack_dataset
    from trl.trainer.sft_trainer import add_fused_lm_head  # noqa: F401 (older releases lack this head)
except ImportError as error:
    raise ImportError('InstanceWeightedSFTTrainer needs TRL 1.20 or newer: pip install "iwfit_hf[trl]"') from error


class InstanceWeightedSFTTrainer(InstanceWeightedTrainer, SFTTrainer):
    """TRL's `SFTTrainer`, with a weight and a loss history for each training example. It needs `iwfit_hf[trl]`.

    Weights and the history belong to the rows of `train_dataset`, in its order, however they are shuffled or packed.
    Each of a row's target tokens counts with the row's weight. It takes all of `SFTTrainer`'s arguments, and two more.

    Args:
        weighting: A rule's name, a custom rule, or a `WeightingConfig`. `"uniform"` trains as `SFTTrainer` does.
        finetuning: A `FineTuningConfig`, or `"recommended"`.

    Attributes:
        tokenized_rows: The rows of `train_dataset` as `input_ids`, `labels` and any ids, for the report.
            None for a stream.

    Example:
        ```python
        trainer = InstanceWeightedSFTTrainer("distilbert/distilgpt2", SFTConfig("out"), train_dataset=train)
        trainer.train()
        write_report(trainer)  # lists the examples whose answers fit worst
        ```
    """

    tokenized_rows: datasets.Dataset | None = None
    _has_prepared_a_dataset = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.args.loss_type != "nll" or self.args.label_smoothing_factor:
            raise InputError(
                f'loss_type="{self.args.loss_type}" with label_smoothing_factor={self.args.label_smoothing_factor} '
                'cannot be weighted by row. Use loss_type="nll" without smoothing, or train with SFTTrainer.'
            )
        if self.compute_loss_func is not None:
            raise InputError(
                "compute_loss_func needs the logits, which TRL's head does not build. Use InstanceWeightedTrainer."
            )

    def _prepare_dataset(
        self,
        dataset: datasets.Dataset | datasets.IterableDataset,
        processing_class: PreTrainedTokenizerBase,
        args: SFTConfig,
        packing: bool,
        formatting_func: Callable | None,
        dataset_name: str,
    ) -> datasets.Dataset | datasets.IterableDataset:
        """Prepare a data set as TRL does, but keep track of which training rows each resulting sequence holds."""
        prepare = super()._prepare_dataset
        # TRL prepares the training set first. An evaluation set may be named "train" too.
        is_training = dataset_name == "train" and not self._has_prepared_a_dataset
        self._has_prepared_a_dataset = True
        if not is_training or not isinstance(dataset, datasets.Dataset):
            if is_training and packing:
                raise InputError("The rows of a packed stream cannot be told apart. Use padding_free=True instead.")
            return prepare(dataset, processing_class, args, packing, formatting_func, dataset_name)

        # First only tokenize, so that each row keeps its position.
        with replaced(args, max_length=None, shuffle_dataset=False):
            tokenized = prepare(dataset, processing_class, args, False, formatting_func, dataset_name)
        tokens = tokenized.select_columns(["input_ids", "labels"])
        if args.max_length is None or packing or args.truncation_mode == "keep_start":
            kept_tokens = slice(args.max_length)
        else:
            kept_tokens = slice(-args.max_length, None)
        id_column = self.weighting.id_column or DEFAULT_ID_COLUMN
        with_ids = tokens
        if id_column in dataset.column_names:
            with_ids = datasets.concatenate_datasets([tokens, dataset.select_columns(id_column)], axis=1)
        self.tokenized_rows = with_ids.with_transform(partial(_truncate, kept_tokens))

        # Then truncate, filter, shuffle and pack, with each row's position in a column.
        if packing and args.max_length is not None:
            sequences = _pack(tokens, args)
        else:
            numbered = tokenized.add_column(ORIGIN_COLUMN, np.arange(len(tokenized)))
            sequences = prepare(numbered, processing_class, args, packing, None, dataset_name)
        if len(sequences) == 0:
            raise InputError(f"No training row has a target within max_length={args.max_length}. Raise it.")
        self._packed_rows = PackedRowIndex(dataset, sequences)
        return self._packed_rows.dataset

    def _forward(self, model: nn.Module, inputs: Batch, num_items: Tensor | None, may_pack: bool) -> ForwardPass:
        """Call the model directly, since TRL's `compute_loss` does not return each token's loss.

        As in TRL, the loss consists of the log-probabilities and the router's term, whatever `outputs.loss` holds.
        """
        model_inputs = without_tags(inputs)
        if self.aux_loss_enabled:
            model_inputs["output_router_logits"] = True
        outputs = model(**model_inputs, fused_lm_head=True)
        if self._step is not None and self._step.is_first_pass:
            self._add_metrics(inputs, outputs)
        aux_loss = self.router_aux_loss_coef * outputs.aux_loss if self.aux_loss_enabled else None
        return ForwardPass(inputs=inputs, outputs=outputs, loss=None, logits=_log_probs(outputs), aux_loss=aux_loss)

    @torch.no_grad()
    def _add_metrics(self, inputs: Batch, outputs: Mapping[str, Tensor]) -> None:
        """Update the metrics that TRL logs, with one collective for all of them."""
        mask = inputs["attention_mask"] if "attention_mask" in inputs else torch.ones_like(inputs["input_ids"])
        parts = [mask, outputs["label_mask"], outputs["entropy"], outputs["is_top1"]]
        if self.aux_loss_enabled:
            parts.append(outputs["aux_loss"])
        sums = torch.stack([part.float().sum().to(self.args.device) for part in parts])
        tokens, targets, entropy, correct, *aux_loss = self.accelerator.reduce(sums, "sum").tolist()
        self._total_train_tokens += round(tokens)
        metrics = self._metrics["train"]
        metrics["num_tokens"] = [self._total_train_tokens]
        metrics["entropy"].append(entropy / max(targets, 1))
        metrics["mean_token_accuracy"].append(correct / max(targets, 1))
        if aux_loss:
            metrics["aux_loss"].append(aux_loss[0] / self.accelerator.num_processes)

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """Put one row in each sequence, and give the labels' log-probabilities in place of logits."""

        def compute_loss(model: nn.Module, inputs: Batch, **_: object) -> tuple:
            return None, {"logits": _log_probs(model(**inputs, fused_lm_head=True))}

        collator = replace(self.data_collator, padding_free=False) if self.padding_free else self.data_collator
        collator = partial(_collate_with_placeholders, collator)
        with super().reporting(), replaced(self, data_collator=collator, compute_loss=compute_loss):
            yield


def _log_probs(outputs: Mapping[str, Tensor]) -> Tensor:
    """Return each label's log-probability, shaped like logits of one class. A sequence's first label gets 0."""
    return F.pad(outputs["log_probs"], (1, 0))[..., None]


def _truncate(kept_tokens: slice, rows: dict[str, list]) -> dict[str, list]:
    return {**rows, **{name: [row[kept_tokens] for row in rows[name]] for name in ("input_ids", "labels")}}


def _pack(tokens: datasets.Dataset, args: SFTConfig) -> datasets.Dataset:
    """Pack the rows as TRL does, with a further column that gives each token's row."""
    rows = tokens.map(lambda row, position: {ORIGIN_COLUMN: [position] * len(row["input_ids"])}, with_indices=True)
    if args.shuffle_dataset:
        rows = rows.shuffle(seed=args.seed)
    packed = pack_dataset(rows, args.max_length, args.packing_strategy, {"num_proc": args.dataset_num_proc})
    return packed.shuffle(seed=args.seed) if args.shuffle_dataset else packed


def _collate_with_placeholders(collator: Callable[[list], Batch], rows: list[dict]) -> Batch:
    """Collate the rows. One of fewer than two tokens has no target and would fail in TRL, so it is replaced."""
    placeholder = {"input_ids": [0, 0], "labels": [IGNORE_INDEX, IGNORE_INDEX]}
    return collator([row if len(row["input_ids"]) > 1 else placeholder for row in rows])
