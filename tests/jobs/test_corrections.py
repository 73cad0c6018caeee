import json
import shlex
import shutil
from pathlib import Path

import pandas as pd
import pytest

from iwfit_hf import TransferJob, apply_corrections, load_text_dataset
from iwfit_hf.cli import main

from tests.commands import run, snapshot

pytestmark = pytest.mark.filterwarnings("ignore:.* unknown to the tokenizer")
TRAIN = "train --model_name_or_path cnn --max_steps 1 --rule uniform --target"


def rows_of(line, out):
    run(f"{TRAIN} {line}", out)
    main(["report", out])
    return pd.read_csv(f"{out}/_iwfit/report.csv", dtype={"correction": str})


@pytest.fixture(scope="module")
def first_round(sample, tmp_path_factory):
    """A job with its report, on a sample of the rows that each test has as source.csv."""
    folder = tmp_path_factory.mktemp("first_round")
    sample[0].to_csv(folder / "source.csv", index=False)
    return folder / "out", rows_of(f"{folder}/source.csv --max_train_samples 150", str(folder / "out"))


def corrections(*rows, path="c.csv"):
    pd.DataFrame(rows, columns=["source_file", "source_row", "text", "correction"]).to_csv(path, index=False)


def read(line):
    flags = shlex.split(f"{TRAIN} {line} --use_cpu --output_dir unused")[1:]
    return TransferJob.from_command_line(flags)._target.splits


@pytest.mark.parametrize("form", ["csv", "excel_csv", "xlsx", "parquet"])
def test_an_edited_report_is_applied_and_every_row_keeps_its_split(form, first_round):
    line, data = "source.csv --max_train_samples 150", Path("source.csv").read_bytes()
    before = first_round[1].copy()
    before.loc[::7, "correction"], before.loc[1::7, "correction"] = " Positive", "(Drop)"
    before.loc[2::7, "correction"] = "(keep)"
    edited, name = before.sample(frac=1, random_state=0), f"edited.{form.rpartition('_')[2]}"
    if form == "excel_csv":
        edited.to_csv(name, index=False, sep=";", decimal=",", encoding="cp1252", lineterminator="\r\n")
    else:
        getattr(edited, {"xlsx": "to_excel"}.get(form, f"to_{form}"))(name, index=False)
    after = rows_of(f"{line} --corrections {name}", "after")
    before.loc[::7, "label"] = "positive"
    columns = ["split", "source_row", "text", "label"]
    assert after[columns].values.tolist() == before[before.correction != "(Drop)"][columns].values.tolist()
    assert Path("source.csv").read_bytes() == data


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({2: "Another text"}, "Row 2 of c.csv corrects row 5 of train.csv, but the text there is"),
        ({3: "positiv"}, "corrects row 5 of train.csv to the unknown label 'positiv'.*Did you mean \"positive\""),
        ({0: "old.csv"}, "corrects row 5 of old.csv, which is no labelled row"),
        ({1: 999}, "corrects row 999 of train.csv, which is no labelled row"),
        ({1: "five"}, "Row 2 of c.csv has 'five' as its source_row"),
        ({3: "(keep)"}, r"Row 3 of c.csv corrects row 5 .* to '\(drop\)', and Row 2 of c.csv to '\(keep\)'"),
    ],
)
def test_a_correction_that_does_not_fit_is_named(change, message, sample):
    right = ["train.csv", 5, sample[1].text[3], "(drop)"]
    corrections([change.get(place, cell) for place, cell in enumerate(right)], right)
    with pytest.raises(SystemExit, match=message):
        read("target --corrections c.csv")
    assert not Path("unused").exists()


def test_a_table_without_the_columns_or_without_corrections_is_not_passed_over():
    with pytest.raises(SystemExit, match="source.csv has no column source_file, source_row, correction"):
        read("target --corrections source.csv")
    corrections(["train.csv", 5, "whatever", ""])
    with pytest.warns(UserWarning, match="correction of c.csv is empty"):
        read("target --corrections c.csv")


def test_a_later_table_overrides_an_earlier_one(sample):
    first, second = (["train.csv", row + 2, sample[1].text[row]] for row in (0, 1))
    corrections([*first, "(drop)"], [*second, "(drop)"])
    corrections([*first, "neutral"], path="d.csv")
    train = read("target --corrections c.csv --corrections d.csv")["train"]
    assert (train[0]["label"], list(train["source_row"][:2])) == (1, [2, 4])


def test_long_texts_formulas_and_folders_of_texts():
    texts = ["=1+1 is\r\ngood", "word " * 900, *(f"text {n}" for n in range(28))]
    for number, text in enumerate(texts):
        path = Path("texts", ["+up", "-down"][number % 2], f"{number}.txt")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    corrections(["texts", 1, "'=1+1 is\ngood", "'-down"], ["texts", 1, texts[1][:2000] + "…", "(drop)"])
    rows = pd.concat(split.to_pandas() for split in read("texts --corrections c.csv").values()).set_index("file")
    assert (len(rows), "-down/1.txt" in rows.index, rows.label["+up/0.txt"], rows.label.sum()) == (29, False, 1, 15)


def test_a_resume_needs_the_same_corrections(sample):
    corrections(["train.csv", 2, sample[1].text[0], "(drop)"])
    run(f"{TRAIN} target --corrections c.csv --save_total_limit 1")
    Path("out/all_results.json").unlink()
    corrections(["train.csv", 2, sample[1].text[0], "(keep)"])
    with pytest.raises(SystemExit, match="not the job .* --corrections was"):
        run(f"{TRAIN} target --corrections c.csv --resume_from_checkpoint true")


@pytest.mark.parametrize("saved", [{}, {"sep": ";"}, {"encoding": "utf-16"}, None])
def test_a_table_that_holds_corrections_is_never_overwritten(saved, first_round):
    shutil.copytree(first_round[0], "out")
    table, kind = first_round[1].copy(), "parquet" if saved is None else "csv"
    main(["report", "out"])
    assert not list(Path("out/_iwfit").glob("report-*"))
    table.loc[50, "correction"], path = "neutral", Path(f"out/_iwfit/report.{kind}")
    table.to_parquet(path) if saved is None else table.to_csv(path, index=False, **saved)
    before = snapshot("out")[path]
    with pytest.warns(UserWarning, match=f"so it is kept. The new table is report-2.{kind}"):
        main(["report", "out", "--format", kind])
    assert (path.read_bytes(), path.with_stem("report-2").exists()) == (before, True)


def write_rows(*rows, header=("text", "label")):
    pd.DataFrame(rows, columns=header).to_csv("d.csv", index=False)


def labels_by_row(line):
    splits = read(line).values()
    return {row["source_row"]: split.features["label"].int2str(row["label"]) for split in splits for row in split}


TWO_CLASSES = [(f"text {n} w{n % 2}", "ab"[n % 2]) for n in range(40)]


def test_edits_to_the_label_column_are_corrections_and_are_never_overwritten():
    write_rows(*TWO_CLASSES)
    table = rows_of("d.csv", "out").set_index("source_row")
    table.loc[[2, 4], "label"] = "b"
    table.loc[3, "correction"] = "(drop)"
    table.to_csv("out/_iwfit/report.csv")
    table.drop(columns="label_as_trained").to_csv("first_release.csv")
    with pytest.warns(UserWarning, match="so it is kept"):
        main(["report", "out"])
    expected = {row: label for row, (_, label) in enumerate(TWO_CLASSES, start=2) if row != 3} | {2: "b", 4: "b"}
    for name in ("out/_iwfit/report.csv", "first_release.csv"):
        assert labels_by_row(f"d.csv --corrections {name}") == expected

    write_rows(*TWO_CLASSES[:5], ("text 5 w1", "a"), *TWO_CLASSES[6:])  # A label that nobody edited reverts nothing.
    assert labels_by_row("d.csv --corrections out/_iwfit/report.csv")[7] == "a"
    table.assign(correction={2: "a"}).to_csv("c.csv")
    with pytest.raises(SystemExit, match="label changed to 'b', and the correction 'a'"):
        read("d.csv --corrections c.csv")


def test_a_second_round_marks_the_first_and_keeps_the_label_that_was_seen():
    write_rows(*TWO_CLASSES)
    corrections(["d.csv", 2, "text 0 w0", "b"], ["d.csv", 3, "text 1 w1", "(keep)"], ["d.csv", 4, "text 2 w0", "b"])
    table = rows_of("d.csv --corrections c.csv", "out").set_index("source_row")
    assert table.reviewed.dropna().to_dict() == {2: "changed", 3: "kept", 4: "changed"}
    table.loc[2, "correction"] = "(keep)"
    table.loc[4, "label"] = "a"
    table.to_csv("second.csv")
    corrections(["d.csv", 2, "text 0 w0", "(keep)"], path="no_label.csv")
    for tables, expected in [("c.csv second.csv", "ba"), ("second.csv", "ba"), ("c.csv no_label.csv", "bb")]:
        labels = labels_by_row(f"d.csv --corrections {tables}")
        assert labels[2] + labels[4] == expected


@pytest.mark.filterwarnings("ignore:.* more than one label")
def test_dropping_one_copy_of_a_text_in_class_folders_leaves_the_other():
    for name, (text, label) in {**dict(enumerate(TWO_CLASSES)), "copy": ("text 0 w0", "b")}.items():
        Path("texts", label).mkdir(parents=True, exist_ok=True)
        Path("texts", label, f"{name}.txt").write_text(text)
    table = rows_of("texts", "out")
    table.loc[table.file == "b/copy.txt", "correction"] = "(drop)"
    table.to_csv("c.csv", index=False)
    left = {file for split in read("texts --corrections c.csv").values() for file in split["file"]}
    assert set(table.file) - left == {"b/copy.txt"}


def test_a_correction_does_not_land_on_another_pair():
    pairs = [(f"premise {n // 3}", f"hyp {n}", "abc"[n % 3]) for n in range(60)]
    write_rows(*pairs, header=("text", "hyp", "label"))
    table = rows_of("d.csv --text_pair_column hyp", "out")
    table.loc[table.text_pair == "hyp 1", "correction"] = "c"
    table.to_csv("c.csv", index=False)
    write_rows(("new", "new", "a"), *pairs, header=("text", "hyp", "label"))
    with pytest.raises(
        SystemExit, match="corrects row 3 of d.csv, but the text_pair there is 'hyp 0' and not 'hyp 1'"
    ):
        read("d.csv --text_pair_column hyp --corrections c.csv")


def test_whatever_we_write_we_read():
    odd = ["text", "correction", "a\0b", '"open', "x,\r\ny,", "'=1", "\ufeffmark\x1a", "Total", "__label__a b", "007"]
    rows = [*((text, "a") for text in odd), *TWO_CLASSES]
    Path("d.jsonl").write_text("".join(json.dumps({"text": text, "label": label}) + "\n" for text, label in rows))
    rows_of("d.jsonl", "out")
    report = Path("out/_iwfit/report.csv").read_bytes()
    header = report.partition(b"\n")[0].split(b",")
    assert header[header.index(b'"correction"') - 1] == b'"likely_wrong"'
    Path("c.csv").write_bytes(report.replace(b",false,,", b",false,b,").replace(b",true,,", b",true,b,"))
    corrected = apply_corrections(load_text_dataset("d.jsonl")["train"], "c.csv")
    assert corrected.features["label"].int2str(corrected["label"][:]) == ["b"] * len(rows)


def test_a_column_names_each_rows_split(sample):
    data = sample[1].assign(part=["Train"] * 200 + ["dev"] * 40 + [" test"] * 60).sample(frac=1, random_state=0)
    data.to_csv("all.csv", index=False)
    splits = read("all.csv --split_column part")
    for name, rows in [("train", range(200)), ("validation", range(200, 240)), ("test", range(240, 300))]:
        assert set(splits[name]["text"]) == set(sample[1].text[rows])
        assert list(splits[name]["text"]) == list(data.text.iloc[[row - 2 for row in splits[name]["source_row"]]])
    data.assign(part=["train", "later", *data.part[2:]]).to_csv("all.csv", index=False)
    with pytest.raises(SystemExit, match="Row 3 of all.csv has 'later' in \"part\". Write train, validation or test"):
        read("all.csv --split_column part")
