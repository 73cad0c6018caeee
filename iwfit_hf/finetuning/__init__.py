"""Fine-tuning techniques that work with any model and any weighting. `config.py` lists them.

To add one, subclass `Technique` in a file beside this, give it a field in `FineTuningConfig`, and build it in
`TrainingRun._build_techniques` (`step/run.py`).
"""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from torch import Tensor
from transformers import TrainerCallback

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

    def on_scored(self, inputs: LossInputs, scores: RowScores) -> None:
        """Called between a forward pass and its backward pass, with each row's loss."""

    def for_evaluation(self) -> AbstractContextManager:
        """Return a context for every evaluation, prediction and saving of the model during the run."""
        return nullcontext()

    def save(self, folder: Path, resumable: bool) -> None:
        """Write any state to `folder`, a checkpoint's private folder. `resumable` is False under `save_only_model`."""
