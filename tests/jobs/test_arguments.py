"""Stock flags, divergence, and the files that a job reads and leaves."""

import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import trainer_pt_utils

from iwfit_hf import InstanceWeightedTrainer, LossHistory, report_table
from iwfit_hf.cli import main
from iwfit_hf.jobs import stages

from tests.commands import run, served_accuracy
from tests.jobs.test_transfer import save_backbone
from tests.tiny import bert, make, rows

SMALL = "--target target --max_train_samples 64 --max_seq_length 9 --num_train_epochs 2 --rule loss"
QUICK = f"train --model_name_or_path cnn {SMALL}"


def weights(folder):
    return load_file(f"{folder}/model.safetensors")


def test_flags_that_only_change_how_rows_are_scored_leave_the_job_as_it_is(capsys):
    plain = run(f"{QUICK} --no_calibrate", "plain")
    assert "eval_runtime" not in capsys.readouterr().out
    collecting = "--batch_eval_metrics --eval_use_gather_object --eval_do_concat_batches false --dataloader_drop_last"
    for out, flags in [("a", f"{collecting} --include_for_metrics inputs loss"), ("b", "--bf16_full_eval")]:
        found = run(f"{QUICK} {flags} --no_calibrate --log_level info", out)
        torch.testing.assert_close(weights(out), weights("plain"), atol=0, rtol=0)
        assert found["eval_loss"] == pytest.approx(plain["eval_loss"], abs=0.02 if out == "b" else 1e-6)
    assert "eval_runtime" in capsys.readouterr().out
    run(f"{QUICK} --log_level warning --max_steps 1")  # Trainer has left that level on


def test_half_precision_evaluation_leaves_the_model_as_it_was(tmp_path):
    trainer = make(tmp_path, fp16_full_eval=True)
    assert trainer.predict(rows(4)).predictions.dtype == np.float16
    torch.testing.assert_close(trainer.model.state_dict(), bert().state_dict(), atol=0, rtol=0)


def test_a_language_model_is_saved_in_full_precision():
    run(f"ulmfit {SMALL} --max_lm_samples 40 --lm_epochs 1 --bf16_full_eval")
    assert {part.dtype for part in weights("out/_stages/target").values()} == {torch.float32}


@pytest.mark.parametrize(
    "line",
    [
        f"{QUICK} --learning_rate 1e30",
        f"{QUICK} --learning_rate 1e30 --eval_strategy no --source source.csv",
        f"ulmfit {SMALL} --max_lm_samples 40 --lm_learning_rate 1000",
    ],
)
def test_a_run_that_diverges_stops_and_leaves_no_results(line):
    with pytest.raises(SystemExit, match="Training diverged.*Try a lower learning rate"):
        run(line)
    assert not list(Path("out").rglob("all_results.json"))


def test_an_unknown_metric_is_refused_before_training():
    with pytest.raises(SystemExit, match="must be accuracy, macro_f1, balanced_accuracy or loss"):
        run(f"{QUICK} --metric_for_best_model f1 --source source.csv")
    assert not Path("out/_stages").exists()


def test_one_large_score_is_no_divergence():
    prices = [9999 if row == 210 else 10 * (row % 4) + row / 400 for row in range(260)]
    texts = [f"size{row % 4} item {row}" for row in range(260)]
    parts = ["train"] * 200 + ["validation"] * 30 + ["test"] * 30
    pd.DataFrame({"text": texts, "score": prices, "part": parts}).to_csv("prices.csv", index=False)
    results = run("train --target prices.csv --split_column part --model_name_or_path cnn --num_train_epochs 1")
    assert results["eval_rmse"] > 1000 > results["test_rmse"] and results["rule"] == "uniform"


def test_pretraining_keeps_its_most_accurate_epoch_before_a_target_of_scores():
    pd.read_csv("target/train.csv").assign(label=np.linspace(0, 1, 200)).to_csv("scores.csv", index=False)
    run("train --model_name_or_path cnn --source source.csv --source_epochs 3 --target scores.csv --max_steps 1")
    log = LossHistory.load("out/_stages/source").notes.log_history
    accuracies = [entry["eval_accuracy"] for entry in log if "eval_accuracy" in entry]
    args = torch.load("out/_stages/source/training_args.bin", weights_only=False)
    assert (args.metric_for_best_model, args.greater_is_better) == ("accuracy", True)
    assert served_accuracy("out/_stages/source", "source.csv") > min(accuracies) + 0.1


@pytest.mark.parametrize(("flags", "is_kept"), [("", False), ("--save_total_limit 1", True)])
def test_a_finished_job_keeps_only_the_checkpoints_that_were_asked_for(flags, is_kept):
    run(f"{QUICK} {flags}")
    assert bool(list(Path("out").glob("checkpoint-*"))) == is_kept


@pytest.mark.parametrize("line", [QUICK, f"ulmfit {SMALL} --lm_epochs 0"])
def test_test_rows_of_unknown_words_are_pointed_out(line):
    Path("target/test.csv").write_text("text,label\nDie Suppe war kalt,negative\nSehr gutes Brot,positive\n")
    with pytest.warns(UserWarning, match="the test rows"):
        run(f"{line} --max_steps 1")


def test_pretraining_skips_no_padding_if_asked_not_to(monkeypatch):
    seen = []
    monkeypatch.setattr(
        stages, "InstanceWeightedTrainer", lambda **given: seen.append(given) or InstanceWeightedTrainer(**given)
    )
    run(f"{QUICK} --source source.csv --source_epochs 0.1 --no_skip_padding --average_parameters")
    assert [(one["finetuning"].skip_padding, one["finetuning"].average_parameters) for one in seen] == [(False, False)]


def test_scoring_never_copies_the_earlier_batches(monkeypatch):
    monkeypatch.delattr(trainer_pt_utils, "nested_concat")
    assert run(f"{QUICK} --per_device_eval_batch_size 8")["test_samples"] == 60


def test_files_follow_the_umask_and_a_damaged_one_is_named():
    before = os.umask(0o027)
    try:
        run(f"{QUICK} --source source.csv --source_epochs 0.1 --average_parameters")
        main(["report", "out"])
    finally:
        os.umask(before)
    files = [path for path in Path("out").rglob("*") if path.is_file() and path.suffix != ".lock"]
    assert {path.stat().st_mode & 0o777 for path in files} == {0o640}
    assert len(LossHistory.load("out")) == 64

    predict, report = ["predict", "copy", "source.csv"], ["report", "copy"]
    for name in ("config.json", "tokenizer.json", "model.safetensors", "_iwfit/rows.parquet"):
        shutil.copytree("out", "copy", dirs_exist_ok=True)
        Path("copy", name).write_bytes(Path("out", name).read_bytes()[:-20])
        with pytest.raises(SystemExit, match=f"copy/{name} is damaged"):
            main(report if "/" in name else predict)


def test_a_report_that_fails_leaves_the_earlier_one(monkeypatch):
    run(QUICK)
    main(["report", "out"])
    page = Path("out/_iwfit/report.html").read_bytes()
    monkeypatch.setattr("iwfit_hf.report.writing.render", lambda *_: "half of it \ud800")
    with pytest.raises(UnicodeEncodeError):
        main(["report", "out"])
    assert Path("out/_iwfit/report.html").read_bytes() == page
    assert not list(Path("out/_iwfit").glob(".*"))


def test_a_backbone_that_lacks_weights_or_a_vocabulary_is_refused():
    save_backbone(bert())
    kept = {name: part for name, part in weights("backbone").items() if "word_embeddings" not in name}
    save_file(kept, "backbone/model.safetensors", {"format": "pt"})
    with pytest.raises(SystemExit, match="backbone lacks the weights bert.embeddings.word_embeddings.weight"):
        run(f"train --model_name_or_path backbone {SMALL}")
    for path in Path("backbone").glob("tokenizer*"):
        path.unlink()
    with pytest.raises(SystemExit, match="backbone has no vocabulary"):
        run(f"train --model_name_or_path backbone {SMALL}", "other")


def test_the_history_and_the_report_have_the_files_own_ids_however_their_column_is_spelt():
    rows = pd.read_csv("source.csv").assign(ID=lambda rows: [f"key{number * 7}" for number in rows.index])
    rows.to_csv("rows.csv", index=False)
    run(f"{QUICK} --target rows.csv")
    table = report_table("out")
    assert list(table.text) == list(rows.set_index("ID").text[table.id]) and table.split.nunique() == 3
    assert set(LossHistory.load("out").to_pandas().index) == set(table.id[table.split == "train"])
