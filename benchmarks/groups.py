"""What `--group_column` and `--weights_from` gain on the worst group, where the source gives the label away.

    python benchmarks/groups.py DATA WORK SET:MODEL:SEED[:ARM] ...

SET is `merged`, `second` or `noisy`, and MODEL is `cnn` or `bert`. `second` is cut here from other reviews. `noisy`
has wrong labels and no groups, so `--weights_from` is refused there. ARM is `uniform`, `group_column` or
`weights_from`, which needs `uniform` first. Without one, all run. Results go to results/groups.json.
"""

import json
import sys
from pathlib import Path

import pandas as pd

from iwfit_hf.cli import main as iwfit

from common import grid, record, saved

MODELS = {
    "cnn": "cnn",
    "bert": "google/bert_uncased_L-2_H-128_A-2 --learning_rate 2e-4 --num_train_epochs 4 --rule uniform",
}
FLAGS = "--max_seq_length 128 --disable_tqdm true"
RARE_SHARE = 0.05
# The rows of each source with its usual label, and with the other.
SECOND_SIZES = {"train": (1900, 100), "validation": (475, 25), "test": (500, 500)}


def cut_second_set(data: Path, folder: Path) -> None:
    """No row is in `merged`, and the shortcut runs the other way."""
    merged = pd.concat(pd.read_parquet(path) for path in sorted((data / "reviews/merged").glob("*.parquet")))
    amazon_label = merged[merged.source.str.contains("amazon")].label.mode()[0]
    parts: dict[str, list] = {split: [] for split in SECOND_SIZES}
    for source in ("amazon", "yelp-2017"):
        rows = pd.read_parquet(data / "reviews" / source / "train.parquet").sample(frac=1, random_state=0)
        rows = rows[(rows.label != 3) & ~rows.text.isin(merged.text)]
        rows = rows.assign(label=(rows.label > 3).map({True: "positive", False: "negative"}), source=source)
        for label, left in rows.groupby("label"):
            is_rare = (source == "amazon") == (label == amazon_label)
            for split, (usual, rare) in SECOND_SIZES.items():
                count = rare if is_rare else usual
                parts[split].append(left[:count])
                left = left[count:]
    folder.mkdir(parents=True, exist_ok=True)
    for split, rows in parts.items():
        pd.concat(rows).sample(frac=1, random_state=0).to_parquet(folder / f"{split}.parquet", index=False)


def cut_noisy_set(data: Path, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for split, count in [("train", 4000), ("validation", 1000), ("test", 2000)]:
        rows = pd.read_parquet(data / f"noisy/noisy-ag/{split}.parquet")[:count]
        rows[["text", "label"]].to_parquet(folder / f"{split}.parquet", index=False)


def group_scores(job: Path, target: Path) -> dict:
    """The test rows have as many of each subgroup. `mixed` weights them as the training rows do."""
    iwfit(["predict", str(job), str(target / "test.parquet"), "--output", str(job / "predicted.parquet")])
    rows = pd.read_parquet(job / "predicted.parquet")
    correct = rows.predicted_label == rows.label.astype(str)
    if "source" not in rows:
        return {"accuracy": correct.mean()}
    accuracies = correct.groupby([rows.source, rows.label]).mean()
    shares = pd.read_parquet(target / "train.parquet").value_counts(["source", "label"], normalize=True)
    return {"worst": accuracies.min(), "mixed": (accuracies * shares).sum()}


def rare_rows_marked(job: Path) -> dict:
    """How the report treats the training rows that contradict the shortcut."""
    iwfit(["report", str(job), "--format", "parquet"])
    rows = pd.read_parquet(job / "_iwfit/report.parquet").query("split == 'train'")
    is_rare = rows.groupby(["source", "label"]).label.transform("size") < RARE_SHARE * len(rows)
    return {"rare_rows": int(is_rare.sum()), "rare_marked": int(rows.likely_wrong[is_rare].sum())}


def measure(data: Path, work: Path, name: str, model: str, seed: str, *arms: str) -> None:
    target = data / "reviews/merged" if name == "merged" else work / name
    if not target.exists():
        {"second": cut_second_set, "noisy": cut_noisy_set}[name](data, target)
    folder = work / f"{name}-{model}-{seed}"
    flags = {"uniform": "--rule uniform", "weights_from": f"--weights_from {folder}/uniform"}
    if name != "noisy":
        flags["group_column"] = "--group_column source"
    for arm in arms or flags:
        job = folder / arm
        line = f"train --target {target} --model_name_or_path {MODELS[model]} {FLAGS} {flags[arm]} --seed {seed}"
        iwfit([*line.split(), "--output_dir", str(job)])
        result = group_scores(job, target)
        result["best_epoch"] = json.loads((job / "all_results.json").read_text())["best_epoch"]
        if arm == "uniform" and name != "noisy":
            result |= rare_rows_marked(job)
        record("groups", f"{name} {model} {arm}", seed, result)


def groups_table() -> str:
    rows = []
    for model, title in [("cnn", "CNN"), ("bert", "BERT")]:
        row = [title]
        for arm in ("uniform", "group_column", "weights_from"):
            runs = pd.DataFrame(saved("groups")[f"merged {model} {arm}"].values())
            row.append(f"{100 * runs.worst.mean():.1f} ({100 * runs.mixed.mean():.1f})")
        rows.append(row)
    return grid(["model", "no weights", "`--group_column`", "`--weights_from`"], rows)


if __name__ == "__main__":
    for task in sys.argv[3:]:
        measure(Path(sys.argv[1]), Path(sys.argv[2]), *task.split(":"))
