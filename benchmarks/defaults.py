"""`iwfit train --target FILE` on 2,000 rows, beside what a user would do instead.

    python benchmarks/defaults.py DATA WORK PART:SET[:SEED] ...

PART is `peers`, `job`, `stock` (after `job` with that seed), `cnn`, or `time`, which is `job` followed by three stock
epochs and needs a quiet machine. Each result is added to results/defaults.json as it comes.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_union
from sklearn.svm import LinearSVC
from transformers import AutoModel, AutoTokenizer, Trainer

from iwfit_hf import TransferJob
from iwfit_hf.cli import main
from iwfit_hf.jobs.default_model import ENGLISH
from iwfit_hf.padding import skipping_padding

from common import RESULTS, record

SETS = {
    "banking77": "intents/banking77",
    "trec": "ulmfit/trec",
    "ag-news": "ulmfit/ag-news",
    "noisy-ag": "noisy/noisy-ag",
    "yelp": "reviews/yelp-2017",
}


def write_files(source: Path, folder: Path) -> None:
    """The user's file, of 2,000 training rows, and up to 1,000 of the data set's test rows."""
    train, test = (pd.read_parquet(source / f"{name}.parquet")[["text", "label"]] for name in ("train", "test"))
    train = train.drop_duplicates("text").sample(2000, random_state=0)
    test = test[~test.text.isin(train.text)].sample(frac=1, random_state=0)[:1000]
    folder.mkdir(parents=True)
    train.to_csv(folder / "rows.csv", index=False)
    test.to_csv(folder / "test.csv", index=False)


def score(model: Path, folder: Path) -> dict:
    main(["evaluate", str(model), str(folder / "test.csv"), "--output", str(model / "scores.json")])
    found = json.loads((model / "scores.json").read_text())
    return {name: found[name] for name in ("accuracy", "calibration_error", "samples")}


def job(folder: Path, seed: str, *flags: str) -> dict:
    out = folder / "-".join(["job", seed, *flags[1::2]])
    began = time.perf_counter()
    main(["train", "--target", str(folder / "rows.csv"), "--seed", seed, "--output_dir", str(out), *flags])
    seconds = time.perf_counter() - began
    found = json.loads((out / "all_results.json").read_text())
    kept = {name: found[name] for name in ("best_epoch", "epochs_trained", "suspect_label_share")}
    return score(out, folder) | kept | {"seconds": round(seconds)}


def cnn(folder: Path, seed: str) -> dict:
    flags = ["--model_name_or_path", "cnn"]
    return {"default": job(folder, seed, *flags), "40 epochs": job(folder, seed, *flags, "--num_train_epochs", "40")}


def stock_trainer(folder: Path, seed: str, epochs: float, rate: float) -> Trainer:
    """With the job's rows, batch size and choice of the best epoch."""
    flags = f"--seed {seed} --num_train_epochs {epochs} --learning_rate {rate} --model_name_or_path {ENGLISH}".split()
    out = folder / f"stock-{seed}-{epochs:g}-{rate:g}"
    started = TransferJob.from_command_line([*flags, "--target", str(folder / "rows.csv"), "--output_dir", str(out)])
    return Trainer(**started.trainer_arguments())


def stock(folder: Path, seed: str) -> dict:
    """Padding is skipped to save machine time, which leaves the model as it is."""
    epochs = json.loads((RESULTS / "defaults.json").read_text())[folder.name][f"job {seed}"]["epochs_trained"]
    trainers = [stock_trainer(folder, seed, epochs, rate) for rate in (5e-5, 3e-4)]
    for trainer in trainers:
        with skipping_padding(trainer.model):
            trainer.train()
    best = max(trainers, key=lambda trainer: trainer.state.best_metric)
    best.save_model()
    return score(Path(best.args.output_dir), folder) | {"learning_rate": best.args.learning_rate}


def stock_seconds(folder: Path, seed: str) -> float:
    began = time.perf_counter()
    stock_trainer(folder, seed, 3, 5e-5).train()
    return round(time.perf_counter() - began)


@torch.no_grad()
def embed(texts: list[str]) -> np.ndarray:
    """As sentence-transformers does for this model: the mean of up to 256 tokens' states, of length 1."""
    tokenizer, model = AutoTokenizer.from_pretrained(ENGLISH), AutoModel.from_pretrained(ENGLISH)
    vectors = torch.empty(len(texts), model.config.hidden_size)
    for rows in torch.tensor([len(text) for text in texts]).argsort().split(16):
        batch = tokenizer([texts[n] for n in rows], padding=True, truncation=True, max_length=256, return_tensors="pt")
        vectors[rows] = (model(**batch).last_hidden_state * batch["attention_mask"][..., None]).sum(1)
    return torch.nn.functional.normalize(vectors).numpy()


def peers(folder: Path) -> dict:
    """Each trains on the job's training rows, with the penalty that is best on its validation rows."""
    with tempfile.TemporaryDirectory() as out:
        flags = ["--model_name_or_path", "cnn", "--target", str(folder / "rows.csv"), "--output_dir", out]
        target = TransferJob.from_command_line(flags)._target
    test = pd.read_csv(folder / "test.csv", dtype=str)
    splits = [target.splits[name] for name in ("train", "validation")]
    texts = [*(split["text"][:] for split in splits), list(test.text)]
    labels = [*([target.labels[label] for label in split["label"]] for split in splits), test.label]

    def tested(models: list, features: list) -> dict:
        fitted = [model.fit(features[0], labels[0]) for model in models]
        best = max(fitted, key=lambda model: model.score(features[1], labels[1]))
        return {"accuracy": best.score(features[2], labels[2]), "C": best.C}

    ngrams = make_union(
        TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True),
        TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True),
    ).fit(texts[0])
    return {
        "tfidf": tested([LinearSVC(C=C) for C in (0.1, 1)], [ngrams.transform(part) for part in texts]),
        "frozen": tested([LogisticRegression(C=C, max_iter=1000) for C in (1, 10, 100)], list(map(embed, texts))),
    }


def measure(data: Path, work: Path, part: str, name: str, seed: str = "") -> None:
    folder = work / name
    if not folder.exists():
        write_files(data / SETS[name], folder)
    if part == "peers":
        record("defaults", name, part, peers(folder))
    elif part == "time":
        ours = job(folder, seed)
        record("defaults", name, f"job {seed}", ours)
        record("defaults", name, part, {"job": ours["seconds"], "stock": stock_seconds(folder, seed)})
    else:
        record("defaults", name, f"{part} {seed}", {"job": job, "stock": stock, "cnn": cnn}[part](folder, seed))


if __name__ == "__main__":
    for task in sys.argv[3:]:
        measure(Path(sys.argv[1]), Path(sys.argv[2]), *task.split(":"))
