"""Splits a model's loss by row. The task is settled on the first batch, as the one that reproduces that loss."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.trainer_utils import unwrap_peft_model

from ..messages import listing
from ..rows.extents import Layout
from ..rows.tagging import OWNERS
from ..tasks import TASKS
from ..tasks.base import IGNORE, Answers, RowScores, Task
from .alarms import Alarms

SPAN = ("start_positions", "end_positions")
SUPPORTED = (
    "Instance weighting supports classification, regression, token classification, language modelling, sequence to "
    "sequence and extractive question answering. Use the stock Trainer for other tasks."
)


def loss_and_logits(outputs: Any) -> tuple[Tensor | None, Tensor | None]:
    loss = logits = None
    if isinstance(outputs, Mapping):
        loss, logits = outputs.get("loss"), outputs.get("logits")
        if logits is None and outputs.get("end_logits") is not None:
            logits = torch.stack([outputs["start_logits"], outputs["end_logits"]], 1)
        elif logits is None and "label_mask" in outputs:  # TRL's head scores each label but a line's first
            logits = F.pad(outputs["log_probs"], (1, 0))[..., None]
    elif isinstance(outputs, tuple | list) and len(outputs) > 1:
        loss, logits = outputs[:2]
    return loss, logits if isinstance(logits, Tensor) else None


def autocast_rounding(device: torch.device, mixed_precision: str) -> float:
    """The relative error of a model's own loss. Except on a CPU, autocast leaves the log-probabilities within
    `cross_entropy` in half precision, though the loss and the logits both come back as fp32."""
    if device.type == "cpu" or mixed_precision == "no":
        return 0.0
    return torch.finfo(torch.float16 if mixed_precision == "fp16" else torch.bfloat16).eps


def beyond_rounding(difference: Tensor, loss: Tensor, rounding: float) -> Tensor:
    """Whether a difference from that loss is finite, and more than rounding explains."""
    size = loss.detach().mean().abs()
    noise = max(1e-5, 4 * torch.finfo(loss.dtype).eps) * (1 + size) + rounding * size
    return difference.isfinite() & (difference.abs() > noise)


class Scorer:
    def __init__(self, model: nn.Module, layout: Layout, smoothing: float, rounding: float, alarms: Alarms) -> None:
        self.config, self.layout = getattr(unwrap_peft_model(model), "config", None), layout
        self.smoothing, self.rounding, self.alarms = smoothing, rounding, alarms
        self.task: Task | None = None
        self.prompted = getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False)
        self.virtual_tokens = 0

    def labels(self, inputs: Mapping[str, Any]) -> Tensor:
        labels = inputs.get("shift_labels", inputs.get(self.layout.label_name))
        if all(name in inputs for name in SPAN):
            return torch.stack([inputs[name].reshape(-1) for name in SPAN], 1)
        if not isinstance(labels, Tensor):
            raise ValueError(
                f'The batch has no "{self.layout.label_name}" tensor (it has: {listing(inputs)}). {SUPPORTED}'
            )
        return F.pad(labels, (self.virtual_tokens, 0), value=IGNORE) if self.virtual_tokens else labels

    def count_targets(self, inputs: Mapping[str, Any], real: Tensor) -> Tensor:
        """How many targets the real rows have, ahead of their forward pass."""
        assert self.task is not None
        counts = self.task.count_targets(self.labels(inputs)).to(real.device)
        return (counts * real).sum() if len(counts) == len(real) else counts.sum()

    def answers(self, inputs: Mapping[str, Any], outputs: Any, rows: int) -> Answers:
        labels, logits = self.labels(inputs), loss_and_logits(outputs)[1]
        if logits is None:
            raise ValueError(
                "The model returned no logits, so its loss cannot be split by row. Return (loss, logits) or a mapping "
                f"with both, and turn off fused losses such as Liger's fused_linear_cross_entropy. {SUPPORTED}"
            )
        if self.prompted and logits.ndim == 3 and labels.ndim == 2 and logits.shape[1] > labels.shape[1]:
            self.virtual_tokens += logits.shape[1] - labels.shape[1]  # a PEFT prompt's, which come first
            labels = self.labels(inputs)
        if (owners := inputs.get(OWNERS)) is None and len(logits) != rows:
            owners = self._owners(inputs.get("position_ids"), logits, rows)
        if owners is not None and self.virtual_tokens:
            raise ValueError("A PEFT prompt comes once a line, so lines cannot hold several rows. Turn packing off.")
        problem_type, kinds = getattr(self.config, "problem_type", None), ("shift_labels" in inputs, SPAN[1] in inputs)
        return Answers(
            logits, labels.to(logits.device), rows, owners, self.smoothing, problem_type, self.layout.causal, *kinds
        )

    def score(self, answers: Answers, loss: Tensor | None) -> RowScores:
        """`loss` is the model's own, where it can tell one task from another."""
        if self.task is None:
            self.task = self._settle(answers, loss)
            if self.smoothing and not self.task.smooths:
                raise ValueError(
                    f"label_smoothing_factor={self.smoothing} has no meaning on the task {self.task.name}. "
                    "Set it to 0."
                )
        return self.task.score(answers)

    @torch.no_grad()
    def _settle(self, answers: Answers, loss: Tensor | None) -> Task:
        fitting = sorted((task for task in TASKS if task.fits(answers)), key=lambda task: not task.is_likely(answers))
        if not fitting:
            raise ValueError(
                f"Logits of shape {tuple(answers.logits.shape)} and {answers.labels.dtype} labels of shape "
                f"{tuple(answers.labels.shape)} give no loss for each row. {SUPPORTED}"
            )
        if loss is not None and len(fitting) > 1:
            for task in fitting:
                if not beyond_rounding(loss.mean() - task.score(answers).pooled(loss.numel()), loss, self.rounding):
                    return task
        return fitting[0]

    def _owners(self, positions: Tensor | None, logits: Tensor, rows: int) -> Tensor:
        def refuse(_: float) -> None:
            raise ValueError(
                f"The collator was given {rows} rows and the model returned {lines}, so losses cannot be matched to "
                "rows. Filter or expand rows in the data set instead; a collator that joins rows must return "
                "position_ids."
            )

        lines = len(logits)
        if positions is None or logits.ndim != 3 or positions.shape != logits.shape[:2]:
            refuse(1)
        assert positions is not None
        starts = positions.flatten() == positions.flatten()[0]
        self.alarms.check("joined rows", starts.sum() != rows, refuse)
        return (starts.cumsum(0) - 1).clamp(max=rows - 1).to(logits.device)
