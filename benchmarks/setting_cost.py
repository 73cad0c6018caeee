"""What the settings for wrong labels cost: python benchmarks/setting_cost.py REVIEWS_FOLDER"""

import statistics
import sys
import tempfile
from unittest import mock

import torch
import transformers as tf

import iwfit_hf
from iwfit_hf import InstanceWeightedTrainer
from iwfit_hf.finetuning import averaging
from iwfit_hf.jobs.encoding import Padder, token_rows

from common import read_texts, save
from trainer_cost import BERT, Clock, trainer


def time_of_settings(texts: list[str], folder: str) -> dict:
    """Time as a multiple of stock's: quartiles over short runs in turns, which average as steps after 64 do."""
    words = iwfit_hf.train_word_tokenizer(texts)
    models = {
        "cnn": (iwfit_hf.TextCNNForSequenceClassification(iwfit_hf.TextCNNConfig(num_labels=5)), words, 128),
        "bert": (
            tf.AutoModelForSequenceClassification.from_pretrained(BERT, num_labels=5),
            tf.AutoTokenizer.from_pretrained(BERT),
            64,
        ),
    }
    averaged = {"finetuning": iwfit_hf.FineTuningConfig(average_parameters=True)}
    settings = {
        "stock": None,
        "averaging": averaged | {"weighting": "uniform"},
        "noise_robust and averaging": averaged | {"weighting": "noise_robust"},
        "pull and averaging": averaged | {"weighting": iwfit_hf.WeightingConfig("uniform", prediction_pull=2)},
    }
    found = {}
    for name, (model, tokenizer, length) in models.items():
        encoded = token_rows(tokenizer, texts[:128])
        rows = [{"input_ids": row["input_ids"][:length], "labels": n % 5} for n, row in enumerate(encoded)]
        times: dict[str, list[float]] = {setting: [] for setting in settings}
        for round_ in range(16 if name == "cnn" else 8):
            for setting, options in list(settings.items())[:: 1 if round_ % 2 else -1]:
                cls, clock = InstanceWeightedTrainer if options else tf.Trainer, Clock()
                more = {"callbacks": [clock], "data_collator": Padder(0), **(options or {})}
                with mock.patch.object(averaging, "_EARLY_STEPS", 0):
                    trainer(cls, model, rows, folder, 17 if name == "cnn" else 9, **more).train()
                times[setting].append(clock.ticks[-1] - clock.ticks[0])
        ratios = {setting: [a / b for a, b in zip(own, times["stock"])] for setting, own in times.items()}
        found[name] = {setting: statistics.quantiles(own) for setting, own in ratios.items() if setting != "stock"}
    return found


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        save("setting_cost", time_of_settings(read_texts(sys.argv[1]), scratch))
