"""Runs the final model over a data set, and keeps a few numbers for each row."""

from typing import Any

import numpy as np
import torch
from transformers import EvalPrediction, Trainer

from ..swapping import replaced
from .sections import Section, Source


def tokenizer_of(trainer: Any) -> Any:
    return trainer.processing_class or getattr(trainer.data_collator, "tokenizer", None)


def joined(output: EvalPrediction) -> EvalPrediction:
    """Under `eval_do_concat_batches=False`, Trainer hands over lists of batches."""
    if isinstance(output.predictions, list):
        output.predictions, output.label_ids = np.concatenate(output.predictions), np.concatenate(output.label_ids)
    return output


def _predict_batches(trainer: Any, dataset: Any, prefix: str = "test") -> Any:
    """Every row in its place, whatever the sampling. Trainer would also copy all earlier batches for each new one."""
    sampling = {"train_sampling_strategy": "sequential", "dataloader_drop_last": False, "prediction_loss_only": False}
    metrics = trainer.compute_metrics
    with (
        replaced(trainer.args, **sampling, eval_do_concat_batches=False, batch_eval_metrics=False),
        replaced(trainer, compute_metrics=metrics and (lambda output: metrics(joined(output)))),
    ):
        # A subclass's own, as for question answering, may need more arguments and return other things.
        predict = type(trainer).predict if hasattr(trainer, "tokenized_rows") else Trainer.predict
        return predict(trainer, dataset, metric_key_prefix=prefix)


def predict_in_order(trainer: Any, dataset: Any, prefix: str = "test") -> Any:
    output = _predict_batches(trainer, dataset, prefix)
    return output._replace(predictions=np.concatenate(output.predictions), label_ids=np.concatenate(output.label_ids))


def standing(output: Any, section: Section) -> dict[str, Any]:
    """From a prediction's whole logits."""
    logits, labels = (torch.from_numpy(part).split(1000) for part in (output.predictions, output.label_ids))
    figures = [section.figures(*batch).numpy() for batch in zip(logits, labels)]
    return section.columns(figures, [part.numpy() for part in labels], Source())


def predict_standing(trainer: Any, dataset: Any, section: Section) -> dict[str, Any] | None:
    """The same without ever holding a number for each row and class. None unless each row has its own labels."""

    def figures(outputs: Any, labels: Any) -> torch.Tensor:
        return torch.zeros(0) if labels is None else section.figures(outputs, labels)

    with replaced(trainer, compute_metrics=None, preprocess_logits_for_metrics=figures):
        if getattr(trainer.args, "predict_with_generate", False):
            with replaced(trainer.args, predict_with_generate=False):
                return predict_standing(trainer, dataset, section)
        output = _predict_batches(trainer, dataset)
    if output.label_ids is None or sum(map(len, output.predictions)) != len(dataset):
        return None
    source = Source(dataset, tokenizer_of(trainer), trainer.loss_history.notes.get("labels", []))
    return section.columns(output.predictions, output.label_ids, source)
