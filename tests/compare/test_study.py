"""The presets, and the example that cuts their data."""

import json
import runpy
import shlex
from pathlib import Path

import pandas as pd
import pytest

from iwfit_hf.cli import main, parse_comparison
from iwfit_hf.compare.planning import Plan

from tests.launching import ROOT

pytestmark = pytest.mark.slow


def cut(line):
    runpy.run_path(str(ROOT / "examples/cut_reviews.py"))["main"](["--scale", "0.0025", *line.split()])
    return {path.relative_to(line.split()[2]): pd.read_parquet(path) for path in Path(line.split()[2]).glob("*/*")}


@pytest.fixture
def downloads(sample):
    """Files in the publishers' formats."""
    source, target = (rows.assign(stars=rows.index % 5 + 1) for rows in sample)
    source.assign(title="t")[["stars", "title", "text"]].to_csv("amazon.csv", index=False, header=False)
    target["date"] = [f"{2014 + row // 75}-03-01 10:00:00" for row in target.index]
    target.assign(stars=target.stars * 1.0).to_json("yelp.json", orient="records", lines=True)
    return target


@pytest.fixture
def reviews(downloads):
    return cut("yelp.json amazon.csv reviews")


def test_the_cut_samples_are_balanced_apart_and_from_their_year(downloads, reviews):
    assert len(reviews) == 10
    assert pd.concat(reviews.values()).text.is_unique
    assert all(rows.label.value_counts().tolist() == [len(rows) // 5] * 5 for rows in reviews.values())
    years = downloads.set_index("text").date.str[:4]
    yelp = {path: rows for path, rows in reviews.items() if "yelp" in str(path)}
    assert all(set(years[rows.text]) == {path.parent.name[5:]} for path, rows in yelp.items())


def test_downloads_that_were_saved_again_give_the_same_samples(reviews):
    for name, before, after in [("amazon.csv", "class_index,title,text\n", ",,\n"), ("yelp.json", "", "\n")]:
        Path(name).write_text(before + Path(name).read_text() + after, encoding="utf-8-sig", newline="\r\n")
    again = cut("yelp.json amazon.csv again")
    assert all(again[path].equals(rows) for path, rows in reviews.items())


def test_dates_that_pandas_saved_as_milliseconds_give_the_same_samples(downloads, reviews):
    dates = pd.to_datetime(downloads.date).astype("datetime64[ms]").astype("int64")
    downloads.assign(date=dates).to_json("yelp.json", orient="records", lines=True)
    again = cut("yelp.json amazon.csv again")
    assert all(again[path].equals(rows) for path, rows in reviews.items())


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("amazon.csv yelp.json out", "It must be the Yelp Open Dataset's reviews"),
        ("tips.json amazon.csv out", "tips.json: its rows have no stars"),
        ("yelp.json source.csv out", "should have 3 columns"),
        ("yelp.json odd.csv out", "row 2 has '4.5' in place of 1 to 5 stars"),
        ("yelp.json amazon.csv out --scale 0.01", "yelp-2016 has only"),
        ("yelp.json amazon.cvs out", "amazon.cvs is not a file"),
    ],
)
def test_a_wrong_download_is_named_and_leaves_no_folder(downloads, line, message, capsys):
    downloads[["text", "date"]].to_json("tips.json", orient="records", lines=True)
    Path("odd.csv").write_text("4,t,good\n4.5,t,better\n")
    with pytest.raises(SystemExit) as stop:
        cut(line)
    assert message in f"{stop.value} {capsys.readouterr().err}"
    assert not Path("out").exists()


def test_a_presets_pooling_reaches_the_lstm_and_leaves_the_cnn_alone(reviews):
    def runs(line):
        return Plan(*parse_comparison(f"--preset small --data_dir reviews --use_cpu --tables {line}".split())).runs

    with pytest.warns(UserWarning, match="Table 4's CNN runs without it"):
        assert runs("4 --pooling last") == runs("4")
    with pytest.raises(ValueError, match="--pooling shapes a new LSTM"):
        runs("1 --model_name_or_path cnn --pooling last")
    assert {run.pretraining_settings.flags["pooling"] for run in runs("1 --pooling last").values()} == {"last"}


def test_the_paper_preset_has_the_papers_sizes_and_tables_share_runs(reviews):
    plan = Plan(*parse_comparison(["--preset", "paper", "--data_dir", "reviews", "--use_cpu"]))
    tables = {table["name"]: table["cells"] for table in plan.layout["tables"]}
    assert list(tables) == ["1", "2", *map(str, range(4, 12)), "figure2"]

    def runs(table, cell):
        return [plan.runs[name] for name in tables[table][cell]["runs"]["soft_mixing"]]

    own, flags = runs("1", 0)[0].settings.job, runs("1", 0)[0].settings.flags
    sizes = own.max_source_samples, own.max_train_samples, own.max_predict_samples, flags["num_train_epochs"]
    assert sizes == (100_000, 10_000, 1000, 50)
    assert [[one.settings.data_seed for one in runs("1", cell)] for cell in range(3)] == [[0] * 5, [1] * 5, [2] * 5]
    assert runs("1", 0) == runs("8", 2) == runs("11", 1) == runs("figure2", 0)
    assert len({runs(table, 0)[0].pretrained_name for table in ("1", "8", "9", "11")}) == 1
    assert [runs("9", cell)[0].settings.job.max_train_samples for cell in range(3)] == [2500, 5000, 7500]
    assert [runs("10", cell)[0].pretraining_settings.job.max_source_samples for cell in range(3)] == [
        25_000,
        50_000,
        75_000,
    ]
    assert runs("11", 0)[0].pretraining_settings.flags["per_device_train_batch_size"] == 32


@pytest.mark.filterwarnings("ignore:A single pass has no history")
def test_a_preset_runs_the_chosen_tables_beside_the_papers_figures(reviews):
    sizes = "--seeds 1 --num_train_epochs 1 --source_epochs 1 --max_source_samples 40 --max_train_samples 40"
    main(shlex.split(f"compare --preset small --data_dir reviews --tables 8 9 {sizes} --output_dir out --jobs 1"))
    text = Path("out/comparison.md").read_text()
    assert "48.23 (+0.25)" in text
    assert "Not run: Table 2, Table 4" in text
    runs = [json.loads(path.read_text()) for path in Path("out/runs").glob("uniform-*")]
    assert sorted(one["train_rows"] for one in runs) == [10, 20, 30, 40, 40, 40]
