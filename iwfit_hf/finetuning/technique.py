"""The base class of fine-tuning techniques.

To add one, subclass `Technique` in a file beside this, give it a field in `FineTuningConfig`, and build it in
`TrainingRun._build_techniques` (`step/run.py`).
"""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from torch import Tensor
from transformers import TrainerCallback

from ..history.table import RowHistory
from ..step.tasks import LossInputs, RowScores


class Technique(TrainerCallback):
    """A `TrainerCallback` with further hooks, all optional. It runs before the user's callbacks.

    Attributes:
        extra_passes: How many forward and backward passes it adds for each micro-batch. The step minimizes the mean
            of the passes' losses, and the history records the first pass.
    """

    extra_passes = 0

    def around_pass(self, pass_index: int, inputs: Mapping[str, Tensor]) -> AbstractContextManager:
        """Return a context for one forward and backward pass over a micro-batch. `pass_index` counts from 0."""
        return nullcontext()

    def extra_row_loss(self, inputs: LossInputs, scores: RowScores, history: RowHistory) -> Tensor | None:
        """Return a term to add to each row's loss, or None. It is weighted with its row."""
        return None

    def for_evaluation(self) -> AbstractContextManager:
        """Return a context for every evaluation, prediction and saving of the model during the run."""
        return nullcontext()

    def save(self, folder: Path, resumable: bool) -> None:
        """Write any state to `folder`, a checkpoint's private folder. `resumable` is False under `save_only_model`."""


class SelfDistillation(Technique):
    """Adds `coefficient` times each row's cross-entropy against its earlier predictions."""

    def __init__(self, coefficient: float) -> None:
        self.coefficient = coefficient

    def extra_row_loss(self, inputs: LossInputs, scores: RowScores, history: RowHistory) -> Tensor | None:
        """Compute the cross-entropy against the squared and renormalized mean probabilities. A first visit has 0."""
        if history.mean_probs is None:
            return None
        sharpened = history.mean_probs.to(inputs.logits.device).square()
        targets = self.coefficient * sharpened / sharpened.sum(1, keepdim=True).clamp(min=1e-30)
        return -(targets * inputs.logits.log_softmax(1, dtype=inputs.precision)).sum(1)
