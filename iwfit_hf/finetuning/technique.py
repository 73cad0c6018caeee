"""What a technique can do to a run. A new one is a file beside this, and a line in `step/run.py`."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import TrainerCallback

from ..history.table import Past
from ..tasks.base import Answers, RowScores


class Technique(TrainerCallback):
    """Every hook is optional. As a callback, it hears of each event before users' callbacks do."""

    extra_passes = 0  # over each piece. The step descends the mean of the passes' losses, and records the first

    def around_pass(self, number: int, inputs: Mapping[str, Any]) -> AbstractContextManager:
        """Surrounds a piece's forward and backward pass of that number, counted from 0."""
        return nullcontext()

    def row_term(self, answers: Answers, scores: RowScores, past: Past) -> Tensor | None:
        """An addition to each row's loss. It is weighted with its row, and so is exact however a step is cut up."""
        return None

    def for_evaluation(self) -> AbstractContextManager:
        """Surrounds every evaluation, prediction and saving of the model during the run."""
        return nullcontext()

    def save(self, folder: Path, resumable: bool) -> None:
        """Write any state into a checkpoint's private folder."""
