"""Each flag has its effect, is named as having none, or is refused. Those of run_classification.py too."""

import io
import json
import os
import shlex
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path

import pandas as pd
import pytest

from iwfit_hf import TransferJob
from iwfit_hf.cli import COMMANDS, main
from iwfit_hf.jobs.flags import TransferSettings
from iwfit_hf.jobs.parsing import job_parser
from iwfit_hf.models.packing import POOLINGS
from iwfit_hf.utils import messages

from tests.commands import run
from tests.launching import ROOT

CNN = "--model_name_or_path cnn --use_cpu --output_dir out"


def start(flags, data="--target target"):
    return TransferJob.from_command_line(shlex.split(f"{CNN} {data} {flags}"))


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--eval_steps 10", {"eval_strategy": "steps", "save_strategy": "steps", "save_steps": 10}),
        ("--save_steps 7", {"eval_strategy": "steps", "eval_steps": 7}),
        ("--eval_steps 10 --save_steps 500 --load_best_model_at_end false", {"eval_steps": 10, "save_steps": 500}),
        ("--eval_steps 10 --save_strategy no", {"eval_strategy": "steps", "load_best_model_at_end": False}),
        ("--logging_steps 3", {"logging_strategy": "steps", "logging_steps": 3}),
        ("--warmup_steps 5", {"lr_scheduler_type": "constant_with_warmup"}),
        ("--metric_name macro_f1", {"metric_for_best_model": "macro_f1", "greater_is_better": True}),
    ],
)
def test_a_default_gives_way_to_the_flag_that_it_would_undo(flags, expected, capsys):
    args = start(flags).args
    assert {name: getattr(args, name) for name in expected} == expected
    assert "no effect" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--do_train false", "always trains.*iwfit predict"),
        ("--do_eval false", "always scores"),
        ("--do_predict", "--do_predict needs a --test_file.*iwfit predict"),
        ("--eval_steps 10 --save_steps 500", "--save_steps 500 differs from --eval_steps 10"),
        ("--eval_strategy no --load_best_model_at_end", "needs an --eval_strategy"),
        ("--eval_strategy steps --save_strategy epoch", "strategy"),
        ("--greater_is_better false", "needs a --metric_for_best_model"),
        ("--metric_for_best_model r2", "must be accuracy"),
        ("--dataloader_persistent_workers", "needs --dataloader_num_workers"),
        ("--gradient_checkpointing", "cannot checkpoint"),
        ("--folds 1", "2 or more"),
        ("--train_file source.csv", "another name for --target"),
        ("--cache_dir here", "HF_HOME"),
        ("--model_revision v2", "hf download.*--model_name_or_path"),
        ("--do_regression", "--problem_type regression"),
        ("--overwrite_output_dir", "never overwrites"),
    ],
)
def test_what_a_job_cannot_do_is_refused_with_the_remedy(flags, message):
    with pytest.raises(SystemExit, match=message):
        start(flags)
    assert not Path("out").exists()


def test_flags_without_effect_are_named(capsys):
    idle = {
        "--source_epochs 3": "without --source",
        "--hub_model_id me/mine": "without --push_to_hub",
        "--run_name first": "without --report_to",
        "--focal_gamma 1": "without --rule focal",
        "--optim_args a=1": "without --optim",
        "--save_steps 3 --save_strategy no": "without --save_strategy steps",
        "--num_train_epochs 2 --max_steps 3": "beside --max_steps",
        "--warmup_steps 2 --lr_scheduler_type constant": "under --lr_scheduler_type constant",
        "--eval_delay 2 --eval_strategy no": "under --eval_strategy no",
    }
    start(" ".join([*idle, "--batch_eval_metrics --pad_to_max_length false"]))
    printed = capsys.readouterr().out
    for flags, reason in idle.items():
        assert f"{flags.split()[0]} has no effect {reason}." in printed
    assert "--batch_eval_metrics has no effect" in printed and "--pad_to_max_length has no effect" in printed
    assert "Device: cpu in fp32, with 1 process and a total batch size of 32" in printed


def test_a_command_line_of_run_classification_trains_scores_and_predicts():
    for path in Path("target").iterdir():
        rows = pd.read_csv(path).rename(columns={"text": "body", "label": "mood"})
        rows.assign(title="Hi", label="x").to_csv(path, index=False)
    arguments = {
        "model_name_or_path": "cnn",
        **{f"{split}_file": f"target/{split}.csv" for split in ("train", "validation", "test")},
        "text_column_names": "title,body",
        "label_column_name": "mood",
        **dict.fromkeys(["do_train", "do_eval", "do_predict", "use_cpu"], True),
        "model_revision": "main",
        "token": "hf_secret",
        "num_train_epochs": 3,
        "output_dir": "out",
    }
    Path("arguments.json").write_text(json.dumps(arguments))
    main(["train", "arguments.json"])
    results = json.loads(Path("out/all_results.json").read_text())
    assert [results[f"{split}_samples"] for split in ("train", "eval", "test")] == [200, 40, 60]
    assert json.loads(Path("out/config.json").read_text())["iwfit_columns"]["text"] == ["title", "body"]
    predictions = pd.read_csv("out/_iwfit/test.predictions.csv")
    assert (predictions.predicted_label == predictions.mood).mean() == pytest.approx(results["test_accuracy"])
    assert os.environ["HF_TOKEN"] == "hf_secret"
    assert not any(b"hf_secret" in path.read_bytes() for path in Path("out").rglob("*") if path.is_file())


def test_the_models_config_name_is_not_taken_for_the_data_sets():
    with pytest.raises(SystemExit, match="--dataset_config_name"):
        start("--config_name bert-base-cased", data="--dataset_name target")


def test_a_file_of_rows_is_not_taken_for_arguments():
    Path("rows.json").write_text("[]")
    with pytest.raises(SystemExit, match="Pass a file of rows as --target"):
        main(["train", "rows.json"])


@pytest.mark.slow
def test_bad_input_that_the_script_meets_late_is_a_message_too():
    flags = f"{CNN} --target target --metric_for_best_model f1".split()
    command = [sys.executable, ROOT / "examples/run_iwfit.py", *flags]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True, text=True)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert "error: --metric_for_best_model f1 must be accuracy, macro_f1" in done.stderr


def test_every_config_field_is_a_flag_and_the_poolings_are_the_models():
    options = {action.dest: action for action in job_parser(TransferSettings)._actions}
    assert {*vars(start("").weighting), *vars(start("").finetuning)} <= options.keys()
    assert options["pooling"].choices == list(POOLINGS)


def test_help_and_a_mistyped_command_import_no_heavy_library():
    code = f"""
import contextlib, sys, iwfit_command
for words in [["--help"], ["trian"], *([name, "--help"] for name in {list(COMMANDS)})]:
    sys.argv[1:] = words
    with contextlib.suppress(SystemExit):
        iwfit_command.main()
print("imported:", {{"torch", "transformers", "numpy", "datasets"}} & sys.modules.keys())
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True)
    assert done.stdout.count("usage: iwfit") == len(COMMANDS) + 1 and "invalid choice: 'trian'" in done.stderr
    assert done.stdout.endswith("imported: set()\n")


def test_a_console_in_cp1252_shows_other_letters_as_escapes():
    pd.read_csv("source.csv").replace("negative", "zły").to_csv("polish.csv", index=False)
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), encoding="cp1252")) as console:
        with pytest.raises(SystemExit, match="0"):
            main(["train", "--help_all"])
        run("train --model_name_or_path cnn --target polish.csv --max_steps 1 --rule uniform")
    console.flush()
    assert b"--adam_beta1" in console.buffer.getvalue() and b"z\\u0142y" in console.buffer.getvalue()


@pytest.mark.parametrize(("system", "expected"), [("posix", "'my runs\\a'"), ("nt", '"my runs\\a"')])
def test_a_path_is_quoted_for_the_systems_shell(system, expected, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(os, "name", system)
        found = messages.quoted("my runs\\a"), messages.quoted("outputs/run-1")
    assert found == (expected, "outputs/run-1")
