"""`iwfit predict` gives every row back in its place, with its cells as they were."""

import csv
import json
from pathlib import Path

import openpyxl
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from iwfit_hf import TextCNNConfig, TextCNNForSequenceClassification, train_word_tokenizer
from iwfit_hf.cli import main

from tests.data.test_cases import CASES, write_odd_types

pytestmark = pytest.mark.filterwarnings("ignore:.* unknown to the tokenizer")


def save_model(folder, classes=2):
    tokenizer = train_word_tokenizer(["The lid is fine, the box was broken", "good bad one"])
    tokenizer.model_max_length = 32
    config = TextCNNConfig(vocab_size=len(tokenizer), num_labels=classes, embedding_size=4, classifier_size=4)
    TextCNNForSequenceClassification(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


def predicted(model, file, suffix="csv", *flags):
    (output := Path(f"answers.{suffix}")).unlink(missing_ok=True)
    main(["predict", model, str(file), "--output", str(output), *flags])
    if suffix == "parquet":
        return pq.read_table(output).to_pylist()
    with output.open(encoding="utf-8-sig", newline="") as lines:
        return list(map(json.loads, lines) if suffix == "jsonl" else csv.DictReader(lines))


def own(rows):
    """Without the five columns that a model of two classes adds."""
    return [dict(list(row.items())[:-5]) for row in rows]


def cells(rows):
    return [[cell or "" for cell in row.values()] for row in own(rows)]


@pytest.mark.parametrize(
    ("name", "texts"),
    [
        ("predict_blank.csv", ["The lid is fine", "", "The box was broken"]),
        ("predict_one_column.csv", ["good one", "", "text", "bad, really", "", "last"]),
        ("predict_lines.txt", (CASES / "predict_lines.txt").read_text().splitlines()),
    ],
)
def test_one_column_keeps_every_line(model, name, texts):
    rows = predicted(model, CASES / name)
    assert cells(rows) == [[text] for text in texts]
    assert [bool(row["predicted_label"]) for row in rows] == [bool(text) for text in texts]


@pytest.mark.parametrize(
    "lines",
    [
        ["", '"Fine."', '"Broken', "  the lid", 'the box"'],
        ["好,很好", "不好", "好,好,好", "太慢,不好"],
        ["Fine; the lid fits", "Broken; the box too"],
    ],
)
def test_a_text_file_of_lines_is_neither_split_nor_unquoted(model, lines):
    Path("new.txt").write_text("\n".join(lines) + "\n\n\n", encoding="utf-8")
    assert cells(predicted(model, "new.txt")) == [[line] for line in lines]


def test_cells_stay_as_typed(model):
    with (CASES / "predict_cells.csv").open(newline="") as lines:
        header, *typed = (row or [""] * 7 for row in csv.reader(lines))
    rows = predicted(model, CASES / "predict_cells.csv", "jsonl")
    assert (list(own(rows)[0]), cells(rows)) == (header, typed)
    guarded = [[f"'{cell}" if cell.startswith(("+", "-", "@")) else cell for cell in row] for row in typed]
    assert cells(predicted(model, CASES / "predict_cells.csv")) == guarded


@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.lists(st.text("a0 ,;\"'\r\n\té", max_size=5), min_size=3, max_size=3), max_size=6),
    st.sampled_from(",;\t"),
)
def test_whatever_the_csv_module_writes_comes_back(model, rows, separator):
    rows = [["1", "The lid is fine.", "x"], *rows, ["2", "The box was broken.", "y"]]
    with open("new.csv", "w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=separator).writerows([["id", "text", "note"], *rows])
    assert cells(predicted(model, "new.csv", "parquet")) == rows


def test_columns_without_a_header_keep_their_order(model):
    typed = [line.split("\t") for line in (CASES / "predict_order.tsv").read_text().splitlines()]
    assert cells(predicted(model, CASES / "predict_order.tsv")) == typed


@pytest.mark.parametrize(
    "document",
    [
        (CASES / "predict_keys.json").read_text(),
        '{"text": {"r001": "good", "r002": "bad"}}',
        '{"columns": ["text"], "index": ["r001", "r002"], "data": [["good"], ["bad"]]}',
    ],
)
def test_the_keys_of_rows_become_a_column(model, document):
    Path("new.json").write_text(document)
    assert cells(predicted(model, "new.json")) == [["good", "r001"], ["bad", "r002"]]


def test_json_values_stay_as_they_were(model):
    rows = own(predicted(model, CASES / "predict_nested.jsonl", "jsonl"))
    typed = (CASES / "predict_nested.jsonl").read_text().splitlines()
    assert [json.dumps(row, separators=(",", ":")) for row in rows] == typed


def test_a_workbooks_cells_come_back_as_shown(model):
    first, blank, last = predicted(model, CASES / "predict_zip_code.xlsx")
    assert [first[name] for name in ("zip", "date", "pct", "flag")] == ["00123", "2024-02-01", "15%", "TRUE"]
    assert (blank["text"], last["zip"]) == ("", "00456")
    book = openpyxl.Workbook()
    for row in [("text", "zip"), ("good", 1234567)]:
        book.active.append(row)
    book.active["B2"].number_format = r"00000\-0000"
    book.save("new.xlsx")
    assert predicted(model, "new.xlsx")[0]["zip"] == "00123-4567"


@pytest.mark.parametrize(("suffix", "tags"), [("csv", '{"a": 1}'), ("jsonl", {"a": 1}), ("parquet", [("a", 1)])])
def test_any_parquet_type_is_written_out(model, suffix, tags):
    expected = write_odd_types("new.parquet") | {"tags": tags}
    row = predicted(model, "new.parquet", suffix)[0]
    assert {name: row[name] for name in expected} == expected


def test_a_file_in_another_language_gets_a_warning(model):
    with pytest.warns(UserWarning, match="of the tokens in unspaced_thai.csv are unknown"):
        predicted(model, CASES / "unspaced_thai.csv")


def test_a_model_of_thousands_of_classes_gets_a_column_for_each(tmp_path):
    row = predicted(save_model(tmp_path / "wide", 3000), CASES / "predict_blank.csv")[0]
    assert sum(float(row[f"probability_LABEL_{n}"]) for n in range(3000)) == pytest.approx(1, abs=1e-3)
