import json
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats
from sklearn import metrics
from sklearn.calibration import calibration_curve

from iwfit_hf.cli import main
from iwfit_hf.evaluation.problems import MultiLabelProblem, RegressionProblem, SingleLabelProblem
from iwfit_hf.evaluation.scores import Predictions, score

from tests.commands import run, served_accuracy

SEEDS, NAMES = st.integers(0, 2**32 - 1), list("abcd")
TRAIN = "train --model_name_or_path cnn --target target --rule uniform"


def evaluate(line):
    Path("e.json").unlink(missing_ok=True)
    main(["evaluate", *shlex.split(line), "--output", "e.json"])
    return json.loads(Path("e.json").read_text())


def model_metrics(problem, true, logits):
    return score(problem, Predictions(true, logits)) | problem.detailed_metrics(true, logits)


@given(SEEDS)
def test_the_figures_for_classes_are_scikit_learns(seed):
    rng = np.random.default_rng(seed)
    true = rng.permutation(np.r_[0:4, rng.integers(4, size=96)])
    logits = 2 * rng.normal(size=(100, 4)) + 2 * np.eye(4)[true]
    found, probs, given = (
        model_metrics(SingleLabelProblem(NAMES), true, logits),
        special.softmax(logits, 1),
        logits.argmax(1),
    )
    assert found["macro_f1"] == pytest.approx(metrics.f1_score(true, given, average="macro"))
    assert found["loss"] == pytest.approx(metrics.log_loss(true, probs))
    assert found["majority_baseline"] == max(np.mean(true == one) for one in range(4))
    by_class = pd.DataFrame(found["classes"]).loc[["precision", "recall", "f1", "rows"]].to_numpy()
    assert by_class == pytest.approx(np.array(metrics.precision_recall_fscore_support(true, given)))
    matrix = np.diag(np.bincount(true[true == given], minlength=4))
    for one in found["confusions"]:
        matrix[NAMES.index(one["label"]), NAMES.index(one["predicted"])] = one["rows"]
    assert matrix.tolist() == metrics.confusion_matrix(true, given).tolist()
    right, sure = calibration_curve(given == true, probs.max(1), n_bins=10)
    sizes = [one["rows"] for one in found["calibration"]]
    assert found["calibration_error"] == pytest.approx(abs(right - sure) @ sizes / 100)
    in_order = (given == true)[probs.max(1).argsort()[::-1]]
    expected = [(n / 100, in_order[:n].mean()) for n in range(10, 101, 10)]
    assert np.array([(one["share"], one["accuracy"]) for one in found["coverage"]]) == pytest.approx(
        np.array(expected)
    )


@given(SEEDS)
def test_the_figures_for_several_labels_and_for_scores_are_scikit_learns(seed):
    rng = np.random.default_rng(seed)
    true, logits = rng.random((60, 4)) < 0.4, rng.normal(size=(60, 4))
    found = model_metrics(MultiLabelProblem(NAMES), true, logits)
    expected = [metrics.f1_score(true, logits > 0, average=one) for one in ("macro", "micro")]
    expected += [
        metrics.accuracy_score(true, logits > 0),
        metrics.log_loss(true.ravel(), special.expit(logits).ravel()),
    ]
    assert [found[name] for name in ("macro_f1", "micro_f1", "accuracy", "loss")] == pytest.approx(expected)
    pair = (5 * logits[:, 0]).round(), logits[:, 0] + logits[:, 1]
    found = model_metrics(RegressionProblem(["score"]), pair[0], pair[1][:, None])
    expected = [one(*pair) for one in (metrics.root_mean_squared_error, metrics.mean_absolute_error, metrics.r2_score)]
    expected += [stats.pearsonr(*pair)[0], stats.spearmanr(*pair)[0]]
    assert [found[name] for name in ("rmse", "mae", "r2", "pearson", "spearman")] == pytest.approx(expected)


@pytest.mark.slow
def test_a_model_scores_as_its_job_and_the_pipeline_say(capsys):
    results = run(f"{TRAIN} --num_train_epochs 3 --learning_rate 3e-3")
    with pytest.warns(UserWarning) as caught:
        run(f"{TRAIN} --max_steps 9 --learning_rate 0.01 --class_weights 0 1 0", "weak")
    assert [str(one.message)[:41] for one in caught if "The model" in str(one.message)] == [
        "The model is no better than always answer",
        "The model never predicts 'negative' (" + f"{(pd.read_csv('target/test.csv').label == 'negative').sum()} r",
    ]
    for source in ("", "target", "target/test.csv"):
        found = evaluate(f"out {source} --against weak")
        for name in ("accuracy", "accuracy_interval", "macro_f1", "loss", "samples", "majority_baseline"):
            assert found[name] == pytest.approx(results[f"test_{name}"], abs=1e-5)
        assert found["against"]["accuracy_difference"] == pytest.approx(served_accuracy() - served_accuracy("weak"))
    assert "), better" in capsys.readouterr().out

    rows = pd.read_csv("target/test.csv")
    rows[rows.label == "positive"].assign(label="POSITIVE").to_excel("one.xlsx", index=False)
    assert evaluate("out one.xlsx")["accuracy"] == found["classes"]["positive"]["recall"]
    rows.replace("neutral", "new").to_csv("new.csv", index=False)
    with pytest.warns(UserWarning, match="out does not know the label 'new'"):
        assert evaluate("out new.csv")["classes"]["new"]["recall"] == 0
    rows.assign(label=rows.index % 3).to_csv("ids.csv", index=False)
    with pytest.raises(SystemExit, match="labels 0, 1, 2, and out has negative, neutral, positive"):
        evaluate("out ids.csv")
    with pytest.warns(UserWarning, match="200 scored texts also appear in the training rows of out"):
        evaluate("out target/train.csv")
    with pytest.raises(SystemExit, match="must be a new .json file"):
        main(["evaluate", "out", "--output", "e.json"])
