"""What skipping padding gains on a CPU: python benchmarks/padding.py DATA_FOLDER [RACE ...]

The folder has reviews/yelp-2016, intents/banking77, intents/clinc150, noisy/noisy-ag and tokens/wnut-17. A RACE is
the start of one or more names in `races`, such as "grouped". Its results replace the earlier ones.
"""

import json
import sys
import warnings
from collections.abc import Callable
from dataclasses import replace

import torch
import transformers as tf

from common import RESULTS, save
from racing import GROUP_BY_LENGTH, OURS, SORTED, STOCK, Race, encoded, sample
from trainer_cost import BERT

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
DISTILBERT = "distilbert/distilbert-base-uncased"
SMALLEST_BERT_SIZES = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 512}
DEBERTA_V3 = {
    "relative_attention": True,
    "position_buckets": 256,
    "pos_att_type": ["p2c", "c2p"],
    "position_biased_input": False,
    "share_att_key": True,
    "norm_rel_ebd": "layer_norm",
    "pooler_hidden_size": 128,
}


class Workloads:
    """Builds each model with its rows. All of the models take BERT's vocabulary."""

    def __init__(self, data: str) -> None:
        self.data = data
        self.tokenizer = tf.AutoTokenizer.from_pretrained(BERT)

    def rows(self, count: int, folder: str = "reviews/yelp-2016", max_length: int = 512, **options: str) -> list[dict]:
        texts = [row["text"] for row in sample(f"{self.data}/{folder}", count)]
        return encoded(texts, self.tokenizer, max_length, **options)

    def classifier(self, model: str | tf.PreTrainedConfig, rows: list[dict]) -> Race:
        if isinstance(model, str):
            built = tf.AutoModelForSequenceClassification.from_pretrained(model, num_labels=5)
        else:
            built = tf.AutoModelForSequenceClassification.from_config(model)
        return Race(built, rows, tf.DataCollatorWithPadding(self.tokenizer))

    def random_classifier(self, model_type: str, count: int, **settings: object) -> Race:
        sizes = SMALLEST_BERT_SIZES | {"vocab_size": len(self.tokenizer), "max_position_embeddings": 514}
        config = tf.AutoConfig.for_model(model_type, num_labels=5, **sizes, **settings)
        return self.classifier(config, self.rows(count))

    def one_length(self, count: int) -> Race:
        rows = [row for row in self.rows(5 * count, max_length=128) if len(row["input_ids"]) == 128]
        return self.classifier(BERT, rows[:count])

    def tagger(self, model: str, count: int) -> Race:
        sentences = [row["tokens"] for row in sample(f"{self.data}/tokens/wnut-17", count)]
        rows = [self.tokenizer(words, is_split_into_words=True) for words in sentences]
        rows = [{**row, "labels": [token % 13 for token in row["input_ids"]]} for row in rows]
        tagger = tf.AutoModelForTokenClassification.from_pretrained(model, num_labels=13)
        return Race(tagger, rows, tf.DataCollatorForTokenClassification(self.tokenizer))

    def causal(self, count: int) -> Race:
        sizes = {"vocab_size": len(self.tokenizer), "n_layer": 2, "n_embd": 128, "n_head": 2}
        model = tf.GPT2LMHeadModel(tf.GPT2Config(bos_token_id=0, eos_token_id=0, **sizes))
        rows = [{"input_ids": row["input_ids"]} for row in self.rows(count)]
        return Race(model, rows, tf.DataCollatorForLanguageModeling(self.tokenizer, mlm=False), batch=8)


def beside_stock(race: Race, rounds: int, work: str = "predict") -> dict:
    return {
        "rows": len(race.rows),
        "rounds": rounds,
        "real_share": race.real_share(),
        "training": race.training(rounds, stock=STOCK, ours=OURS),
        "predicting": race.predicting(rounds, work),
    }


def beside_group_by_length(race: Race, steps: int) -> dict:
    """From 6,400 rows on, `group_by_length` sorts 50 batches at a time, so any 50 steps are like the others."""
    rounds = 3 if steps > 100 else 1  # the races of many short steps are the close ones
    training = replace(race, settings={"max_steps": steps}).training(rounds, stock=STOCK | GROUP_BY_LENGTH, ours=OURS)
    predicted = replace(race, rows=race.rows[: steps * race.batch])
    runners = {"stock": STOCK | SORTED, "ours": OURS, "ours_sorted": OURS | SORTED}
    return {"steps": steps, "training": training, "predicting": predicted.predicting(rounds, **runners)}


def races(data: str) -> dict[str, Callable[[], dict]]:
    build = Workloads(data)

    def grouped(model: str, folder: str, steps: int) -> dict:
        return beside_group_by_length(build.classifier(model, build.rows(6400, folder)), steps)

    workloads = {
        "uncut": lambda: build.classifier(BERT, build.rows(320)),
        "wnut": lambda: build.tagger(BERT, 800),
        "one_length": lambda: build.one_length(192),
        "minilm_256": lambda: build.classifier(MINILM, build.rows(64, max_length=256, padding="max_length")),
        "minilm_wnut": lambda: build.tagger(MINILM, 256),
        "deberta": lambda: build.random_classifier("deberta-v2", 64, **DEBERTA_V3),
        "mpnet": lambda: build.random_classifier("mpnet", 64),
        "causal": lambda: build.causal(32),
    }
    return {
        "uncut": lambda: beside_stock(workloads["uncut"](), 2),
        "minilm_256": lambda: beside_stock(workloads["minilm_256"](), 1),
        "minilm_wnut": lambda: beside_stock(workloads["minilm_wnut"](), 2),
        "wnut": lambda: beside_stock(workloads["wnut"](), 2),
        "one_length": lambda: beside_stock(workloads["one_length"](), 8),
        "causal": lambda: beside_stock(workloads["causal"](), 2, "evaluate"),
        "deberta": lambda: beside_stock(workloads["deberta"](), 1),
        "mpnet": lambda: beside_stock(workloads["mpnet"](), 1),
        "grouped_reviews": lambda: grouped(BERT, "reviews/yelp-2016", 50),
        "grouped_minilm": lambda: grouped(MINILM, "intents/banking77", 50),
        "grouped_questions": lambda: grouped(BERT, "intents/banking77", 200),
        "untuned_news": lambda: grouped(BERT, "noisy/noisy-ag", 100),
        "untuned_intents": lambda: grouped(BERT, "intents/clinc150", 200),
        "untuned_distilbert": lambda: grouped(DISTILBERT, "intents/clinc150", 50),
        "memory": lambda: {name: workload().memory(steps=1) for name, workload in workloads.items()},
    }


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    warnings.filterwarnings("ignore", "A single pass")
    warnings.filterwarnings("error", "Padding is not skipped")
    known = races(sys.argv[1])
    path = RESULTS / "padding.json"
    for name in [name for name in known if name.startswith(tuple(sys.argv[2:]) or "")]:
        result = known[name]()
        earlier = json.loads(path.read_text()) if path.exists() else {}
        save("padding", earlier | {name: result})
