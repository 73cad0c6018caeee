"""Several labels a row, and numeric scores, through every command."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file
from transformers import pipeline

from iwfit_hf import TextCNNConfig, TextCNNForSequenceClassification, TransferJob, train_word_tokenizer
from iwfit_hf.cli import main
from iwfit_hf.data.labels import MULTI_LABEL, REGRESSION, SINGLE_LABEL, dataset_problem_type
from iwfit_hf.data.loading import load_text_data
from iwfit_hf.data.options import ReadOptions
from iwfit_hf.evaluation.problems import RegressionProblem, Scale, SingleLabelProblem
from iwfit_hf.jobs.heads import match_outputs, rescale

from tests.commands import run
from tests.evaluation.test_evaluation import evaluate
from tests.jobs.test_corrections import corrections
from tests.tiny import bert

pytestmark = pytest.mark.slow

TOPICS = np.array(["billing", "login", "refund"])


@pytest.fixture(autouse=True)
def tables(files):
    rng = np.random.default_rng(0)
    has = np.eye(3, dtype=bool)[rng.integers(3, size=300)] | (rng.random((300, 3)) < 0.3)
    texts = [f"about {' and '.join(TOPICS[row])} case {n % 20} of {n // 20}" for n, row in enumerate(has)]
    scores = (5000 + has @ [100, 300, -200] + rng.normal(size=300) * 5).round(1)
    pd.DataFrame({"text": texts, "label": [";".join(TOPICS[row]) for row in has]}).to_csv("several.csv", index=False)
    pd.DataFrame({"text": texts, "label": scores}).to_csv("scores.csv", index=False)
    (tokenizer := train_word_tokenizer(texts)).save_pretrained("bert")
    sizes = {"vocab_size": len(tokenizer), "hidden_size": 16, "initializer_range": 0.1}
    bert(**sizes).bert.save_pretrained("bert")


def guessed(name, values, **options):
    pd.DataFrame({"text": [f"text {n}" for n in range(len(values))], name: values}).to_csv("t.csv", index=False)
    return dataset_problem_type(load_text_data("t.csv", ReadOptions(label_column=name, **options)).splits["train"])


@pytest.mark.parametrize(
    ("name", "values", "problem"),
    [
        ("stars", [1, 2, 3, 4, 5] * 9, SINGLE_LABEL),
        ("rating", list(np.arange(11) / 2) * 5, SINGLE_LABEL),
        ("label", list(range(77)) * 3, SINGLE_LABEL),
        ("label", list(range(1000, 4000, 100)) * 9, SINGLE_LABEL),
        ("icd_code", list(np.arange(30) / 4 + 250) * 3, SINGLE_LABEL),
        ("score", list(range(101)) * 9, REGRESSION),
        ("label", list(range(1000, 9000, 37)), REGRESSION),
        ("label", [*np.arange(40) / 7, "N/A"], REGRESSION),
        ("y", [f"{n / 10 - 2:.1f}".replace(".", ",") for n in range(60)], REGRESSION),
        ("label", ["a;b", "a", "b"] * 5, MULTI_LABEL),
    ],
)
def test_the_guess_is_printed(name, values, problem, capsys):
    assert guessed(name, values) == problem
    assert f"(--problem_type {problem})" in capsys.readouterr().out


def test_the_flag_overrides_the_guess():
    for problem in (SINGLE_LABEL, MULTI_LABEL, REGRESSION):
        assert guessed("stars", [1, 2, 3] * 5, problem_type=problem) == problem
    assert guessed("label", ["a;b", "a", "b"] * 5, problem_type=SINGLE_LABEL) == SINGLE_LABEL
    with pytest.raises(ValueError, match="Row 42 of t.csv has '1,200' in \"price\", which is read as scores"):
        guessed("price", [*np.arange(40) * 1.5, "1,200"])
    with pytest.warns(UserWarning, match="40 of the 40 classes have one row"):
        guessed("price", [f"${n}.50" for n in range(40)])


@pytest.mark.parametrize("model", ["cnn", "lstm", "bert"])
def test_several_labels(model):
    line = f"train --model_name_or_path {model} --target several.csv --learning_rate 0.01 --num_train_epochs 12"
    results = run(line)
    assert results["test_micro_f1"] > 0.85  # answering yes to all would score 0.7
    assert evaluate("out")["loss"] == pytest.approx(results["test_loss"], abs=1e-5)
    main(["predict", "out", "several.csv", "--output", "p.csv"])
    table = pd.read_csv("p.csv")
    with pytest.warns(UserWarning, match="also appear in the training rows"):
        assert (
            evaluate("out several.csv")["accuracy"]
            == (table.predicted_label == table.label.str.replace(";", "; ")).mean()
        )
    served = pipeline("text-classification", "out", top_k=None)(table.text[0])[0]
    assert {one["label"]: one["score"] for one in served} == pytest.approx(
        {name: table[f"probability_{name}"][0] for name in TOPICS}, abs=1e-5
    )


def test_a_missing_label_comes_first_and_can_be_mended():
    table = pd.read_csv("several.csv")
    row = table.label.eq("billing;refund").idxmax()
    table.assign(label=table.label.mask(table.index == row, "billing")).to_csv("several.csv", index=False)
    line = "train --model_name_or_path cnn --target several.csv --learning_rate 0.005 --num_train_epochs 8"
    run(line)
    main(["report", "out"])
    found = pd.read_csv("out/_iwfit/report.csv").set_index("source_row").loc[row + 2]
    assert list(found[["error_rank", "suspect_label", "suspect_is"]]) == [1, "refund", "missing"]
    corrections(["several.csv", row + 2, found.text, found.suggestion])
    run(f"{line} --corrections c.csv --max_steps 1", "after")
    main(["report", "after"])
    assert pd.read_csv("after/_iwfit/report.csv").set_index("source_row").label[row + 2] == "billing; refund"


@pytest.mark.parametrize("model", ["cnn", "lstm", "bert"])
def test_scores_far_from_one_are_learnt_and_served_in_their_own_units(model):
    line = f"train --model_name_or_path {model} --target scores.csv --learning_rate 0.005 --num_train_epochs 8"
    results = run(f"{line} --save_total_limit 1")
    assert results["test_rmse"] < 110 < 150 < results["test_rmse_before"] < 300
    for name in ("rmse", "loss", "pearson"):
        assert evaluate("out")[name] == pytest.approx(results[f"test_{name}"], rel=1e-3)
    main(["predict", "out", "scores.csv", "--output", "p.csv"])
    main(["predict", str(next(Path("out").glob("checkpoint-*"))), "scores.csv", "--output", "q.csv"])
    main(["report", "out"])
    table, report = pd.read_csv("p.csv"), pd.read_csv("out/_iwfit/report.csv").sort_values("source_row")
    served = [one["score"] for one in pipeline("text-classification", "out")(list(table.text))]
    for other in (served, report.prediction, pd.read_csv("q.csv").prediction):
        assert list(table.prediction) == pytest.approx(list(other), abs=0.01)
    assert list(report.label) == list(table.label)
    again = run("train --model_name_or_path out --target scores.csv --max_steps 1 --rule uniform", "again")
    assert again["test_rmse_before"] == pytest.approx(results["test_rmse"], rel=1e-3)


@pytest.mark.parametrize(("source", "target"), [("several", "scores"), ("scores", "several"), ("scores", "scores")])
def test_a_source_may_be_of_another_kind(source, target):
    line = "train --model_name_or_path cnn --learning_rate 0.005 --num_train_epochs 8"
    results = run(f"{line} --source {source}.csv --target {target}.csv")
    assert results["test_rmse"] < 70 if target == "scores" else results["test_micro_f1"] > 0.9
    assert (results.get("test_rmse_before", 999) < 150) == (source == target)


@pytest.mark.filterwarnings("ignore:.*unknown")
def test_both_directions_of_ulmfit_predict_scores():
    results = run("ulmfit --target scores.csv --bidirectional --lm_epochs 0 --num_train_epochs 5 --learning_rate 0.01")
    assert evaluate("out")["rmse"] == pytest.approx(results["test_rmse"], rel=1e-3)
    assert results["test_rmse"] < 1.2 * results["test_mean_baseline_rmse"]


def test_a_head_without_a_bias_is_only_stretched():
    model = tf.GPT2ForSequenceClassification(tf.GPT2Config(vocab_size=9, n_embd=4, n_layer=1, n_head=1, num_labels=3))
    match_outputs(model, SingleLabelProblem([]), RegressionProblem(["score"]), np.array([1.0, 7.0]), "Target")
    before = model.eval()(torch.ones(1, 3, dtype=int)).logits.item()
    rescale(model, Scale())
    assert model(torch.ones(1, 3, dtype=int)).logits.item() == pytest.approx(5 * before)


def test_a_change_of_units_changes_no_prediction():
    model, ids = TextCNNForSequenceClassification(TextCNNConfig(vocab_size=9, num_labels=1)).eval(), torch.ones(1, 5)
    before = model(ids).logits.item()
    for scale in (Scale(3.0, 0.5), Scale(-2.0, 7.0), Scale()):
        rescale(model, scale)
        assert scale.centre + scale.spread * model(ids).logits.item() == pytest.approx(before, abs=1e-5)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train --target scores.csv --class_weights balanced", "class_weights needs a single-label or multi-label"),
        ("train --target scores.csv --metric_for_best_model accuracy", "must be r2, pearson, spearman or loss"),
        ("compare --target several.csv --jobs 1", "A comparison needs .*, and this .* several labels a row"),
    ],
)
def test_what_needs_classes_is_refused(line, message):
    with pytest.raises(SystemExit, match=message):
        run(f"{line} --model_name_or_path cnn")


def test_an_adapter_that_leaves_out_the_output_layer_trains_and_keeps_it():
    peft = pytest.importorskip("peft")
    line = "--model_name_or_path bert --target several.csv --rule uniform --num_train_epochs 2 --learning_rate 0.01"
    job = TransferJob.from_command_line(f"{line} --output_dir out --use_cpu --save_total_limit 1".split())
    job.model = peft.get_peft_model(job.model, peft.LoraConfig(target_modules=["query"]))
    results = job.run()
    assert evaluate("out")["loss"] == pytest.approx(results["test_loss"], abs=1e-5)
    [checkpoint] = Path("out").glob("checkpoint-*/adapter_model.safetensors")
    [bias] = [tensor for name, tensor in load_file(checkpoint).items() if name.endswith("classifier.bias")]
    assert bias.any()
    torch.testing.assert_close(load_file("out/model.safetensors")["classifier.bias"] * results["temperature"], bias)
