"""Time the LSTM and TextCNN beside their plain forms: python benchmarks/models.py REVIEWS_FOLDER"""

import copy
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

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


def main(folder: str) -> None:
    texts = read_texts(folder)
    batches = random_batches(texts, iwfit_hf.train_word_tokenizer(texts), count=8, max_length=512)
    tokens = sum(batch["attention_mask"].sum().item() for batch in batches) / len(batches)
    words = sum(len(batch["input_ids"].unique()) for batch in batches) / len(batches)
    width = sum(batch["input_ids"].shape[1] for batch in batches) / len(batches)
    results: dict = {"mean_length": tokens / 32, "mean_longest": width, "distinct_words_per_batch": words}
    lstm = iwfit_hf.LSTMForSequenceClassification(iwfit_hf.LSTMConfig(num_labels=5))
    cnn = iwfit_hf.TextCNNForSequenceClassification(iwfit_hf.TextCNNConfig(num_labels=5))
    rivals = [("lstm", lstm, [shipped, padded_lstm, packed_lstm]), ("cnn", cnn, [shipped, conv1d])]
    if DEVICE == "cuda":
        save("models", results | {name: measure(model, forms, batches) for name, model, forms in rivals})
        return
    # What the shipped paths multiply in one training step.
    operations = {"lstm": 6 * 800 * (200 * tokens + 100 * words), "cnn": 2 * 100 * 1200 * (words + 2 * 32)}
    square = torch.randn(1024, 1024)
    for threads in (1, 2):
        torch.set_num_threads(threads)
        rate = 2 * 1024**3 / seconds_per_batch({"mm": lambda x: x @ x}, [square], rounds=15)["mm"]
        found: dict = {"matmul_gflops": rate / 1e9}
        for name, model, forms in rivals:
            found[name] = measure(model, forms, batches)
            own = found[name]["shipped"]
            own["share_of_matmul_rate"] = operations[name] * own["training_rows_per_second"] / 32 / rate
        results[f"threads_{threads}"] = found
    save("models", results)


if __name__ == "__main__":
    main(*sys.argv[1:])
