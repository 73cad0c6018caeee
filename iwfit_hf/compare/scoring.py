"""Scores a run's test rows at its best validation epoch and at its last."""

import time
from typing import Any

import numpy as np
import torch
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..evaluation.passes import predict_in_order
from . import storage


class ScoringCallback(TrainerCallback):
    """Keeps the best epoch's parameters in memory, since a compared run writes no checkpoint."""

    def __init__(self, trainer: Trainer, test_rows: list[dict], test_every_epoch: bool) -> None:
        self.seconds = 0.0  # spent on the test rows
        self._trainer = trainer
        self._test_every_epoch = test_every_epoch
        self._order = np.argsort([len(row["input_ids"]) for row in test_rows], kind="stable")  # for less padding
        self._rows = [test_rows[index] for index in self._order]
        self._curves: dict[str, list[float]] = {"epoch": [], "validation": [], "test": []}
        self._best_metric = -np.inf
        self._best_index = 0
        self._best_parameters: dict[str, torch.Tensor] = {}
        self._scores: dict[int, storage.JsonObject] = {}  # by the index of the evaluation

    def _score(self, index: int) -> storage.JsonObject:
        """Return the scores at that evaluation. Unless they are known, the model must be as it was then."""
        if index not in self._scores:
            start = time.monotonic()
            with torch.random.fork_rng(devices=[]):  # A data loader draws a number, which would change later dropout.
                output = predict_in_order(self._trainer, self._rows)
            correct = (output.predictions.argmax(-1) == output.label_ids)[self._order.argsort()]
            self._scores[index] = {
                "epoch": self._curves["epoch"][index],
                "validation_accuracy": self._curves["validation"][index],
                "test_accuracy": float(correct.mean()),
                "test_macro_f1": output.metrics["test_macro_f1"],
                "correct": storage.pack(correct),
            }
            self.seconds += time.monotonic() - start
        return self._scores[index]

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        index = len(self._curves["epoch"])
        self._curves["epoch"].append(state.epoch or 0)
        self._curves["validation"].append(kwargs["metrics"]["eval_accuracy"])
        if self._test_every_epoch:
            self._curves["test"].append(self._score(index)["test_accuracy"])
        metric = kwargs["metrics"]["eval_" + args.metric_for_best_model.removeprefix("eval_")]
        if not args.greater_is_better:
            metric = -metric
        if metric > self._best_metric or not self._best_parameters:
            self._best_metric = metric
            self._best_index = index
            parameters = kwargs["model"].state_dict()
            self._best_parameters = {name: tensor.to("cpu", copy=True) for name, tensor in parameters.items()}

    def results(self) -> storage.JsonObject:
        """Score the last and the best epoch, once training has ended. This leaves the model at its best epoch."""
        last = self._score(len(self._curves["epoch"]) - 1)
        self._trainer.model.load_state_dict(self._best_parameters)
        best = self._score(self._best_index)
        return {"test_rows": len(self._rows), "curves": self._curves, "best": best, "last": last}
