import json
import multiprocessing
import os
import select
import shlex
import shutil
import time
from dataclasses import replace
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
from transformers import pipeline

from iwfit_hf.cli import main, parse_comparison
from iwfit_hf.compare import command, running, storage, tables
from iwfit_hf.compare.planning import Plan
from iwfit_hf.compare.summary import summarize
from iwfit_hf.jobs.folder import lock

from tests.commands import forked, holding, run, snapshot

pytestmark = pytest.mark.slow

ALONE = "--model_name_or_path cnn --target target --num_train_epochs 2 --max_seq_length 9"
BOTH = f"{ALONE} --source source.csv --source_epochs 1"


def compare(line, out="out"):
    main(["compare", "--output_dir", out, "--jobs", "1", "--use_cpu", *shlex.split(line)])
    return json.loads(Path(out, "comparison.json").read_text())["tables"][0]["cells"][0]["methods"]


def stored(pattern, out="out"):
    return [json.loads(path.read_text()) for path in sorted(Path(out, "runs").glob(pattern))]


def outcomes(pattern, out="out"):
    return [[one[key] for key in ("best", "last", "curves")] for one in stored(pattern, out)]


def test_each_method_scores_what_the_main_job_scores(in_full, capsys):
    flags = f"{BOTH} --num_train_epochs 4 --metric_for_best_model loss --greater_is_better true"  # so best is not last
    found = compare(f"{flags} --methods tgt_only src_only all stock loss+epsilon=0 --seeds 7 8")
    printed = capsys.readouterr().out
    assert list(found) == ["uniform", "tgt_only", "src_only", "all", "stock", "loss+epsilon=0"]
    assert "that will take about" in printed
    assert "`stock` against `uniform`: at the best epoch, no measurable difference" in printed
    assert "| `loss+epsilon=0` | 2 |" in Path("out/comparison.md").read_text()
    assert sorted(path.name for path in Path("out/figures").iterdir()) == ["differences-own.png", "epochs-1.png"]

    (stage,) = Path("out/_pretrained").iterdir()
    alone = flags.replace("--source source.csv", "") + " --seed 8"
    tuned = f"train {alone} --model_name_or_path {stage} --rule loss --epsilon 0"
    best, last = run(tuned, "best"), run(f"{tuned} --save_strategy no", "last")
    second = stored("loss-*")[1]
    assert second["best"]["epoch"] == best["best_epoch"] < second["last"]["epoch"] == 4
    assert [second[when]["test_accuracy"] for when in ("best", "last")] == [
        one["test_accuracy"] for one in (best, last)
    ]
    assert found["src_only"]["best"]["mean"] == best["test_accuracy_before"]
    scratch = run(f"train {alone} --rule uniform", "scratch")
    assert stored("tgt_only-*")[1]["best"]["test_accuracy"] == scratch["test_accuracy"]
    assert stored("all-*")[0]["train_rows"] == 200 + 270
    assert outcomes("stock-*") == outcomes("uniform-*")

    scores, plain = ([one["last"]["test_accuracy"] for one in stored(name)] for name in ("loss-*", "uniform-*"))
    last = found["loss+epsilon=0"]["last"]
    assert last["standard_error"] == pytest.approx(abs(scores[0] - scores[1]) / 2)
    assert last["difference"]["mean"] == pytest.approx(np.mean(scores) - np.mean(plain))


def test_methods_share_rows_flips_and_batch_order_and_seeds_share_the_sample(monkeypatch):
    seen, compute_loss = {}, running.InstanceWeightedTrainer.compute_loss

    def spy(self, model, inputs, *args, **kwargs):
        if model.training:
            batch = zip(map(tuple, inputs["input_ids"].tolist()), inputs["labels"].tolist())
            seen.setdefault((self.weighting.rule, self.args.seed), []).extend(batch)
        return compute_loss(self, model, inputs, *args, **kwargs)

    monkeypatch.setattr(running.InstanceWeightedTrainer, "compute_loss", spy)
    compare(f"{ALONE} --methods loss+test_every_epoch --seeds 2 --data_seed 3 --max_train_samples 50 --flip_labels .3")
    assert seen["uniform", 0] == seen["loss", 0]
    first, second = ([text for text, _ in seen["uniform", seed]] for seed in (0, 1))
    assert first != second
    assert sorted(first) == sorted(second)
    assert sorted(seen["uniform", 0]) != sorted(seen["uniform", 1])


def test_flips_reach_the_validation_rows_and_not_the_test_rows():
    flags = f"{ALONE} --max_seq_length 30 --num_train_epochs 6 --methods uniform --seeds 1 --flip_labels 0.25"
    found = compare(flags)["uniform"]["last"]
    assert found["mean"] > 0.8 > found["validation_accuracy"]
    assert compare(f"{flags} --validation_only")["uniform"]["last"]["mean"] == found["validation_accuracy"]
    assert "These are validation scores" in Path("out/comparison.md").read_text()


def add_shops(names):
    for path in Path("target").iterdir():
        rows = pd.read_csv(path)
        rows.assign(Shop=np.resize(names, len(rows))).to_csv(path, index=False)


def test_the_worst_group_is_the_lowest_accuracy_of_a_value_and_a_class():
    add_shops(["north", "south", "South "])
    flags = f"{ALONE} --max_seq_length 30 --num_train_epochs 4"
    found = compare(f"{flags} --methods loss --seeds 2 --by shop")
    rows = pd.read_csv("target/test.csv")
    keys = [rows.Shop.str.strip().str.lower(), rows.label]
    correct = [pd.Series(storage.unpack(result["last"]["correct"], 60)) for result in stored("loss-*")]
    worst = np.mean([seed.groupby(keys).mean().min() for seed in correct])
    assert found["loss"]["last"]["worst_group"]["mean"] == pytest.approx(worst)
    assert 0 < worst < found["loss"]["last"]["mean"]
    assert len(found["loss"]["last"]["groups"]) == 2 * 3
    assert "worst group, best and last" in Path("out/comparison.md").read_text()


def test_every_method_is_scored_by_the_group_column_of_one():
    add_shops(["north", "south"])
    found = compare(f"{BOTH} --methods uniform+group_column=shop src_only all stock --seeds 1")
    assert all("worst_group" in method["best"] for method in found.values())


def test_flipped_labels_move_no_row_to_another_group():
    add_shops(["north", "south"])
    compare(f"{ALONE} --methods uniform --seeds 2 --by shop --validation_only --flip_labels 0.3")
    first, second = stored("*")
    assert first["groups"] == second["groups"]


def test_of_many_groups_only_the_worst_are_drawn():
    cell = summarize(Path(__file__).parents[1] / "fixtures/v1/comparison")["tables"][0]["cells"][0]
    cell["groups"] = {str(number): 5 for number in range(500)}
    for scores in (method[epoch] for method in cell["methods"].values() for epoch in ("best", "last")):
        scores["groups"] = {name: {**scores, "mean": 1 - int(name) / 500} for name in cell["groups"]}
    labels = tables._epochs_figure(cell, "uniform").axes[1].get_yticklabels()
    assert {int(label.get_text().partition(",")[0]) for label in labels} == set(range(488, 500))


def test_the_estimate_adds_pretraining_to_the_runs_and_follows_the_pace_so_far(monkeypatch, capsys):
    monkeypatch.setattr(running.Measurement, "pretraining_seconds", lambda *_: 29)
    monkeypatch.setattr(running.Measurement, "run_seconds", lambda *_: 10)
    run_item = command._run_item
    monkeypatch.setattr(command, "_run_item", lambda item: replace(run_item(item), seconds=59))
    compare(f"{BOTH} --methods uniform --seeds 2")
    printed = capsys.readouterr().out
    assert "will take about 49 s" in printed
    assert "took 59 s; about 40 s to go" in printed


def test_scoring_every_epoch_leaves_the_run_as_it_is():
    compare(f"{ALONE} --methods uniform+average_parameters uniform+average_parameters+test_every_epoch --seeds 1")
    plain, traced = sorted(
        (one for one in stored("*") if one["settings"].get("average_parameters")),
        key=lambda one: one["curves"]["test"],
    )
    assert (plain["best"], plain["last"]) == (traced["best"], traced["last"])
    assert traced["curves"]["test"][-1] == plain["last"]["test_accuracy"]


def test_rows_stay_in_order_and_complete_under_length_grouping_and_drop_last():
    loading = "--train_sampling_strategy group_by_length --dataloader_drop_last --per_device_eval_batch_size 16"
    compare(f"{ALONE} --max_seq_length 30 {loading} --methods uniform --seeds 1 --num_train_epochs 1")
    run(f"train {ALONE} --max_seq_length 30 {loading} --rule uniform --seed 0 --num_train_epochs 1", "job")
    rows = pd.read_csv("target/test.csv")
    served = pipeline("text-classification", "job")(list(rows.text))
    expected = (rows.label == [row["label"] for row in served]).tolist()
    assert 0 < sum(expected) < 60
    assert storage.unpack(stored("*")[0]["last"]["correct"], 60).tolist() == expected


def test_finished_runs_are_kept_and_other_settings_or_data_never_mix(capsys):
    flags = f"{BOTH} --methods uniform --seeds 1"
    compare(flags)
    before = snapshot("out/runs") | snapshot("out/_pretrained")
    shutil.copytree("target", "moved/target")
    compare(f"{flags} --target moved/target --disable_tqdm true")
    assert "1 of the 1 runs are in out already" in capsys.readouterr().out
    assert compare(f"{flags} --num_train_epochs 1")["uniform"]["last"]["epoch"] == 1
    assert len(list(Path("out/_pretrained").iterdir())) == 1
    pd.read_csv("target/train.csv")[:150].to_csv("target/train.csv", index=False)
    assert compare(flags)["uniform"]["seeds"] == [0]
    assert sorted(one["train_rows"] for one in stored("*")) == [150, 200, 200]
    assert before.items() <= snapshot("out").items()


def test_another_pretrained_model_is_refused_and_the_same_one_is_made_again():
    compare(f"{BOTH} --methods uniform --seeds 1")
    shutil.rmtree("out/_pretrained")
    assert compare(f"{BOTH} --methods uniform --seeds 2")["uniform"]["seeds"] == [0, 1]
    (weights,) = Path("out/_pretrained").glob("*/model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-1] + b"?")
    with pytest.raises(SystemExit, match="is not the model that the finished run"):
        compare(f"{BOTH} --methods uniform --seeds 3")


def test_a_killed_parallel_comparison_goes_on_to_the_result_of_a_serial_one(capsys, monkeypatch):
    flags = f"{BOTH} --methods loss --seeds 2"
    context = multiprocessing.get_context("fork")
    monkeypatch.setattr(multiprocessing, "get_context", lambda _: context)  # Spawned workers import torch anew.
    reader, writer = os.pipe()
    process = forked(compare, f"{flags} --jobs 2")
    os.close(writer)
    while process.is_alive() and not list(Path("out/runs").glob("*.json")):
        time.sleep(0.02)
    process.kill()
    assert select.select([reader], [], [], 120)[0]  # The workers hold the pipe open until they too have ended.
    early = {path: path.stat().st_mtime_ns for path in Path("out/runs").glob("*.json")}
    assert 0 < len(early) < 4
    main(["report", "out"])
    assert f"Only {len(early)} of its 4 runs have finished" in capsys.readouterr().out
    compare(flags)
    compare(flags, "serial")
    assert outcomes("*.json") == outcomes("*.json", "serial")
    assert early == {path: path.stat().st_mtime_ns for path in early}


def test_no_run_is_kept_from_a_file_that_was_saved_meanwhile(monkeypatch, capsys):
    run_method, saved = running.run_method, Path("target/train.csv")

    def then_save(*arguments):
        run_method(*arguments)
        saved.write_text(saved.read_text().replace("negative", "neutral", 5))

    monkeypatch.setattr(running, "run_method", then_save)
    with pytest.raises(SystemExit, match="These failed.*uniform-seed1"):
        compare(f"{ALONE} --methods uniform --seeds 2")
    assert "Since the comparison began, the file train.csv of --target differs" in capsys.readouterr().out
    assert [one["seed"] for one in stored("*")] == [0]


def test_a_default_that_is_passed_names_another_run_where_the_recipe_would_replace_it():
    line = "--target target --use_cpu --seeds 1 --methods uniform+learning_rate=5e-5 uniform+average_parameters"
    assert len(Plan(*parse_comparison(line.split())).runs) == 3


def test_a_target_alone_is_compared_with_the_default_jobs_model_and_rule():
    runs = Plan(*parse_comparison(["--target", "target", "--use_cpu"])).runs.values()
    assert {(run.settings.job.model_name_or_path, run.settings.weighting.rule) for run in runs} == {
        ("auto", "uniform"),
        ("auto", "noise_robust"),
    }


def test_a_method_that_has_changed_gets_no_new_seeds_in_an_earlier_releases_folder():
    shutil.copytree(Path(__file__).parents[1] / "fixtures/v3/comparison", "out")
    line = f"{ALONE} --use_cpu --output_dir out --methods noise_robust uniform+group_column=shop --seeds 2"
    plan = Plan(*parse_comparison(line.split()))
    runs = list(plan.runs.values())[2:]
    assert [run.settings.weighting.keep_class_shares for run in runs] == [None, None, False, False]
    assert len(command.Comparison(plan).pending) == 6
    shutil.copy(next(Path("out/runs").iterdir()), storage.run_path(Path("out"), runs[2].name))
    with pytest.raises(ValueError, match="uniform-seed1.* weighted otherwise than its finished seeds"):
        command.Comparison(plan)


def test_copies_among_the_scored_rows_are_recorded():
    rows = pd.read_csv("target/test.csv")
    pd.concat([rows[:20], rows[3:4].assign(text=f"Hi team, {rows.text[3]}")]).to_csv("target/test.csv", index=False)
    compare(f"{ALONE} --methods uniform --seeds 1")
    assert stored("*")[0]["same_cluster"] == [[3, 20]]


def test_a_comparison_is_refused_while_another_has_its_folder():
    with (
        holding(lambda: lock(Path("out"), "_work/job.lock")),
        pytest.raises(SystemExit, match="Another job is using out"),
    ):
        compare(ALONE)
    assert not Path("out/plan.json").exists()


def test_a_failed_run_costs_no_other():
    with pytest.raises(SystemExit, match="These failed.*loss-seed0"):
        compare(f"{ALONE} --methods loss+weight_column=absent focal focal+learning_rate=1e30 --seeds 1")
    assert [one["method"] for one in stored("*")] == ["focal", "uniform"]


def test_a_dry_run_trains_nothing(capsys):
    main(["compare", *f"{BOTH} --dry_run --output_dir out --jobs 1".split()])
    assert "Runs to do: 10, and pre-trainings: 1" in capsys.readouterr().out
    assert {path.name for path in Path("out").iterdir()} == {"_work", ".gitignore"}
    assert {"_work/", "_pretrained/"} <= set(Path("out/.gitignore").read_text().split())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--methods soft_mixin", 'Did you mean "soft_mixing"'),
        ("--methods all", "needs a --source"),
        ("--methods loss+max_eval_samples=5", "Methods share max_eval_samples"),
        ("--methods loss+epsilon=-1", "epsilon=-1.0 must be"),
        ("--seeds 0", "one number is a count"),
        ("--seeds 1 -1", "Several are seeds"),
        ("--folds 3", "Leave out --folds"),
        ("--methods loss+keep_together=none", "Methods share keep_together"),
        ("--push_to_hub", "no fine-tuned model to push"),
        ("--eval_strategy no", "validates after every epoch"),
        ("--tables 1", "belong to a preset"),
        ("--preset small", "from --data_dir"),
        ("--label_column stars", "stars"),
        ("--by shop", '--by "shop" is not among the columns'),
        ("--by source_row", '--by "source_row" has 60 different values'),
        ("--output_dir target/out", "would be read as data"),
        ("--output_dir source.csv", "is a file"),
    ],
)
def test_bad_input_stops_the_command_before_any_run(flags, message):
    with pytest.raises(SystemExit, match=message):
        compare(f"{ALONE} {flags}")
    assert not stored("*")


def test_a_folder_with_other_peoples_figures_is_refused():
    Path("out/figures").mkdir(parents=True)
    with pytest.raises(SystemExit, match="holds figures"):
        compare(ALONE)


@pytest.mark.filterwarnings("ignore:A single pass has no history")
def test_names_stay_text_in_the_table_and_the_figures(in_full):
    name = r"<b>$\oops$|[x]"
    shutil.copytree("target", name)
    compare(f"{ALONE} --target '{name}' --seeds 1 --num_train_epochs 1")
    assert r"\<b\>\$\\oops\$\|\[x\]" in Path("out/comparison.md").read_text()


@pytest.mark.parametrize(
    ("method", "epoch", "told"), [("variance+epsilon=1", 2, True), ("variance", 2.5, False), ("loss", 1, False)]
)
def test_the_verdict_says_when_the_best_epoch_precedes_the_history(method, epoch, told):
    summary = summarize(Path(__file__).parents[1] / "fixtures/v1/comparison")
    methods = summary["tables"][0]["cells"][0]["methods"]
    methods[method] = methods.pop("loss")
    methods[method]["best"]["epoch"] = epoch
    assert (f"by epoch 2, as for `{method}`" in tables.markdown(summary)) == told


def test_each_worker_gets_one_of_the_visible_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,2")
    monkeypatch.setattr(command.torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(command, "ProcessPoolExecutor", lambda jobs, context, start, arguments: arguments[0])
    queue = command.Workers(3, command.visible_gpus()).pool
    assert [queue.get() for _ in range(3)] == ["5", "2", "5"]


def test_groups_of_rows():
    def split(texts, labels=None):
        rows = datasets.Dataset.from_dict({"text": texts, "label": labels or [0] * len(texts)})
        return rows.cast_column("label", datasets.ClassLabel(names=["usual", "odd"]))

    words = running.words_of_source(split(["The battery, the screen"]), split(["the soup"]))
    test = split(["THE soup!", "soup with a Battery.", "new"], [1, 0, 1])
    assert running.by_words(test, words)["target-only"].tolist() == [True, False, True]
    assert running.rare_class(split(["a"] * 6, [0] * 5 + [1]), test)["rare class odd"].tolist() == [
        True,
        False,
        True,
    ]
    assert running.rare_class(split(["a"] * 5, [0] * 4 + [1]), test) == {}
