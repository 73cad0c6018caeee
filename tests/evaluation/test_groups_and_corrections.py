"""Scores by group, and scores on test rows before their correction, against `pipeline` and pandas."""

import contextlib
import io
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from transformers import pipeline

from tests.commands import run
from tests.evaluation.test_evaluation import evaluate
from tests.jobs.test_corrections import corrections

pytestmark = pytest.mark.slow
TRAIN = "train --model_name_or_path cnn --target target --rule uniform --num_train_epochs 3 --learning_rate 3e-3"
LABELS = {
    "one": {"negative": "negative", "neutral": "neutral", "positive": "positive"},
    "several": {"negative": "bad", "neutral": "bad;good", "positive": "good"},
    "regression": {"negative": 10.0, "neutral": 30.0, "positive": 50.0},
}


@pytest.fixture(scope="module", params=LABELS)
def trained(request, sample, tmp_path_factory):
    """For each kind of label, a job with corrected test rows and a column of groups, and a weaker one with neither."""
    kind = request.param
    folder = tmp_path_factory.mktemp(kind)
    rows = sample[1].assign(label=sample[1].label.map(LABELS[kind]))
    rows["shop"] = np.random.default_rng(0).choice(["north", "south", "web"], len(rows))
    test = rows[240:].reset_index(drop=True)
    line = f"{TRAIN} --problem_type regression" if kind == "regression" else TRAIN
    with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()) as printed:
        Path("target").mkdir()
        for name, split in [("train", rows[:200]), ("validation", rows[200:240]), ("test", test)]:
            split.to_csv(f"target/{name}.csv", index=False)
        changes = {row: LABELS[kind]["positive"] if row % 3 else "(drop)" for row in range(30)}
        corrections(*(["test.csv", row + 2, test.text[row], change] for row, change in changes.items()))
        results = run(f"{line} --corrections c.csv")
        corrections(["train.csv", 2, rows.text[0], "(drop)"], ["test.csv", 2, test.text[0], "(keep)"])
        weak = run(f"{line} --corrections c.csv --max_steps 2", "weak")
    return SimpleNamespace(kind=kind, folder=folder, test=test, results=results, weak=weak, printed=printed.getvalue())


@pytest.fixture
def jobs(trained, files):
    for name in ("out", "weak"):
        Path(name).symlink_to(trained.folder / name)
    trained.test.to_csv("test.csv", index=False)
    return trained


def served(kind, rows, model="out"):
    """Return the rows with `pipeline`'s prediction for each."""
    outputs = pipeline("text-classification", model, top_k=None)(list(rows.text), truncation=True)
    if kind == "several":
        labels = [sorted(output["label"] for output in row if output["score"] > 0.5) for row in outputs]
        return rows.assign(predicted=[";".join(row) for row in labels])
    return rows.assign(predicted=[row[0]["score" if kind == "regression" else "label"] for row in outputs])


def score(rows):
    if rows.label.dtype == float:
        return np.sqrt(((rows.label - rows.predicted) ** 2).mean())
    return (rows.label == rows.predicted).mean()


def test_each_group_scores_as_pandas_says_and_the_worst_comes_first(jobs, capsys):
    kind = jobs.kind
    rows = served(kind, jobs.test)
    metric = "rmse" if kind == "regression" else "accuracy"
    expected = pd.Series({name: score(group) for name, group in rows.groupby("shop")})
    expected = expected.sort_values(ascending=metric == "accuracy", kind="stable")
    assert expected.nunique() > 1

    def worst(rows):
        scores = [score(group) for _, group in rows.groupby(["shop", "label"] if kind == "one" else "shop")]
        return max(scores) if kind == "regression" else min(scores)

    for source in ("", "test.csv"):
        capsys.readouterr()
        metrics = evaluate(f"out {source} --by Shop --against weak")
        metrics = metrics.get("as_given", metrics)
        groups = pd.DataFrame(metrics["groups"]).T
        assert list(groups.index) == list(expected.index)
        assert list(groups[metric]) == pytest.approx(list(expected), abs=1e-3)
        assert groups.samples.to_dict() == rows.shop.value_counts().to_dict()
        assert metrics[f"worst_group_{metric}"] == pytest.approx(worst(rows), abs=1e-3)
        weak = worst(served(kind, rows, "weak"))
        assert metrics["against"][f"worst_group_{metric}"] == pytest.approx(weak, abs=1e-3)
    assert re.search(rf"By Shop, the worst first\n.*\n *{expected.index[0]} ", capsys.readouterr().out)
    if kind == "one":
        table = pd.DataFrame(metrics["groups_by_class"]).set_index(["group", "class"])
        assert table.accuracy.is_monotonic_increasing
        assert table.accuracy.to_dict() == {key: score(group) for key, group in rows.groupby(["shop", "label"])}
        assert table.rows.to_dict() == rows.value_counts(["shop", "label"]).to_dict()
    with pytest.raises(SystemExit, match='--by "shops" is not among the columns.*Did you mean "shop"'):
        evaluate("out --by shops")


def test_corrected_test_rows_are_also_scored_as_they_were_given(jobs, capsys):
    kind, results = jobs.kind, jobs.results
    new_label = LABELS[kind]["positive"]
    as_given = served(kind, jobs.test)
    corrected = as_given.assign(label=as_given.label.mask(as_given.index < 30, new_label)).drop(range(0, 30, 3))
    metric = "rmse" if kind == "regression" else "accuracy"
    expected = pytest.approx([score(corrected), 50, score(as_given), 60], abs=1e-3)
    assert abs(score(corrected) - score(as_given)) > 0.01
    keys = [f"test_{metric}", "test_samples", f"test_{metric}_as_given", "test_samples_as_given"]
    assert [results[key] for key in keys] == expected
    sentence = re.search(r"On the 60 uncorrected test rows, the model has an .*(?=\.\n)", jobs.printed)[0]

    metrics = evaluate("out --by shop --against out/.")
    assert [part[key] for part in (metrics, metrics["as_given"]) for key in (metric, "samples")] == expected
    assert metrics["as_given"]["groups"]["web"]["samples"] == (as_given.shop == "web").sum()
    assert sentence in capsys.readouterr().out
    assert "as_given" not in evaluate("out test.csv")


def test_corrections_that_change_no_test_row_give_one_score(jobs):
    assert "test_samples_as_given" not in jobs.weak
    assert "as_given" not in evaluate("weak")
