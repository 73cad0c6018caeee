"""What the loss history costs on many rows with string ids: python benchmarks/history_size.py [ROWS]

It trains a tiny model for two steps, with a checkpoint after each. The memory is how far the process's peak rises
above that of the stock Trainer on the same rows. Results go to results/history_size.json.
"""

import resource
import sys
import tempfile
import time
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import transformers

from iwfit_hf import InstanceWeightedTrainer, WeightingConfig

from common import save

CHUNK = 100_000


def write_rows(path: Path, count: int) -> datasets.Dataset:
    """Write them in chunks and map the file, so that making them sets no peak. An id has 36 characters."""
    with datasets.arrow_writer.ArrowWriter(path=str(path)) as writer:
        for start in range(0, count, CHUNK):
            numbers = np.arange(start, min(start + CHUNK, count))
            keys = pc.utf8_lpad(pa.array(numbers * 7919 % count).cast(pa.string()), 36, "k")
            tokens = pa.ListArray.from_arrays(np.arange(len(numbers) + 1), numbers % 9)
            writer.write_table(pa.table({"key": keys, "input_ids": tokens, "labels": numbers % 2}))
        writer.finalize()
    return datasets.Dataset.from_file(str(path))


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 2_000_000
    with tempfile.TemporaryDirectory() as folder:
        rows = write_rows(Path(folder, "rows.arrow"), count)
        config = transformers.BertConfig(vocab_size=9, hidden_size=12, num_hidden_layers=1, intermediate_size=8)
        model = transformers.BertForSequenceClassification(config)
        args = transformers.TrainingArguments(folder, max_steps=2, save_steps=1, disable_tqdm=True)
        transformers.Trainer(model, args, train_dataset=rows).train()
        stock_peak = peak_megabytes()
        weighting = WeightingConfig("loss", id_column="key")
        trainer = InstanceWeightedTrainer(model, args, train_dataset=rows, weighting=weighting)
        trainer.train()
        added = peak_megabytes() - stock_peak
        seconds = []
        for _ in range(3):
            start = time.process_time()
            trainer.loss_history.save(folder)
            seconds.append(time.process_time() - start)
    save("history_size", {"rows": count, "added_peak_megabytes": added, "checkpoint_cpu_seconds": min(seconds)})
