"""`iwfit train --target FILE` on a few hundred or thousand rows, beside what a user would do instead.

    python benchmarks/defaults.py DATA WORK PART:SET:ROWS[:SEED] ...

PART is `peers` or a key of `JOBS`. Each result is added to results/defaults.json as it comes. With the part `time`,
the job runs in new processes, in float32, in bfloat16 and from the checkout of an earlier release that $EARLIER names.
"""

import json
import os
import resource
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import fmean

import numpy as np
import pandas as pd
import torch
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import recall_score
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_union
from sklearn.svm import LinearSVC
from transformers import AutoModel, AutoTokenizer

from iwfit_hf.cli import main
from iwfit_hf.jobs.defaults import ENGLISH

from common import grid, record, saved

SETS = {
    "banking77": "intents/banking77",
    "clinc150": "intents/clinc150",
    "trec": "ulmfit/trec",
    "ag-news": "ulmfit/ag-news",
    "emotion": "tweets/emotion",
    "yelp": "reviews/yelp-2017",
    "noisy-ag": "noisy/noisy-ag",
}
MAX_WORDS = 50  # Yelp's reviews are cut to this, for every method, to save machine time
JOBS = {  # each part's file and flags
    "job": ("rows.csv", "--folds 0"),
    "uniform": ("rows.csv", "--folds 0 --rule uniform"),
    "flipped": ("flipped.csv", "--folds 0"),
    "flipped-uniform": ("flipped.csv", "--folds 0 --rule uniform"),
    "full": ("rows.csv", "--folds 0 --freeze 0 --learning_rate 1e-4"),
    "few": ("rows.csv", "--max_seq_length 32"),  # as SetFit in few_labels.py
}


def write_files(source: Path, folder: Path, rows: int) -> None:
    """Write the user's file, the same with a fifth of its labels flipped, and up to 1,000 of the set's test rows."""
    train, test = (pd.read_parquet(source / f"{name}.parquet")[["text", "label"]] for name in ("train", "test"))
    train = train.drop_duplicates("text").sample(frac=1, random_state=0)
    test = test[~test.text.isin(train.text)].sample(frac=1, random_state=0)
    train, test = train[train.label != "oos"][:rows], test[test.label != "oos"][:1000]
    if source.name.startswith("yelp"):
        train, test = (part.assign(text=part.text.str.split().str[:MAX_WORDS].str.join(" ")) for part in (train, test))
    rng, classes = np.random.default_rng(0), train.label.unique()
    flipped = [rng.choice(classes[classes != label]) if rng.random() < 0.2 else label for label in train.label]
    folder.mkdir(parents=True)
    train.to_csv(folder / "rows.csv", index=False)
    train.assign(label=flipped).to_csv(folder / "flipped.csv", index=False)
    test.to_csv(folder / "test.csv", index=False)


def job(folder: Path, part: str, seed: str) -> dict:
    file, flags = JOBS[part]
    out = folder / f"{part}-{seed}"
    began = time.process_time()
    main(["train", "--target", str(folder / file), "--seed", seed, "--output_dir", str(out), *flags.split()])
    seconds = time.process_time() - began
    main(["predict", str(out), str(folder / "test.csv"), "--output", str(out / "predictions.csv")])
    rows = pd.read_csv(out / "predictions.csv", dtype=str)
    results = json.loads((out / "all_results.json").read_text())
    shutil.rmtree(out)
    recalls = recall_score(rows.label, rows.predicted_label, labels=rows.label.unique(), average=None)
    return {
        "accuracy": round((rows.label == rows.predicted_label).mean(), 4),
        "lowest_recall": round(recalls.min(), 3),
        "classes_never_found": int((recalls == 0).sum()),
        "cpu_seconds": round(seconds, 1),
        "trainings": results.get("folds", 0) + 1,
        "peak_megabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
    }


def wall_times(folder: Path) -> dict:
    """Time whole commands, imports included."""
    today = Path(__file__).parents[1]
    runs = {"bf16": (today, ["--bf16_steps"]), "fp32": (today, ["--bf16", "false"])}
    if "EARLIER" in os.environ:
        runs["earlier"] = Path(os.environ["EARLIER"]), []
    seconds = {}
    for name, (checkout, flags) in runs.items():
        command = [sys.executable, "-m", "iwfit_hf", "train", "--target", "rows.csv", "--output_dir", name, *flags]
        began = time.perf_counter()
        subprocess.run(command, cwd=folder, env=os.environ | {"PYTHONPATH": str(checkout.resolve())}, check=True)
        seconds[name] = round(time.perf_counter() - began, 1)
        shutil.rmtree(folder / name)
    return seconds


@torch.no_grad()
def embed(texts: pd.Series) -> np.ndarray:
    """As sentence-transformers does for this model: the mean of up to 256 tokens' states, of length 1."""
    tokenizer, model = AutoTokenizer.from_pretrained(ENGLISH), AutoModel.from_pretrained(ENGLISH)
    vectors = np.empty((len(texts), model.config.hidden_size))
    for rows in np.array_split(texts.str.len().to_numpy().argsort(), len(texts) // 16):
        batch = tokenizer(list(texts.iloc[rows]), padding=True, truncation=True, max_length=256, return_tensors="pt")
        vectors[rows] = (model(**batch).last_hidden_state * batch["attention_mask"][..., None]).sum(1).numpy()
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def peers(folder: Path) -> dict:
    """Each trains on as many of the file's rows as the job does, with the penalty that is best on the others."""
    rows, test = (pd.read_csv(folder / name, dtype=str) for name in ("rows.csv", "test.csv"))
    may_hold_out = rows[rows.label.duplicated()]  # as in the job, each class keeps a training row
    held_out = train_test_split(may_hold_out, test_size=len(rows) // 5, random_state=0)[1]
    parts = [rows.drop(held_out.index), held_out, test]

    def accuracy(models: list, featurize: Callable) -> float:
        train, validation, new = ((featurize(part.text), part.label) for part in parts)
        return round(max((model.fit(*train) for model in models), key=lambda m: m.score(*validation)).score(*new), 4)

    ngrams = make_union(
        TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True),
        TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True),
    ).fit(parts[0].text)
    return {
        "tfidf": accuracy([LinearSVC(C=C) for C in (0.1, 1)], ngrams.transform),
        "frozen": accuracy([LogisticRegression(C=C, max_iter=1000) for C in (1, 10, 100)], embed),
    }


def measure(data: Path, work: Path, part: str, name: str, rows: str, seed: str = "1") -> None:
    folder = work / f"{name}-{rows}"
    if not folder.exists():
        write_files(data / SETS[name], folder, int(rows))
    if part in JOBS:
        record("defaults", folder.name, f"{part} {seed}", job(folder, part, seed))
    else:
        record("defaults", folder.name, part, {"peers": peers, "time": wall_times}[part](folder))


def mean_accuracy(results: dict, part: str) -> float | None:
    """The part's mean over its seeds, in percent."""
    accuracies = [run["accuracy"] for key, run in results.items() if key.split()[0] == part]
    return 100 * fmean(accuracies) if accuracies else None


def peers_table() -> str:
    rows, gains = [], []
    for name, results in saved("defaults").items():
        ours = mean_accuracy(results, "job")
        if ours and "peers" in results:
            tfidf, frozen = (100 * results["peers"][peer] for peer in ("tfidf", "frozen"))
            gains.append(ours - max(tfidf, frozen))
            seeds = str(sum(key.startswith("job ") for key in results))
            rows.append(
                [*name.rsplit("-", 1), f"{tfidf:.1f}", f"{frozen:.1f}", f"{ours:.1f}", seeds, f"{gains[-1]:+.1f}"]
            )
    rows.append(["mean", *[""] * 5, f"**{fmean(gains):+.1f}**"])
    return grid(["data", "rows", "TF-IDF", "frozen encoder", "`iwfit train`", "its seeds", "over the better"], rows)


def weights_table() -> str:
    rows = []
    for name, results in saved("defaults").items():
        row = name.rsplit("-", 1)
        for parts in (("uniform", "job"), ("flipped-uniform", "flipped")):
            runs = [results.get(f"{part} 1") for part in parts]
            row.append(" → ".join(f"{100 * run['accuracy']:.1f}" for run in runs) if all(runs) else "")
        if any(row[2:]):
            rows.append(row)
    return grid(["data", "rows", "labels as given: uniform → default", "a fifth flipped: uniform → default"], rows)


def few_labels_table() -> str:
    rows = []
    for name, results in saved("few_labels").items():
        setfit, ours = results["setfit"], saved("defaults")[name]
        accuracies = [f"{100 * setfit['accuracy']:.1f}", f"{mean_accuracy(ours, 'few'):.1f}"]
        seconds = [f"{run['cpu_seconds']:.0f} s" for run in (setfit, ours["few 1"])]
        rows.append([name.removesuffix("-150"), *accuracies, *seconds])
    return grid(["data", "SetFit", "`iwfit train`", "SetFit's one training", "our whole job, of six trainings"], rows)


if __name__ == "__main__":
    for task in sys.argv[3:]:
        measure(Path(sys.argv[1]), Path(sys.argv[2]), *task.split(":"))
