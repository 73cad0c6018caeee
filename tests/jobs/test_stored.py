"""Jobs and comparisons of earlier releases open, and go on with the defaults of their time."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

from iwfit_hf import FineTuningConfig, TransferJob
from iwfit_hf.cli import main, parse_comparison
from iwfit_hf.compare.planning import Plan
from iwfit_hf.jobs import defaults
from iwfit_hf.jobs.results import read_results

from tests.jobs.test_transfer import save_backbone
from tests.tiny import bert

FIXTURES = Path(__file__).parents[1] / "fixtures"
RESUME = ["--output_dir", "out", "--resume_from_checkpoint", "true", "--use_cpu"]
ROWS = ["--target", str(FIXTURES / "v2/job/rows.csv")]
pytestmark = pytest.mark.filterwarnings("ignore:.*(passed over|unknown to the tokenizer)")


def unfinished(record=None):
    for name in ("_iwfit", "checkpoint-1"):
        Path("out", name).mkdir(parents=True)
    if record:
        Path("out/_iwfit/job.json").write_text(json.dumps(record))


def stored_record(version):
    return json.loads((FIXTURES / {1: "v2", 2: "v3"}[version] / "job/job.json").read_text())


@pytest.mark.parametrize(("version", "epochs", "patience", "calibrate"), [(1, 5, 0, False), (2, 50, 5, True)])
def test_a_jobs_record_admits_its_own_command_and_no_other(version, epochs, patience, calibrate, monkeypatch):
    monkeypatch.setitem(defaults.WORD_MODEL_DEFAULTS, "learning_rate", 0.5)  # as a later release might
    unfinished(stored_record(version))
    flags = ["--model_name_or_path", "cnn", *ROWS, *RESUME]
    with pytest.raises(SystemExit, match='holds: --rule was "loss" and is now its default. Undo'):
        TransferJob.from_command_line(flags)
    job = TransferJob.from_command_line([*flags, "--rule", "loss"])
    own = job._settings.job
    assert (job.args.num_train_epochs, own.early_stopping_patience, own.calibrate) == (epochs, patience, calibrate)
    assert job.args.learning_rate == 1e-3


@pytest.mark.parametrize("has_record", [True, False])
def test_an_earlier_job_without_a_model_keeps_the_lstm(has_record):
    record = stored_record(1)
    for name in ("model_name_or_path", "rule"):
        del record["settings"][name]
    record["settings"]["source_epochs"] = 4.0
    unfinished(record if has_record else None)
    job = TransferJob.from_command_line([*ROWS, *RESUME])
    assert (job.model.config.model_type, job.args.num_train_epochs) == ("iwfit_lstm", 5)
    assert job.finetuning == FineTuningConfig()


def test_an_earlier_job_keeps_its_epochs_and_its_recipe():
    save_backbone(bert().bert)
    unfinished()
    job = TransferJob.from_command_line(
        ["--model_name_or_path", "backbone", "--finetuning", "recommended", *ROWS, *RESUME]
    )
    assert (job.args.num_train_epochs, job.args.learning_rate) == (3, 5e-5)
    assert job.finetuning == FineTuningConfig(adversarial=0.08, adversarial_easing=2)


def test_a_jobs_results():
    assert read_results(FIXTURES / "v1/results")["test_samples"] == 150


def test_later_results_ask_for_an_upgrade():
    Path("all_results.json").write_text('{"format_version": 99}')
    with pytest.raises(ValueError, match="format version 99.*Upgrade"):
        read_results(Path())


@pytest.mark.parametrize("name", ["v1/comparison", "v3/comparison", "v4/comparison"])
def test_a_comparison_is_summed_up_as_it_was(name):
    shutil.copytree(FIXTURES / name, "out")
    main(["report", "out"])
    found, stored = (
        pd.json_normalize(json.loads((folder / "comparison.json").read_text())["tables"][0]["cells"])
        for folder in (Path("out"), FIXTURES / name)
    )
    pd.testing.assert_frame_equal(found[stored.columns], stored)


@pytest.mark.parametrize("name", ["v1/comparison", "v3/comparison", "v4/comparison"])
def test_repeating_a_comparisons_command_trains_nothing(name, capsys):
    shutil.copytree(FIXTURES / name, "out")
    flags = [*json.loads(Path("out/command.json").read_text()), "--output_dir", "out"]
    stored = {path.stem for path in Path("out/runs").iterdir()}
    for _ in range(2):  # the first rewrites plan.json
        assert set(Plan(*parse_comparison(flags)).runs) == stored
        main(["compare", *flags])
        assert f"{len(stored)} of the {len(stored)} runs are in out already" in capsys.readouterr().out


def test_a_later_comparison_asks_for_an_upgrade():
    Path("plan.json").write_text('{"format_version": 99}')
    with pytest.raises(SystemExit, match="format version 99.*Upgrade"):
        main(["report", "."])
