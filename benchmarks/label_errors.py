"""The report's ranking of wrong labels, and what correcting its top rows gains.

    python benchmarks/label_errors.py DATA WORK rank|round|default [SETUP ...]

A set-up is a data set and a model, such as `noisy-cnn`. For `default` it is a data set and a number of rows.
Finished runs are not redone.
"""

import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.stats import sem
from sklearn.metrics import roc_auc_score

from iwfit_hf.cli import main as iwfit

from common import RESULTS, grid, save, saved

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MODELS = {
    "cnn": "cnn --max_seq_length 128 --num_train_epochs 5",
    "bert": "google/bert_uncased_L-2_H-128_A-2 --max_seq_length 64 --learning_rate 5e-4 --num_train_epochs 3",
    "minilm": f"{MINILM} --max_seq_length 64 --learning_rate 1e-4 --num_train_epochs 1 --rule uniform",
}
RANKED = ["noisy-cnn", "noisy-bert", "rare-cnn", "rare-bert", "trec-cnn", "yelp-cnn", "rules-cnn", "noisy-minilm"]
BY_DEFAULT_JOB = ["banking-1500", "noisy-1200"]
TITLES = {"noisy": "NoisyAG-News, real wrong labels", "banking": "banking77, 20% flipped"}


def flipped(rows: pd.DataFrame, share: float) -> pd.DataFrame:
    """That share of the labels, each moved to another class at random."""
    rng = np.random.default_rng(0)
    ids, names = pd.factorize(rows.label, sort=True)
    moves = (rng.permutation(len(rows)) < share * len(rows)) * rng.integers(1, len(names), len(rows))
    return rows.assign(true_label=rows.label, label=names[(ids + moves) % len(names)])


def splits(name: str, data: Path) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Training and validation rows. The ranking was tuned on others: the rest of noisy-ag, and Yelp 2016."""
    if name in ("noisy", "rules"):
        folder = data / "noisy" / {"noisy": "noisy-ag", "rules": "trec-rules"}[name]
        return pd.read_parquet(folder / "train.parquet")[:3000], pd.read_parquet(folder / "validation.parquet")[:500]
    folder = {"rare": "ulmfit/ag-news", "trec": "ulmfit/trec", "yelp": "reviews/yelp-2017"}[name]
    rows = pd.read_parquet(data / folder / "train.parquet").sample(frac=1, random_state=0)[:4000]
    if name == "rare":
        rows = rows[(rows.label != rows.label.max()) | (rows.groupby("label").cumcount() % 15 == 0)]
    rows = flipped(rows, {"rare": 0.08, "trec": 0.2, "yelp": 0.2}[name])
    return rows[300:], rows[:300]


def train(folder: Path, flags: str, rows: pd.DataFrame, validation: pd.DataFrame) -> Path:
    if not (folder / "out/all_results.json").exists():
        (folder / "data").mkdir(parents=True, exist_ok=True)
        for name, part in [("train", rows), ("validation", validation), ("test", validation[:10])]:
            part.drop(columns="true_label", errors="ignore").to_parquet(folder / f"data/{name}.parquet", index=False)
        line = f"train --target {folder}/data --label_column label --output_dir {folder}/out --disable_tqdm true"
        line += " --no_fit_head_first --no_calibrate"
        iwfit(f"{line} --model_name_or_path {flags}".split())
    return folder / "out"


def report(model: Path) -> pd.DataFrame:
    iwfit(["report", str(model), "--format", "parquet"])
    return pd.read_parquet(model / "_iwfit/report.parquet")


def ranking_quality(rows: pd.DataFrame, scores: np.ndarray, estimate: int) -> dict:
    is_wrong = (rows.label != rows.true_label).to_numpy()
    is_rare = ~is_wrong & (rows.true_label == rows.true_label.value_counts().idxmin()).to_numpy()
    top = np.argsort(-scores)[:100]
    return {
        "auroc": roc_auc_score(is_wrong, scores),
        "top_100": int(is_wrong[top].sum()),
        "rare_in_top_100": int(is_rare[top].sum()),
        "estimate": int(estimate),
    }


def rank_by_report(name: str, data: Path, work: Path) -> dict:
    task, model = name.split("-")
    rows, validation = splits(task, data)
    table = report(train(work / name / "all", MODELS[model], rows, validation))
    marked_shares = table.groupby("split").likely_wrong.mean()
    table = table.query("split == 'train'")
    rows = rows.iloc[table.source_row - 1]  # A job leaves out the rows that repeat a held-out text.
    return {
        "rows": len(rows),
        "wrong": int((rows.label != rows.true_label).sum()),
        "report": ranking_quality(rows, table.error_score.to_numpy(), table.likely_wrong.sum()),
        "losses_alone": ranking_quality(rows, (table.early_loss + table.final_loss).to_numpy(), 0),
        "marked_share": {split: marked_shares[split] for split in ("train", "validation")},
    }


def rank_by_default_job(name: str, data: Path, work: Path) -> dict:
    """The ranking of the default job, which weights rows by their trust, and of the same job without weights."""
    task, count = name.split("-")
    if task == "banking":
        rows = pd.read_parquet(data / "intents/banking77/train.parquet")
        rows = rows[rows.label.isin(rows.label.unique()[: int(count) // 20])]
        rows = flipped(rows[: int(count)], 0.2)
    else:
        rows = splits(task, data)[0][: int(count)]
    folder = work / f"default-{name}"
    folder.mkdir(parents=True, exist_ok=True)
    rows[["text", "label"]].to_parquet(folder / "rows.parquet", index=False)
    found = {}
    for key, flags in [("out", ""), ("uniform", "--rule uniform")]:
        if not (folder / key / "all_results.json").exists():
            line = f"train --target {folder}/rows.parquet --output_dir {folder / key} --max_seq_length 48 {flags}"
            iwfit(line.split())
        table = report(folder / key).query("split == 'train'")
        trained = rows.iloc[table.source_row - 1]
        found[key] = ranking_quality(trained, table.error_score.to_numpy(), table.likely_wrong.sum())
    wrong = int((trained.label != trained.true_label).sum())
    return {"rows": len(trained), "wrong": wrong, "trust": found["out"], "uniform": found["uniform"]}


def default_job_table() -> str:
    lines = []
    for name, result in saved("label_errors_default").items():
        line = [TITLES[name.split("-")[0]], f"{result['wrong']:,} of {result['rows']:,}"]
        for figure, number_format in [("auroc", ".3f"), ("top_100", ","), ("estimate", ",")]:
            line += [format(result[key][figure], number_format) for key in ("trust", "uniform")]
        lines.append(line)
    return grid(
        ["labels", "wrong", "AUROC", "uniform", "wrong in the top 100", "uniform", "estimate", "uniform"], lines
    )


def correction_round(name: str, data: Path, work: Path) -> dict:
    """Each seed's accuracy on the reference labels of the test rows, after a share of the rows is given its own."""
    rows, validation = splits("noisy", data)
    found: dict[str, list] = {}
    for seed in range(3):
        flags = f"{MODELS[name.split('-')[1]]} --seed {seed}"
        models = {"none": train(work / name / f"seed-{seed}", flags, rows, validation)}
        table = report(models["none"]).query("split == 'train'")
        for share in (5, 10):
            count = len(table) * share // 100
            for how, chosen in [
                ("top", table.nsmallest(count, "error_rank")),
                ("random", table.sample(count, random_state=seed)),
            ]:
                (folder := work / name / f"seed-{seed}-{how}-{share}").mkdir(exist_ok=True)
                chosen.assign(correction=rows.true_label.to_numpy()[chosen.source_row - 1]).to_csv(
                    folder / "corrections.csv", index=False
                )
                models[f"{how} {share}%"] = train(
                    folder, f"{flags} --corrections {folder}/corrections.csv", rows, validation
                )
        for how, model in models.items():
            if not (scores := model.with_name("scores.json")).exists():
                iwfit(["evaluate", str(model), str(data / "noisy/noisy-ag/test.parquet"), "--output", str(scores)])
            found.setdefault(how, []).append(json.loads(scores.read_text())["accuracy"])
    return found


def corrections_table() -> str:
    results = saved("label_errors_round")["noisy-cnn"]
    accuracies = [f"{100 * np.mean(seeds):.1f} ± {100 * sem(seeds):.1f}" for seeds in results.values()]
    return grid(["rows corrected", *results], [["accuracy", *accuracies]])


if __name__ == "__main__":
    data, work, action, *names = sys.argv[1:]
    measure, file_name, all_names = {
        "rank": (rank_by_report, "label_errors_rank.json", RANKED),
        "round": (correction_round, "label_errors_round.json", ["noisy-cnn"]),
        "default": (rank_by_default_job, "label_errors_default.json", BY_DEFAULT_JOB),
    }[action]
    stored = RESULTS / file_name
    for name in names or all_names:
        result = measure(name, Path(data), Path(work))
        results = json.loads(stored.read_text()) if stored.exists() else {}
        save(stored.stem, results | {name: result})
