"""`TextClassifier`: the command's model, behind scikit-learn's conventions."""

import os
import pickle
import random
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.utils import estimator_checks
from transformers import logging, pipeline

from iwfit_hf import InputError, TextClassifier

from tests.commands import run
from tests.jobs.conftest import files, sample  # noqa: F401

QUICK = {"num_train_epochs": 3, "max_seq_length": 12, "flags": {"use_cpu": True}, "verbose": False}
NUMBERS = {"negative": 10, "neutral": 2, "positive": -1}  # whose order as numbers is not that as text
FIXTURE = Path(__file__).parent / "fixtures/v4/classifier.json"


def classifier(**changes):
    return TextClassifier("cnn", **QUICK | changes)


@pytest.fixture(scope="module")
def frame(sample):  # noqa: F811
    rows = sample[1][:150].assign(label=lambda rows: rows.label.map(NUMBERS))
    return rows.set_axis([f"row{number // 2}" for number in range(150, 0, -1)])  # not even unique


@pytest.fixture(scope="module")
def fitted(frame):
    return classifier().fit(frame.text, frame.label)


def test_it_gives_the_commands_model(fitted, frame):
    frame.to_csv("rows.csv", index=False)
    results = run("train --model_name_or_path cnn --target rows.csv --num_train_epochs 3 --max_seq_length 12")
    fitted.save_pretrained("saved")
    torch.testing.assert_close(*(load_file(f"{one}/model.safetensors") for one in ("saved", "out")), atol=0, rtol=0)
    assert fitted.results_["test_accuracy"] == results["test_accuracy"]
    assert list(TextClassifier.from_pretrained("out").predict(frame.text)) == list(
        map(str, fitted.predict(frame.text))
    )


def test_probabilities_are_pipelines_in_the_order_of_the_classes(fitted, frame):
    fitted.save_pretrained("saved")
    served = pipeline("text-classification", "saved", top_k=None)(list(frame.text[:5]), truncation=True)
    expected = [[{int(one["label"]): one["score"] for one in row}[label] for label in (-1, 2, 10)] for row in served]
    assert fitted.classes_.tolist() == [-1, 2, 10]
    for texts in (frame.text[:5], list(frame.text[:5]), frame.text[:5].to_numpy(), frame[["text"]][:5]):
        np.testing.assert_allclose(fitted.predict_proba(texts), expected, atol=1e-5)
    assert fitted.predict(frame.text).dtype == frame.label.dtype
    assert fitted.score(frame.text, frame.label) == (fitted.predict(frame.text) == frame.label).mean()
    assert fitted.predict([]).shape == (0,)


def test_the_report_is_aligned_with_the_frame(fitted, frame):
    table = fitted.report_table()
    assert table.index.equals(frame.index)
    assert list(table.text) == list(frame.text) and list(table.label) == list(frame.label)


def test_a_pickle_and_a_saved_folder_predict_and_report_alike(fitted, frame):
    fitted.save_pretrained("saved")
    fitted.save_pretrained("saved")  # as when a notebook's cell is run again
    for copy in (pickle.loads(pickle.dumps(fitted)), TextClassifier.from_pretrained("saved")):
        np.testing.assert_array_equal(copy.predict_proba(frame.text), fitted.predict_proba(frame.text))
        assert copy.classes_.dtype == fitted.classes_.dtype and len(copy.report_table()) == 150
    Path("saved/_iwfit/classifier.json").write_bytes(FIXTURE.read_bytes())
    assert TextClassifier.from_pretrained("saved").classes_.tolist() == [-1, 2, 10]
    with pytest.raises(InputError, match="holds other files"):
        fitted.save_pretrained("target")


def test_a_second_fit_starts_afresh_and_leaves_no_trace(fitted, frame, capsys, monkeypatch):
    def state():
        seeds = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
        return (
            seeds,
            logging.get_verbosity(),
            os.listdir(),
            [name for name in os.listdir("temporary") if "tmp" in name],
        )

    os.mkdir("temporary")
    monkeypatch.setattr(tempfile, "tempdir", os.path.abspath("temporary"))
    before = state()
    labels = (frame.label == 10).astype(object).where(np.arange(150) != 3)
    model = classifier(verbose=True).fit(frame.text, labels)
    assert state() == before
    assert model.classes_.tolist() == [False, True] and model.report_table().label.isna().sum() == 1
    printed = capsys.readouterr().out
    assert "after fine-tuning" in printed and len(printed.splitlines()) < 12 and "temporary" not in printed
    model.fit(frame.text, frame.label)
    np.testing.assert_array_equal(model.predict_proba(frame.text), fitted.predict_proba(frame.text))


def test_several_labels_come_back_as_they_went_in(frame):
    matrix = np.c_[frame.label == 10, frame.label != 10, frame.text.str.contains("soup")].astype(int)
    lists = [[name for name, has in zip("abc", row) if has] for row in matrix]
    by_matrix, by_lists = (classifier().fit(frame.text, labels) for labels in (matrix, lists))
    predicted = by_matrix.predict(frame.text)
    assert list(by_lists.predict(frame.text)) == [[name for name, has in zip("abc", row) if has] for row in predicted]
    assert (
        by_lists.score(frame.text, lists) == by_matrix.score(frame.text, matrix) == (predicted == matrix).all(1).mean()
    )


def test_weights_and_groups_reach_the_job(frame):
    weights = np.where(np.arange(150) % 2, 0, 1)
    model = classifier(rule="uniform", class_weights={10: 3, -1: 1}, output_dir="out")
    table = model.fit(frame.text, frame.label, weights, groups=np.arange(150) // 5).report_table()
    assert (table.split.groupby(np.arange(150) // 5).nunique() == 1).all()
    train = (table.split == "train").to_numpy()
    assert ((table.last_weight > 0).to_numpy() == (weights > 0))[train].all()
    by_class = table[train & (weights > 0)].groupby("label").last_weight.mean()
    assert by_class[10] > 2 * by_class[2] and Path("out/all_results.json").exists()


@pytest.mark.parametrize(
    ("changes", "labels", "message"),
    [
        ({}, np.linspace(0, 1, 150), "continuous.*--problem_type regression"),
        ({}, ["Yes", "yes", "no"] * 50, "'Yes', 'yes' differ only in case"),
        ({}, ["a", "b", 1] * 50, "one type"),
        ({"flags": {"epochs": 3}}, ["a", "b"] * 75, "--epochs"),
        ({"rule": "soft"}, ["a", "b"] * 75, "rule='soft' is unknown"),
    ],
)
def test_bad_input_is_refused(changes, labels, message, frame):
    model = classifier(**changes)
    with pytest.raises(InputError, match=message):
        model.fit(frame.text, labels)
    with pytest.raises(NotFittedError):
        model.predict(frame.text)


@pytest.mark.slow
def test_it_works_in_scikit_learns_and_cleanlabs_loops(frame):
    from cleanlab.classification import CleanLearning

    texts, labels = frame.text.to_numpy(), np.unique(frame.label, return_inverse=True)[1]
    search = GridSearchCV(classifier(), {"learning_rate": [0.0, 0.005]}, cv=2).fit(frame.text, frame.label)
    assert search.best_params_ == {"learning_rate": 0.005}
    scores = cross_val_score(clone(search.best_estimator_), frame.text, frame.label, cv=2)
    assert scores.mean() == pytest.approx(search.best_score_)
    cleaned = CleanLearning(search.best_estimator_, cv_n_folds=2, seed=0, find_label_issues_kwargs={"n_jobs": 1})
    assert cleaned.fit(texts, labels).score(texts, labels) > 0.5


@pytest.mark.parametrize(
    "check",
    [  # The other checks fit on numbers.
        "check_estimator_cloneable",
        "check_estimator_repr",
        "check_estimator_tags_renamed",
        "check_valid_tag_types",
        "check_no_attributes_set_in_init",
        "check_do_not_raise_errors_in_init_or_set_params",
        "check_parameters_default_constructible",
        "check_get_params_invariance",
        "check_set_params",
        "check_mixin_order",
        "check_estimators_unfitted",
    ],
)
def test_scikit_learns_checks(check):
    getattr(estimator_checks, check)("TextClassifier", TextClassifier())
