"""What each rule gains or costs in each situation: python benchmarks/rules.py DATA [SITUATION[:SEED] ...]

The small BERT trains for four epochs on 2,000 rows, in the trainer alone. Nothing is tuned, and no epoch is chosen.
Results go to results/rules.json.
"""

import sys
import tempfile
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import torch
import transformers
from sklearn.metrics import balanced_accuracy_score, log_loss

from iwfit_hf import FineTuningConfig, InstanceWeightedTrainer, WeightingConfig

from common import grid, record, saved

MODEL = "google/bert_uncased_L-2_H-128_A-2"
ROWS = 2000
MAX_TOKENS = 48
ENTITIES = ["O", "person", "location", "group", "corporation", "product", "creative-work"]
HEAD = FineTuningConfig(fit_head_first=True)
ARMS = {
    "uniform": {"weighting": "uniform"},
    "soft_mixing": {"weighting": "soft_mixing"},
    "paper": {"weighting": WeightingConfig("soft_mixing", keep_class_shares=False)},
    "balanced": {"weighting": WeightingConfig("uniform", class_weights="balanced")},
    "noise_robust": {"weighting": "noise_robust"},
    "noise_robust+head": {"weighting": "noise_robust", "finetuning": HEAD},
}
SITUATIONS = {
    "multi-label": ["uniform", "paper"],
    "tagging": ["uniform", "paper"],
    "clean": ["uniform", "soft_mixing", "noise_robust+head"],
    "flipped": ["uniform", "soft_mixing", "noise_robust", "noise_robust+head"],
    "share-95": ["uniform", "soft_mixing", "paper", "balanced"],
    "scores": ["uniform", "paper"],
    "sports-95": ["uniform", "soft_mixing", "paper", "balanced"],
    "share-67": ["uniform", "paper"],
    "one-rare": ["uniform", "paper"],
    "share-80": ["uniform", "paper"],
}


def read(folder: Path) -> list[pd.DataFrame]:
    return [pd.read_parquet(folder / f"{split}.parquet").sample(frac=1, random_state=0) for split in ("train", "test")]


def with_shares(rows: pd.DataFrame, shares: list[float]) -> pd.DataFrame:
    return pd.concat(rows[rows.label == label][: round(ROWS * share)] for label, share in enumerate(shares))


def news(data: Path, situation: str) -> list[pd.DataFrame]:
    splits = [rows.assign(label=pd.factorize(rows.label, sort=True)[0]) for rows in read(data / "ulmfit/ag-news")]
    if situation == "sports-95":
        return [with_shares(rows.assign(label=(rows.label == 1).astype(int)), [0.95, 0.05]) for rows in splits]
    train, test = (rows[:ROWS] for rows in splits)
    if situation == "flipped":
        random = np.random.default_rng(0)
        train = train.assign(label=(train.label + (random.random(ROWS) < 0.2) * random.integers(1, 4, ROWS)) % 4)
    return [train, test]


def reviews(data: Path, situation: str) -> list[pd.DataFrame]:
    """The rare class, where there is one, is the last, and has the fewest stars."""
    splits = read(data / "reviews/yelp-2017")
    if situation == "scores":  # skewed as most ratings are
        splits = [rows.assign(label=rows.label - 1.0) for rows in splits]
        return [with_shares(rows, [0.08, 0.07, 0.1, 0.25, 0.5]).eval("label = label + 1") for rows in splits]
    if situation == "one-rare":
        return [with_shares(rows.assign(label=5 - rows.label), [0.32, 0.32, 0.31, 0.05]) for rows in splits]
    share = int(situation.removeprefix("share-")) / 100
    splits = [rows[rows.label != 3] for rows in splits]
    return [with_shares(rows.assign(label=(rows.label < 3).astype(int)), [share, 1 - share]) for rows in splits]


def entities(rows: pd.DataFrame, tokenizer: transformers.PreTrainedTokenizerBase, by_token: bool) -> datasets.Dataset:
    """Label each word's first token with its type of entity, or each text with the types that it has."""
    encoded = tokenizer(list(map(list, rows.tokens)), is_split_into_words=True, truncation=True, max_length=MAX_TOKENS)
    labels: list[list] = []
    for index, tags in enumerate(rows.tags):
        types = [ENTITIES.index(tag.split("-", 1)[-1]) for tag in tags]
        words = encoded.word_ids(index)
        if by_token:
            labels.append([-100 if word in (None, last) else types[word] for last, word in zip([None, *words], words)])
        else:
            labels.append([float(entity in types) for entity in range(1, len(ENTITIES))])
    return datasets.Dataset.from_dict({**encoded, "labels": labels})


def scores(situation: str, logits: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """`predicted` and `true` are the mean score, or the mean probability of what is rare."""
    if situation == "scores":
        errors = logits.ravel() - labels
        return {"predicted": logits.mean(), "true": labels.mean(), "rmse": np.sqrt(np.square(errors).mean())}
    if situation == "multi-label":
        probs = torch.tensor(logits).sigmoid().numpy()
        return {"predicted": probs.mean(), "true": labels.mean(), "log_loss": log_loss(labels.ravel(), probs.ravel())}
    probs = torch.tensor(logits[labels >= 0]).softmax(1).numpy()
    labels = labels[labels >= 0]
    rare = np.arange(1, len(ENTITIES)) if situation == "tagging" else [probs.shape[1] - 1]
    return {
        "predicted": probs[:, rare].sum(1).mean(),
        "true": np.isin(labels, rare).mean(),
        "log_loss": log_loss(labels, probs),
        "accuracy": (probs.argmax(1) == labels).mean(),
        "mean_recall": balanced_accuracy_score(labels, probs.argmax(1)),
    }


def measure(data: Path, situation: str, seed: str = "1") -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    is_tagging = situation == "tagging"
    if situation in ("multi-label", "tagging"):
        train, test = (entities(rows[:ROWS], tokenizer, is_tagging) for rows in read(data / "tokens/wnut-17"))
        num_labels = len(ENTITIES) - (not is_tagging)
    else:
        splits = (news if situation in ("clean", "flipped", "sports-95") else reviews)(data, situation)
        train, test = (
            datasets.Dataset.from_dict(
                {**tokenizer(list(rows.text), truncation=True, max_length=MAX_TOKENS), "labels": rows.label}
            )
            for rows in splits
        )
        num_labels = 1 if situation == "scores" else splits[0].label.nunique()
    auto = (
        transformers.AutoModelForTokenClassification if is_tagging else transformers.AutoModelForSequenceClassification
    )
    collator = transformers.DataCollatorForTokenClassification(tokenizer) if is_tagging else None
    for arm in SITUATIONS[situation]:
        transformers.set_seed(int(seed))
        with tempfile.TemporaryDirectory() as folder:
            args = transformers.TrainingArguments(
                folder,
                learning_rate=3e-4,
                num_train_epochs=4,
                per_device_train_batch_size=32,
                per_device_eval_batch_size=128,
                save_strategy="no",
                disable_tqdm=True,
                seed=int(seed),
            )
            model = auto.from_pretrained(MODEL, num_labels=num_labels)
            trainer = InstanceWeightedTrainer(model, args, collator, train, processing_class=tokenizer, **ARMS[arm])
            trainer.train()
            output = trainer.predict(test)
        figures = scores(situation, output.predictions, output.label_ids)
        record("rules", f"{situation} {arm}", seed, {name: round(float(value), 4) for name, value in figures.items()})


def figure(run: str, name: str) -> float:
    return np.mean([figures[name] for figures in saved("rules")[run].values()])


def choice_table() -> str:
    """Give each choice's accuracy and log loss, with the change from `uniform`."""
    head = "the same, with `finetuning=FineTuningConfig(fit_head_first=True)`"
    choices = [
        ("clean labels", '`"uniform"`', "clean uniform"),
        ("the paper's set-up", "nothing, which is `soft_mixing`", "clean soft_mixing"),
        ("a fifth of the labels wrong", '`"noise_robust"`', "flipped noise_robust"),
        ("", head, "flipped noise_robust+head"),
        ("", "nothing", "flipped soft_mixing"),
        ("a class of 5%, and true probabilities", "nothing", "share-95 soft_mixing"),
        (
            "a class of 5% that must be found",
            '`WeightingConfig("uniform", class_weights="balanced")`',
            "share-95 balanced",
        ),
    ]
    rows = []
    for situation, choice, run in choices:
        plain = f"{run.split()[0]} uniform"
        cells = []
        for name, unit, digits in [("accuracy", 100, 1), ("mean_recall", 100, 1), ("log_loss", 1, 3)]:
            value = unit * figure(run, name)
            change = "" if run == plain else f" ({value - unit * figure(plain, name):+.{digits}f})"
            cells.append(f"{value:.{digits}f}{change}")
        rows.append([situation, choice, *cells])
    return grid(["your data", "`weighting`", "accuracy", "mean recall", "log loss"], rows)


def shift_table() -> str:
    """Give the mean prediction of what is rare, under `uniform` and under the paper's `soft_mixing`."""
    titles = {
        "share-95": "a class of 5% beside one other",
        "share-80": "a class of 20% beside one other",
        "share-67": "a class of 33% beside one other",
        "one-rare": "a class of 5% beside three others",
        "sports-95": "a class of 5% that is easy to tell",
        "multi-label": "a label of a multi-label task",
        "tagging": "a word's being an entity",
        "scores": "stars, of which half are 5",
    }
    rows = []
    for situation, title in titles.items():
        number_format = ".2f" if situation == "scores" else ".1%"
        rows.append(
            [
                title,
                *(format(figure(f"{situation} {arm}", "predicted"), number_format) for arm in ("uniform", "paper")),
            ]
        )
    return grid(["mean prediction for", "`uniform`", "the paper's `soft_mixing`"], rows)


if __name__ == "__main__":
    for task in sys.argv[2:] or SITUATIONS:
        measure(Path(sys.argv[1]), *task.split(":"))
