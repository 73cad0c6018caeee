"""SetFit on the 150-row files of defaults.py, with the default job's encoder.

    python benchmarks/defaults.py DATA WORK few:trec:150
    python benchmarks/few_labels.py WORK/trec-150 ...

It needs `pip install setfit`, best in an environment of its own. Results go to results/few_labels.json.
"""

import sys
import tempfile
import time
from pathlib import Path

import datasets
import pandas as pd
from setfit import SetFitModel, Trainer, TrainingArguments

from common import record

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
MAX_LENGTH = 32  # as for the job in this comparison


def setfit(folder: Path) -> dict:
    """One epoch of 20 pairs of each kind for each row, as in the SetFit paper."""
    train, test = (pd.read_csv(folder / name, dtype=str) for name in ("rows.csv", "test.csv"))
    model = SetFitModel.from_pretrained(ENCODER)
    model.model_body.max_seq_length = MAX_LENGTH
    with tempfile.TemporaryDirectory() as out:
        args = TrainingArguments(output_dir=out, num_iterations=20, save_strategy="no", report_to="none", seed=1)
        trainer = Trainer(model=model, args=args, train_dataset=datasets.Dataset.from_dict(train.to_dict("list")))
        began = time.process_time()
        trainer.train()
        seconds = time.process_time() - began
    return {"accuracy": (test.label == list(model.predict(list(test.text)))).mean(), "cpu_seconds": round(seconds, 1)}


if __name__ == "__main__":
    for folder in map(Path, sys.argv[1:]):
        record("few_labels", folder.name, "setfit", setfit(folder))
