"""Cross-validation: each row is scored by a model that never saw it, and the saved model is trained on all of them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import Trainer, TrainerCallback

from iwfit_hf import InputError, InstanceWeightedTrainer, LossHistory, TransferJob
from iwfit_hf.cli import main
from iwfit_hf.jobs import target

from tests.commands import run
from tests.jobs.test_transfer import save_backbone
from tests.launching import ROOT, launch
from tests.tiny import bert

pytestmark = pytest.mark.slow

FLAGS = "--model_name_or_path cnn --target rows.csv --max_seq_length 12 --num_train_epochs 4 --folds 3"
FIXTURE = Path(__file__).parents[1] / "fixtures/v4/folds"


@pytest.fixture(autouse=True)
def rows(sample, files):
    rows = sample[1][:90].assign(id=[f"r{number}" for number in range(1000, 1090)])
    rows.to_csv("rows.csv", index=False)
    return rows


def start(flags):
    return TransferJob.from_command_line(f"{flags} --output_dir out --use_cpu".split())


def scripted(flags, callbacks=()):
    """Run the job as the example does. Return its results and each trainer."""
    job, trainers = start(flags), []

    def build_trainer(arguments):
        configs = {"weighting": job.weighting, "finetuning": job.finetuning}
        trainers.append(InstanceWeightedTrainer(**arguments, **configs, callbacks=list(callbacks)))
        return trainers[-1]

    job.pretrain()
    job.cross_validate(build_trainer)
    trainer = build_trainer(job.trainer_arguments())
    before = job.test_accuracy(trainer)
    trainer.train(job.checkpoint)
    return job.finish(trainer, before), trainers


def assert_same_model(first, second):
    torch.testing.assert_close(*(load_file(f"{one}/model.safetensors") for one in (first, second)), atol=0, rtol=0)


def test_the_score_is_that_of_each_folds_model_on_the_rows_that_it_left_out(rows):
    results, (*folds, final) = scripted(f"{FLAGS} --load_best_model_at_end false --no_calibrate")
    by_id = {row["id"]: row for row in final.train_dataset}
    assert sorted(by_id) == list(rows.id) and results["train_samples"] == results["test_samples"] == 90
    right = {}
    for trainer in folds:
        left_out = [by_id[key] for key in by_id.keys() - {row["id"] for row in trainer.train_dataset}]
        assert 25 <= len(left_out) <= 35
        for row in left_out:
            logits = trainer.model.eval()(input_ids=torch.tensor(row["input_ids"]).long()[None]).logits
            assert row["id"] not in right
            right[row["id"]] = logits.argmax().item() == row["labels"]
    assert (results["folds"], len(right)) == (3, 90)
    assert results["test_accuracy"] == pytest.approx(np.mean(list(right.values())))
    assert not list(Path("out").rglob("fold-*"))


def test_the_command_equals_the_script_and_evaluate_repeats_its_score(capsys):
    results = run(f"train {FLAGS}", "command")
    assert "That is 4 trainings" in capsys.readouterr().out
    assert scripted(FLAGS)[0]["test_accuracy"] == results["test_accuracy"]
    assert_same_model("out", "command")
    main(["evaluate", "command", "--output", "scores.json"])
    assert json.loads(Path("scores.json").read_text())["accuracy"] == pytest.approx(results["test_accuracy"])


def test_labels_that_the_texts_do_not_tell_score_at_chance_and_stop_the_training_early(rows):
    rows.assign(label=np.random.default_rng(0).permutation(rows.label)).to_csv("rows.csv", index=False)
    results = run(f"train {FLAGS} --num_train_epochs 12 --learning_rate 0.005 --metric_for_best_model loss")
    assert results["test_accuracy"] < 0.5 and results["chosen_on_validation"]
    assert results["epochs_trained"] == results["best_epoch"] < 6
    assert set(LossHistory.load("out").to_dataset()["visits"]) == {results["best_epoch"]}


class Interrupt(TrainerCallback):
    def __init__(self, run):
        self.runs_left = run

    def on_train_begin(self, *_, **__):
        self.runs_left -= 1

    def on_epoch_begin(self, args, state, *_, **__):
        if self.runs_left == 0 and state.global_step:
            raise KeyboardInterrupt


@pytest.mark.parametrize(("stopped_run", "runs_left"), [(2, 3), (4, 1)])
def test_a_resumed_job_keeps_its_finished_folds_and_ends_as_an_unbroken_one(stopped_run, runs_left):
    unbroken = run(f"train {FLAGS}", "unbroken")
    with pytest.raises(KeyboardInterrupt):
        scripted(FLAGS, [Interrupt(stopped_run)])
    results, trainers = scripted(f"{FLAGS} --resume_from_checkpoint true")
    assert len(trainers) == runs_left and results["test_loss"] == unbroken["test_loss"]
    assert_same_model("out", "unbroken")


def test_a_stored_job_goes_on_from_its_folds():
    shutil.copytree(FIXTURE, "out")
    shutil.move("out/rows.csv", "rows.csv")
    results, trainers = scripted(f"{FLAGS} --resume_from_checkpoint true")
    assert len(trainers) == 1
    assert results["test_accuracy"] == json.loads((FIXTURE / "expected.json").read_text())["test_accuracy"]


def test_a_script_without_the_call_holds_rows_out_unless_the_user_asked_for_folds(monkeypatch):
    with pytest.raises(InputError, match="job.cross_validate"):
        start(FLAGS).trainer_arguments()
    monkeypatch.setattr(
        "iwfit_hf.jobs.transfer.read_target", lambda *given, **_: target.read_target(*given[:3], folds_by_default=True)
    )
    job = start(FLAGS.removesuffix("--folds 3"))
    trainer = Trainer(**job.trainer_arguments())
    assert len(trainer.train_dataset) == 72 and len(trainer.eval_dataset) == 9
    assert json.loads(Path("out/_iwfit/job.json").read_text())["settings"]["folds"] == 0


def test_corrected_rows_are_scored_in_both_forms(rows):
    wrong = {"negative": "positive", "positive": "neutral", "neutral": "negative"}
    changed = rows[:12].assign(correction=[*rows.label[:10].map(wrong), "(drop)", "(drop)"])
    changed.assign(source_file="rows.csv", source_row=range(2, 14)).to_csv("corrections.csv", index=False)
    results = run(f"train {FLAGS} --corrections corrections.csv")
    assert (results["test_samples"], results["test_samples_as_given"]) == (88, 90)


def test_a_job_that_continues_such_a_model_scores_only_new_rows(sample):
    run(f"train {FLAGS}", "first")
    sample[1][:150].to_csv("rows.csv", index=False)
    results = run(f"train {FLAGS} --model_name_or_path first")
    assert results["train_samples"] == 150 and 40 <= results["test_samples"] <= 60
    main(["evaluate", "out", "--output", "scores.json"])
    assert json.loads(Path("scores.json").read_text())["samples"] == results["test_samples"]


@pytest.mark.parametrize("flags", ["--group_column shop", "--source source.csv --source_epochs 0.2", "--max_steps 7"])
def test_folds_work_beside_other_flags(flags, rows):
    rows.drop(columns="id").assign(shop=["a", "b"] * 45).to_csv("rows.csv", index=False)
    results = run(f"train {FLAGS} {flags}")
    assert results["test_samples"] == 90 and ("test_worst_group_accuracy" in results) == ("group" in flags)


@pytest.mark.parametrize("kind", ["scores", "several"])
def test_folds_score_other_problem_types_in_the_datas_units(kind, rows):
    labels = rows.label.map({"negative": 100.5, "neutral": 200.5, "positive": 300.5}) + np.linspace(0, 1, 90)
    if kind == "several":
        labels = rows.label + np.where(rows.text.str.contains("soup"), ";soup", "")
    rows.assign(label=labels).to_csv("rows.csv", index=False)
    results = run(f"train {FLAGS}")
    if kind == "scores":
        assert results["test_mean_baseline_rmse"] == pytest.approx(labels.std(ddof=0), rel=1e-3)
        assert 10 < results["test_rmse"] < 1.2 * labels.std()
    else:
        assert results["test_samples"] == 90 and results["test_micro_f1"] > 0.3


def test_two_processes_score_as_one_with_twice_the_batch():
    save_backbone(bert().bert)
    flags = f"{FLAGS} --model_name_or_path backbone --optim sgd --learning_rate 0.1 --num_train_epochs 3 --folds 2"
    launch(ROOT / "examples/run_iwfit.py", *flags.split(), "--output_dir", "out", "--use_cpu")
    one = run(f"train {flags} --per_device_train_batch_size 64", "one")
    assert json.loads(Path("out/all_results.json").read_text())["test_loss"] == pytest.approx(one["test_loss"], 1e-4)
