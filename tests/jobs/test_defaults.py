"""What a job does unasked: its model, its output layer and when it stops."""

import json
import re
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import BertTokenizer, pipeline

from iwfit_hf import InstanceWeightedTrainer, LossHistory, TransferJob
from iwfit_hf.jobs import backbones, defaults
from iwfit_hf.jobs.callbacks import epochs_without_improvement

from tests.commands import run
from tests.tiny import bert

pytestmark = pytest.mark.slow

CNN = "train --model_name_or_path cnn --target target --max_seq_length 12"
QUICK = "train --target target --num_train_epochs 2"


def start(flags):
    return TransferJob.from_command_line([*flags.split(), "--use_cpu"])


def save_encoder(folder, words):
    vocabulary = {word: number for number, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words])}
    BertTokenizer(vocab=vocabulary).save_pretrained(folder)
    bert(vocab_size=len(vocabulary), num_hidden_layers=2).bert.save_pretrained(folder)


@pytest.fixture
def encoders(monkeypatch):
    """Tiny stand-ins for the two Hub encoders. The English one knows the target's words."""
    words = sorted(set(re.findall("[a-z]+", " ".join(pd.read_csv("target/train.csv").text).lower())))
    for name in ("ENGLISH", "MULTILINGUAL"):
        save_encoder(name.lower(), words)
        monkeypatch.setattr(defaults, name, name.lower())


# The model


def stored_settings(folder="out"):
    return json.loads(Path(folder, "_iwfit/job.json").read_text())["settings"]


def served_loss(folder):
    """The test rows' log loss, by a stock pipeline."""
    rows = pd.read_csv("target/test.csv")
    served = pipeline("text-classification", folder, top_k=None)(list(rows.text), truncation=True)
    scores = [{entry["label"]: entry["score"] for entry in row} for row in served]
    return -np.mean(np.log([row[label] for row, label in zip(scores, rows.label)]))


def test_a_target_alone_trains_the_upper_layers_of_an_encoder_that_is_read_by_the_mean(encoders, capsys):
    found = run(QUICK)
    assert "Model: english, a small English encoder, since its vocabulary has 100%" in capsys.readouterr().out
    expected = {"model_name_or_path": "english", "fit_head_first": True, "freeze": 1, "encoder_pooling": "mean"}
    assert expected.items() <= stored_settings().items()
    assert found["rule"] == "noise_robust"
    assert served_loss("out") == pytest.approx(found["test_loss"], abs=1e-5)
    saved = load_file("out/model.safetensors")
    changed = [
        name for name, old in load_file("english/model.safetensors").items() if (saved[f"bert.{name}"] != old).any()
    ]
    assert {name.removeprefix("encoder.")[:7] for name in changed} == {"layer.1", "pooler."}


def test_upper_layers_under_trust_resume_to_the_unbroken_model(encoders, monkeypatch):
    line = f"{QUICK} --model_name_or_path english --freeze 1 --save_total_limit 2 --load_best_model_at_end false"
    run(line, "unbroken")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TransferJob, "finish", mock.Mock(side_effect=KeyboardInterrupt))
        run(line)
    shutil.rmtree(max(Path("out").glob("checkpoint-*"), key=lambda path: int(path.name.split("-")[1])))
    run(f"{line} --resume_from_checkpoint true")
    torch.testing.assert_close(load_file("out/model.safetensors"), load_file("unbroken/model.safetensors"))


def test_an_earlier_jobs_model_learns_a_new_class_and_gets_no_second_layer(encoders):
    rows = pd.read_csv("target/train.csv")
    rows[rows.label != "neutral"].to_csv("first.csv", index=False)
    rows.loc[rows.label == "neutral", "text"] = "service " * 3 + rows.text.str[:9]
    rows.to_csv("second.csv", index=False)
    run("train --target first.csv --folds 0 --num_train_epochs 2", "first")
    config = json.loads(Path("first/config.json").read_text())
    Path("first/config.json").write_text(json.dumps(config | {"iwfit_base_model": "english"}))  # as for a Hub model
    assert (
        run("train --target second.csv --model_name_or_path first --folds 0 --num_train_epochs 2")["rule"]
        == "noise_robust"
    )
    assert stored_settings()["freeze"] == 1
    served = pipeline("text-classification", "out")
    assert served.model.config.num_hidden_layers == 3
    found = [row["label"] for row in served(list(rows.text[rows.label == "neutral"]), truncation=True)]
    assert found.count("neutral") > 0.8 * len(found)
    with pytest.raises(SystemExit, match="was trained to read the mean"):
        start("--target target --model_name_or_path first --encoder_pooling first")


def test_lora_on_the_default_encoder_saves_the_model_and_the_checkpoint_that_were_scored(encoders):
    job = start("--target target --output_dir out --num_train_epochs 2 --learning_rate 0.01")
    job.model = peft.get_peft_model(job.model, peft.LoraConfig(task_type="SEQ_CLS"))
    trainer = InstanceWeightedTrainer(**job.trainer_arguments(), weighting=job.weighting, finetuning=job.finetuning)
    trainer.train()
    inputs = job.tokenizer("the service was slow", return_tensors="pt")
    checkpoint = backbones.load_classifier(trainer.state.best_model_checkpoint, job.tokenizer, False)
    torch.testing.assert_close(checkpoint(**inputs).logits, job.model.eval()(**inputs).logits)
    found = job.finish(trainer, 0.0)
    assert served_loss("out") == pytest.approx(found["test_loss"], abs=1e-5)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", {"bf16_steps": True, "head_scale": 0.25, "num_train_epochs": 4, "per_device_train_batch_size": 16}),
        ("--max_train_samples 60", {"num_train_epochs": 13}),
        ("--per_device_train_batch_size 100", {"num_train_epochs": 25, "per_device_train_batch_size": 100}),
        ("--freeze 0 --learning_rate 0.5 --rule loss", {"freeze": "0", "learning_rate": 0.5, "rule": "loss"}),
        ("--bf16 false", {"bf16_steps": False, "freeze": 1}),
        ("--no_fit_head_first", {"rule": "soft_mixing", "fit_head_first": False}),
        ("--slanted_triangular", {"warmup_steps": 0}),
        ("--encoder_pooling first", {"freeze": None, "learning_rate": 5e-5}),
        ("--model_name_or_path english", {"freeze": None, "learning_rate": 5e-5, "encoder_pooling": "mean"}),
    ],
)
def test_the_users_flags_and_a_named_model_win_over_the_recipe(flags, expected, encoders, monkeypatch):
    monkeypatch.setattr(defaults, "is_faster_in_bf16", lambda device: True)
    start(f"--target target --output_dir out {flags}")
    assert {name: stored_settings().get(name) for name in expected} == expected


@pytest.mark.parametrize(
    ("pooling", "layers"),
    [
        ({"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": False}, 3),
        ({"pooling_mode": "mean"}, 3),
        ({"pooling_mode_mean_tokens": False, "pooling_mode_cls_token": True}, 2),
        (None, 2),
    ],
)
def test_a_named_encoder_is_read_as_its_sentence_transformers_config_says(pooling, layers, encoders):
    shutil.copytree("english", "named")
    if pooling:
        Path("named/1_Pooling").mkdir()
        Path("named/1_Pooling/config.json").write_text(json.dumps(pooling))
    assert len(start("--target target --model_name_or_path named").model.bert.encoder.layer) == layers


def test_a_limit_beyond_the_default_encoders_is_not_blamed_on_the_download(encoders):
    with pytest.raises(SystemExit, match="--max_seq_length 1024 is more than english can read") as stop:
        start("--target target --max_seq_length 1024")
    assert "download" not in str(stop.value)


@pytest.mark.parametrize(("flags", "share"), [("", 0), ("--max_seq_length 601", 0), ("--max_seq_length 600", 0.25)])
def test_a_word_model_reads_long_texts_whole_and_a_job_counts_those_that_it_cuts(flags, share, capsys):
    rows = pd.read_csv("target/train.csv")[:20]
    rows.loc[:4, "text"] = "very " * 600 + rows.label
    rows.to_csv("target/train.csv", index=False)
    assert (
        run(f"train --model_name_or_path cnn --target target --max_steps 1 --rule uniform {flags}")["cut_share"]
        == share
    )
    assert ("5 of 20 training texts (25%) are longer than the 600 tokens" in capsys.readouterr().out) == bool(share)


@pytest.mark.filterwarnings("ignore:.*unknown to the tokenizer")
def test_a_few_rows_in_a_script_that_the_english_encoder_lacks_get_the_multilingual_one(encoders):
    english = list(pd.read_csv("target/train.csv").text[:90])
    assert defaults.choose_encoder(english + ["อาหารอร่อยมากและพนักงานบริการดี"] * 10) == "multilingual"
    assert defaults.choose_encoder([f"{text} 👍" for text in english]) == "english"


@pytest.mark.filterwarnings("ignore:.*unknown to the tokenizer")
@pytest.mark.parametrize("text", ["Die Suppe war leider kalt, {}", "Суп был холодный {}", "汤是凉的 {}"])
def test_another_language_gets_the_multilingual_encoder(text, encoders, capsys):
    pd.DataFrame({"text": map(text.format, range(40)), "label": ["a", "b"] * 20}).to_csv("other.csv", index=False)
    assert start("--target other.csv").model.name_or_path == "multilingual"
    assert "an English vocabulary lacks" in capsys.readouterr().out


def test_an_encoder_that_cannot_be_had_names_the_cnn(monkeypatch):
    monkeypatch.setattr(defaults, "ENGLISH", "./no/such/encoder")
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
        ("--model_name_or_path classifier --source renamed.csv", True),  # whose classes replace the model's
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
    assert epochs_without_improvement(list(zip(range(1, 9), accuracies, losses))) == stalled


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
