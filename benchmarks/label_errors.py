"""The report's ranking of flipped labels, beside cleanlab with five-fold cross-validation of the same model.

    python benchmarks/label_errors.py DATA_FOLDER SOURCE_MODEL WORK_FOLDER

SOURCE_MODEL is a CNN pre-trained on Amazon reviews: `_stages/source` of the main job. Finished runs are not redone.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from cleanlab.rank import get_label_quality_scores
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedKFold, train_test_split

from iwfit_hf.cli import main as iwfit

from common import save


def flipped(rows: pd.DataFrame, share: float) -> pd.DataFrame:
    """That share of the labels, each moved to another class at random."""
    rng = np.random.default_rng(0)
    ids, names = pd.factorize(rows.label, sort=True)
    wrong = rng.permutation(len(rows)) < share * len(rows)
    return rows.assign(label=names[(ids + wrong * rng.integers(1, len(names), len(rows))) % len(names)], wrong=wrong)


def train(folder: Path, flags: str, rows: pd.DataFrame, validation: pd.DataFrame) -> str:
    if not (folder / "out/all_results.json").exists():
        (folder / "data").mkdir(parents=True, exist_ok=True)
        for name, part in [("train", rows), ("validation", validation), ("test", validation[:10])]:
            part.to_parquet(folder / f"data/{name}.parquet", index=False)
        iwfit(f"train --target {folder}/data --output_dir {folder}/out --disable_tqdm true {flags}".split())
    return str(folder / "out")


def judge(wrong: pd.Series, score: np.ndarray) -> dict:
    return {"auroc": roc_auc_score(wrong, score), "top_100": wrong.to_numpy()[np.argsort(-score)[:100]].mean()}


def compare(folder: Path, flags: str, rows: pd.DataFrame, validation: pd.DataFrame) -> dict:
    iwfit(["report", train(folder / "all", flags, rows, validation), "--format", "parquet"])
    report = pd.read_parquet(folder / "all/out/_iwfit/report.parquet").query("split == 'train'")
    results = {"report": judge(report.wrong, report.error_score.to_numpy())}
    results["mean_loss"] = judge(report.wrong, report.mean_loss.to_numpy())

    ids, names = pd.factorize(rows.label, sort=True)
    probs = np.zeros((len(rows), len(names)))
    for fold, (seen, unseen) in enumerate(StratifiedKFold(5, shuffle=True, random_state=0).split(rows, ids)):
        model = train(folder / f"fold-{fold}", f"{flags} --rule uniform", rows.iloc[seen], validation)
        held_out, answers = folder / f"fold-{fold}/held_out.parquet", folder / f"fold-{fold}/answers.parquet"
        if not answers.exists():
            rows.iloc[unseen].to_parquet(held_out)
            iwfit(["predict", model, str(held_out), "--output", str(answers)])
        probs[unseen] = pd.read_parquet(answers)[[f"probability_{name}" for name in names]]
    return results | {
        f"cleanlab_{method}": judge(rows.wrong, -get_label_quality_scores(ids, probs, method=method))
        for method in ("self_confidence", "normalized_margin")
    }


def main(data: str, source_model: str, work: str) -> None:
    yelp = [pd.read_parquet(f"{data}/reviews/yelp-2017/{name}.parquet") for name in ("train", "validation")]
    questions = pd.read_parquet(f"{data}/ulmfit/trec/train.parquet")
    trec = train_test_split(questions, test_size=0.1, random_state=0, stratify=questions.label)
    from_amazon = f"--model_name_or_path {source_model} --max_seq_length 512 --num_train_epochs 3"
    results = {}
    for name, splits, flags in [("yelp", yelp, from_amazon), ("trec", trec, "--model_name_or_path cnn")]:
        for share in (0.2, 0.1):
            noisy = [flipped(split, share) for split in splits]  # the validation rows are as noisy
            results[f"{name}_{share}"] = compare(Path(work, f"{name}_{share}"), flags, *noisy)
            save("label_errors", results)


if __name__ == "__main__":
    main(*sys.argv[1:])
