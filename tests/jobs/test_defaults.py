"""What a job does unasked: its model, its output layer and when it stops."""

import json
import re
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from transformers import BertTokenizer

from iwfit_hf import LossHistory, TransferJob
from iwfit_hf.jobs import default_model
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
    assert found["rule"] == "noise_robust"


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
