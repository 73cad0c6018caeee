"""What skipping padding gains on a CPU: python benchmarks/padding.py DATA_FOLDER [RACE ...]

The folder has reviews/yelp-2016, ulmfit/imdb and tokens/wnut-17. Named races replace their earlier results.
"""

import json
import sys
import warnings
from functools import partial

import torch
import transformers as tf

from iwfit_hf import InstanceWeightedTrainer

from common import RESULTS, save
from racing import STOCK, Race, encoded, sample
from trainer_cost import BERT


def races(data: str) -> dict:
    tokenizer = tf.AutoTokenizer.from_pretrained(BERT)
    bert = tf.AutoModelForSequenceClassification.from_pretrained(BERT, num_labels=5)
    pad = tf.DataCollatorWithPadding(tokenizer)

    def texts(count: int, name: str = "reviews/yelp-2016") -> list[str]:
        return [row["text"] for row in sample(f"{data}/{name}", count)]

    def measured(race: Race, work: str = "predict") -> dict:
        return {"rows": len(race.rows), "training": race.training(2), "predicting": race.predicting(2, work)}

    def uncut() -> dict:
        race = Race(bert, encoded(texts(960), tokenizer, 512), pad)
        return measured(race) | {"memory": race.memory()}

    def recipe() -> dict:
        race, ours = Race(bert, encoded(texts(320), tokenizer, 512), pad), InstanceWeightedTrainer
        recommended = {"cls": partial(ours, finetuning="recommended")}
        return {"rows": len(race.rows), "training": race.training(2, stock=STOCK, recommended=recommended)}

    def one_length() -> dict:
        rows = [row for row in encoded(texts(960), tokenizer, 128) if len(row["input_ids"]) == 128][:192]
        race = Race(bert, rows, pad)
        return {"rows": len(rows), "training": race.training(16), "predicting": race.predicting(16)}

    def tagged() -> dict:
        rows = [tokenizer(row["tokens"], is_split_into_words=True) for row in sample(f"{data}/tokens/wnut-17", 3200)]
        rows = [{**row, "labels": [token % 13 for token in row["input_ids"]]} for row in rows]
        tagger = tf.AutoModelForTokenClassification.from_pretrained(BERT, num_labels=13)
        return measured(Race(tagger, rows, tf.DataCollatorForTokenClassification(tokenizer)))

    def causal() -> dict:
        config = tf.GPT2Config(
            vocab_size=len(tokenizer), n_layer=2, n_embd=128, n_head=2, bos_token_id=0, eos_token_id=0
        )
        rows = [{"input_ids": row["input_ids"]} for row in encoded(texts(96), tokenizer, 512)]
        race = Race(
            tf.GPT2LMHeadModel(config), rows, tf.DataCollatorForLanguageModeling(tokenizer, mlm=False), batch=8
        )
        return measured(race, "evaluate") | {"memory": race.memory()}

    return {
        "uncut": uncut,
        "padded_to_256": lambda: measured(Race(bert, encoded(texts(640), tokenizer, 256, "max_length"), pad)),
        "one_length": one_length,
        "imdb": lambda: measured(Race(bert, encoded(texts(480, "ulmfit/imdb"), tokenizer, 512), pad)),
        "wnut": tagged,
        "causal": causal,
        "recipe": recipe,
    }


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    warnings.filterwarnings("ignore", "A single pass")
    warnings.filterwarnings("error", "Padding is not skipped")
    known, path = races(sys.argv[1]), RESULTS / "padding.json"
    results = json.loads(path.read_text()) if path.exists() else {}
    for name in sys.argv[2:] or known:
        results[name] = known[name]()
        save("padding", results)
