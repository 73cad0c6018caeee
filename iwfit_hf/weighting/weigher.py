"""Turns a forward pass into the weighted loss, over the micro-batches and processes of one run."""

from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object
from torch import Tensor
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..epochs import steps_per_epoch
from ..messages import warn
from . import advice, columns
from .balancing import ClassBalance
from .callback import LossHistoryCallback
from .config import WeightingConfig
from .history import spread
from .losses import RowLosses, RowLossReader, Task, rivalry
from .normalising import StepNormaliser
from .pulling import pull_targets, pulled
from .rows import decode_ids
from .rules import PAPER_RULES, RuleInputs
from .training_set import TrainingSet

Rows = dict[str, np.ndarray]


@dataclass
class MicroBatch:
    tags: dict[str, Tensor]
    real: Tensor
    coefficients: Tensor | None = None  # set by the first forward pass; a subclass may make more than one
    offset: float = 0.0
    pull: Tensor | None = None


def _join(parts: list[Rows]) -> Rows:
    return parts[0] if len(parts) == 1 else {name: np.concatenate([p[name] for p in parts]) for name in parts[0]}


class Weigher(TrainerCallback):
    def __init__(
        self,
        config: WeightingConfig,
        data: TrainingSet,
        reader: RowLossReader,
        keeper: LossHistoryCallback,
        processes: int,
        engine_obstacle: str | None,
    ) -> None:
        self.config, self.data, self.reader, self.keeper = config, data, reader, keeper
        self.processes, self.engine_obstacle = processes, engine_obstacle
        self.notes = keeper.history._notes  # what a checkpoint must hold for an exact resume
        self.notes.setdefault("mean_metric", 1.0)
        self.balance: ClassBalance | None = None
        self.window: deque[MicroBatch] = deque()
        self.statistics: dict[str, list[float]] = defaultdict(list)
        self._clear_step()

    def _clear_step(self) -> None:
        self.seen: list[Rows] = []
        self.obstacle = self.engine_obstacle
        self.weighted_sum = self.reported = 0.0

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kw: Any) -> None:
        self.state = state
        self.known_length = steps_per_epoch(args, kw["train_dataloader"]) is not None
        self.normaliser = StepNormaliser(kw["model"].parameters(), self.notes.get("mean_weight"))
        rows_per_step = state.train_batch_size * args.gradient_accumulation_steps * self.processes
        has_history = not self.data.stream or self.config.id_column is not None
        epochs = state.num_train_epochs if self.known_length else None
        for message in advice.surprises(self.config, epochs, rows_per_step, has_history):
            warn(message)

    def open_step(self, batches: list[Mapping], micro_batches: list[MicroBatch]) -> None:
        self.window = deque(micro_batches)
        pairs = zip(batches, micro_batches) if len(batches) > 1 else ()
        self.planned = sum(self.reader.count_targets(batch, micro.real) for batch, micro in pairs)

    def check(self, inputs: Mapping[str, Any]) -> None:
        """Ahead of the forward pass, where a label out of range would crash it."""
        labels = self.reader.labels(inputs)
        if self.data.num_labels and not labels.is_floating_point() and labels.shape == self.window[0].real.shape:
            columns.check_labels(labels.cpu().numpy(), self.data.num_labels, self._names(self.window[0]))

    def loss(self, inputs: Mapping[str, Any], outputs: Any) -> tuple[Tensor, Tensor | None]:
        """This micro-batch's share of the step's weighted loss, and any auxiliary loss."""
        micro = self.window[0]
        found, logits, auxiliary = self.reader.read(inputs, outputs, len(micro.real))
        if auxiliary is not None:
            self.obstacle = self.obstacle or "The model's auxiliary loss shares the gradients"
        if micro.coefficients is None:
            micro.coefficients, micro.offset = self._weigh(micro, found, logits, self.reader.labels(inputs))
        return (pulled(found.losses, logits, micro.pull) * micro.coefficients).sum() + micro.offset, auxiliary

    def _weigh(self, micro: MicroBatch, found: RowLosses, logits: Tensor, labels: Tensor) -> tuple[Tensor, float]:
        own, counted = self._describe(micro, found, logits, labels)
        # Every process learns of every row, and so keeps the same history and takes the same decisions.
        message = ({name: values[counted] for name, values in own.items()}, self.planned, self.obstacle)
        parts, planned, obstacles = zip(*gather_object([message]))
        self.seen.append(rows := _join(list(parts)))
        self.obstacle = next(filter(None, obstacles), None)
        shares, last = rows["weight"] * rows["targets"], len(self.window) == 1
        divisor = self.normaliser.add(
            float(shares.sum()), float(rows["targets"].sum()), sum(planned), last, self.obstacle
        )

        # DDP averages the processes' gradients, where their sum is wanted.
        coefficients = np.where(counted, own["weight"] * own["targets"], 0) * self.processes / divisor
        # A constant makes the values that Trainer adds up for its log come to the whole step's loss, in each process.
        with np.errstate(invalid="ignore"):
            self.weighted_sum += shares @ rows["descended"]
            offset = self.weighted_sum / divisor - self.reported - coefficients @ own["descended"]
        self.reported = self.weighted_sum / divisor
        on_device = torch.from_numpy(coefficients).to(found.losses.dtype).to(found.losses.device)
        return on_device, float(offset) if np.isfinite(offset) else 0.0

    def _names(self, micro: MicroBatch) -> list:
        if "id" in micro.tags:
            return decode_ids(micro.tags["id"])
        positions = micro.tags["position"].tolist()
        return positions if self.data.stream else [self.data.ids[position] for position in positions]

    def _describe(
        self, micro: MicroBatch, found: RowLosses, logits: Tensor, labels: Tensor
    ) -> tuple[Rows, np.ndarray]:
        """Everything that is known of this process's rows, with r as "weight", and which of them count."""
        config, history, names = self.config, self.keeper.history, self._names(micro)
        losses = found.losses.detach().cpu()
        rows = {"loss": losses.numpy(), "descended": losses.numpy(), "targets": found.targets.cpu().double().numpy()}
        counted = micro.real.numpy() & (rows["targets"] > 0)
        if not self.data.stream:
            rows["slot"] = micro.tags["position"].numpy()
        elif "id" in micro.tags:
            rows["id"], rows["slot"] = np.array(names, dtype=object), history._find(names)
        else:
            rows["slot"] = np.full(len(names), -1)

        standing = rivalry(logits, labels) if self.reader.task is Task.SINGLE_LABEL else {}
        if not standing and (setting := config._needing_classes()):
            raise ValueError(
                f"{setting} needs one class a row, which this task does not have. Use another rule or a weight_column."
            )
        rows |= {name: values.numpy() for name, values in standing.items()}
        if config.prediction_pull:
            scores = logits.detach().float().cpu()
            micro.pull = pull_targets(history._recall_probs(rows["slot"], scores.shape[1]), config.prediction_pull)
            rows |= {"probs": scores.softmax(1).numpy(), "descended": pulled(losses, scores, micro.pull).numpy()}

        seen = self._rule_inputs(rows["slot"], losses, labels, standing)
        metric = torch.as_tensor(config.metric(seen)).detach().cpu().double().numpy()
        if metric.shape != counted.shape:
            raise ValueError(
                f"The rule returned shape {metric.shape} for {len(counted)} rows. Return one number a row."
            )
        if config.rule == "noise_robust":
            self.balance = self.balance or ClassBalance(self.notes, logits.shape[1])
            rows["unbalanced"], metric = metric, self.balance.balanced(metric, rows["label"])
        rows["metric"] = np.where(counted, metric, 0)

        weights = rows["metric"] + self._epsilon()
        if config.metric_bounds:
            weights = weights.clip(*config.metric_bounds)
        columns.check_weights(np.where(counted, weights, 0), names, f'The rule "{config.rule_name}"')
        if "weight" in micro.tags:
            columns.check_weights(micro.tags["weight"].numpy(), names, f'weight_column="{config.weight_column}"')
            weights = weights * micro.tags["weight"].numpy()
        elif self.data.weights is not None:
            weights = weights * self.data.weights[rows["slot"]]
        if config.class_weights is not None:
            weights = weights * self.data.class_weights(logits.shape[1])[rows["label"].clip(min=0)]
        return rows | {"weight": weights}, counted

    def _rule_inputs(
        self, slots: np.ndarray, losses: Tensor, labels: Tensor, standing: dict[str, Tensor]
    ) -> RuleInputs:
        recall = partial(self.keeper.history._recall, slots)
        visits = recall("visits").astype(np.int64)
        # A non-finite loss spoils the gradient as it does in Trainer, which is how fp16 finds its scale. It must not
        # spoil the weights' running state too.
        seen = RuleInputs(
            losses=losses.nan_to_num(0, 0, 0),
            labels=labels.detach().cpu(),
            visits=torch.from_numpy(visits),
            mean_loss=torch.from_numpy(recall("mean_loss")).to(losses),
            loss_std=torch.from_numpy(spread(recall("m2"), visits)).to(losses),
            epoch=self.keeper._epoch if self.known_length else self.state.global_step + 1,
            num_epochs=self.state.num_train_epochs if self.known_length else self.state.max_steps,
        )
        if standing:
            seen.label_probs, seen.margins = standing["label_prob"].nan_to_num(0), standing["margin"].nan_to_num(0)
            seen.mean_margin = torch.from_numpy(recall("mean_margin"))
        return seen

    def _epsilon(self) -> float:
        if self.config.epsilon is not None:
            return self.config.epsilon
        return self.notes["mean_metric"] if self.config.rule in list(PAPER_RULES) else 0.0

    def on_substep_end(self, *_: Any, **__: Any) -> None:
        if self.window.popleft().coefficients is None:
            raise RuntimeError(
                "A training batch did not pass through InstanceWeightedTrainer.compute_loss, so it would be "
                "unweighted. A subclass must call super().compute_loss(), with the model in training mode."
            )

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        self.on_substep_end()

    def on_optimizer_step(self, *_: Any, **__: Any) -> None:
        rows = _join(self.seen)
        if self.normaliser.total:
            rows["weight"] = rows["weight"] * self.normaliser.targets / self.normaliser.total
        finite = np.isfinite(rows["loss"])
        if finite.any():
            rows = self.keeper._staged = {name: values[finite] for name, values in rows.items()}
            self.notes["mean_metric"] = max(0.9 * self.notes["mean_metric"] + 0.1 * rows["metric"].mean(), 1e-6)
            if self.balance:
                self.balance.add_step(rows["unbalanced"], rows["label"])
            weights = rows["weight"]
            self.statistics["plain_loss"].append(np.average(rows["loss"], weights=rows["targets"]))
            self.statistics["weight_std"].append(weights.std())
            self.statistics["effective_sample_size"].append(weights.sum() ** 2 / (weights @ weights or 1))
        self.normaliser.finish()
        self.notes["mean_weight"] = self.normaliser.mean_weight
        self._clear_step()

    def take_statistics(self) -> dict[str, float]:
        """The means over the steps since the last call."""
        means = {name: float(np.mean(values)) for name, values in self.statistics.items()}
        self.statistics.clear()
        return means
