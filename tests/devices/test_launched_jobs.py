"""A whole job under each of the shipped Accelerate configs, against one plain process with the whole batch."""

import json
from pathlib import Path

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

from iwfit_hf import LSTMConfig, LSTMForSequenceClassification, train_word_tokenizer
from iwfit_hf.data.synthetic import write_sample

from tests.commands import run, served_accuracy
from tests.launching import ROOT, launch
from tests.tiny import bert

pytestmark = pytest.mark.sharded

FLAGS = (
    "--model_name_or_path start --source source.csv --target target --source_epochs 1 --num_train_epochs 3 "
    "--max_seq_length 12 --optim sgd --optim_args momentum=0.5 --learning_rate 0.05 --metric_for_best_model loss"
)
MODELS = {
    "bert": lambda size: bert(vocab_size=size).bert,
    "lstm": lambda size: LSTMForSequenceClassification(LSTMConfig(vocab_size=size, hidden_size=8, dropout=0.0)).model,
}


def launch_job(config, folder):
    if config == "ddp":  # which Accelerate runs on CPUs as it is
        command = [ROOT / "examples/run_iwfit.py", "--use_cpu"]
    else:
        command = [ROOT / "tests/devices/job_worker.py", folder]
    command += [*FLAGS.split(), "--per_device_train_batch_size", "16", "--output_dir", "out"]
    launch(*command, config=ROOT / f"examples/accelerate_configs/{config}.yaml")


@pytest.mark.parametrize(
    ("config", "model"), [("ddp", "lstm"), ("fsdp2", "bert"), ("fsdp2", "lstm"), ("zero3", "bert"), ("zero3", "lstm")]
)
def test_a_job_runs_from_the_source_to_a_folder_that_pipeline_opens(config, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source, target = (pd.read_csv(path)[:160] for path in write_sample(tmp_path))
    source.to_csv("source.csv", index=False)
    Path("target").mkdir()
    for name, rows in [("train", target[:96]), ("validation", target[96:128]), ("test", target[128:])]:
        rows.to_csv(f"target/{name}.csv", index=False)
    tokenizer = train_word_tokenizer([*source.text, *target.text])
    tokenizer.save_pretrained("start")
    MODELS[model](len(tokenizer)).save_pretrained("start")

    launch_job(config, tmp_path)
    found = json.loads(Path("out/all_results.json").read_text())
    expected = run(f"train {FLAGS}", "plain")
    assert served_accuracy() == found["test_accuracy"]
    for name in ("test_accuracy_before", "test_loss", "temperature"):
        assert found[name] == pytest.approx(expected[name], rel=1e-3)
    weights = [load_file(f"{folder}/model.safetensors") for folder in ("out", "plain")]
    torch.testing.assert_close(*weights, atol=1e-4, rtol=1e-3)
