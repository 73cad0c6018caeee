import json
import re
import shutil
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

from iwfit_hf import InstanceWeightedTrainer, LossHistory, TransferJob, train_word_tokenizer
from iwfit_hf.evaluation.problems import SingleLabelProblem
from iwfit_hf.jobs.heads import match_outputs

from tests.commands import run, served_accuracy, snapshot
from tests.launching import ROOT, launch, python
from tests.step.test_tasks import gpt2
from tests.tiny import assert_same_history, bert

pytestmark = pytest.mark.slow

QUICK = "train --model_name_or_path cnn --target target --num_train_epochs 1"


def save_backbone(model, folder="backbone"):
    model.save_pretrained(folder)
    train_word_tokenizer(pd.read_csv("target/train.csv").text, 30).save_pretrained(folder)


def job(line):
    return TransferJob.from_command_line([*line.split()[1:], "--output_dir", "out", "--use_cpu"])


@pytest.mark.parametrize("model", ["lstm", "cnn", "bert", "gpt2"])
def test_pipeline_gives_the_reported_accuracy_of_the_best_epoch(model, capsys):
    save_backbone(bert().bert, "bert")
    save_backbone(gpt2(), "gpt2")
    results = run(
        f"train --model_name_or_path {model} --source source.csv --target target --num_train_epochs 3 "
        "--source_epochs 1 --max_seq_length 9 --learning_rate 0.005"
    )
    assert served_accuracy() == pytest.approx(results["test_accuracy"])
    log = LossHistory.load("out").notes.log_history
    best = max(entry["eval_accuracy"] for entry in log if "eval_accuracy" in entry)
    assert served_accuracy(file="target/validation.csv") == pytest.approx(best) == results["eval_accuracy"]
    assert served_accuracy("out/_stages/source") == pytest.approx(results["test_accuracy_before"])
    assert f"after fine-tuning  {results['test_accuracy']:6.1%}" in capsys.readouterr().out


def test_the_example_runs_without_data_and_learns():
    printed = python(ROOT / "examples/run_iwfit.py", "--source_epochs", "2", "--num_train_epochs", "3")
    results = json.loads(Path("outputs/run-1/all_results.json").read_text())
    epochs = re.findall(r"(?m)^  epoch \d+  training loss [\d.]+  validation loss [\d.]+, accuracy [\d.]+%$", printed)
    assert len(epochs) == 2 + 3
    assert "Fine-tuning on 1,200 target rows, with each row's loss weighted by --rule soft_mixing\n" in printed
    assert "iwfit predict outputs/run-1 FILE" in printed
    assert len(printed.splitlines()) <= len(epochs) + 35 and "eval_runtime" not in printed and "it/s" not in printed
    assert "The sample is synthetic" in printed
    assert results["test_accuracy"] > 0.8 > results["test_accuracy_before"]


def test_two_processes_equal_one_with_twice_the_batch():
    save_backbone(bert().bert)
    flags = "--model_name_or_path backbone --source source.csv --target target --optim sgd --learning_rate 0.1"
    # Trainer's validation loss, which breaks ties, would count the repeats that fill the processes' last batches.
    flags += " --no_fit_head_first --num_train_epochs 3 --per_device_eval_batch_size 5"
    launch(ROOT / "examples/run_iwfit.py", *flags.split(), "--output_dir", "out", "--use_cpu")
    assert served_accuracy() == pytest.approx(json.loads(Path("out/all_results.json").read_text())["test_accuracy"])
    run(f"train {flags} --per_device_train_batch_size 64", "one")
    assert_same_history(LossHistory.load("out"), LossHistory.load("one"))
    torch.testing.assert_close(
        load_file("out/model.safetensors"), load_file("one/model.safetensors"), atol=1e-5, rtol=1e-4
    )


def test_mixed_precision_holds_after_pretraining():
    started, seen = job(f"{QUICK} --source source.csv --source_epochs 0.1 --bf16 --rule loss"), set()
    started.pretrain()
    started.model.classifier.out_proj.register_forward_hook(lambda _, __, output: seen.add(output.dtype))
    InstanceWeightedTrainer(**started.trainer_arguments(), weighting="loss").train()
    assert seen == {torch.bfloat16}


def test_defaults_follow_the_model():
    paper = InstanceWeightedTrainer(**job(QUICK).trainer_arguments())
    optimizer, args = paper.create_optimizer(), paper.args
    assert type(optimizer) is torch.optim.Adam
    assert [optimizer.param_groups[0][key] for key in ("lr", "weight_decay")] == [1e-3, 1e-4]
    assert (args.train_batch_size, args.max_grad_norm, args.lr_scheduler_type) == (32, 0, "constant")
    save_backbone(bert().bert)
    usual = InstanceWeightedTrainer(**job("train --model_name_or_path backbone --target target").trainer_arguments())
    assert type(usual.create_optimizer()) is torch.optim.AdamW
    assert (usual.args.learning_rate, usual.args.lr_scheduler_type) == (5e-5, "linear")


def test_flags_reach_the_model_and_both_configs():
    Path("glove.txt").write_text("soup 1 2 3\n")
    rows = pd.read_csv("target/train.csv").assign(Weight=[0, 2] * 100, Key=[f"k{n}" for n in range(200)], title="Hi")
    rows.rename(columns={"text": "body"}).to_csv("own.csv", index=False)
    run(
        "train --target own.csv --source source.csv --source_epochs 0.1 --text_column title body --pooling concat "
        "--word_vectors glove.txt --rule uniform --weight_column weight --id_column key --class_weights Positive=3 "
        "--freeze embedding --slanted_triangular --gradual_unfreezing --layerwise_lr_decay 0.5 "
        "--num_train_epochs 1 --max_train_samples 60 --per_device_train_batch_size 60"
    )
    history = LossHistory.load("out").to_dataset().to_pandas().merge(rows, left_on="id", right_on="Key")
    expected = history.Weight * np.where(history.label_y == "positive", 3, 1)
    assert len(history) == 60
    assert list(history.last_weight) == pytest.approx(list(expected / expected.mean()))
    before, after = (load_file(f"{folder}/model.safetensors") for folder in ("out/_stages/source", "out"))
    assert after["model.embedding.weight"].shape[1] == 3
    assert torch.equal(before["model.embedding.weight"], after["model.embedding.weight"])


def test_known_classes_keep_their_weights_and_new_ones_are_added(capsys):
    model = bert(num_labels=3)
    model.classifier.bias.data = torch.tensor([1.0, 2, 3])
    old = model.classifier.weight.detach().clone()
    match_outputs(
        model, SingleLabelProblem(["10", "Good", "2.0"]), SingleLabelProblem(["2", "7", "good"]), None, "Target"
    )
    assert [model.config.label2id[label] for label in ("2", "7", "good")] == [0, 1, 3]
    assert list(model.config.id2label.values()) == ["2", "7", "10", "good"]
    assert model.classifier.bias.tolist() == [3, 0, 1, 2]
    assert torch.equal(model.classifier.weight[[2, 3, 0]], old)
    assert "0 = '2' (keeps output 2), 1 = '7' (new)" in capsys.readouterr().out


def test_labels_that_differ_only_in_their_spelling_keep_their_own_weights():
    model = bert(num_labels=3)
    old = model.classifier.weight.detach().clone()
    match_outputs(model, SingleLabelProblem(["01", "x", "1"]), SingleLabelProblem(["1", "01"]), None, "Target")
    assert [model.config.label2id[label] for label in ("1", "01")] == [2, 0]
    assert torch.equal(model.classifier.weight, old)


def test_label_map_pairs_a_checkpoints_names_with_the_targets():
    label_map = "bad=negative good=positive"
    model = bert(id2label={0: "good", 1: "bad"}, num_labels=2)
    save_backbone(model)
    mapped = job(f"train --model_name_or_path backbone --target target --label_map {label_map}").trainer_arguments()[
        "model"
    ]
    assert mapped.config.id2label == {0: "negative", 1: "neutral", 2: "positive"}
    assert torch.equal(mapped.classifier.weight[[2, 0]], model.classifier.weight)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--rule soft", "rule='soft' is unknown"),
        ("--label_column stars", '"stars" is not in train.csv'),
        ("--target empty.csv", "no rows"),
        ("--target missing.csv", "no file or folder"),
        ("--target stray", "Row 2 of test.csv has the label 'superb', out of the range"),
        ("--target stored", "Row 2 of stored.* has the label 7, out of range"),
        ("--source source.csv --label_map bad=negative", 'names "bad", which is no label of the source'),
        ("--class_weights 1 2", "2 numbers for the classes"),
        ("--slanted_triangular --lr_scheduler_type cosine", "whole schedule"),
        ("--id_column nothing", 'id_column="nothing" is not in'),
        ("--max_train_samples 0", "max_train_samples 0 must be a number of at least 1"),
        ("--per_device_train_batch_size 0", "per_device_train_batch_size 0 must be"),
        ("--prediction_loss_only", "Leave out --prediction_loss_only"),
        ("--label_names stars", "--label_names"),
        ("--dataloader_drop_last --max_train_samples 20", "leaves no batch of 20 rows"),
        ("--lr_scheduler_type cosine_with_min_lr", "--lr_scheduler_kwargs, cannot be used as given.*min_lr"),
        ("--label_smoothing_factor 2", "must be at most 1"),
        ("--debug tpu_metrics_debug", "needs a TPU"),
        ("""--accelerator_config '{"x": 1}'""", "JSON has a syntax error or an unknown key"),
        ("--resume_from_checkpoint target", "or a checkpoint with its"),
        ("--optim galore_adamw --optim_target_modules dense", "--optim, or its"),
        ("--optim lomo", "--optim, or its"),
        ("--report_to nowhere", "--report_to cannot be used"),
    ],
)
def test_bad_input_ends_the_job_before_anything_is_written(flags, message):
    Path("empty.csv").write_text("text,label\n")
    shutil.copytree("target", "stray")
    Path("stray/test.csv").write_text("text,label\nWhat a meal.,superb\n")
    stored = datasets.Dataset.from_dict({"text": ["a b", "c d"], "label": [0, 7]})
    stored.info.features["label"] = datasets.ClassLabel(names=["no", "yes"])
    datasets.Dataset(stored.data.table.replace_schema_metadata(), stored.info).save_to_disk("stored")
    with pytest.raises(SystemExit, match=message):
        run(f"{QUICK} {flags}")
    assert not Path("out").exists()


@pytest.mark.filterwarnings("ignore:A single pass has no history")
def test_a_model_is_never_overwritten():
    run(QUICK)
    before = snapshot("out")
    for flags in ("", "--resume_from_checkpoint true"):
        with pytest.raises(SystemExit, match="already holds a"):
            run(f"{QUICK} {flags}")
    assert snapshot("out") == before


def test_wrong_labels_raise_the_share_of_suspect_rows():
    line = f"{QUICK} --num_train_epochs 3 --learning_rate 0.003 --per_device_train_batch_size 8"
    rows = pd.read_csv("target/train.csv")
    clean = run(line, "clean")["suspect_label_share"]
    rows.loc[::4, "label"] = rows.label.map({"negative": "neutral", "neutral": "positive", "positive": "negative"})
    rows.to_csv("target/train.csv", index=False)
    assert run(line)["suspect_label_share"] > clean


def test_a_scripts_subclass_computes_the_scored_loss_and_writes_the_card():
    class Own(InstanceWeightedTrainer):
        def compute_loss(self, model, inputs, num_items_in_batch, return_outputs=False):
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)

        def create_model_card(self, **options):
            super().create_model_card(**options | {"license": "mit"})

    job = TransferJob.from_command_line(
        ["--model_name_or_path", "cnn", "--target", "target", "--max_steps", "2", "--output_dir", "out"]
    )
    trainer = Own(**job.trainer_arguments(), weighting="uniform")
    before = job.test_accuracy(trainer)
    trainer.train()
    results = job.finish(trainer, before)
    card = Path("out/README.md").read_text()
    assert "license: mit" in card and f"| this model | {results['test_accuracy']:.4f}" in card
