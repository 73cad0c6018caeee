"""The two ways to get a classifier's logits for tokenized rows: with a trainer, and without."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

import numpy as np
import torch
from accelerate.utils import send_to_device
from tqdm.auto import tqdm
from transformers import PreTrainedModel, Trainer

from ..padding import skipping_padding
from ..utils.workarounds import predict_with_step


def _by_length(rows: Sequence[Mapping]) -> np.ndarray:
    """Return the rows' indices from the shortest to the longest, so that a batch has little padding."""
    return np.argsort([len(row["input_ids"]) for row in rows], kind="stable")


def predict_with_trainer(trainer: Trainer, rows: Sequence[Mapping]) -> np.ndarray:
    """Return the logits in the rows' order, in every process. It has no effect on later training."""
    order = _by_length(rows)
    with torch.random.fork_rng(devices=[]):  # a data loader draws a number, which would change later dropout
        batches = predict_with_step(trainer, [rows[index] for index in order], trainer.prediction_step).predictions
    if trainer.state.global_step == 0:
        with suppress(AttributeError):
            del trainer.model_preparation_time  # it would join every later log
    # Some backbones return hidden states beside their logits.
    logits = np.concatenate([batch[0] if isinstance(batch, tuple) else batch for batch in batches])
    return logits[order.argsort()]


@torch.no_grad()
def predict_with_model(
    model: PreTrainedModel, rows: Sequence[Mapping], collator: Callable, batch_size: int, progress: tqdm | None = None
) -> np.ndarray:
    """Return the logits in the rows' order. The model must be in evaluation mode."""
    order = _by_length(rows)
    logits = np.empty((len(rows), model.config.num_labels), np.float32)
    with skipping_padding(model):
        for start in range(0, len(rows), batch_size):
            indices = order[start : start + batch_size]
            batch = collator([rows[index] for index in indices])
            batch.pop("labels", None)
            logits[indices] = model(**send_to_device(batch, model.device)).logits.float().cpu().numpy()
            if progress is not None:
                progress.update(len(indices))
    return logits
