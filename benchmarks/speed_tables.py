"""The speed table of docs/results.md, for write_tables.py."""

from common import grid, saved

GROUPED_RACES = {
    "grouped_reviews": ("BERT", "reviews, up to 512 tokens"),
    "grouped_minilm": ("MiniLM", "banking77"),
    "grouped_questions": ("BERT", "banking77"),
    "untuned_news": ("BERT", "AG News"),
    "untuned_intents": ("BERT", "clinc150"),
    "untuned_distilbert": ("DistilBERT", "clinc150"),
}


def times(ratio: float) -> str:
    return f"{ratio:.2f}×"


def group_by_length() -> str:
    results = saved("padding")
    rows = []
    for name, titles in GROUPED_RACES.items():
        if name not in results:
            continue
        race = results[name]
        ratios = [race["training"]["ours"], race["predicting"]["ours"]]
        rows.append([*titles, str(race["steps"]), *map(times, ratios)])
    return grid(["model", "text", "batches", "training", "`predict`"], rows)
