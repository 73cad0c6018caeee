"""Calibrates and scores a job's final model, on held-out rows or by the predictions of its folds."""

from dataclasses import dataclass, replace
from typing import Any

import datasets
import numpy as np
from transformers import EvalPrediction, PreTrainedModel, Trainer, TrainingArguments

from ..data.repeats import column_values
from ..data.splits import CLUSTER, FOLD
from ..evaluation.baseline import baseline_results
from ..evaluation.epochs import SMOOTHED_METRIC, WORST_GROUP_METRIC, ComputeMetrics, epoch_score, worst_group_metrics
from ..evaluation.passes import predict_with_trainer
from ..evaluation.problems import problem_for
from ..evaluation.scores import Predictions
from ..weighting.groups import read_groups, subgroup_ids
from . import results
from .callbacks import divergence_error
from .encoding import encode
from .heads import calibrate
from .target import Target

Logits = dict[str, np.ndarray]  # by the names of `Scoring.splits`


@dataclass(frozen=True)
class OutOfFold:
    """What cross-validation has found."""

    logits: np.ndarray  # at the best epoch, for `Scoring.splits` one after another. They are 0 for a row of no fold
    share_of_schedule: float  # at which that epoch ends
    was_chosen: bool  # rather than being the last
    still_improving: bool


@dataclass
class Scoring:
    """The rows that a job is scored on.

    Attributes:
        splits: "validation" and "test", or with folds "train". If corrections have changed the scored rows,
            "uncorrected" has them as they were.
        rows: The same splits, tokenized.
    """

    target: Target
    model: PreTrainedModel
    splits: dict[str, datasets.Dataset]
    rows: dict[str, list[dict]]
    out_of_fold: OutOfFold | None = None

    @classmethod
    def from_arguments(cls, target: Target, arguments: dict[str, Any], test_rows: list[dict]) -> "Scoring":
        """`arguments` are `Trainer`'s. With folds, `test_rows` are the training rows."""
        rows = {"train": test_rows} if target.folds else {"validation": arguments["eval_dataset"], "test": test_rows}
        splits = {name: target.splits[name] for name in rows}
        if target.test_as_given is not None:
            splits["uncorrected"] = target.test_as_given
            uncorrected = replace(target, splits=splits)
            rows["uncorrected"] = encode(uncorrected, "uncorrected", arguments["model"], arguments["processing_class"])
        return cls(target, arguments["model"], splits, rows)

    @property
    def test(self) -> str:
        """The name of the split whose score is reported."""
        return "train" if self.target.folds else "test"

    @property
    def validation(self) -> str:
        return "train" if self.target.folds else "validation"

    @property
    def folds(self) -> np.ndarray:
        """The fold of each row, for the splits one after another."""
        return np.concatenate([column_values(split, FOLD) for split in self.splits.values()])

    def is_scored(self, name: str) -> np.ndarray:
        """Return which of the split's rows count. With folds, those that the starting model was trained on do not."""
        if self.target.folds:
            return column_values(self.splits[name], FOLD) >= 0
        return np.ones(len(self.splits[name]), bool)

    def predictions(self, name: str, logits: np.ndarray) -> Predictions:
        clusters = column_values(self.splits[name], CLUSTER)
        return Predictions.of(self.rows[name], logits, clusters, bool(self.target.folds))[self.is_scored(name)]

    def epoch_score(self, args: TrainingArguments, indices: np.ndarray, logits: np.ndarray) -> tuple[float, float]:
        """Score those training rows by `metric_for_best_model`, the higher the better. Return their loss too."""
        problem = problem_for(self.model.config)
        predictions = Predictions.of([self.rows["train"][index] for index in indices], logits)
        metric = args.metric_for_best_model.removeprefix("eval_")
        by_group = metric in (SMOOTHED_METRIC, WORST_GROUP_METRIC)
        score, negated_loss = epoch_score(problem, "loss" if by_group else metric, predictions)
        if by_group:
            groups = read_groups(self.splits["train"], str(self.target.weighting.group_column))[indices]
            correct = problem.decode_logits(logits) == predictions.labels
            score = worst_group_metrics(subgroup_ids(groups, predictions.labels), correct)[metric]
        return score, -negated_loss

    def main_score(self, test_logits: np.ndarray) -> float:
        test = self.predictions(self.test, test_logits)
        return problem_for(self.model.config).main_score(test.labels, test.logits)

    def held_out_logits(self, trainer: Trainer) -> Logits:
        """Return each split's logits, from a model that never saw the scored rows."""
        if self.out_of_fold is None:
            return {name: finite_logits(trainer, rows) for name, rows in self.rows.items()}
        train = self.rows["train"]
        logits = dict(zip(self.splits, np.split(self.out_of_fold.logits.copy(), [len(train)])))
        unscored = np.flatnonzero(~self.is_scored("train"))
        if len(unscored):  # The report ranks these too.
            logits["train"][unscored] = finite_logits(trainer, [train[index] for index in unscored])
        return logits

    def calibrated_logits(self, trainer: Trainer, enabled: bool) -> Logits:
        """Calibrate the model, and return `held_out_logits` as its output layer now gives them."""
        logits = self.held_out_logits(trainer)
        validation = self.predictions(self.validation, logits[self.validation])
        adjust = calibrate(self.model, validation, self.target.label_counts, enabled)
        if getattr(self.model.config, "direction", None) == "both":  # It averages two layers' probabilities.
            return self.held_out_logits(trainer)
        return {name: adjust(values) for name, values in logits.items()}

    def results(self, trainer: Trainer, logits: Logits, before: float) -> dict[str, Any]:
        """Return what `all_results.json` says of the training and of the model."""
        found = {"rule": trainer.loss_history.notes.rule, "folds": self.target.folds, **self.target.left_out}
        found |= results.training_results(trainer)
        if self.out_of_fold:
            found["chosen_on_validation"] = self.out_of_fold.was_chosen
            found["still_improving"] = self.out_of_fold.still_improving
        scored = {name: self.predictions(name, values) for name, values in logits.items()}
        if trainer.compute_metrics and not isinstance(trainer.compute_metrics, ComputeMetrics):  # a script's own
            for prefix, name in [("eval", self.validation), ("test", self.test)]:
                metrics = trainer.compute_metrics(EvalPrediction(scored[name].logits, scored[name].labels))
                found |= {f"{prefix}_{metric}": float(value) for metric, value in metrics.items()}
        groups = None
        column = self.target.weighting.group_column
        if column and column in self.splits[self.test].column_names:
            groups = column, read_groups(self.splits[self.test], column)[self.is_scored(self.test)]
        return found | results.held_out_results(
            problem_for(self.model.config),
            self.target.label_counts,
            scored[self.validation],
            scored[self.test],
            before,
            unseen=self.target.unseen_test,
            groups=groups,
            as_given=scored.get("uncorrected"),  # since corrections that a model has suggested flatter that model
        )

    def baseline_results(self, seed: int) -> dict[str, float]:
        train = self.target.splits["train"]
        if self.target.folds:
            folds = column_values(train, FOLD)
            pairs = [
                (train.select(np.flatnonzero(folds != fold)), train.select(np.flatnonzero(folds == fold)))
                for fold in np.unique(folds[folds >= 0])
            ]
        else:
            pairs = [(train, self.splits["test"])]
        is_weighted = bool(self.target.weighting.weight_column)
        return baseline_results(self.target.label_counts, pairs, seed, is_weighted)


def finite_logits(trainer: Trainer, rows: list[dict]) -> np.ndarray:
    logits = predict_with_trainer(trainer, rows)
    if not np.isfinite(logits).all():
        raise divergence_error(trainer.args, "the model's outputs are not finite")
    return logits
