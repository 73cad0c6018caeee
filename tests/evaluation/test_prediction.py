"""`iwfit predict` and the serving guide, against `pipeline`."""

import contextlib
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from transformers import BertModel, BertTokenizer, pipeline

from iwfit_hf.cli import main
from iwfit_hf.evaluation.passes import predict_with_model
from iwfit_hf.jobs import predict as prediction
from iwfit_hf.jobs.encoding import PaddingCollator

from tests.commands import run
from tests.tiny import bert

pytestmark = pytest.mark.filterwarnings("ignore:A single pass has no history", "ignore:.* unknown to the tokenizer")
ROOT = Path(__file__).parents[2]
TEXTS = ["please help order team today week thanks again charge", "", "NA", "=1+1", "charge"]
WORDS = ["please", "order", "today", "account", "help", "team", "thanks", "week", "still", "again", "about", "hello"]


def fraud_rows(count, seed):
    """A quarter of the texts have the cue, and a third of those are fraud. So "routine" is always the likelier."""
    rng = np.random.default_rng(seed)
    has_cue = np.arange(count) % 4 == 0
    texts = [" ".join([*rng.choice(WORDS, 5), "charge" if cue else "hello"]) for cue in has_cue]
    return pd.DataFrame({"text": texts, "label": np.where(np.arange(count) % 12 == 0, "fraud", "routine")})


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A job on a tiny BERT, with a rare class."""
    folder = tmp_path_factory.mktemp("job")
    with contextlib.chdir(folder):
        tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "charge", *WORDS]
        BertTokenizer({token: number for number, token in enumerate(tokens)}).save_pretrained("bert")
        bert(BertModel, vocab_size=len(tokens), hidden_size=16).save_pretrained("bert")
        Path("rows").mkdir()
        for seed, name in enumerate(["train", "validation", "test"]):
            fraud_rows(240, seed).to_csv(f"rows/{name}.csv", index=False)
        line = "train --model_name_or_path bert --target rows --rule uniform --learning_rate 0.01"
        run(f"{line} --num_train_epochs 5 --max_seq_length 8")
    return folder


@pytest.fixture
def job(trained, files):
    Path("out").symlink_to(trained / "out")
    shutil.copy(trained / "rows/test.csv", "test.csv")


def predicted(file, *flags, model="out"):
    Path("p.parquet").unlink(missing_ok=True)
    main(["predict", str(model), file, "--output", "p.parquet", *flags])
    return pd.read_parquet("p.parquet")


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_every_row_comes_back_in_order_with_pipelines_label(job, suffix, monkeypatch, capsys):
    monkeypatch.setattr(prediction, "CHUNK_ROWS", 1)  # so that one chunk has no text at all
    pd.DataFrame({"Code": ["007", "2", "-3", "4", "5"], "Comment": TEXTS}).to_csv("new.csv", sep=";", index=False)
    command = ["predict", "out", "new.csv", "--batch_size", "2", "--output", f"answers.{suffix}"]
    main(command)
    assert "1 of 5 texts (20%) are longer than the 8 tokens" in capsys.readouterr().out
    if suffix == "jsonl":
        found = pd.DataFrame(map(json.loads, Path("answers.jsonl").read_text().splitlines()))
    elif suffix == "parquet":
        found = pd.read_parquet("answers.parquet")
    else:
        found = pd.read_csv("answers.csv", dtype=str, keep_default_na=False)
    assert list(found.Code) == ["007", "2", "-3", "4", "5"]
    assert list(found.Comment.fillna("")) == [text.replace("=", "'=" if suffix == "csv" else "=") for text in TEXTS]
    served = [answer["label"] for answer in pipeline("text-classification", "out")(TEXTS, truncation=True)]
    assert list(found.predicted_label.fillna("")) == [served[0], "", *served[2:]]
    with pytest.raises(SystemExit, match="exists already"):
        main(command)


def test_chunks_and_files_change_no_prediction(job, monkeypatch):
    whole = predicted("test.csv")
    Path("parts").mkdir()
    whole[["text"]][:100].to_csv("parts/train.csv", index=False)
    whole[["text", "label"]][100:].to_csv("parts/test.csv", index=False)
    monkeypatch.setattr(prediction, "CHUNK_CELLS", 2 * 70)
    parts = predicted("parts").sort_values(["source_file", "source_row"], ascending=[False, True])
    assert list(parts.text) == list(whole.text)
    assert list(parts.confidence) == pytest.approx(list(whole.confidence), abs=1e-5)


def test_a_rare_class_is_found_by_pipeline_too_and_its_confidence_is_honest(job):
    rows = predicted("test.csv")
    served = pipeline("text-classification", "out")(list(rows.text), truncation=True)
    assert list(rows.predicted_label) == [answer["label"] for answer in served]
    is_right = rows.label == rows.predicted_label
    assert is_right.mean() == json.loads(Path("out/all_results.json").read_text())["test_accuracy"]
    fraud = rows[rows.label == "fraud"]
    assert (fraud.predicted_label == "fraud").mean() >= (fraud.probability_fraud > 0.5).mean() + 0.25
    found = rows.predicted_label == "fraud"
    assert list(rows.confidence[found]) == list(rows.probability_fraud[found])
    assert rows.confidence[found].mean() == pytest.approx(is_right[found].mean(), abs=0.1)
    assert rows.probability_fraud.mean() == pytest.approx(1 / 12, abs=0.02)


def test_a_row_needs_review_or_not_in_any_file(job):
    rows = predicted("test.csv", "--target_accuracy", "0.95")
    assert 0 < rows.needs_review.mean() < 0.5
    assert (rows.label == rows.predicted_label)[~rows.needs_review].mean() >= 0.93
    for marked in (True, False):
        pd.DataFrame({"id": [1, 2], "text": [rows.text[rows.needs_review == marked].iloc[0], ""]}).to_csv("two.csv")
        assert list(predicted("two.csv", "--target_accuracy", "0.95").needs_review) == [marked, True]
    assert predicted("test.csv", "--target_accuracy", "0.9999").needs_review.all()
    with pytest.raises(SystemExit, match="write 0.95"):
        predicted("test.csv", "--target_accuracy", "95")


def test_a_model_that_stored_only_its_temperature_marks_each_row_that_is_less_sure_than_the_target(job):
    path = Path(shutil.copytree("out", "old"), "config.json")
    config = json.loads(path.read_text())
    config["iwfit_temperature"] = config.pop("iwfit_calibration")["temperature"]
    path.write_text(json.dumps(config))
    rows = predicted("test.csv", "--target_accuracy", "0.9", model="old")
    assert rows.needs_review.nunique() == 2
    assert list(rows.needs_review) == list(rows.confidence < 0.9)


def test_calibration_is_inside_the_saved_layer_and_changes_no_label():
    rows = pd.read_csv("target/train.csv").assign(reply=["thanks", "sorry"] * 100).rename(columns={"text": "said"})
    rows.to_csv("pairs.csv", index=False)
    line = "train --model_name_or_path cnn --rule uniform --max_steps 9"
    line += " --target pairs.csv --text_column said --text_pair_column reply"
    found, raw = run(line), run(f"{line} --no_calibrate", "raw")
    assert found["eval_loss"] < raw["eval_loss"]
    assert found["test_accuracy"] == raw["test_accuracy"]

    table = predicted("pairs.csv")  # a model of pairs finds its own columns again
    served = pipeline("text-classification", "out")({"text": rows.said[0], "text_pair": "thanks"})
    assert table.columns[-1] == "confidence"
    assert [table.confidence[0], table[f"probability_{served['label']}"][0]] == pytest.approx(
        [served["score"]] * 2, abs=1e-5
    )
    with pytest.raises(SystemExit, match="needs calibrated probabilities"):
        predicted("pairs.csv", "--target_accuracy", "0.9", model="raw")


def test_the_fast_pass_gives_each_rows_own_logits():
    model = bert(hidden_size=320, initializer_range=0.05).eval()  # wide enough for every fast path
    rows = [{"input_ids": np.arange(1, length)} for length in (9, 3, 5, 2, 7)]
    expected = torch.cat([model(torch.tensor(row["input_ids"])[None]).logits for row in rows]).detach().numpy()
    assert predict_with_model(model, rows, PaddingCollator(0), 2) == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:.*axis name")
def test_the_serving_guide_answers_as_predict_does(job):
    pytest.importorskip("onnxscript")
    *exports, server = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/guides/serve.md").read_text("utf-8"), re.DOTALL
    )
    exec("\n".join(exports), {})
    pd.DataFrame({"text": [*fraud_rows(60, 2).text, TEXTS[0], "[SEP] charge"]}).to_csv("new.csv", index=False)
    expected = predicted("new.csv", "--target_accuracy", "0.95")
    assert expected.predicted_label.nunique() == expected.needs_review.nunique() == 2
    for file, tolerance, agreement in [("model.onnx", 1e-5, 1), ("model.int8.onnx", 0.05, 0.95)]:
        names = {}
        exec(server.replace("model.int8.onnx", file), names)
        found = pd.DataFrame(map(names["classify"], expected.text))
        same = found.label == expected.predicted_label
        assert same.mean() >= agreement
        assert (found.needs_review == expected.needs_review).mean() >= agreement
        assert list(found.confidence[same]) == pytest.approx(list(expected.confidence[same]), abs=tolerance)
