"""Runs that must end alike wherever they are made. Each takes a folder, and more of TrainingArguments' fields."""

from functools import partial

import peft
import transformers as tf

from iwfit_hf import FineTuningConfig, LossHistoryCallback, WeightingConfig

from tests import test_sft
from tests.finetuning.test_adversarial import cnn
from tests.step.test_losses import CRF, mixtral, tagged_rows
from tests.step.test_tasks import answering, llama, t5
from tests.tiny import bert, fit, pad, ragged, rows

USUAL = {"epochs": 3, "learning_rate": 0.05, "logging_steps": 1, "dataloader_pin_memory": False}


def reviews(count=22):
    return [row | {"w": 1 + n % 3, "key": f"row-{n}"} for n, row in enumerate(ragged(count, 16))]


def sentences(count=22):
    lengthened = ([*row["input_ids"], 1] for row in reviews(count))
    return [{"input_ids": ids, "labels": ids, "w": 1 + n % 3} for n, ids in enumerate(lengthened)]


def train(folder, model, data, **options):
    return fit(folder, model, data, **{"data_collator": pad, "eval_dataset": data[:8]} | USUAL | options)


def classifier(folder, model=None, **options):
    return train(folder, model or bert(), reviews(), **{"max_grad_norm": 1.0} | options)


def every_technique(folder, **options):
    weighting = WeightingConfig(
        "noise_robust", class_weights="balanced", prediction_pull=0.5, weight_column="w", id_column="key"
    )
    finetuning = FineTuningConfig(
        layerwise_lr_decay=0.8,
        gradual_unfreezing=True,
        average_parameters=True,
        adversarial=0.05,
        adversarial_easing=2.0,
    )
    options |= {"callbacks": [LossHistoryCallback(keep_traces=True)], "label_smoothing_factor": 0.1}
    return classifier(folder, weighting=weighting, finetuning=finetuning, **options)


def custom_rule(folder, **options):
    return classifier(folder, weighting=lambda rows: rows.losses.numpy() + 1, **options)


def word_model(folder, **options):
    return classifier(folder, cnn(), finetuning=FineTuningConfig(adversarial=0.2), **options)


def fixed_weights(folder, **options):
    return train(folder, llama(), sentences(), weighting=WeightingConfig("uniform", weight_column="w"), **options)


def lora(folder, **options):
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2)
    return train(folder, peft.get_peft_model(llama(), config), sentences(), **options)


def joined_rows(folder, **options):
    return train(folder, llama(), sentences(), data_collator=tf.DataCollatorWithFlattening(), **options)


def experts(folder, **options):
    """A router's loss depends on its micro-batch, so no step of these 24 rows has fillers."""
    return train(folder, mixtral(), sentences(24), **options)


def sequence_to_sequence(folder, **options):
    return train(folder, t5(), sentences(), **options)


def spans(folder, **options):
    data = [{"input_ids": row["input_ids"], "start_positions": row["labels"], "end_positions": 4} for row in rows()]
    return train(folder, answering(), data, data_collator=tf.default_data_collator, **options)


def one_loss_a_row(folder, **options):
    return train(folder, CRF(), tagged_rows(), data_collator=tf.default_data_collator, **options)


def trl(folder, **options):
    options = {"weighting": "soft_mixing", "dataloader_pin_memory": False} | options
    return test_sft.fit(folder, test_sft.examples(count=21), **options)


trl_lora = partial(trl, lora=True)
trl_packed = partial(trl, packing=True, max_length=24)
