"""Checks the score that a default job prints against the truth, which is its accuracy on the data set's own test rows.

    python benchmarks/scores.py DATA [files] [oos] [time]

DATA holds the folders of `SETS`. Each result is saved as it comes, and a saved file is not measured again.
"""

import argparse
import contextlib
import io
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.linear_model import LogisticRegression
from transformers import AutoModel, AutoTokenizer

from iwfit_hf.cli import main as iwfit

from common import RESULTS, grid, record, saved

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
SETS = ["ulmfit/trec", "intents/banking77", "intents/clinc150", "tweets/emotion", "ulmfit/ag-news"]
SIZES = [150, 150, 150, 200, 300, 600]  # of the files that are drawn from each set
FIRST_SEED = 10  # Files of lower seeds were seen when the intervals for folds were chosen.
INTENTS = 20  # are drawn from a set of intents
TEST_ROWS = 500
MAX_CHARACTERS = 100  # of a text, to save time
TARGET_ACCURACY = 0.95


def read(data: Path, name: str) -> list[pd.DataFrame]:
    splits = [pd.read_parquet(data / name / f"{split}.parquet") for split in ("train", "test")]
    return [pd.DataFrame({"text": split.text.str[:MAX_CHARACTERS], "label": split.label}) for split in splits]


def draw(data: Path, name: str, rows: int, seed: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Draw a file of training rows, and the test rows."""
    train, test = read(data, name)
    if name.startswith("intents"):
        intents = np.random.default_rng(seed).choice(sorted(set(train.label) - {"oos"}), INTENTS, replace=False)
        train, test = (split[split.label.isin(intents)] for split in (train, test))
    return train.sample(rows, random_state=seed), test.sample(min(TEST_ROWS, len(test)), random_state=seed)


def run_job(train: pd.DataFrame, test: pd.DataFrame) -> tuple[dict[str, Any], pd.DataFrame]:
    """Train with no flag, and return the results and the labelled test rows."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()):
        train.to_csv("train.csv", index=False)
        test.to_csv("test.csv", index=False)
        start = time.process_time()
        iwfit(["train", "--target", "train.csv", "--output_dir", "out"])
        results = json.loads(Path("out/all_results.json").read_bytes()) | {"seconds": time.process_time() - start}
        iwfit(["predict", "out", "test.csv", "--target_accuracy", str(TARGET_ACCURACY)])
        return results, pd.read_csv("test.predictions.csv", dtype={"label": str, "predicted_label": str})


def score_file(train: pd.DataFrame, test: pd.DataFrame) -> dict[str, Any]:
    results, rows = run_job(train, test)
    correct = rows.label == rows.predicted_label
    return {
        "printed": results["test_accuracy"],
        "interval": results["test_accuracy_interval"],
        "true": correct.mean(),
        "suspect_label_share": results["suspect_label_share"],
        "best_epoch": results["best_epoch"],
        "seconds": results["seconds"],
        "unmarked_share": (~rows.needs_review).mean(),
        "unmarked_accuracy": None if rows.needs_review.all() else correct[~rows.needs_review].mean(),
    }


@torch.no_grad()
def frozen_accuracy(train: pd.DataFrame, test: pd.DataFrame) -> float:
    """Score logistic regression on the encoder's normalized mean, trained on every row."""
    tokenizer, model = AutoTokenizer.from_pretrained(ENCODER), AutoModel.from_pretrained(ENCODER)

    def embed(texts: list[str]) -> np.ndarray:
        sums = []
        for start in range(0, len(texts), 16):
            batch = tokenizer(texts[start : start + 16], padding=True, truncation=True, return_tensors="pt")
            sums.append((model(**batch).last_hidden_state * batch.attention_mask[..., None]).sum(1))
        return torch.nn.functional.normalize(torch.cat(sums)).numpy()

    head = LogisticRegression(C=100, max_iter=1000).fit(embed(list(train.text)), train.label)
    return head.score(embed(list(test.text)), test.label)


def is_saved(part: str, key: str) -> bool:
    return (RESULTS / "scores.json").exists() and key in saved("scores").get(part, {})


def measure_files(data: Path) -> None:
    for seed, rows in enumerate(SIZES, FIRST_SEED):
        for name in SETS:
            key = f"{name}, {rows} rows, seed {seed}"
            if not is_saved("files", key):
                train, test = draw(data, name, rows, seed)
                result = score_file(train, test)
                if name.startswith("intents") and rows == 150:
                    result["frozen"] = frozen_accuracy(train, test)
                record("scores", "files", key, result)


def measure_out_of_scope(data: Path) -> None:
    train, test = read(data, "intents/clinc150")
    train = train[train.label != "oos"].groupby("label").sample(15, random_state=0)
    test = pd.concat([test[test.label == "oos"], test[test.label != "oos"].sample(1000, random_state=0)])
    _, rows = run_job(train, test)
    known = rows[rows.label != "oos"]
    result = {
        "oos_marked": rows.needs_review[rows.label == "oos"].mean(),
        "others_marked": known.needs_review.mean(),
        "unmarked_accuracy": (known.label == known.predicted_label)[~known.needs_review].mean(),
    }
    record("scores", "oos", "clinc150", result)


def measure_time(data: Path) -> None:
    train, test = read(data, "intents/banking77")
    seconds = {str(rows): run_job(train[:rows], test[:10])[0]["seconds"] for rows in (500, 2000)}
    record("scores", "time", "banking77", seconds)


def scores_table() -> str:
    results = saved("scores")
    files = pd.DataFrame(results["files"].values())
    below = (files.true < files.interval.str[0]).sum()
    above = (files.true > files.interval.str[1]).sum()
    intents = files.dropna(subset="frozen")
    oos, seconds = results["oos"]["clinc150"], results["time"]["banking77"]
    rows = [
        ["the truth is below the printed interval", f"in {below} of {len(files)} files"],
        ["the truth is above it", f"in {above}"],
        ["printed minus true accuracy, on average", f"{100 * (files.printed - files.true).mean():+z.1f} points"],
        [
            f"at `--target_accuracy {TARGET_ACCURACY}`, the unmarked new rows",
            f"{files.unmarked_accuracy.mean():.1%} right, and {files.unmarked_share.mean():.0%} of all rows",
        ],
        [
            f"150 labels of {INTENTS} intents, in {len(intents)} files",
            f"{intents.true.mean():.1%}, against {intents.frozen.mean():.1%} for the frozen encoder",
        ],
        [
            "clinc150 trained without `oos`: the rows that are marked",
            f"{oos['oos_marked']:.0%} of the `oos` rows, and {oos['others_marked']:.0%} of the others",
        ],
        ["500 rows with folds, against 2,000 without", f"{seconds['500'] / seconds['2000']:.2f} times the CPU time"],
    ]
    return grid(["", "measured"], rows)


def main() -> None:
    parts = {"files": measure_files, "oos": measure_out_of_scope, "time": measure_time}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=lambda name: Path(name).resolve())
    parser.add_argument("parts", nargs="*", default=list(parts))
    args = parser.parse_args()
    for part in args.parts:
        parts[part](args.data)


if __name__ == "__main__":
    main()
