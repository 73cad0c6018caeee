"""Splits the loss of a forward pass by row.

The model's loss either has one entry a row, or is a stock task's plus a named `aux_loss`. In the second case the task
is the one that reproduces that loss from the logits, and every later batch is checked against it.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.trainer_utils import unwrap_peft_model

from ..history.tagging import TOKEN_ROWS, BatchRows
from ..padding import PackedLogits
from ..utils.messages import InputError, listing, warn
from ..utils.tensors import DeferredReads
from .setup import TrainingSetup
from .tasks import (
    IGNORE_INDEX,
    PER_ROW,
    SPAN_LABELS,
    TASKS,
    LossInputs,
    ModelOutputs,
    RowScores,
    Task,
    find_labels,
    likely_tasks,
)

_ONE_LOSS_A_ROW = 'return one loss a row (reduction="none") from the model or from compute_loss_func'
_CLASS_WEIGHTS_REMEDY = (
    "If it has class weights (`weight` or `pos_weight`), remove the custom loss, and pass them to the trainer:\n\n"
    '    weighting=WeightingConfig("uniform", class_weights=[1.0, 3.0])  # your weights, or "balanced"\n\n'
)


@dataclass(frozen=True, kw_only=True)
class ForwardPass:
    """The inputs and results of one call of the model."""

    inputs: Mapping[str, Tensor]
    outputs: ModelOutputs
    loss: Tensor | None  # includes `aux_loss`. None where the loss is known to be the task's, as with TRL
    logits: Tensor | None
    aux_loss: Tensor | None  # multiplied by its coefficient
    packed: PackedLogits | None = None  # set where a language model may have left the padding out of its logits

    def outputs_with(self, loss: Tensor) -> ModelOutputs:
        """Return the model's outputs with `loss` in place of the model's loss."""
        if isinstance(self.outputs, Sequence):
            return (loss, *self.outputs[1:])
        if "loss" in self.outputs:
            self.outputs["loss"] = loss
        return self.outputs


def find_aux_loss(outputs: ModelOutputs, model: nn.Module) -> Tensor | None:
    """Return `aux_loss` as the model adds it to its loss. Mixtures of experts return it without its coefficient."""
    aux_loss = outputs.get("aux_loss") if isinstance(outputs, Mapping) else None
    if not isinstance(aux_loss, Tensor):
        return None
    model = unwrap_peft_model(model)
    config = getattr(model, "config", None)
    for owner in (model, getattr(config, "text_config", None)):
        for name in ("router_aux_loss_coef", "aux_loss_coef"):
            if hasattr(owner, name):
                return getattr(owner, name) * aux_loss.mean()
    return aux_loss.mean()


@dataclass(frozen=True)
class ScoredBatch:
    """A forward pass, split by row."""

    inputs: LossInputs
    scores: RowScores  # what the rule and the history see
    train_losses: Tensor  # what the gradient is taken of, for each row
    aux_loss: Tensor | None = None  # what is added to that, unweighted


def _is_causal(model: nn.Module) -> bool:
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        return False
    return any(
        name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values() or name.endswith(("CausalLM", "ConditionalGeneration"))
        for name in (cls.__name__ for cls in type(model).__mro__)
    )


class RowScorer:
    """Finds the task of a run's model from its first batches, and computes each row's loss."""

    def __init__(self, model: nn.Module, setup: TrainingSetup, is_unweighted: bool, reads: DeferredReads) -> None:
        self.setup = setup
        self.reads = reads
        self.config = getattr(unwrap_peft_model(model), "config", None)
        self.is_causal = _is_causal(unwrap_peft_model(model))
        self.has_prompt = getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False)
        self.smoothing = setup.args.label_smoothing_factor
        self.accepts_any_loss = is_unweighted and not self.smoothing
        self.candidates: list[Task] = []  # the tasks that have fitted every batch so far, the closest first
        self.has_aux_loss = False
        self.loss_differs_from_task = False

    @property
    def task(self) -> Task | None:
        """The task that matches the model's loss best so far, or None before the first batch."""
        return self.candidates[0] if self.candidates else None

    def score(self, forward: ForwardPass, rows: BatchRows) -> ScoredBatch:
        """Split the forward pass's loss by row, and defer a check that the parts add up to it."""
        num_rows = len(rows.slots)
        if self.task is PER_ROW or (self.task is None and self._has_one_entry_a_row(forward.loss, num_rows)):
            return self._take_row_losses(forward, num_rows)
        self.has_aux_loss |= forward.aux_loss is not None
        inputs = self._loss_inputs(forward, num_rows)
        if forward.loss is None:
            scores = self._choose_task(inputs, None).score(inputs)
            return ScoredBatch(inputs, scores, scores.losses, forward.aux_loss)

        model_loss = forward.loss if forward.loss.ndim == 0 else forward.loss.mean()
        if forward.aux_loss is not None:
            model_loss = model_loss - forward.aux_loss
        task = self._choose_task(inputs, model_loss)
        # Where every weight is 1, the model's loss needs no splitting, unless some rows are only fillers.
        needs_no_splitting = self.loss_differs_from_task or (rows.is_real.all() and inputs.replicas == 1)
        # ZeRO-3 hangs unless the gradient comes through the same outputs in every process, whatever their rows.
        uses_model_loss = self.accepts_any_loss and needs_no_splitting and not self.setup.is_sharded
        with torch.set_grad_enabled(torch.is_grad_enabled() and not uses_model_loss):
            scores = task.score(inputs)
            stock_loss = task.batch_loss(inputs, scores)
        check = partial(self._check_loss, task, model_loss.dtype)
        self.reads.defer(check, *(loss.detach().to(self.setup.args.device) for loss in (model_loss, stock_loss)))

        train_losses = scores.losses
        if uses_model_loss:
            train_losses = model_loss.to(train_losses).where(scores.num_targets.any(), 0).expand(num_rows)
        elif self.accepts_any_loss or len(self.candidates) > 1:
            # This adds 0 if the task is the model's. If not, rows of equal weight still train on the model's loss.
            train_losses = train_losses + (model_loss.to(train_losses) - stock_loss).nan_to_num(0)
        return ScoredBatch(inputs, scores, train_losses, forward.aux_loss)

    @property
    def can_count_targets(self) -> bool:
        """Whether the labels alone tell how many targets each row has."""
        return len(self.candidates) == 1 and self.candidates[0].counts_from_labels and not self.has_prompt

    def count_targets(self, batch: Mapping[str, Tensor], num_rows: int) -> Tensor:
        """Return each row's number of targets, without a forward pass."""
        labels = self.labels(batch, num_rows)
        token_rows = None if self.task is PER_ROW else self._token_rows(batch, labels, num_rows)
        return self.candidates[0].count_targets(labels, num_rows, token_rows)

    def labels(self, batch: Mapping[str, Tensor], num_rows: int) -> Tensor:
        """Return the batch's labels. A loss with one entry a row needs none, and then gets -100 for each row."""
        labels = batch["shift_labels"] if "shift_labels" in batch else find_labels(batch, self.setup.label_name)
        if labels is not None:
            return labels
        if self.task is PER_ROW:  # which needs none
            return torch.full((num_rows,), IGNORE_INDEX)
        raise InputError(
            f'The batch has no "{self.setup.label_name}" tensor (it has: {listing(batch)}). Name the labels in '
            f"TrainingArguments(label_names=...), or {_ONE_LOSS_A_ROW}."
        )

    # A loss with one entry a row

    def _has_one_entry_a_row(self, loss: Tensor | None, num_rows: int) -> bool:
        if loss is None:
            return False
        if self.setup.has_loss_function:
            return True
        has_one_entry_a_replica = self.setup.args.n_gpu > 1 and num_rows <= self.setup.args.n_gpu  # DataParallel
        return loss.ndim > 0 and loss.numel() == num_rows and not has_one_entry_a_replica

    def _take_row_losses(self, forward: ForwardPass, num_rows: int) -> ScoredBatch:
        assert forward.loss is not None
        if forward.loss.numel() != num_rows:
            source = "compute_loss_func" if self.setup.has_loss_function else "The model"
            raise InputError(
                f"{source} returned a loss of shape {tuple(forward.loss.shape)} for {num_rows} rows, which cannot be "
                'weighted by row. Return one loss a row (reduction="none").'
            )
        self._set_candidates([PER_ROW])
        labels = self.labels(forward.inputs, num_rows)
        inputs = LossInputs(forward.loss, labels, num_rows, forward.inputs.get(TOKEN_ROWS))
        scores = PER_ROW.score(inputs)
        return ScoredBatch(inputs, scores, scores.losses)

    # A stock task's loss

    def _loss_inputs(self, forward: ForwardPass, num_rows: int) -> LossInputs:
        labels = self.labels(forward.inputs, num_rows)
        logits = forward.logits
        if logits is None or (forward.loss is not None and forward.loss.requires_grad and not logits.requires_grad):
            raise InputError(
                "The loss came without logits to learn from, so it cannot be split by row. Return (loss, logits) or a "
                f"mapping with both, or {_ONE_LOSS_A_ROW}. Turn off Liger's fused_linear_cross_entropy and "
                "cross_entropy. For TRL's SFTTrainer, use InstanceWeightedSFTTrainer."
            )
        replicas = 1 if forward.loss is None else forward.loss.numel()
        if replicas > max(self.setup.args.n_gpu, 1):
            raise InputError(f"The model's loss has {replicas} entries for {num_rows} rows. Return one loss a row.")
        packed = forward.packed or PackedLogits()
        if packed.labels is None:
            token_rows = self._token_rows(forward.inputs, logits, num_rows)
        else:
            labels = packed.labels
            token_rows = packed.rows
        if self.has_prompt and logits.ndim == 3 and labels.ndim == 2 and logits.shape[1] > labels.shape[1]:
            if token_rows is not None:
                raise InputError("A PEFT prompt comes once a sequence, so rows cannot be joined. Turn packing off.")
            num_virtual_tokens = logits.shape[1] - labels.shape[1]
            labels = F.pad(labels, (num_virtual_tokens, 0), value=IGNORE_INDEX)
        return LossInputs(
            logits,
            labels.to(logits.device),
            num_rows,
            token_rows,
            smoothing=self.smoothing,
            replicas=replicas,
            is_unpadded=packed.labels is not None,
            problem_type=getattr(self.config, "problem_type", None),
            is_causal=self.is_causal,
            has_shift_labels="shift_labels" in forward.inputs,
            has_span_labels=SPAN_LABELS[1] in forward.inputs,
        )

    def _token_rows(self, batch: Mapping[str, Tensor], sequences: Tensor, num_rows: int) -> Tensor | None:
        """Return each token's row if the collator has joined rows, else None. `sequences` are the logits or labels."""
        if TOKEN_ROWS in batch:
            return batch[TOKEN_ROWS].to(sequences.device)
        if len(sequences) == num_rows:
            return None
        error = InputError(
            f"The collator was given {num_rows} rows and the model returned {len(sequences)}, so losses cannot be "
            "matched to rows. Filter or expand rows in the data set instead; a collator that joins rows must return "
            "position_ids."
        )
        positions = batch.get("position_ids")
        if positions is None or positions.shape != sequences.shape[:2]:
            raise error

        def check_count(num_starts: Sequence[float]) -> None:
            if num_starts[0] != num_rows:
                raise error

        starts = positions.flatten() == positions.flatten()[0]
        self.reads.defer(check_count, starts.sum())
        return (starts.cumsum(0) - 1).clamp(max=num_rows - 1).to(sequences.device)

    @torch.no_grad()
    def _choose_task(self, inputs: LossInputs, model_loss: Tensor | None) -> Task:
        """Drop the candidates whose loss is not the model's. Under mixed precision that may take several batches."""
        if len(self.candidates) == 1:
            return self.candidates[0]
        tasks = likely_tasks(inputs, self.candidates or TASKS)
        if not tasks:
            raise InputError(
                f"Logits of shape {tuple(inputs.logits.shape)} and {inputs.labels.dtype} labels of shape "
                f"{tuple(inputs.labels.shape)} belong to no task that this trainer knows. To weight any other loss, "
                f"{_ONE_LOSS_A_ROW}."
            )
        if len(tasks) > 1 and model_loss is not None and model_loss.isfinite():
            value = model_loss.item()
            errors = {task: abs(value - task.batch_loss(inputs, task.score(inputs)).item()) for task in tasks}
            matching = [task for task in tasks if errors[task] <= self._tolerance(value, model_loss.dtype)]
            tasks = sorted(matching, key=errors.__getitem__) if matching else tasks[:1]
        self._set_candidates(tasks)
        return tasks[0]

    def _set_candidates(self, tasks: list[Task]) -> None:
        if self.smoothing and not tasks[0].supports_smoothing:
            raise InputError(
                f"label_smoothing_factor={self.smoothing} has no meaning on the task {tasks[0].name}. Set it to 0."
            )
        self.candidates = tasks

    def _tolerance(self, loss: float, dtype: torch.dtype) -> float:
        return max(1e-5, 4 * torch.finfo(dtype).eps) * (1 + abs(loss)) + self.setup.loss_rounding * abs(loss)

    def _check_loss(
        self, task: Task, dtype: torch.dtype, model_loss: Sequence[float], stock_loss: Sequence[float]
    ) -> None:
        """Raise `InputError` if the model's loss is not the task's. Where every weight is 1, only warn."""
        difference = model_loss[0] - stock_loss[0]
        if self.loss_differs_from_task or not math.isfinite(difference):
            return
        if abs(difference) <= self._tolerance(model_loss[0], dtype):
            return
        cause = f"The loss differs by {difference:+.3g} from the stock {task.name} loss of the model's logits"
        if not self.accepts_any_loss:
            raise InputError(
                f"{cause}, so it cannot be split by row. {_CLASS_WEIGHTS_REMEDY}Otherwise return an added term as "
                f'"aux_loss" too, with its coefficient applied; or {_ONE_LOSS_A_ROW}.'
            )
        self.loss_differs_from_task = True
        warn(
            f"{cause}. Every weight is 1, so it is trained on as it is, but the history holds the stock loss. To "
            f"record or weight your own, {_ONE_LOSS_A_ROW}."
        )
