"""A shortcut is found and mended from the command line."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from iwfit_hf import LossHistory, TransferJob
from iwfit_hf.cli import main

from tests.commands import run

TRAIN = "train --target merged --model_name_or_path cnn --rule uniform --num_train_epochs 3 --seed 1"


def reviews(count, rare_share, seed):
    """Every word but one shows the source, and the source usually gives the label away."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(2, size=count)
    sources = labels ^ (rng.random(count) < rare_share)
    texts = [
        " ".join([*(f"s{source}w{word}" for word in rng.integers(12, size=6)), f"c{label}w{rng.integers(30)}"])
        for source, label in zip(sources, labels)
    ]
    return pd.DataFrame(
        {"text": texts, "label": np.array(["bad", "good"])[labels], "source": np.array(["shop", "cafe"])[sources]}
    )


@pytest.fixture(autouse=True)
def merged(files):
    Path("merged").mkdir()
    for seed, (name, count, rare_share) in enumerate(
        [("train", 800, 0.05), ("validation", 400, 0.1), ("test", 400, 0.5)]
    ):
        reviews(count, rare_share, seed).to_csv(f"merged/{name}.csv", index=False)


def worst_group(folder):
    main(["evaluate", folder, "--by", "source", "--output", f"{folder}.json"])
    return json.loads(Path(f"{folder}.json").read_text())["worst_group_accuracy"]


@pytest.mark.slow
def test_a_job_names_the_neglected_group_which_its_flag_mends_and_its_hard_rows_show(capsys):
    run(TRAIN, "plain")
    assert "--group_column source" in capsys.readouterr().out
    main(["report", "plain"])
    assert "--group_column source" in Path("plain/_iwfit/report.html").read_text("utf-8")
    table = pd.read_csv("plain/_iwfit/report.csv").query("split == 'train'")
    is_rare = (table.source == "cafe") != (table.label == "good")
    assert table.likely_wrong[is_rare].mean() < 0.25
    capsys.readouterr()

    results = run(f"{TRAIN} --group_column source", "balanced")
    printed = capsys.readouterr().out
    assert "Train again with" not in printed
    assert f"The worst group has an accuracy of {results['test_worst_group_accuracy']:.1%}" in printed
    log = [entry for entry in LossHistory.load("balanced").notes.log_history if "eval_loss" in entry]
    by_epoch = re.findall(r"(?m)^  epoch \d .* worst group's accuracy (.*), smoothed .*$", printed)
    assert by_epoch == [f"{entry['eval_worst_group_accuracy']:.1%}" for entry in log] != []
    assert worst_group("balanced") == results["test_worst_group_accuracy"] > worst_group("plain") + 0.2

    run(f"{TRAIN} --weights_from plain", "second")
    main(["report", "second"])
    table = pd.read_csv("second/_iwfit/report.csv").query("split == 'train'")
    is_rare = (table.source == "cafe") != (table.label == "good")
    assert table.last_weight[is_rare].median() > 5 * table.last_weight[~is_rare].median()


@pytest.mark.parametrize(
    ("flags", "averages"),
    [("", False), ("--group_column source", True), ("--group_column source --num_train_epochs 3", False)],
)
def test_a_word_model_that_stops_early_averages_its_parameters_under_group_weights(flags, averages):
    job = TransferJob.from_command_line(f"--target merged --model_name_or_path cnn {flags} --use_cpu".split())
    assert job.finetuning.average_parameters == averages


@pytest.mark.parametrize(
    ("flags", "metric"),
    [("", "smoothed_worst_group_accuracy"), ("--metric_for_best_model worst_group_accuracy", "worst_group_accuracy")],
)
def test_the_best_epoch_goes_by_the_smoothed_worst_group_unless_the_user_names_a_metric(flags, metric):
    job = TransferJob.from_command_line(f"{TRAIN} --group_column source {flags} --use_cpu".split()[1:])
    assert job.args.metric_for_best_model == metric
