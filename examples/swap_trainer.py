"""The bare swap on a Hub model: an ordinary Trainer script with one class name changed."""

from datasets import Dataset
from transformers import AutoModelForSequenceClassification, AutoTokenizer, TrainingArguments

from iwfit_hf import InstanceWeightedTrainer

name = "google/bert_uncased_L-2_H-128_A-2"
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForSequenceClassification.from_pretrained(name, num_labels=2)

things = ["soup", "film", "hotel", "phone", "book", "album", "train", "coffee"]
words = {"awful": 0, "dull": 0, "poor": 0, "great": 1, "lovely": 1, "superb": 1}
rows = [{"text": f"The {thing} was {word}.", "label": label} for thing in things for word, label in words.items()]
rows[3]["label"] = 0  # a wrong label, for the history to find
train = Dataset.from_list(rows).map(lambda batch: tokenizer(batch["text"]), batched=True)

args = TrainingArguments("outputs/swap", num_train_epochs=12, learning_rate=1e-3, save_strategy="no")
trainer = InstanceWeightedTrainer(model=model, args=args, train_dataset=train, processing_class=tokenizer)
trainer.train()

for row in trainer.loss_history.to_dataset().sort("mean_loss", reverse=True).select(range(3)):
    print(f"mean loss {row['mean_loss']:.2f}: {rows[row['id']]}")
