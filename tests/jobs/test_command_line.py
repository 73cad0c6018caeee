"""The help, what reaches the terminal, and how a command ends when it is stopped or the disk is full."""

import errno
import os
import resource
import signal
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
import pytest

from iwfit_hf import InputError, InstanceWeightedTrainer, TransferJob
from iwfit_hf.cli import COMMANDS, main
from iwfit_hf.data import tables

from tests.commands import run

QUICK = "train --model_name_or_path cnn --target target --max_steps 1 --rule uniform"


def test_the_help_is_short_and_help_all_has_every_flag(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    printed = {}
    for flag in ("--help", "--help_all"):
        with pytest.raises(SystemExit, match="0"):
            main(["train", flag])
        printed[flag] = capsys.readouterr().out
    assert len(printed["--help"].splitlines()) <= 48
    assert printed["--help"].split("flags:")[1].split()[0] == "--target"
    assert "--group_column" in printed["--help"] and "Example" not in printed["--help"]
    for flag in ("--adam_beta1", "--fit_head_first", "--source_encoding", "--focal_gamma"):
        assert flag in printed["--help_all"] and flag not in printed["--help"]
    assert "The exponent of `focal`" in printed["--help_all"]


def predict_raising(error, monkeypatch):
    def command(argv):
        raise error

    monkeypatch.setitem(COMMANDS, "predict", (command, ""))
    main(["predict"])


@pytest.mark.parametrize(
    "error", [ValueError("a bug"), KeyError("a bug"), ImportError("a bug"), OSError(errno.EBADF, "a bug")]
)
def test_a_bug_keeps_its_traceback(error, monkeypatch):
    with pytest.raises(type(error), match="a bug"):
        predict_raising(error, monkeypatch)


@pytest.mark.parametrize("error", [InputError("the cause"), PermissionError(errno.EACCES, "the cause", "out")])
def test_a_users_error_is_a_message_unless_its_traceback_is_asked_for(error, monkeypatch):
    with pytest.raises(SystemExit, match="^error: .*the cause"):
        predict_raising(error, monkeypatch)
    monkeypatch.setenv("IWFIT_TRACEBACK", "1")
    with pytest.raises(type(error)):
        predict_raising(error, monkeypatch)


def test_a_path_that_is_missing_or_cannot_be_made_is_a_message():
    with pytest.raises(SystemExit, match="There is no file or folder absent.csv"):
        run(f"{QUICK} --target absent.csv")
    with pytest.raises(SystemExit, match="^error: .*source.csv"):
        run(QUICK, "source.csv/out")


def test_a_labels_terminal_escapes_are_shown_as_text(capsys):
    pd.read_csv("source.csv").replace("neutral", "\x1b[31mRED").to_csv("red.csv", index=False)
    run(f"{QUICK} --target red.csv")
    main(["evaluate", "out"])
    printed = capsys.readouterr().out
    assert "\x1b" not in printed and "\\x1b[31mRED" in printed


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_stopped_command_says_so_in_one_line_and_leaves_no_file(number, monkeypatch, capsys):
    def stopping(path):
        with atomically(path) as partial:
            partial.write_text("half")
            signal.raise_signal(number)
            yield partial

    run(QUICK)
    atomically, before, handler = tables.atomically, os.listdir(), signal.getsignal(number)
    monkeypatch.setattr(tables, "atomically", contextmanager(stopping))
    capsys.readouterr()
    with pytest.raises(SystemExit, match=str(128 + number)):
        main(["predict", "out", "source.csv"])
    assert capsys.readouterr().err == "Interrupted. Finished files are whole. To go on, repeat the command.\n"
    assert (os.listdir(), signal.getsignal(number)) == (before, handler)


@contextmanager
def room_for(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("size", [400_000, 1_200_000])  # too little for the model, and for the optimizer
def test_a_full_disk_names_the_place_and_the_way_on(size):
    with room_for(size), pytest.raises(SystemExit, match="Writing out.* failed.*--resume_from_checkpoint true"):
        run(QUICK)
    with pytest.warns(UserWarning, match="passed over"):
        run(f"{QUICK} --resume_from_checkpoint true")
    with room_for(10_000), pytest.raises(SystemExit, match="Writing labels.jsonl failed"):
        main(["predict", "out", "source.csv", "--output", "labels.jsonl"])
    assert not list(Path().glob("*labels*"))


def test_a_jobs_guards_hold_without_a_call_of_test_accuracy():
    job = TransferJob.from_command_line([*QUICK.split()[1:], "--learning_rate", "1e30", "--max_steps", "5"])
    with pytest.raises(ValueError, match="Training diverged"):
        InstanceWeightedTrainer(**job.trainer_arguments(), weighting="uniform").train()


def test_the_help_of_compare_has_its_own_folder_and_no_flag_that_it_refuses(capsys):
    with pytest.raises(SystemExit):
        main(["compare", "--help"])
    printed = capsys.readouterr().out
    assert "outputs/compare" in printed and "--methods" in printed
    assert "--folds" not in printed and "--push_to_hub" not in printed
