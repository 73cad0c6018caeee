"""Training steps beside fastai's AWD-LSTM: python benchmarks/awd_lstm.py REVIEWS_FOLDER"""

import sys
from typing import Any

import torch
from fastai.text.models import awdlstm, core
from torch import Tensor
from torch.nn import functional as F

import iwfit_hf
from iwfit_hf.ulmfit.job import SIZES

from common import DEVICE, random_batches, read_texts, save, seconds_per_batch, training_step

RATES = {"input_p": 0.4, "embed_p": 0.05, "hidden_p": 0.3, "weight_p": 0.5, "output_p": 0.4}


def their_config(size: dict) -> dict:
    return {"emb_sz": size["embedding_size"], "n_hid": size["hidden_size"], "n_layers": 3, "pad_token": 0, **RATES}


def language_model(size: dict, lanes: int, count: int) -> dict:
    ours = iwfit_hf.AWDLSTMForCausalLM(iwfit_hf.AWDLSTMConfig(**size))
    config = their_config(size) | {"tie_weights": True, "out_bias": True}
    theirs = core.get_language_model(awdlstm.AWD_LSTM, size["vocab_size"], config)

    def their_loss(ids: Tensor) -> Tensor:
        logits, raw, dropped = theirs(ids[:, :-1])
        return (
            F.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())
            + 2 * dropped.pow(2).mean()
            + raw.diff(dim=1).pow(2).mean()
        )

    steps = {
        "ours": training_step(ours, lambda ids: ours(ids[:, :-1], shift_labels=ids[:, 1:]).loss),
        "fastai": training_step(theirs, their_loss),
    }
    seconds = seconds_per_batch(steps, list(torch.randint(1, size["vocab_size"], (count, lanes, 71), device=DEVICE)))
    return {"tokens_per_second": lanes * 70 / seconds["ours"], "times_fastai": seconds["fastai"] / seconds["ours"]}


def in_fastais_layout(batch: dict) -> tuple[Tensor, Tensor]:
    """Longest row first, with whole chunks of padding in front: fastai's classifier misreads any other layout."""
    lengths, order = batch["attention_mask"].sum(1).sort(descending=True)
    shifts = (lengths[0] - lengths) // 72 * 72
    return torch.stack([batch["input_ids"][row].roll(int(n)) for row, n in zip(order, shifts)]), batch["labels"][order]


def classifier(size: dict, texts: list[str]) -> dict:
    ours = iwfit_hf.AWDLSTMForSequenceClassification(iwfit_hf.AWDLSTMConfig(num_labels=5, **size))
    chunked, padded = (
        core.get_text_classifier(awdlstm.AWD_LSTM, size["vocab_size"], 5, config=their_config(size), pad_idx=0)
        for _ in range(2)
    )

    def chunked_loss(batch: dict) -> Tensor:
        ids, labels = batch["theirs"]
        return F.cross_entropy(chunked(ids)[0], labels)

    def padded_loss(batch: dict) -> Tensor:
        encoder: Any = padded[0].module
        encoder.reset()
        return F.cross_entropy(
            padded[1]((encoder(batch["input_ids"]), batch["attention_mask"] == 0))[0], batch["labels"]
        )

    batches = random_batches(texts, iwfit_hf.train_word_tokenizer(texts, size["vocab_size"]), 4, 512)
    steps = {
        "ours": training_step(ours, lambda batch: ours(**batch).loss),
        "fastai_padded": training_step(padded, padded_loss),
        "fastai_sorted": training_step(chunked, chunked_loss),
    }
    seconds = seconds_per_batch(steps, [batch | {"theirs": in_fastais_layout(batch)} for batch in batches])
    own = seconds.pop("ours")
    return {"rows_per_second": 32 / own, **{f"times_{name}": other / own for name, other in seconds.items()}}


if __name__ == "__main__":
    torch.set_num_threads(1)
    results = {"small_lm": language_model(SIZES["small"], 16, 8), "paper_lm": language_model(SIZES["paper"], 8, 1)}
    save("awd_lstm", results | {"small_classifier": classifier(SIZES["small"], read_texts(sys.argv[1]))})
