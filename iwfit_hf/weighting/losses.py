"""Each row's share of the stock loss, for every supported task, and whatever else the model's own loss holds."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ..messages import listing, warn

IGNORE = -100
SUPPORTED = (
    "Instance weighting supports classification, regression, token classification, language modelling and sequence "
    "to sequence. Use the stock Trainer for other tasks."
)


class Task(Enum):
    SINGLE_LABEL = "single_label_classification"
    MULTI_LABEL = "multi_label_classification"
    REGRESSION = "regression"
    TOKENS = "tokens"
    NEXT_TOKEN = "next_token"


@dataclass
class RowLosses:
    losses: Tensor  # the mean over the row's targets, with any label smoothing
    unsmoothed: Tensor
    targets: Tensor

    def pooled(self, replicas: int) -> Tensor:
        """The loss as the model computes it. DataParallel's replicas each take their own mean."""
        pairs = zip((self.unsmoothed * self.targets).chunk(replicas), self.targets.chunk(replicas))
        return torch.stack([total.sum() / count.sum().clamp(min=1) for total, count in pairs]).mean()


def _per_row(task: Task, logits: Tensor, labels: Tensor, owners: Tensor | None, smoothing: float) -> RowLosses:
    precise = torch.promote_types(logits.dtype, torch.float32)
    if task in (Task.REGRESSION, Task.MULTI_LABEL):
        criterion = F.mse_loss if task is Task.REGRESSION else F.binary_cross_entropy_with_logits
        each = criterion(logits.to(precise), labels.to(precise).view_as(logits), reduction="none")
        losses = each.reshape(len(logits), -1).mean(1)
        return RowLosses(losses, losses, torch.ones_like(losses))

    if task is Task.NEXT_TOKEN:
        labels = F.pad(labels[:, 1:], (0, 1), value=IGNORE)  # shifting the logits instead would copy them
    counted = labels.flatten() != IGNORE

    def by_row(values: Tensor) -> Tensor:
        if owners is None:
            return values.view(len(labels), -1).sum(1)
        return values.new_zeros(int(owners[-1]) + 1).index_add(0, owners, values)

    targets = by_row(counted.to(precise))
    log_probs = F.log_softmax(logits.flatten(0, -2), dim=1, dtype=precise)
    losses = plain = by_row(F.nll_loss(log_probs, labels.flatten().long(), reduction="none")) / targets.clamp(min=1)
    if smoothing:
        losses = torch.lerp(plain, by_row(-log_probs.mean(1) * counted) / targets.clamp(min=1), smoothing)
    return RowLosses(losses, plain, targets)


def rivalry(logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
    """How each row's label stands against the strongest other class."""
    logits, labels = logits.detach().float().cpu(), labels.cpu().long().view(-1, 1)
    own, log_probs = labels.clamp(min=0), logits.log_softmax(1)
    label_score = log_probs.gather(1, own)[:, 0]
    rival_score, rival = log_probs.scatter(1, own, -torch.inf).max(1)
    return {
        "label": labels[:, 0],
        "label_prob": label_score.exp(),
        "margin": label_score - rival_score,
        "rival": rival,
        "rival_prob": rival_score.exp(),
    }


class RowLossReader:
    """Splits a model's loss by row. The task is settled on the first batch, as the one that reproduces that loss."""

    def __init__(self, model: nn.Module, label_names: list[str], smoothing: float, rounding: float = 0.0) -> None:
        self.config = getattr(model, "config", None)
        self.label_name = label_names[0] if len(label_names) == 1 else "labels"
        self.smoothing, self.rounding = smoothing, rounding
        self.task: Task | None = None
        self.has_auxiliary_loss = False
        names = [cls.__name__ for cls in type(model).__mro__]
        self.looks_causal = not getattr(self.config, "is_encoder_decoder", False) and any(
            name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values() or name.endswith(("CausalLM", "ConditionalGeneration"))
            for name in names
        )

    def labels(self, inputs: Mapping[str, Any]) -> Tensor:
        labels = inputs.get("shift_labels", inputs.get(self.label_name))
        if not isinstance(labels, Tensor):
            raise ValueError(f'The batch has no "{self.label_name}" tensor (it has: {listing(inputs)}). {SUPPORTED}')
        return labels

    def count_targets(self, inputs: Mapping[str, Any], real: Tensor) -> float:
        """How many targets the real rows have, ahead of their forward pass."""
        labels = self.labels(inputs)
        if labels.is_floating_point():
            return float(real.sum())
        if len(labels) == len(real):
            labels = labels[real.to(labels.device)]
        causal = self.looks_causal if self.task is None else self.task is Task.NEXT_TOKEN
        return float((labels[..., int(causal and "shift_labels" not in inputs) :] != IGNORE).sum())

    def read(self, inputs: Mapping[str, Any], outputs: Any, rows: int) -> tuple[RowLosses, Tensor, Tensor | None]:
        """Return the rows' losses, the logits, and the model's auxiliary loss if it has one."""
        model_loss, logits = _loss_and_logits(outputs)
        labels = self.labels(inputs).to(logits.device)
        owners = None if len(logits) == rows else _owners(inputs, logits, rows)
        candidates = [self.task] if self.task else self._candidates(logits, labels, "shift_labels" in inputs)
        declared = isinstance(outputs, Mapping) and outputs.get("aux_loss") is not None
        for task in [*candidates, candidates[0]] if len(candidates) > 1 else candidates:  # no match: the likeliest
            found = _per_row(task, logits, labels, owners, self.smoothing)
            rest = _remainder(model_loss, found, declared, 0.0 if self.has_auxiliary_loss else self.rounding)
            if rest is None or declared:
                break
        self.task = task
        if rest is not None and not self.has_auxiliary_loss:
            self.has_auxiliary_loss = True
            if not declared:
                _explain_remainder(rest.item(), task)
        return found, logits, rest

    def _candidates(self, logits: Tensor, labels: Tensor, shifted: bool) -> list[Task]:
        integers = not labels.is_floating_point()
        if integers and logits.ndim == 3 and labels.shape == logits.shape[:2]:
            if shifted:
                return [Task.TOKENS]
            return [Task.NEXT_TOKEN, Task.TOKENS] if self.looks_causal else [Task.TOKENS, Task.NEXT_TOKEN]
        if integers and logits.ndim == 2 and logits.shape[1] > 1 and labels.numel() == len(logits):
            return [Task.SINGLE_LABEL]
        if logits.ndim <= 2 and labels.numel() == logits.numel():
            kind = getattr(self.config, "problem_type", None)
            regression = kind == "regression" or (kind is None and logits[0].numel() == 1)
            return [Task.REGRESSION, Task.MULTI_LABEL] if regression else [Task.MULTI_LABEL, Task.REGRESSION]
        raise ValueError(
            f"Logits of shape {tuple(logits.shape)} and {labels.dtype} labels of shape {tuple(labels.shape)} give no "
            f"loss for each row. {SUPPORTED}"
        )


def _loss_and_logits(outputs: Any) -> tuple[Tensor | None, Tensor]:
    loss = logits = None
    if isinstance(outputs, Mapping):
        loss, logits = outputs.get("loss"), outputs.get("logits")
    elif isinstance(outputs, tuple | list) and len(outputs) > 1:
        loss, logits = outputs[:2]
    if not isinstance(logits, Tensor):
        raise ValueError(
            "The model returned no logits, so its loss cannot be split by row. Return (loss, logits) or a mapping "
            f"with both, and turn off fused losses such as Liger's fused_linear_cross_entropy. {SUPPORTED}"
        )
    return loss, logits


def _owners(inputs: Mapping[str, Any], logits: Tensor, rows: int) -> Tensor:
    """The row of each token, where the collator joined the rows into one sequence."""
    positions = inputs.get("position_ids")
    if positions is not None and logits.ndim == 3 and positions.shape == logits.shape[:2]:
        starts = positions.flatten() == positions.flatten()[0]
        if int(starts.sum()) == rows:
            return (starts.cumsum(0) - 1).to(logits.device)
    raise ValueError(
        f"The collator was given {rows} rows and the model returned {len(logits)}, so losses cannot be matched to "
        "rows. Filter or expand rows in the data set instead; a collator that joins rows must return position_ids."
    )


def autocast_rounding(device: torch.device, mixed_precision: str) -> float:
    """The relative error of a model's own loss. Except on a CPU, autocast leaves the log-probabilities within
    `cross_entropy` in half precision, though the loss and the logits both come back as fp32."""
    if device.type == "cpu" or mixed_precision == "no":
        return 0.0
    return torch.finfo(torch.float16 if mixed_precision == "fp16" else torch.bfloat16).eps


def _remainder(model_loss: Tensor | None, found: RowLosses, declared: bool, rounding: float) -> Tensor | None:
    if model_loss is None:
        return None
    mean = model_loss.mean()
    rest = mean - found.pooled(model_loss.numel())
    size = abs(mean.item())
    noise = max(1e-5, 4 * torch.finfo(model_loss.dtype).eps) * (1 + size) + rounding * size
    return rest if rest.isfinite() and (declared or abs(rest.item()) > noise) else None


def _explain_remainder(rest: float, task: Task) -> None:
    found = f"The model's loss differs by {rest:+.3g} from the stock {task.value} loss of its logits"
    if rest < 0:
        raise ValueError(
            f"{found}, so it is a loss of its own that cannot be split by row. Move class weights to "
            'WeightingConfig(class_weights=...), or return an added term as "aux_loss" too.'
        )
    warn(
        f"{found}. The difference is taken for an auxiliary loss, and added unweighted. If the model replaces the "
        "stock loss instead (a CRF, class weights of its own), that is wrong: use the stock Trainer."
    )
