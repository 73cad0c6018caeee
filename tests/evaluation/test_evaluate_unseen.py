"""`iwfit evaluate` scores and pairs only predictions that were made without seeing the row."""

import contextlib

import numpy as np
import pandas as pd
import pytest
from transformers import pipeline

from tests.commands import run
from tests.evaluation.test_evaluation import evaluate

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*also appear in the training rows")]
TRAIN = "train --model_name_or_path cnn --rule uniform --num_train_epochs 3 --learning_rate 0.01"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Labels that no text tells, so that only a row that was trained on can be predicted."""
    rng = np.random.default_rng(0)
    words = ["".join(letters) for letters in rng.choice(list("abcdefghijklmnop"), (60, 5))]
    rows = pd.DataFrame({"text": map(" ".join, rng.choice(words, (200, 8))), "label": rng.choice(["no", "yes"], 200)})
    folder = tmp_path_factory.mktemp("jobs")
    with contextlib.chdir(folder):
        rows[:80].to_csv("old.csv", index=False)
        rows[:160].to_csv("grown.csv", index=False)
        run(f"{TRAIN} --target old.csv", "old")
        results = run(f"{TRAIN} --target grown.csv --folds 2", "folds")
    return folder, rows, results


@pytest.fixture
def rows(trained, files, tmp_path):
    for path in trained[0].iterdir():
        (tmp_path / path.name).symlink_to(path)
    return trained[1]


def is_right(model, rows):
    answers = pipeline("text-classification", model)(list(rows.text))
    return rows.label == [answer["label"] for answer in answers]


def stored_rows(model):
    return pd.read_parquet(f"{model}/_iwfit/rows.parquet")


def test_without_a_file_a_job_with_folds_gets_its_own_figures(rows, trained):
    found = evaluate("folds")
    for name in ("samples", "accuracy", "accuracy_interval", "macro_f1", "loss"):
        assert found[name] == pytest.approx(trained[2][f"test_{name}"], abs=1e-5)
    assert np.ptp(found["accuracy_interval"]) > 0.2  # 160 independent rows would give at most 0.16
    on_its_file = evaluate("folds grown.csv")
    assert on_its_file["accuracy"] == is_right("folds", rows[:160]).mean() > found["accuracy"] + 0.1
    assert on_its_file["unseen"]["accuracy"] == found["accuracy"]


@pytest.mark.parametrize("order", [1, -1])
def test_against_pairs_out_of_fold_and_held_out_predictions(rows, order):
    rows.to_csv("all.csv", index=False)
    folds = stored_rows("folds").set_index("text")
    out_of_fold = pd.Series(np.stack(folds["iwfit:logits"]).argmax(1) == folds.label)
    old = stored_rows("old")
    paired = rows[~rows.text.isin(old.text[old["iwfit:split"] == "train"])]
    new_right = paired.text.map(out_of_fold).fillna(is_right("folds", paired)).astype(bool)

    first, second = ["folds", "old"][::order]
    against = evaluate(f"{first} all.csv --against {second}")["against"]
    assert against["unseen_samples"] == len(paired) < 150
    expected = new_right.mean() - is_right("old", paired).mean()
    assert against["accuracy_difference"] == pytest.approx(order * expected)
    # The folds' models share their rows, so the interval is half as wide again as that of independent predictions.
    independent = 1.96 * (new_right.to_numpy(float) - np.asarray(is_right("old", paired))).std() / len(paired) ** 0.5
    assert np.ptp(against["accuracy_difference_interval"]) / 2 == pytest.approx(1.5 * independent, rel=0.1)


def test_near_copies_of_training_rows_are_not_unseen_and_cannot_be_paired(rows):
    old = stored_rows("old")
    copies = rows[rows.text.isin(old.text[old["iwfit:split"] == "train"])]
    copies = copies.assign(text=[f"{text} #{1000 + number}" for number, text in enumerate(copies.text)])
    pd.concat([copies, rows[160:]]).to_csv("mixed.csv", index=False)
    unseen = evaluate("old mixed.csv")["unseen"]
    assert (unseen["samples"], unseen["accuracy"]) == (40, is_right("old", rows[160:]).mean())
    copies.to_csv("copies.csv", index=False)
    assert evaluate("old copies.csv")["unseen"] == {"samples": 0}
    with pytest.raises(SystemExit, match="cannot be compared on them"):
        evaluate("old copies.csv --against folds")


def test_rows_that_are_kept_together_count_as_one(rows):
    new = rows[160:]
    new.assign(ticket=is_right("old", new).rank(method="first") // 4).to_csv("new.csv", index=False)
    together, apart = (evaluate(f"old new.csv --keep_together {column}") for column in ("ticket", "none"))
    assert (together["clusters"], apart["clusters"]) == (11, 40)
    assert np.ptp(together["accuracy_interval"]) > 1.5 * np.ptp(apart["accuracy_interval"])
