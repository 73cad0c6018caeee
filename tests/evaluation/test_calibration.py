"""Calibration, thresholds for rare classes and `needs_review`, on logits whose true probabilities are known."""

from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as tf
from hypothesis import given
from hypothesis import strategies as st
from scipy import special
from sklearn.metrics import f1_score

from iwfit_hf import InputError
from iwfit_hf.evaluation.calibration import Calibration, fit_review_thresholds
from iwfit_hf.evaluation.problems import LabelCounts, MultiLabelProblem, SingleLabelProblem, problem_for
from iwfit_hf.evaluation.scores import Predictions
from iwfit_hf.jobs.heads import calibrate, match_outputs

from tests.tiny import bert

EVEN = LabelCounts(dict.fromkeys("abcd", 100))


def draw(problem_class, true_logits, seed=1):
    rng = np.random.default_rng(seed)
    if problem_class is SingleLabelProblem:
        return (true_logits + rng.gumbel(size=true_logits.shape)).argmax(1)
    return rng.random(true_logits.shape) < special.expit(true_logits)


def rare_rows(rows=20_000):
    """Return the labels and the true logits of two classes, of which "b" has about 4% of the rows."""
    true_logits = np.stack([np.zeros(rows), np.random.default_rng(0).normal(-4.3, 1.6, rows)], axis=1)
    return draw(SingleLabelProblem, true_logits), true_logits


def fitted(problem, true, logits, counts):
    calibration = problem.fit_calibration(true, logits, counts)
    return type(problem)(problem.output_names, calibration), logits / calibration.temperature


@given(st.floats(0.3, 4), st.sampled_from([SingleLabelProblem, MultiLabelProblem]))
def test_the_temperature_that_drew_the_labels_is_found(temperature, problem_class):
    true_logits = 1.5 * np.random.default_rng(0).normal(size=(3000, 4))
    found = problem_class("abcd").fit_calibration(draw(problem_class, true_logits), true_logits * temperature, EVEN)
    assert found.temperature == pytest.approx(temperature, 0.07)
    assert not found.decision_offsets and not found.probability_offsets


def test_a_few_right_rows_do_not_make_a_model_certain():
    true = np.arange(8) % 2
    problem, logits = fitted(SingleLabelProblem("ab"), true, 2 * np.eye(2)[true], EVEN)
    assert problem.confidence(logits) == pytest.approx(np.full(8, 9 / 10), abs=1e-4)


def test_a_rare_class_gets_the_threshold_of_the_best_f1_and_keeps_honest_probabilities():
    true, true_logits = rare_rows()
    distorted = 2 * true_logits + [0, 1]
    problem, logits = fitted(SingleLabelProblem("ab"), true, distorted, LabelCounts({"a": 960, "b": 40}))
    predicted = problem.decode_logits(logits)
    best = max(f1_score(true, true_logits[:, 1] > cut, average="macro") for cut in np.linspace(-3, 0, 13))
    assert (
        f1_score(true, predicted, average="macro")
        > best - 0.015
        > f1_score(true, distorted.argmax(1), average="macro")
    )
    assert problem.probabilities(logits) == pytest.approx(special.softmax(true_logits, 1), abs=0.04)
    assert problem.confidence(logits)[predicted == 1].mean() == pytest.approx(true[predicted == 1].mean(), abs=0.04)


@pytest.mark.parametrize("is_by_group", [False, True])
def test_class_weights_set_the_threshold_and_do_not_bias_the_probabilities(is_by_group):
    true, true_logits = rare_rows()
    half_weighted = true_logits + np.log([1, 24]) / 2
    counts = LabelCounts({"a": 960, "b": 40}, weights={"a": 1, "b": 24}, is_by_group=is_by_group)
    problem, logits = fitted(SingleLabelProblem("ab"), true, half_weighted, counts)
    expected = half_weighted if is_by_group else true_logits + np.log([1, 24])
    assert (problem.decode_logits(logits) == expected.argmax(1)).mean() > 0.98
    assert problem.probabilities(logits) == pytest.approx(special.softmax(true_logits, 1), abs=0.04)


def test_no_threshold_is_set_without_a_held_out_row_of_a_rare_class():
    logits = rare_rows(50)[1]
    found = SingleLabelProblem("ab").fit_calibration(np.zeros(50, int), logits, LabelCounts({"a": 960, "b": 40}))
    assert not found.decision_offsets


@pytest.mark.parametrize("has_bias", [True, False])
def test_a_calibrated_model_gives_the_logits_and_labels_that_were_scored(has_bias, tmp_path):
    config = tf.GPT2Config(vocab_size=9, n_embd=4, n_layer=1, n_head=1, pad_token_id=0, initializer_range=1.0)
    model = (bert(num_labels=2) if has_bias else tf.GPT2ForSequenceClassification(config)).eval()
    match_outputs(model, SingleLabelProblem([]), SingleLabelProblem(["a", "b"]), None, "Target")
    ids = torch.randint(1, 9, (50, 5))
    before = model(ids).logits.detach().numpy()
    held_out = Predictions(*rare_rows(2000))
    counts = LabelCounts({"a": 960, "b": 40})
    expected, expected_logits = fitted(SingleLabelProblem("ab"), held_out.labels, held_out.logits, counts)

    adjust = calibrate(model, held_out, counts)
    model.save_pretrained(tmp_path)
    model = type(model).from_pretrained(tmp_path)
    problem, logits = problem_for(model.config), adjust(held_out.logits)
    assert model(ids).logits.detach().numpy() == pytest.approx(adjust(before), abs=1e-5)
    assert (problem.decode_logits(logits) == expected.decode_logits(expected_logits)).all()
    assert problem.probabilities(logits) == pytest.approx(expected.probabilities(expected_logits), abs=1e-5)
    assert (logits.argmax(1) == problem.decode_logits(logits)).all() == has_bias  # as `pipeline` decides

    match_outputs(
        model, SingleLabelProblem(["a", "b"]), SingleLabelProblem(["a", "b"]), None, "Target"
    )  # as a job that trains it further does
    assert problem_for(model.config).calibration == Calibration()


@pytest.mark.parametrize("enabled", [True, False])
@pytest.mark.parametrize("every_row_has_a_label", [True, False])
def test_a_text_gets_a_label_if_every_training_row_had_one(every_row_has_a_label, enabled):
    model = bert()
    match_outputs(model, MultiLabelProblem([]), MultiLabelProblem(list("abc")), None, "Target")
    logits = np.random.default_rng(0).normal(size=(200, 3))
    counts = LabelCounts(dict.fromkeys("abc", 50), every_row_has_a_label=every_row_has_a_label)
    calibrate(model, Predictions(draw(MultiLabelProblem, logits), logits), counts, enabled)
    columns = problem_for(model.config).prediction_columns(np.array([[-3.0, -1, -2], [1, -1, 2]]))
    assert list(columns["predicted_label"]) == ["b" if every_row_has_a_label else "", "a; c"]


@given(st.lists(st.tuples(st.integers(1, 16), st.booleans()), min_size=1, max_size=12), st.integers(50, 99))
def test_as_few_held_out_rows_as_possible_need_review(rows, percent):
    confidence, correct = np.array(rows, float).T / [[16], [1]]
    sure = {least: confidence >= least for least in confidence}
    enough = [
        least for least, kept in sure.items() if min(confidence[kept].mean(), correct[kept].mean()) >= percent / 100
    ]
    calibration = Calibration(1.0, review_thresholds=fit_review_thresholds(confidence, correct))
    assert calibration.review_threshold(percent / 100) == max(min(enough, default=np.inf), 0.5)


def test_new_rows_that_need_no_review_reach_the_target():
    true_logits = 3 * np.random.default_rng(0).normal(size=(22_000, 4))
    true = draw(SingleLabelProblem, true_logits)
    calibration = SingleLabelProblem("abcd").fit_calibration(true[:2000], 2 * true_logits[:2000], EVEN)
    problem = SingleLabelProblem("abcd", calibration)
    logits = 2 * true_logits[2000:] / calibration.temperature
    marked = problem.confidence_columns(logits, calibration.review_threshold(0.9))["needs_review"]
    assert (logits.argmax(1) == true[2000:])[~marked].mean() == pytest.approx(0.9, abs=0.015)


def test_a_stored_calibration_of_version_1_reads_as_it_was_written():
    problem = problem_for(tf.AutoConfig.from_pretrained(Path(__file__).parents[1] / "fixtures/v4/calibrated"))
    columns = problem.prediction_columns(np.array([[0.5, 0.0]]))
    assert list(columns["predicted_label"]) == ["fraud"]
    assert columns["probability_fraud"] == pytest.approx([special.expit(0.5 - 0.8392634)])
    thresholds = [problem.calibration.review_threshold(target) for target in (0.9, 0.96, 0.975)]
    assert thresholds == [0.5, 0.700238, 0.785293]


def test_a_newer_calibration_is_refused():
    config = bert().config
    config.iwfit_calibration = {"format_version": 2}
    with pytest.raises(InputError, match="format version 2"):
        problem_for(config)
