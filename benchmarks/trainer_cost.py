"""What weighting costs beside the stock Trainer: python benchmarks/trainer_cost.py REVIEWS_FOLDER"""

import copy
import multiprocessing
import statistics
import sys
import tempfile
from typing import Any

import torch
import transformers as tf

import iwfit_hf
from iwfit_hf import InstanceWeightedTrainer

from common import now, peak_megabytes, read_texts, save

BERT = "google/bert_uncased_L-2_H-128_A-2"


def trainer(cls: type, model: Any, rows: Any, folder: str, steps: int, batch: int = 32, **more: Any) -> tf.Trainer:
    quiet = {"save_strategy": "no", "disable_tqdm": True, "dataloader_pin_memory": False}
    args = tf.TrainingArguments(folder, per_device_train_batch_size=batch, max_steps=steps, **quiet)
    if cls is InstanceWeightedTrainer:  # what skipping padding gains would hide what weighting costs
        more["finetuning"] = iwfit_hf.FineTuningConfig(skip_padding=False)
    return cls(copy.deepcopy(model), args, train_dataset=rows, **more)


class Clock(tf.TrainerCallback):
    """The time from each step's end to the next one's, which includes loading the batch."""

    def __init__(self) -> None:
        self.ticks: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.ticks.append(now())

    def median_ms(self) -> float:
        return 1000 * statistics.median(b - a for a, b in zip(self.ticks, self.ticks[1:]))


class Turn(tf.TrainerCallback):
    """Times each step with the loading of its batch, and then waits while a rival's process takes one."""

    def __init__(self, own: Any, rivals: Any) -> None:
        self.own, self.rivals, self.seconds = own, rivals, list[float]()

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.own.acquire()
        self.start = now()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds.append(now() - self.start)
        self.rivals.release()
        self.on_train_begin()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self.rivals.release()


def time_on_bert(texts: list[str], folder: str, steps: int = 60) -> dict:
    """The two trainers take the same steps in turns, since this gap is smaller than a shared machine's drift."""
    tokenizer = tf.AutoTokenizer.from_pretrained(BERT)
    model = tf.AutoModelForSequenceClassification.from_pretrained(BERT, num_labels=5)
    rows = [
        {**tokenizer(text, truncation=True, max_length=128), "labels": n % 5} for n, text in enumerate(texts[:640])
    ]
    context = multiprocessing.get_context("fork")
    turns, results = [context.Semaphore(1), context.Semaphore(0)], context.SimpleQueue()

    def run(cls: type, turn: Turn) -> None:
        trainer(cls, model, rows, folder, steps, processing_class=tokenizer, callbacks=[turn]).train()
        results.put((cls.__name__, turn.seconds[2:]))

    for cls, own in [(tf.Trainer, turns), (InstanceWeightedTrainer, turns[::-1])]:
        context.Process(target=run, args=(cls, Turn(*own))).start()
    seconds = dict(results.get() for _ in turns)
    ratios = [ours / stock for ours, stock in zip(seconds["InstanceWeightedTrainer"], seconds["Trainer"])]
    low, median, high = statistics.quantiles(ratios)
    return {
        "time_ratio": median,
        "quartiles": [low, high],
        "stock_step_ms": 1000 * statistics.median(seconds["Trainer"]),
    }


def memory_on_gpt2(folder: str) -> dict:
    """One narrow layer under GPT-2's vocabulary: the logits dominate, which is the worst case for per-row losses."""
    model = tf.GPT2LMHeadModel(tf.GPT2Config(n_layer=1, n_embd=64, n_head=2))
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(50_000, (4, 256))]
    peaks = [
        peak_megabytes(trainer(cls, model, rows, folder, 2, batch=4).train)
        for cls in (tf.Trainer, InstanceWeightedTrainer)
    ]
    return {"stock_megabytes": peaks[0], "memory_ratio": peaks[1] / peaks[0]}


class Generated(torch.utils.data.Dataset):
    def __init__(self, size: int) -> None:
        self.size = size

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> dict:
        return {"input_ids": [1 + index % 9] * 4, "labels": index % 2}


def scaling(folder: str) -> dict:
    """A model so small that the trainer's own work shows."""
    config = iwfit_hf.TextCNNConfig(
        vocab_size=10, embedding_size=2, kernel_sizes=[1], num_filters=2, classifier_size=2
    )
    model, found = iwfit_hf.TextCNNForSequenceClassification(config), {}
    for _ in range(3):
        for cls, size in [(tf.Trainer, 10**4), (InstanceWeightedTrainer, 10**4), (InstanceWeightedTrainer, 10**7)]:
            one = trainer(cls, model, Generated(size), folder, 300, callbacks=[clock := Clock()])
            one.train()
            found.setdefault(f"{cls.__name__}_{size}_rows_step_ms", []).append(clock.median_ms())
    held = sum(values.nbytes for values in one.loss_history.table.state_dict().values())
    return {name: statistics.median(times) for name, times in found.items()} | {"history_bytes_per_row": held / size}


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        results = {"bert": time_on_bert(read_texts(sys.argv[1]), scratch), "gpt2": memory_on_gpt2(scratch)}
        save("trainer_cost", results | {"scaling": scaling(scratch)})
