"""What a job does unasked: its model, its output layer, when it stops, its baseline and its calibration."""

import json
import re
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from scipy import special
from transformers import BertTokenizer, pipeline

from iwfit_hf import LossHistory, TransferJob
from iwfit_hf.cli import main
from iwfit_hf.evaluation import baseline, calibration
from iwfit_hf.evaluation.problems import PROBLEMS
from iwfit_hf.jobs import default_model, results
from iwfit_hf.jobs.callbacks import epochs_without_improvement

from tests.commands import run
from tests.tiny import bert

CNN = "train --model_name_or_path cnn --target target --max_seq_length 12"


def start(flags):
    return TransferJob.from_command_line([*flags.split(), "--use_cpu"])


def save_encoder(folder, words):
    vocabulary = {word: number for number, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words])}
    BertTokenizer(vocab=vocabulary).save_pretrained(folder)
    bert(vocab_size=len(vocabulary)).bert.save_pretrained(folder)


@pytest.fixture
def encoders(monkeypatch):
    """Tiny stand-ins for the two Hub encoders. The English one knows the target's words."""
    words = sorted(set(re.findall("[a-z]+", " ".join(pd.read_csv("target/train.csv").text).lower())))
    for name in ("ENGLISH", "MULTILINGUAL"):
        save_encoder(name.lower(), words)
        monkeypatch.setattr(default_model, name, name.lower())


# The model


def test_a_target_alone_gets_an_encoder_whose_output_layer_is_fitted_first(encoders, capsys):
    found = run("train --target target")
    assert "Model: english, a small English encoder, since its vocabulary has 100%" in capsys.readouterr().out
    assert json.loads(Path("out/config.json").read_text())["architectures"] == ["BertForSequenceClassification"]
    stored = json.loads(Path("out/_iwfit/job.json").read_text())["settings"]
    assert (stored["model_name_or_path"], stored["fit_head_first"], stored["seed"]) == ("english", True, 42)
    assert found["rule"] == "soft_mixing"


@pytest.mark.filterwarnings("ignore:.*unknown to the tokenizer")
@pytest.mark.parametrize("text", ["Die Suppe war leider kalt, {}", "Суп был холодный {}", "汤是凉的 {}"])
def test_another_language_gets_the_multilingual_encoder(text, encoders, capsys):
    pd.DataFrame({"text": map(text.format, range(40)), "label": ["a", "b"] * 20}).to_csv("other.csv", index=False)
    assert start("--target other.csv").model.name_or_path == "multilingual"
    assert "an English vocabulary lacks" in capsys.readouterr().out


def test_an_encoder_that_cannot_be_had_names_the_cnn(monkeypatch):
    monkeypatch.setattr(default_model, "ENGLISH", "./no/such/encoder")
    with pytest.raises(SystemExit, match="could not be downloaded.*--model_name_or_path cnn"):
        start("--target target")


@pytest.mark.parametrize("flags", ["", "--source source.csv --target target", "--target target --pooling max"])
def test_the_papers_set_up_keeps_the_lstm(flags):
    assert start(flags).model.config.model_type == "iwfit_lstm"


@pytest.mark.filterwarnings("ignore:.*unknown to the tokenizer")
@pytest.mark.parametrize(
    ("flags", "fitted"),
    [
        ("--model_name_or_path english", True),
        ("--model_name_or_path english --no_fit_head_first", False),
        ("--model_name_or_path english --source source.csv", False),
        ("--model_name_or_path english --source source.csv --fit_head_first", True),
        ("--model_name_or_path english --source renamed.csv", True),
        ("--model_name_or_path classifier", False),
        ("--model_name_or_path lstm", True),
        ("--model_name_or_path cnn", False),
        ("--model_name_or_path cnn --finetuning recommended", False),
        ("--model_name_or_path english --finetuning recommended --no_fit_head_first", False),
        ("--model_name_or_path cnn --source renamed.csv", True),
    ],
)
def test_the_output_layer_is_fitted_where_it_is_new(flags, fitted, encoders):
    source = pd.read_csv("source.csv")
    source.assign(label="was " + source.label).to_csv("renamed.csv", index=False)
    save_encoder("classifier", ["soup"])
    bert(vocab_size=6, id2label=dict(enumerate(["negative", "neutral", "positive"]))).save_pretrained("classifier")
    assert start(f"--target target {flags}").finetuning.fit_head_first is fitted


# Stopping


@pytest.mark.parametrize(
    ("accuracies", "losses", "stalled"),
    [
        ([0.5, 0.6, 0.7], [1, 1, 1], 0),
        ([0.7, 0.7, 0.6, 0.7], [1, 1, 2, 3], 3),
        ([0.1, 0.1, 0.1], [3, 2, 1], 0),
        ([0.1, 0.1, 0.1], [1, 0.996, 0.992], 2),
        ([0.1, 0.1, 0.1, 0.1], [1, 0.994, 0.988, 0.987], 1),
    ],
)
def test_an_improvement_is_a_better_score_or_a_clearly_lower_loss(accuracies, losses, stalled):
    log = [
        {"epoch": epoch + 1.0, "eval_accuracy": accuracy, "eval_loss": loss}
        for epoch, (accuracy, loss) in enumerate(zip(accuracies, losses))
    ]
    args = SimpleNamespace(metric_for_best_model="accuracy", greater_is_better=True)
    assert epochs_without_improvement([{"loss": 9.0, "epoch": 1.0}, *log], args) == stalled


def test_a_job_stops_when_validation_stalls_and_a_resume_stops_there_too(monkeypatch, capsys):
    line = f"{CNN} --learning_rate 0.01 --per_device_train_batch_size 16"
    unbroken = run(line, "unbroken")
    log = [entry for entry in LossHistory.load("unbroken").notes.log_history if "eval_loss" in entry]
    assert unbroken["best_epoch"] + 5 <= unbroken["epochs_trained"] == len(log) < 50
    printed = capsys.readouterr().out
    assert f"has not improved since epoch {len(log) - 5}" in printed
    assert re.search(r"An epoch takes about \d+ s, and training will take at most", printed)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TransferJob, "finish", mock.Mock(side_effect=KeyboardInterrupt))
        run(line)
    assert run(f"{line} --resume_from_checkpoint true")["best_epoch"] == unbroken["best_epoch"]
    torch.testing.assert_close(load_file("out/model.safetensors"), load_file("unbroken/model.safetensors"))


def test_a_few_steps_without_improvement_do_not_stop_a_tiny_data_set():
    found = run(f"{CNN} --learning_rate 0 --max_train_samples 64")
    assert found["epochs_trained"] == 1 + 50 / 2


@pytest.mark.parametrize(
    ("flags", "epochs", "patience"),
    [("", 50, 5), ("--num_train_epochs 7", 7, 0), ("--eval_strategy no", 5, 0), ("--save_strategy no", 5, 0)],
)
def test_only_a_job_that_can_keep_its_best_epoch_runs_to_the_cap(flags, epochs, patience):
    job = start(f"--model_name_or_path cnn --target target {flags}")
    assert (job.args.num_train_epochs, job._settings.job.early_stopping_patience) == (epochs, patience)


# The baseline


@pytest.mark.parametrize(
    ("problem", "labels"),
    [
        ("single_label_classification", [0, 2]),
        ("multi_label_classification", [[1, 0, 1, 0], [0, 1, 1, 0]]),
        ("regression", [1.0, 5.0]),
    ],
)
def test_the_baseline_learns_from_words_and_from_their_parts(problem, labels):
    train, test = ["so wonderful", "so horrible"] * 30, ["so wonderfully", "horrible"]
    found = baseline.predict(train, np.array(labels * 30), test, problem)
    assert found == pytest.approx(np.array(labels), abs=1.5 if problem == "regression" else 0)


def test_the_baseline_has_a_bounded_sample_and_leaves_out_rows_without_weight(monkeypatch):
    rows = pd.read_csv("target/train.csv")
    wrong = rows.assign(label=rows.label[::-1].values, text=rows.text + " .", weight=0)
    pd.concat([rows.assign(weight=1), wrong, wrong]).to_csv("target/train.csv", index=False)
    monkeypatch.setattr(baseline, "MAX_ROWS", 190)
    found = run(f"{CNN} --rule uniform --weight_column weight --max_steps 1")
    assert found["baseline_train_samples"] == 190
    assert found["baseline_accuracy"] > 0.7


@pytest.mark.parametrize(
    ("baseline_accuracy", "still_improving", "suspects", "expected", "unexpected"),
    [
        (0.9, True, 0.5, "undertrained", "wrong labels"),
        (0.9, False, 0.5, "Try a larger encoder", "wrong labels"),
        (0.72, True, 0.5, "may be chance", "wrong labels"),
        (0.72, False, 0.5, "wrong labels", "undertrained"),
        (0.6, True, 0.2, "wrong labels", "baseline"),
    ],
)
def test_an_undertrained_model_is_told_from_wrong_labels(
    baseline_accuracy, still_improving, suspects, expected, unexpected
):
    found = {"test_accuracy": 0.7, "test_accuracy_interval": [0.65, 0.75], "baseline_accuracy": baseline_accuracy}
    found |= {"still_improving": still_improving, "suspect_label_share": suspects}
    advice = " ".join(results.diagnosis(found, word_model=False))
    assert expected in advice and unexpected not in advice
    assert results.diagnosis(found | {"baseline_accuracy": 0.6, "suspect_label_share": 0}, False) == []


def test_a_job_that_is_cut_short_says_so_beside_the_baseline(capsys):
    found = run(f"{CNN} --num_train_epochs 3 --learning_rate 1e-5")
    printed = capsys.readouterr().out
    assert f"baseline           {found['baseline_accuracy']:6.1%}" in printed
    assert "The baseline wins.\nThe model is undertrained" in printed
    assert "wrong labels" not in printed


# Calibration


@given(st.floats(0.3, 4), st.sampled_from(["single_label_classification", "multi_label_classification"]))
def test_the_temperature_that_drew_the_labels_is_found(temperature, problem):
    rng = np.random.default_rng(0)
    true_logits = 1.5 * rng.normal(size=(5000, 4))
    if problem == "single_label_classification":
        labels = (true_logits + rng.gumbel(size=true_logits.shape)).argmax(1)
    else:
        labels = (rng.random(true_logits.shape) < special.expit(true_logits)).astype(float)
    choices = PROBLEMS[problem]("abcd").as_softmax_inputs(labels, true_logits * temperature)
    assert calibration.fit_temperature(*choices) == pytest.approx(temperature, 0.05)


def test_a_few_right_rows_do_not_make_a_model_certain():
    logits = np.tile([2.0, 0.0], (8, 1))
    temperature = calibration.fit_temperature(np.zeros(8, int), logits)
    assert special.softmax(logits / temperature, 1)[0, 0] == pytest.approx(9 / 10, abs=1e-4)


@given(st.lists(st.integers(1, 16), max_size=12), st.floats(0.05, 0.99))
def test_as_few_rows_as_possible_need_review(sixteenths, target):
    confidences = np.array(sixteenths) / 16
    enough = [least for least in confidences if confidences[confidences >= least].mean() >= target]
    assert calibration.review_threshold(confidences, target) == min(enough, default=np.inf)


def test_the_saved_model_is_calibrated_and_predict_agrees_with_pipeline():
    line = f"{CNN} --num_train_epochs 3"
    found, raw = run(line), run(f"{line} --no_calibrate", "raw")
    assert found["eval_loss"] < raw["eval_loss"]
    assert found["test_accuracy"] == raw["test_accuracy"]
    for name, tensor in load_file("out/model.safetensors").items():
        factor = found["temperature"] if "out_proj" in name else 1
        torch.testing.assert_close(tensor * factor, load_file("raw/model.safetensors")[name])

    rows = pd.read_csv("target/test.csv")
    pd.concat([rows, pd.DataFrame({"text": [""], "label": ["neutral"]})]).to_csv("new.csv", index=False)
    main(["predict", "out", "new.csv"])
    table = pd.read_csv("new.predictions.csv")
    served = pipeline("text-classification", "out")(list(rows.text), truncation=True)
    assert table.columns[-1] == "confidence"
    assert list(table.confidence[:-1]) == pytest.approx([row["score"] for row in served], abs=1e-5)

    target = table.confidence.quantile(0.75)
    main(["predict", "out", "new.csv", "--target_accuracy", str(target), "--output", "marked.csv"])
    marked = pd.read_csv("marked.csv")
    sure, unsure = marked.confidence[~marked.needs_review], marked.confidence[marked.needs_review]
    assert sure.mean() >= target > np.mean([*sure, unsure.max()])
    assert marked.needs_review.iloc[-1]  # the row without a text

    for model, accuracy, message in [("raw", "0.9", "needs calibrated probabilities"), ("out", "95", "write 0.95")]:
        with pytest.raises(SystemExit, match=message):
            main(["predict", model, "new.csv", "--target_accuracy", accuracy, "--output", "refused.csv"])
