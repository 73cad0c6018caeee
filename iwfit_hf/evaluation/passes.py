"""The two ways to get a model's logits for tokenized rows: with a trainer, and without."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn
from tqdm.auto import tqdm
from transformers import PreTrainedModel, Trainer
from transformers.trainer_utils import PredictionOutput

from ..padding import skipping_padding
from ..step.tasks import find_labels, find_logits
from ..utils.workarounds import label_name_of, replaced


def _by_length(rows: Sequence[Mapping]) -> np.ndarray:
    """Return the rows' indices from the shortest to the longest, so that a batch has little padding."""
    return np.argsort([len(row["input_ids"]) for row in rows], kind="stable")


def predict_batches(trainer: Trainer, rows: Any, summarize: Callable[[Tensor, Tensor], Tensor]) -> PredictionOutput:
    """Run Trainer's prediction loop over the rows in their order, and keep `summarize(logits, labels)` of each batch.

    In every process, the output holds lists of batches, or None if the rows have no labels. Later training is as it
    would have been.
    """

    @torch.no_grad()
    def step(model: nn.Module, inputs: dict, *args: object, **kwargs: object) -> tuple:
        """Do as `Trainer.prediction_step`, which cannot tell the logits from a model's other outputs."""
        inputs = trainer._prepare_inputs(inputs)  # noqa: SLF001
        labels = find_labels(inputs, label_name_of(trainer))
        if labels is None:
            return None, None, None
        num_items = trainer._get_num_items_in_batch([inputs], trainer.args.device)  # noqa: SLF001
        with trainer.compute_loss_context_manager():
            _, outputs = trainer.compute_loss(model, inputs, return_outputs=True, num_items_in_batch=num_items)
        logits = find_logits(outputs)
        return (None, None, None) if logits is None else (None, summarize(logits, labels), labels)

    # By default the loop follows the training's sampling strategy, and copies all earlier batches to append a new one.
    with (
        replaced(trainer.args, train_sampling_strategy="sequential", dataloader_drop_last=False),
        replaced(trainer.args, prediction_loss_only=False, eval_do_concat_batches=False, batch_eval_metrics=False),
        replaced(trainer, prediction_step=step, compute_metrics=None, preprocess_logits_for_metrics=None),
        torch.random.fork_rng(devices=[]),  # a data loader draws a number, which would change later dropout
    ):
        output = Trainer.predict(trainer, rows)  # a subclass's own may need more arguments, or generate
    if trainer.state.global_step == 0:
        with suppress(AttributeError):
            del trainer.model_preparation_time  # it would join every later log
    return output


def predict_with_trainer(trainer: Trainer, rows: Sequence[Mapping]) -> np.ndarray:
    """Return a classifier's logits in the rows' order, by `predict_batches`."""
    order = _by_length(rows)
    output = predict_batches(trainer, [rows[index] for index in order], lambda logits, _: logits)
    return np.concatenate(output.predictions)[order.argsort()]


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
