"""The swap on a Hub model: the same script with `Trainer` and with `InstanceWeightedTrainer`, timed."""

import random
import time

from datasets import Dataset
from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments, set_seed

from iwfit_hf import InstanceWeightedTrainer

name = "google/bert_uncased_L-2_H-128_A-2"
tokenizer = AutoTokenizer.from_pretrained(name)

# Made-up reviews. As with real ones, most are short and a few are long, so most of a batch is padding.
things, words = ["soup", "film", "hotel", "phone"], [["awful", "dull", "poor"], ["great", "lovely", "superb"]]
rng, rows = random.Random(0), []
for number in range(192):
    count = 1 + int(rng.lognormvariate(2.3, 1))
    sentences = [f"The {rng.choice(things)} was {rng.choice(words[number % 2])}." for _ in range(count)]
    rows.append({"text": " ".join(sentences), "label": number % 2})
rows[3]["label"] = 0  # a wrong label, for the history to find
train = Dataset.from_list(rows).map(lambda row: tokenizer(row["text"], truncation=True, max_length=512))


def fit(trainer_class, **options):
    set_seed(0)
    # Without dropout, so that the two models can be compared.
    model = AutoModelForSequenceClassification.from_pretrained(
        name, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0
    )
    args = TrainingArguments("outputs/swap", per_device_train_batch_size=32, learning_rate=5e-4, save_strategy="no")
    trainer = trainer_class(model=model, args=args, train_dataset=train, processing_class=tokenizer, **options)
    start = time.perf_counter()
    trainer.train()
    return trainer, time.perf_counter() - start


stock, stock_seconds = fit(Trainer)
ours, seconds = fit(InstanceWeightedTrainer, weighting="uniform")  # leave `weighting` out for IW-Fit
difference = abs(stock.predict(train).predictions - ours.predict(train).predictions).max()

print(
    f"\nTrainer took {stock_seconds:.1f} s and the swap {seconds:.1f} s: {stock_seconds / seconds:.1f} times as fast."
)
print(f"The two models' logits differ by at most {difference:.0e}. These rows had the highest losses:")
for row in sorted(ours.loss_history.to_dataset(), key=lambda row: -row["mean_loss"])[:3]:
    print(f"  {row['mean_loss']:.2f}  label {rows[row['id']]['label']}  {rows[row['id']]['text'][:60]}")
