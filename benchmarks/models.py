"""Time the LSTM and TextCNN beside their plain forms: python benchmarks/models.py REVIEWS_FOLDER"""

import copy
import multiprocessing
import platform
import re
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.profiler import ProfilerActivity, profile

import iwfit_hf

from common import DEVICE, peak_megabytes, random_batches, read_texts, save, seconds_per_batch, training_step


def shipped(model: Any, ids: Tensor, mask: Tensor) -> Tensor:
    return model(ids, mask).logits


def padded_lstm(model: Any, ids: Tensor, mask: Tensor) -> Tensor:
    hidden, _ = model.model.lstm(model.model.embedding(ids))
    return model.classifier((hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))


def packed_lstm(model: Any, ids: Tensor, mask: Tensor) -> Tensor:
    lengths = mask.sum(1)
    packed = pack_padded_sequence(model.model.embedding(ids), lengths.cpu(), batch_first=True, enforce_sorted=False)
    hidden, _ = pad_packed_sequence(model.model.lstm(packed)[0], batch_first=True)
    return model.classifier(hidden.sum(1) / lengths[:, None])


def conv1d(model: Any, ids: Tensor, mask: Tensor) -> Tensor:
    """The cheapest plain form: it does not even mask the padding."""
    vectors = model.model.embedding(ids).transpose(1, 2)
    return model.classifier(torch.cat([conv(vectors).max(2).values for conv in model.model.convs], 1).relu())


def loss(form: Callable, model: Any, batch: dict) -> Tensor:
    return F.cross_entropy(form(model, batch["input_ids"], batch["attention_mask"]), batch["labels"])


@torch.no_grad()
def infer(form: Callable, model: Any, batch: dict) -> None:
    form(model.eval(), batch["input_ids"], batch["attention_mask"])


def measure(model: Any, forms: list[Callable], batches: list[dict]) -> dict:
    copies = {form: copy.deepcopy(model) for form in forms}
    steps = {form.__name__: training_step(own, partial(loss, form, own)) for form, own in copies.items()}
    training = seconds_per_batch(steps, batches)
    inference = seconds_per_batch({form.__name__: partial(infer, form, own) for form, own in copies.items()}, batches)
    return {
        name: {
            "training_rows_per_second": 32 / training[name],
            "times_slower_in_training": training[name] / training["shipped"],
            "inference_rows_per_second": 32 / inference[name],
            "step_peak_megabytes": peak_megabytes(partial(step, batches[0])),
        }
        for name, step in steps.items()
    }


def share_in_matmul(model: Any, batches: list[dict]) -> float:
    """The share of a training step's time that the profiler finds in matrix products."""
    own = copy.deepcopy(model)
    step = training_step(own, partial(loss, shipped, own))
    step(batches[0])
    with profile(activities=[ProfilerActivity.CPU]) as trace:
        for batch in batches:
            step(batch)
    times = {event.key: event.self_cpu_time_total for event in trace.key_averages()}
    return sum(times.get(f"aten::{name}", 0) for name in ("mm", "addmm", "addmm_")) / sum(times.values())


def compare(folder: str, max_length: int) -> dict:
    torch.set_flush_denormal(True)  # subnormal numbers slow the plain LSTM most, which would flatter ours
    torch.manual_seed(0)
    texts = read_texts(folder)
    batches = random_batches(texts, iwfit_hf.train_word_tokenizer(texts), count=8, max_length=max_length)
    tokens = sum(batch["attention_mask"].sum().item() for batch in batches) / len(batches)
    words = sum(len(batch["input_ids"].unique()) for batch in batches) / len(batches)
    width = sum(batch["input_ids"].shape[1] for batch in batches) / len(batches)
    found: dict = {"mean_length": tokens / 32, "mean_longest": width, "distinct_words_per_batch": words}
    lstm = iwfit_hf.LSTMForSequenceClassification(iwfit_hf.LSTMConfig(num_labels=5))
    cnn = iwfit_hf.TextCNNForSequenceClassification(iwfit_hf.TextCNNConfig(num_labels=5))
    found["lstm"] = measure(lstm, [shipped, padded_lstm, packed_lstm], batches)
    found["cnn"] = measure(cnn, [shipped, conv1d], batches)
    if DEVICE == "cuda":
        return found
    rate = 2 * 1024**3 / seconds_per_batch({"mm": lambda x: x @ x}, [torch.randn(1024, 1024)], rounds=15)["mm"]
    # What the shipped paths multiply in one training step.
    operations = {"lstm": 6 * 800 * (200 * tokens + 100 * words), "cnn": 2 * 100 * 1200 * (words + 2 * 32)}
    for name, model in (("lstm", lstm), ("cnn", cnn)):
        own = found[name]["shipped"]
        own["share_of_matmul_rate"] = operations[name] * own["training_rows_per_second"] / 32 / rate
        own["share_of_time_in_matmul"] = share_in_matmul(model, batches)
    return found | {"matmul_gflops": rate / 1e9}


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return named[1] if named else platform.processor()


def main(folder: str) -> None:
    results = {"cpu": cpu_name(), "threads": torch.get_num_threads(), "torch": torch.__version__}
    for name, max_length in (("uncut", 10**6), ("cut_at_400", 400)):
        # A process for each: the padded LSTM's time depends on how much free memory earlier work left in the heap.
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            results[name] = pool.apply(compare, (folder, max_length))
            pool.close()
            pool.join()
    save("models", results)


if __name__ == "__main__":
    main(*sys.argv[1:])
