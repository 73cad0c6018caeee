"""What a released version stored must open in every later one. Never regenerate a fixture: add a folder."""

import json
import shutil
from pathlib import Path

import pandas as pd
import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from iwfit_hf import FineTuningConfig, LossHistory, WeightingConfig, write_report
from iwfit_hf.history import storage

from tests.tiny import assert_same_run, bert, fit, pad, rows

V1 = Path(__file__).parent / "fixtures/v1"
EXPECTED = json.loads((V1 / "expected.json").read_text())


@pytest.mark.parametrize("name", ["lstm", "textcnn", "awd_lstm", "awd_lstm_lm"])
def test_model_folders(name):
    auto = AutoModelForCausalLM if name.endswith("_lm") else AutoModelForSequenceClassification
    batch = AutoTokenizer.from_pretrained(V1 / "lstm")(["Good soup!", "bad"], padding=True, return_tensors="pt")
    torch.testing.assert_close(auto.from_pretrained(V1 / name)(**batch).logits, torch.tensor(EXPECTED[name]))


def test_a_history_with_ids_and_traces():
    history = LossHistory.load(V1 / "checkpoint-4")
    found = history.to_dataset().to_dict()
    assert {name: found[name] for name in EXPECTED["history"]} == EXPECTED["history"]
    assert list(history.weight_quantiles()) == [1, 2]


def test_a_checkpoint_resumes_to_the_end_of_its_run(tmp_path):
    def run(**options):
        model = AutoModelForSequenceClassification.from_pretrained(V1 / "lstm")
        data = [row | {"input_ids": [token % 6 for token in row["input_ids"]]} for row in rows(6, extra=True)]
        return fit(tmp_path, model, data, batch=3, weighting=WeightingConfig(id_column="key"), **options)

    resumed = run(resume=str(V1 / "checkpoint-4"))
    resumed.loss_history.table.traces = None
    assert_same_run(resumed, run())


def test_a_checkpoint_of_the_second_release_resumes_to_the_end_of_its_run(tmp_path):
    def run(**options):
        model = AutoModelForSequenceClassification.from_pretrained(V1 / "lstm")
        data = [row | {"input_ids": [token % 6 for token in row["input_ids"]]} for row in rows(6)]
        return fit(tmp_path, model, data, batch=1, accumulate=3, **options)

    assert_same_run(run(resume=str(V1.with_name("v2") / "checkpoint-5")), run())


def test_a_first_release_optimizer_that_lacks_the_peft_prompt_resumes_twice(tmp_path):
    options = {"finetuning": FineTuningConfig(layerwise_lr_decay=0.5), "save_strategy": "epoch"}
    options |= {"data": rows(8), "batch": 4, "data_collator": pad, "warns": "lacks the PEFT prompt"}
    expected = load_file(V1 / "prompted/final_adapter.safetensors")
    for checkpoint in (V1 / "prompted/checkpoint-4", tmp_path / "checkpoint-6"):
        model = peft.get_peft_model(bert(), peft.PromptTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=3))
        fit(tmp_path, model, resume=str(checkpoint), **options)
        torch.testing.assert_close(peft.get_peft_model_state_dict(model), expected, atol=1e-5, rtol=0)


def test_a_history_of_version_2():
    history = LossHistory.load(V1.with_name("v3") / "history")
    assert (history.notes.rule, history.notes.global_step, history.notes.task) == ("soft_mixing", 12, "regression")
    assert list(history.to_dataset()["visits"]) == [4] * 20


def old_run(folder, kind, **options):
    model = AutoModelForSequenceClassification.from_pretrained(V1.with_name("v3") / kind / "start")
    labels = [0.5, 1.0, 1.5, 9.0, 0.0, 1.0] if kind == "scores" else [0, 0, 0, 0, 0, 1]
    data = [row | {"labels": label} for row, label in zip(rows(6), labels)]
    return fit(folder, model, data, batch=3, learning_rate=0.01, **options)


@pytest.mark.parametrize("kind", ["scores", "skewed"])
def test_a_checkpoint_of_the_papers_equations_goes_on_with_them_where_the_default_differs(kind, tmp_path):
    unbroken = old_run(tmp_path / "unbroken", kind, weighting=WeightingConfig("soft_mixing", keep_class_shares=False))
    for checkpoint in (V1.with_name("v3") / kind / "checkpoint-4", tmp_path / "checkpoint-6"):
        assert_same_run(old_run(tmp_path, kind, resume=str(checkpoint), save_strategy="epoch"), unbroken)


def test_a_history_of_version_3():
    folder = V1.with_name("v4") / "history"
    found = LossHistory.load(folder).to_dataset().to_dict()
    expected = json.loads((folder / "expected.json").read_text(encoding="utf-8"))
    assert {name: found[name] for name in expected} == expected


def test_a_jobs_saved_rows(tmp_path):
    shutil.copytree(V1 / "job", tmp_path, dirs_exist_ok=True)
    write_report(tmp_path)
    table = pd.read_csv(tmp_path / "_iwfit/report.csv")
    assert {name: list(table[name]) for name in EXPECTED["report"]} == EXPECTED["report"]


@pytest.mark.parametrize(
    ("name", "labels"), [("scores", [0.5, 1.5, 2.5, 3.5] * 3), ("several", ["a", "b", "a; b", "a"] * 3)]
)
def test_a_jobs_saved_rows_of_the_other_kinds(name, labels, tmp_path):
    shutil.copytree(V1.with_name("v2") / name, tmp_path / "_iwfit")
    write_report(tmp_path)
    table = pd.read_csv(tmp_path / "_iwfit/report.csv").sort_values("source_row")
    assert (list(table.label), table.error_rank.max()) == (labels, 10)


def test_a_later_format_asks_for_an_upgrade(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(storage, "FORMAT_VERSION", 99)
        LossHistory(1).save(tmp_path)
    with pytest.raises(ValueError, match="format version 99.*Upgrade"):
        LossHistory.load(tmp_path)


def averaged_run(folder, **options):
    model = AutoModelForSequenceClassification.from_pretrained(V1 / "lstm")
    data = [row | {"input_ids": [token % 6 for token in row["input_ids"]]} for row in rows(6)]
    weighting = WeightingConfig("noise_robust", prediction_pull=2)
    finetuning = FineTuningConfig(average_parameters=True)
    return fit(folder, model, data, batch=3, weighting=weighting, finetuning=finetuning, **options)


def test_an_averaged_and_pulled_checkpoint_resumes_to_the_end_of_its_run(tmp_path):
    assert_same_run(averaged_run(tmp_path, resume=str(V1 / "averaged/checkpoint-4")), averaged_run(tmp_path))
