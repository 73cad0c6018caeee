"""The report on planted mistakes in tags or instructions: python benchmarks/token_errors.py DATA tags|answers"""

import json
import random
import sys
import tempfile
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import transformers as tf
from cleanlab.token_classification.rank import get_label_quality_scores
from peft import LoraConfig
from scipy import special, stats
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import KFold
from trl import SFTConfig

from iwfit_hf import InstanceWeightedSFTTrainer, InstanceWeightedTrainer, write_report

from common import RESULTS, save
from token_classification import BERT, encoder


def judged(wrong: np.ndarray, score: np.ndarray, lengths: list[int]) -> dict:
    top = int(wrong[np.argsort(-score)[:50]].sum())
    by_length = stats.spearmanr(score[~wrong], np.array(lengths)[~wrong])[0]
    return {"auroc": roc_auc_score(wrong, score), "top_50": top, "correlation_with_length": by_length}


def report(trainer: tf.Trainer) -> pd.DataFrame:
    return pd.read_parquet(write_report(trainer, table_format="parquet").with_suffix(".parquet"))


def tags(data: Path, out: str) -> dict:
    """A twentieth of WNUT's training sentences have one word's tag changed to another."""
    rng, rows = random.Random(0), datasets.load_dataset(str(data / "tokens/wnut-17"), split="train").to_list()
    names, tokenizer = sorted({tag for row in rows for tag in row["tags"]}), tf.AutoTokenizer.from_pretrained(BERT)
    rows, changed = list(map(encoder(tokenizer, names), rows)), {}
    for number in rng.sample(range(len(rows)), len(rows) // 20):
        labels = rows[number]["labels"]
        changed[number] = place = rng.choice([place for place, label in enumerate(labels) if label != -100])
        labels[place] = (labels[place] + rng.randrange(1, len(names))) % len(names)

    def trained(part: list[dict], rule: str) -> tf.Trainer:
        tf.set_seed(0)
        model = tf.AutoModelForTokenClassification.from_pretrained(BERT, id2label=dict(enumerate(names)))
        args = tf.TrainingArguments(out, 32, 3, learning_rate=1e-3, save_strategy="no", per_device_eval_batch_size=64)
        trainer = InstanceWeightedTrainer(
            model, args, tf.DataCollatorForTokenClassification(tokenizer), part, weighting=rule
        )
        trainer.train()
        return trainer

    table, probs = report(trained(rows, "soft_mixing")), {}
    for seen, unseen in KFold(5, shuffle=True, random_state=0).split(rows):
        output = trained([rows[n] for n in seen], "uniform").predict([rows[n] for n in unseen])
        probs |= {n: special.softmax(x[y != -100], 1) for n, x, y in zip(unseen, output.predictions, output.label_ids)}
    labels = [[label for label in row["labels"] if label != -100] for row in rows]
    quality = get_label_quality_scores(labels, [probs[n] for n in range(len(rows))])[0]
    wrong, lengths = np.isin(range(len(rows)), list(changed)), list(map(len, labels))
    return {
        "rows": len(rows),
        "wrong": len(changed),
        "report": judged(wrong, table.error_score.to_numpy(), lengths),
        "cleanlab": judged(wrong, -quality, lengths),
        "marked_the_word": np.mean([table.suspect_position[number] == place for number, place in changed.items()]),
    }


def answers(data: Path, out: str) -> dict:
    """Two kinds of instruction. A tenth of each get the differing answer of another row of their kind."""
    rng, rows = random.Random(0), []
    for folder, question in [("trec", "What kind of answer is wanted?"), ("ag-news", "What is this news about?")]:
        part = datasets.load_dataset(str(data / "ulmfit" / folder), split="train").shuffle(seed=0)
        part = part.select(range(300, 600))  # the score was chosen after a look at the first 300
        said = [f" {one}." for one in part["label"]]
        for number, text in enumerate(part["text"]):
            given = rng.choice([one for one in said if one != said[number]]) if number % 10 == 0 else said[number]
            prompt = f"{' '.join(text.split()[:14])}\n{question}"
            rows.append({"prompt": prompt, "completion": given, "wrong": given != said[number]})
    options = {"learning_rate": 2e-3, "bf16": False, "save_strategy": "no", "gradient_checkpointing": False}
    lora = LoraConfig(r=8, task_type="CAUSAL_LM", target_modules="all-linear", fan_in_fan_out=True)
    trainer = InstanceWeightedSFTTrainer(
        "distilbert/distilgpt2",
        SFTConfig(out, 8, 3, **options),
        train_dataset=datasets.Dataset.from_list(rows),
        peft_config=lora,
    )
    trainer.train()
    wrong, lengths = (
        np.array([row["wrong"] for row in rows]),
        [len(row["input_ids"]) for row in trainer.tokenized_rows],
    )
    return {
        "rows": len(rows),
        "wrong": int(wrong.sum()),
        "report": judged(wrong, report(trainer).error_score.to_numpy(), lengths),
    }


if __name__ == "__main__":
    folder, name = sys.argv[1:]
    with tempfile.TemporaryDirectory() as scratch:
        result, stored = {"tags": tags, "answers": answers}[name](Path(folder), scratch), RESULTS / "token_errors.json"
    save(stored.stem, (json.loads(stored.read_text()) if stored.exists() else {}) | {name: result})
