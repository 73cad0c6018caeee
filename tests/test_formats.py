"""What a released version stored must open in every later one. Never regenerate a fixture: add a folder."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from iwfit_hf import FineTuningConfig, LossHistory, TransferJob, WeightingConfig, write_report
from iwfit_hf.cli import main
from iwfit_hf.cli.compare import plan
from iwfit_hf.history import storage
from iwfit_hf.jobs.results import read_results

from tests.tiny import assert_same_run, fit, rows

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
        patch.setattr(storage, "FORMAT_VERSION", 2)
        LossHistory(1).save(tmp_path)
    with pytest.raises(ValueError, match="format version 2.*Upgrade"):
        LossHistory.load(tmp_path)


def averaged_run(folder, **options):
    model = AutoModelForSequenceClassification.from_pretrained(V1 / "lstm")
    data = [row | {"input_ids": [token % 6 for token in row["input_ids"]]} for row in rows(6)]
    weighting = WeightingConfig("noise_robust", prediction_pull=2)
    finetuning = FineTuningConfig(average_parameters=True)
    return fit(folder, model, data, batch=3, weighting=weighting, finetuning=finetuning, **options)


def test_an_averaged_and_pulled_checkpoint_resumes_to_the_end_of_its_run(tmp_path):
    assert_same_run(averaged_run(tmp_path, resume=str(V1 / "averaged/checkpoint-4")), averaged_run(tmp_path))


def test_a_comparison_is_summed_up_as_it_was(tmp_path):
    shutil.copytree(V1 / "comparison", tmp_path, dirs_exist_ok=True)
    main(["report", str(tmp_path)])
    found, stored = (
        pd.json_normalize(json.loads((folder / "comparison.json").read_text())["tables"][0]["cells"])
        for folder in (tmp_path, V1 / "comparison")
    )
    pd.testing.assert_frame_equal(found[stored.columns], stored)


def test_a_comparisons_runs_keep_their_names(tmp_path):
    """Or else a later release would run them all again."""
    flags = json.loads((V1 / "comparison/command.json").read_text())
    assert set(plan([*flags, "--output_dir", str(tmp_path)]).runs) == {
        path.stem for path in (V1 / "comparison/runs").iterdir()
    }


def test_a_jobs_record_admits_its_own_command_and_no_other(tmp_path):
    stored = V1.with_name("v2") / "job"
    for name in ("_iwfit", "checkpoint-1"):
        (tmp_path / name).mkdir()
    shutil.copy(stored / "job.json", tmp_path / "_iwfit")
    flags = ["--model_name_or_path", "cnn", "--target", str(stored / "rows.csv"), "--use_cpu"]
    flags += ["--output_dir", str(tmp_path), "--resume_from_checkpoint", "true"]
    with pytest.warns(UserWarning, match="passed over"):
        with pytest.raises(SystemExit, match='holds: --rule was "loss" and is now its default. Undo'):
            TransferJob.from_command_line(flags)
        TransferJob.from_command_line([*flags, "--rule", "loss"])


def test_a_jobs_results():
    assert read_results(V1 / "results")["test_samples"] == 150


def test_later_results_ask_for_an_upgrade(tmp_path):
    (tmp_path / "all_results.json").write_text('{"format_version": 99}')
    with pytest.raises(ValueError, match="format version 99.*Upgrade"):
        read_results(tmp_path)


def test_a_later_comparison_asks_for_an_upgrade(tmp_path):
    (tmp_path / "plan.json").write_text('{"format_version": 2}')
    with pytest.raises(SystemExit, match="format version 2.*Upgrade"):
        main(["report", str(tmp_path)])
