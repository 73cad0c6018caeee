import json
from pathlib import Path

import pandas as pd
import pytest
from transformers import pipeline

from iwfit_hf.cli import main

from tests.commands import run

TEXTS = ["A long and winding text about the cold soup.", "", "NA", "=1+1", "fresh"]


@pytest.mark.filterwarnings("ignore:A single pass has no history", "ignore:.* unknown to the tokenizer")
@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_every_row_comes_back_in_order_with_pipelines_answer(suffix):
    run("train --model_name_or_path cnn --target target --num_train_epochs 1 --max_seq_length 6")
    pd.DataFrame({"Code": ["007", "2", "-3", "4", "5"], "Comment": TEXTS}).to_csv("new.csv", sep=";", index=False)
    command = ["predict", "out", "new.csv", "--batch_size", "2", "--output", f"answers.{suffix}"]
    main(command)
    if suffix == "jsonl":
        found = pd.DataFrame(map(json.loads, Path("answers.jsonl").read_text().splitlines()))
    else:
        found = (
            pd.read_parquet("answers.parquet")
            if suffix == "parquet"
            else pd.read_csv("answers.csv", dtype=str, keep_default_na=False)
        )
    found = found.fillna("")
    assert list(found.Code) == ["007", "2", "-3", "4", "5"]
    assert list(found.Comment) == [text.replace("=", "'=" if suffix == "csv" else "=") for text in TEXTS]
    assert found.predicted_label[1] == ""
    served = pipeline("text-classification", "out")(TEXTS, truncation=True)
    for row in (0, 2, 3, 4):
        assert found.predicted_label[row] == served[row]["label"]
        assert float(found[f"probability_{served[row]['label']}"][row]) == pytest.approx(
            served[row]["score"], abs=1e-6
        )
    with pytest.raises(SystemExit, match="exists already"):
        main(command)


@pytest.mark.filterwarnings("ignore:A single pass has no history")
def test_a_pair_model_finds_its_own_columns_again():
    rows = pd.read_csv("target/train.csv").assign(reply=["thanks", "sorry"] * 100).rename(columns={"text": "said"})
    rows.to_csv("pairs.csv", index=False)
    run("train --model_name_or_path cnn --target pairs.csv --text_column said --text_pair_column reply --max_steps 3")
    main(["predict", "out", "pairs.csv"])
    served = pipeline("text-classification", "out")({"text": rows.said[0], "text_pair": "thanks"})
    assert pd.read_csv("pairs.predictions.csv")[f"probability_{served['label']}"][0] == pytest.approx(
        served["score"], abs=1e-6
    )
