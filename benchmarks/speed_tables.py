"""The speed tables of docs/results.md, for write_tables.py."""

from common import grid, saved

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
GROUPED_RACES = {
    "grouped_reviews": ("BERT", "reviews, up to 512 tokens"),
    "grouped_minilm": ("MiniLM", "banking77"),
    "grouped_questions": ("BERT", "banking77"),
    "untuned_news": ("BERT", "AG News"),
    "untuned_intents": ("BERT", "clinc150"),
    "untuned_distilbert": ("DistilBERT", "clinc150"),
}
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
    return grid(["model", "text", "rows × rounds", "real tokens", "training", "`predict`", "peak memory"], rows)


def group_by_length() -> str:
    results = saved("padding")
    rows = []
    for name, titles in GROUPED_RACES.items():
        if name not in results:
            continue
        race = results[name]
        ratios = [race["training"]["ours"], race["predicting"]["ours"], race["predicting"]["ours_sorted"]]
        rows.append([*titles, str(race["steps"]), *map(times, ratios)])
    return grid(["model", "text", "batches", "training", "`predict`", "`predict`, our rows sorted too"], rows)


def sft_cost() -> str:
    results = saved("sft_cost")
    speeds = results["training"] | {"stock": 1}
    peaks = results["peak_megabytes"]
    rows = [[title, times(speeds[name]), times(peaks[name] / peaks["stock"])] for name, title in SFT_RUNNERS.items()]
    return grid(["trainer", "speed", "peak tensor memory"], rows)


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
    return grid(["model", *figures], rows)
