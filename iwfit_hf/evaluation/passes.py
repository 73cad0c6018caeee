"""Runs the final model over a data set, and keeps a few numbers for each row."""

from typing import TYPE_CHECKING

import numpy as np
import torch
from transformers import EvalPrediction, Trainer
from transformers.trainer_utils import PredictionOutput

from ..history.columns import AnyDataset
from ..report.sections import RowDecoder, Section
from ..report.sections.base import Columns
from ..utils.workarounds import predicting_in_order, replaced, tokenizer_of

if TYPE_CHECKING:
    from ..trainer import InstanceWeightedTrainer


def concatenate_batches(output: EvalPrediction) -> EvalPrediction:
    """Concatenate the lists of batches that Trainer hands over under `eval_do_concat_batches=False`."""
    if isinstance(output.predictions, list):
        output.predictions = np.concatenate(output.predictions)
        output.label_ids = np.concatenate(output.label_ids)
    return output


def predict_in_order(trainer: Trainer, dataset: AnyDataset, prefix: str = "test") -> PredictionOutput:
    """Call `trainer.predict`, and keep the rows in their order, however the training samples them."""
    compute_metrics = trainer.compute_metrics

    def compute_on_all_batches(output: EvalPrediction) -> dict:
        return {} if compute_metrics is None else compute_metrics(concatenate_batches(output))

    with predicting_in_order(trainer.args), replaced(trainer, compute_metrics=compute_on_all_batches):
        output = trainer.predict(dataset, metric_key_prefix=prefix)
    return output._replace(predictions=np.concatenate(output.predictions), label_ids=np.concatenate(output.label_ids))


def report_columns(output: PredictionOutput, section: Section) -> Columns:
    """Compute the section's columns from logits that have been predicted already."""
    logits = torch.from_numpy(output.predictions).split(1000)
    labels = torch.from_numpy(output.label_ids).split(1000)
    reduced = [section.reduce_outputs(*batch).numpy() for batch in zip(logits, labels)]
    return section.to_columns(reduced, [batch.numpy() for batch in labels], RowDecoder())


def predict_report_columns(
    trainer: "InstanceWeightedTrainer", dataset: AnyDataset, section: Section
) -> Columns | None:
    """Compute the section's columns without holding all the logits. Return None unless each row has its labels."""
    output = trainer.predict_for_report(dataset, section.reduce_outputs)
    if output.label_ids is None or sum(map(len, output.predictions)) != len(dataset):
        return None
    decoder = RowDecoder(dataset, tokenizer_of(trainer), trainer.loss_history.notes.labels)
    return section.to_columns(output.predictions, output.label_ids, decoder)
