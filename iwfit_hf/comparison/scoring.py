"""Scores a run's test rows at its best validation epoch and at its last."""

import time
from typing import Any

import numpy as np
import torch
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..report.standing import predict_in_order
from . import storage


class Scorer(TrainerCallback):
    """Keeps the best epoch's parameters in memory, since a compared run writes no checkpoint."""

    def __init__(self, trainer: Trainer, rows: list[dict], every_epoch: bool) -> None:
        self.trainer, self.every_epoch = trainer, every_epoch
        self.order = np.argsort([len(row["input_ids"]) for row in rows], kind="stable")  # less padding
        self.rows = [rows[place] for place in self.order]
        self.curves: dict[str, list[float]] = {"epoch": [], "validation": [], "test": []}
        self.best_score, self.best_place = -np.inf, 0
        self.best_parameters: dict[str, torch.Tensor] = {}
        self.correct: dict[int, np.ndarray] = {}
        self.macro_f1: dict[int, float] = {}
        self.seconds = 0.0

    def _score(self, place: int) -> np.ndarray:
        if place not in self.correct:
            start = time.monotonic()
            with torch.random.fork_rng(devices=[]):  # a data loader draws a number, which would change later dropout
                output = predict_in_order(self.trainer, self.rows)
            self.correct[place] = (output.predictions.argmax(-1) == output.label_ids)[self.order.argsort()]
            self.macro_f1[place] = output.metrics["test_macro_f1"]
            self.seconds += time.monotonic() - start
        return self.correct[place]

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kw: Any) -> None:
        metrics, place = kw["metrics"], len(self.curves["epoch"])
        self.curves["epoch"].append(state.epoch or 0)
        self.curves["validation"].append(metrics["eval_accuracy"])
        if self.every_epoch:
            self.curves["test"].append(float(self._score(place).mean()))
        score = metrics["eval_" + args.metric_for_best_model.removeprefix("eval_")]
        score = score if args.greater_is_better else -score
        if score > self.best_score or not self.best_parameters:
            self.best_score, self.best_place = score, place
            self.best_parameters = {name: part.to("cpu", copy=True) for name, part in kw["model"].state_dict().items()}

    def results(self) -> dict[str, Any]:
        """Call this once training has ended. It leaves the model at its best epoch."""
        last = self._at(len(self.curves["epoch"]) - 1)
        self.trainer.model.load_state_dict(self.best_parameters)
        return {"test_rows": len(self.rows), "curves": self.curves, "best": self._at(self.best_place), "last": last}

    def _at(self, place: int) -> dict[str, Any]:
        correct = self._score(place)
        return {
            "epoch": self.curves["epoch"][place],
            "validation_accuracy": self.curves["validation"][place],
            "test_accuracy": float(correct.mean()),
            "test_macro_f1": self.macro_f1[place],
            "correct": storage.pack(correct),
        }
