"""The speed tables of docs/results.md, for write_tables.py."""

import json

from iwfit_hf.compare import tables

from kept_runs import RESULTS

RACES = {
    "uncut": ("BERT", "reviews, up to 512 tokens"),
    "wnut": ("BERT", "WNUT-17's sentences, tagging"),
    "one_length": ("BERT", "reviews, all of 128 tokens"),
    "minilm_256": ("MiniLM", "reviews, padded to 256 beforehand"),
    "minilm_wnut": ("MiniLM", "WNUT-17's sentences, tagging"),
    "deberta": ("DeBERTa-v2", "reviews, up to 512 tokens"),
    "mpnet": ("MPNet", "reviews, up to 512 tokens"),
    "causal": ("GPT-2", "reviews, up to 512 tokens"),
}
GROUPED_RACES = {"grouped_reviews": "reviews, up to 512 tokens", "grouped_questions": "banking77's short questions"}
SFT_RUNNERS = {
    "stock": "`SFTTrainer`",
    "whole_batches": "ours, in whole batches",
    "skipping_padding": "ours, skipping padding",
    "trl_packing": "`SFTTrainer`, packed",
    "our_packing": "ours, packed",
}
WORD_MODELS = {
    "**our LSTM**": ("lstm", "shipped"),
    "padded `nn.LSTM`": ("lstm", "padded_lstm"),
    "packed `nn.LSTM`": ("lstm", "packed_lstm"),
    "**our CNN**": ("cnn", "shipped"),
    "padded `Conv1d`": ("cnn", "conv1d"),
}


def saved(name: str) -> dict:
    return json.loads((RESULTS / f"{name}.json").read_text())


def times(ratio: float) -> str:
    return f"{ratio:.2f}×"


def padding() -> str:
    results = saved("padding")
    rows = []
    for name, titles in RACES.items():
        race = results[name]
        ratios = [race["training"]["ours"], race["predicting"]["ours"], results["memory"][name]["ours_share"]]
        rows.append(
            [*titles, f"{race['rows']:,} × {race['rounds']}", f"{race['real_share']:.0%}", *map(times, ratios)]
        )
    return tables.grid(["model", "text", "rows × rounds", "real tokens", "training", "`predict`", "peak memory"], rows)


def group_by_length() -> str:
    results = saved("padding")
    rows = []
    for name, title in GROUPED_RACES.items():
        training = results[name]["training"]
        seconds = f"{training['group_by_length_seconds']:.0f} s"
        rows.append([title, seconds, times(training["ours"]), times(training["both"])])
    return tables.grid(["text", "`Trainer` with `group_by_length`", "ours", "ours with `group_by_length`"], rows)


def sft_cost() -> str:
    results = saved("sft_cost")
    speeds = results["training"] | {"stock": 1}
    peaks = results["peak_megabytes"]
    rows = [[title, times(speeds[name]), times(peaks[name] / peaks["stock"])] for name, title in SFT_RUNNERS.items()]
    return tables.grid(["trainer", "speed", "peak tensor memory"], rows)


def word_models() -> str:
    results = saved("models")["uncut"]
    figures = {
        "training rows/s": "training_rows_per_second",
        "inference rows/s": "inference_rows_per_second",
        "a step's peak MiB": "step_peak_megabytes",
    }
    rows = []
    for title, (model, form) in WORD_MODELS.items():
        rows.append([title, *(f"{results[model][form][key]:,.0f}" for key in figures.values())])
    return tables.grid(["model", *figures], rows)


MAKERS = [padding, group_by_length, sft_cost, word_models]
