"""The saved rows and the report of a job that is scored by folds."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import special

from iwfit_hf import report_table
from iwfit_hf.report.rows import saved_split

from tests.commands import run

FIXTURE = Path(__file__).parents[1] / "fixtures/v4/rows_with_folds"
TRAIN = "train --model_name_or_path cnn --folds 2 --num_train_epochs 4 --learning_rate 0.01 --rule uniform"
WRONG = [4, 31]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("folds")
    rows = pd.DataFrame({"id": [f"t{n}" for n in range(80)], "label": ["bad", "good"] * 40})
    rows["text"] = [f"{label} {label} w{n} v{n} u{n}" for n, label in enumerate(rows.label)]
    rows.loc[WRONG, "label"] = ["good", "bad"]
    rows.to_csv(folder / "rows.csv", index=False)
    return folder, run(f"{TRAIN} --target {folder}/rows.csv", str(folder / "out"))


def test_the_saved_logits_are_those_that_scored_the_job_and_rank_its_rows(job):
    folder, results = job
    scored = saved_split(folder / "out", "test").to_pandas()
    log_probs = special.log_softmax(np.stack(scored["iwfit:logits"]), axis=1)
    assert (log_probs.argmax(1) == scored.label).mean() == results["test_accuracy"] == 78 / 80
    table = report_table(folder / "out")
    assert (set(table.split), list(table.id)) == ({"train"}, list(scored.id))
    np.testing.assert_allclose(table.final_loss, -log_probs[range(80), scored.label], atol=1e-5)
    assert set(table.nsmallest(2, "error_rank").id) == set(table.id[table.likely_wrong]) == {"t4", "t31"}
    assert results["suspect_label_share"] == 2 / 80


def test_corrections_apply_and_the_uncorrected_rows_keep_their_score(job, tmp_path):
    folder, _ = job
    table = report_table(folder / "out").set_index("id")
    table.loc[["t4", "t31"], "correction"] = ["bad", "(drop)"]
    table.to_csv(tmp_path / "c.csv")
    results = run(f"{TRAIN} --target {folder}/rows.csv --corrections {tmp_path}/c.csv", str(tmp_path / "out"))
    assert (results["test_samples"], results["test_accuracy"], results["test_accuracy_as_given"]) == (79, 1, 78 / 80)
    as_given = saved_split(tmp_path / "out", "test", "test_as_given.parquet").to_pandas()
    assert (np.stack(as_given["iwfit:logits"]).argmax(1) == as_given.label).sum() == 78


def test_a_row_that_a_review_has_confirmed_keeps_full_trust(job, tmp_path):
    folder, _ = job
    table = report_table(folder / "out").set_index("id")
    table.loc["t4", "correction"] = "(keep)"
    table.to_csv(tmp_path / "c.csv")
    flags = f"--rule noise_robust --fit_head_first --corrections {tmp_path}/c.csv"
    run(f"{TRAIN} --target {folder}/rows.csv {flags}", str(tmp_path / "out"))
    trust = report_table(tmp_path / "out").set_index("id").trust
    assert trust["t4"] == 1 > trust["t31"]  # Both labels are wrong.


def test_rows_that_a_release_saved_with_folds(tmp_path):
    shutil.copytree(FIXTURE, tmp_path / "_iwfit")
    assert set(report_table(tmp_path).nsmallest(2, "error_rank").id) == {"t4", "t31"}
    scored = saved_split(tmp_path, "test").to_pandas()
    assert (np.stack(scored["iwfit:logits"]).argmax(1) == scored.label).sum() == 78
    assert scored["iwfit:cluster"].nunique() == 80


def test_out_of_fold_scores_are_saved_in_the_datas_units(tmp_path):
    rows = [(f"{word} {word} w{n}", score + n / 100) for n in range(30) for word, score in [("a", 100), ("b", 900)]]
    pd.DataFrame(rows, columns=["text", "label"]).to_csv(tmp_path / "rows.csv", index=False)
    results = run(f"{TRAIN} --target {tmp_path}/rows.csv --problem_type regression", str(tmp_path / "out"))
    scored = saved_split(tmp_path / "out", "test").to_pandas()
    predictions = np.concatenate(scored["iwfit:logits"])
    assert np.sqrt(np.mean((predictions - scored.label) ** 2)) == pytest.approx(results["test_rmse"], rel=1e-4)
    np.testing.assert_allclose(report_table(tmp_path / "out").prediction, predictions, rtol=1e-5)
