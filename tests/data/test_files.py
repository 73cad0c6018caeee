"""A file as people save it gives the rows of a clean one."""

import bz2
import csv
import gzip
import io
import json
import lzma
import zipfile
from collections import Counter
from pathlib import Path

import datasets
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from iwfit_hf import load_text_dataset
from iwfit_hf.utils.messages import InputError

ROWS = [
    ("Café au lait, très bien.", "5"),
    ("NA", "1"),
    ("It’s “fine”; no more.", "10"),
    ("null", "5"),
    ("Never again, sorry.", "1"),
    ("Worth the 5€ it cost.", "10"),
]
FRAME = pd.DataFrame(ROWS, columns=["text", "label"])


def table(rows=ROWS, header=("text", "label"), **dialect):
    file = io.StringIO()
    csv.writer(file, **{"lineterminator": "\n"} | dialect).writerows([header, *rows] if header else rows)
    return file.getvalue()


def read(path, content=None, split="train", **options):
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    rows = load_text_dataset(path, **options)[split]
    classes = getattr(rows.features["label"], "feature", rows.features["label"])
    return [(row["text"], classes.int2str(row["label"])) for row in rows]


def workbook(**sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(file)
    return file.getvalue()


def archive(**files):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as packed:
        for name, content in files.items():
            packed.writestr(name, content)
    return file.getvalue()


NUMERIC = [(text, float(label)) for text, label in ROWS]
SAVED = {
    "clean.csv": table(),
    "bom_crlf.csv": table(lineterminator="\r\n").encode("utf-8-sig"),
    "old_mac.csv": table(lineterminator="\r"),
    "utf16.txt": table(delimiter="\t").encode("utf-16"),
    "utf16_unmarked.csv": table().encode("utf-16-le"),
    "windows.csv": table().encode("cp1252"),
    "semicolons.csv": table([(text, f"{label},0") for text, label in ROWS], delimiter=";"),
    "hint.csv": "sep=|\n" + table(delimiter="|"),
    "titles.csv": "Review export\nMade on,2024-01-01\n\n" + table(),
    "padded_title.csv": "Reviews,\n,\n" + table(),
    "no_header.csv": table(header=None),
    "label_first.tsv": table([row[::-1] for row in ROWS], None, delimiter="\t"),
    "empty_rows.csv": "\n" + table().replace("\n", "\n,\n\n"),
    "margins.csv": table([("", *row, "") for row in ROWS], ("", "text", "label", "")),
    "spacing.csv": table([(text, f" {label}.0 ") for text, label in ROWS], (" Review Text ", "STARS")),
    "exponents.csv": table([(text, f"{int(label):.2E}") for text, label in ROWS]),
    "full_width.csv": table([(text, label.replace("5", "５")) for text, label in ROWS]),
    "joined.csv": table(ROWS[:3]).encode("utf-8-sig") + table(ROWS[3:]).encode("utf-8-sig"),
    "unquoted.csv": "text,label\n" + "".join(f"{text},{label}\n" for text, label in ROWS),
    "packed.csv.gz": gzip.compress(table().encode(), mtime=0),
    "packed.csv.bz2": bz2.compress(table().encode()),
    "packed.jsonl.xz": lzma.compress(FRAME.to_json(orient="records", lines=True).encode()),
    "packed.zip": archive(rows=table(), __MACOSX="what the Finder adds"),
    "packed.parquet.gz": gzip.compress(FRAME.to_parquet(), mtime=0),
    "PACKED.CSV.GZ": gzip.compress(table().encode("utf-16"), mtime=0),
    "single_quotes.csv": table(quotechar="'"),
    "padded_quotes.csv": table(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "nul_padding.csv": table().replace("\n", "\0\0\n"),
    "array.json": FRAME.to_json(orient="records", indent=1),
    "columns.json": FRAME.to_json(),
    "split.json": FRAME.to_json(orient="split"),
    "wrapped.json": json.dumps({"version": 1, "data": FRAME.to_dict("records")}),
    "nan.json": json.dumps(FRAME.assign(extra=float("nan")).to_dict("records")),
    "lines.json": FRAME.to_json(orient="records", lines=True, force_ascii=False).encode("utf-16"),
    "mixed.jsonl": "\n\n".join(
        json.dumps({"text": t, "label": [x, int(x)][n % 2], "more": {"a": [n]} if n else 1})
        for n, (t, x) in enumerate(ROWS)
    ),
    "rows.parquet": FRAME.astype({"label": "category"}).to_parquet(),
    "fasttext.txt": "".join(f"__label__{label} {text}\n" for text, label in ROWS),
    "book.xlsx": workbook(Notes=[["About this file"]], Data=[["Reviews"], [], ["Review", "Rating"], *NUMERIC]),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_saved_file_reads_like_a_clean_one(name, tmp_path):
    assert read(tmp_path / name, SAVED[name]) == ROWS


texts = st.text("ab ,;\t\"'\n|é=", min_size=1, max_size=12).map(lambda text: f"Très {text} café.")


@pytest.mark.filterwarnings("ignore:.* more than one label")
@given(
    st.lists(st.tuples(texts, st.sampled_from("123")), min_size=1, max_size=8),
    st.sampled_from(",;\t"),
    st.sampled_from(["utf-8", "utf-16", "cp1252"]),
)
def test_whatever_the_csv_module_writes_reads_back(tmp_path_factory, rows, separator, encoding):
    content = table(rows, delimiter=separator, lineterminator="\r\n").encode(encoding)
    assert read(tmp_path_factory.mktemp("csv") / "rows.csv", content) == rows


@pytest.mark.parametrize("separator", ["\t", ","])
@pytest.mark.parametrize(
    "strays",
    [['"Never closed'], ['"Wow" is all I said'], ['"Opens here', "is in between", 'closes here"'], ['a 5" screen']],
)
def test_stray_quotes_stay_in_their_own_rows(separator, strays, tmp_path):
    rows = [("Plain enough.", "1"), ("So is this.", "0"), *((text, "1") for text in strays), ("The last one.", "0")]
    assert read(tmp_path / "rows.csv", "".join(f"{a}{separator}{b}\n" for a, b in [("text", "label"), *rows])) == rows


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        *((name, "Очень вкусный суп и хорошее обслуживание, всем советую.") for name in ("cp1251", "koi8-r")),
        *((name, "とても美味しかったです。また行きたい。") for name in ("cp932", "euc-jp")),
        ("big5", "這家餐廳的菜做得很好吃，服務員的態度也非常熱情。"),
        ("cp949", "정말 맛있어요. 직원이 친절합니다."),
        ("cp1253", "Πολύ καλό φαγητό και εξαιρετική εξυπηρέτηση."),
        ("cp1255", "האוכל היה טעים מאוד ולא נחזור לכאן"),
        ("cp1256", "الطعام لذيذ جدا والخدمة ممتازة"),
        ("cp874", "อาหารอร่อยมาก ราคาไม่แพง"),
    ],
)
def test_other_alphabets_are_detected(encoding, text, tmp_path):
    assert read(tmp_path / "a.csv", table([(text, "1")]).encode(encoding)) == [(text, "1")]


def test_a_late_accent_decides_the_encoding(tmp_path):
    rows = [(f"Plain text number {n}. " * 10, "1") for n in range(1000)] + ROWS
    assert read(tmp_path / "a.csv", table(rows).encode("cp1252"))[-6:] == ROWS


@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz"])
@pytest.mark.parametrize("before", [1, 3000])  # The decoder reads in chunks.
def test_a_stray_byte_in_utf8_is_refused_with_its_place(name, before, tmp_path):
    content = table([(f"Un café, number {n}.", "1") for n in range(before)]).encode() + b"It\x92s fine.,0\nEnd.,1\n"
    with pytest.raises(InputError, match=f"as utf-8 in line {before + 2:,}, at the byte 0x92 that ends .*It\ufffd'"):
        read(tmp_path / name, gzip.compress(content) if name.endswith(".gz") else content)


def test_a_stray_byte_in_a_folder_of_utf8_texts_names_its_file(tmp_path):
    for label, content in [("good", "Très bon café.".encode()), ("bad", b"It\x92s cold.")]:
        (tmp_path / label).mkdir()
        (tmp_path / label / "1.txt").write_bytes(content)
    with pytest.raises(InputError, match=r"bad.1\.txt does not decode as utf-8 in line 1, at the byte 0x92"):
        load_text_dataset(tmp_path)


def test_a_code_page_with_a_pair_of_bytes_that_is_valid_utf8_is_read(tmp_path):
    rows = [*ROWS, ("The sign said “CAFÉ”.", "1")]
    assert read(tmp_path / "a.csv", table(rows).encode("cp1252")) == rows


def test_quotes_may_be_escaped_with_a_backslash(tmp_path):
    content = table() + '"He said \\"no\\", twice.",1\n'
    assert read(tmp_path / "a.csv", content) == [*ROWS, ('He said "no", twice.', "1")]


def test_another_latin_code_page_can_be_named(tmp_path):
    rows = [("Żółć i łódź", "1")]
    assert read(tmp_path / "a.csv", table(rows).encode("cp1250"), encoding="cp1250") == rows


def test_guesses_are_printed_and_can_be_overridden(tmp_path, capsys):
    read(tmp_path / "a.csv", ("Title\n" + table(delimiter=";")).encode("cp1252"))
    assert "cp1252 'Café' 'très'; separator ';'; header in row 2, 1 title row" in capsys.readouterr().out
    assert (
        read(tmp_path / "b.csv", table(delimiter=":"), separator=":", header=0, text_column="1", label_column="2")[1:]
        == ROWS
    )
    book = workbook(Old=[("text", "label"), *ROWS], New=[("a", "b"), ("text", "label"), *ROWS[:2]])
    assert read(tmp_path / "c.xlsx", book, sheet="new", header=2) == ROWS[:2]


def test_rows_point_back_to_the_file_and_keep_its_other_columns(tmp_path, capsys):
    content = 'Export\n\ntitle,body,stars,weight,label\nA,"two\nlines",1,"0,5",x\n,,2,1,y\n\nB,,2,2,z\nC,c,N/A,1,w\n'
    (tmp_path / "a.csv").write_text(content)
    rows = load_text_dataset(tmp_path / "a.csv", ["title", "body"], "stars", weight_column="weight")["train"]
    found = [(row["text"], row["weight"], row["source_file"], row["source_row"], row["label_2"]) for row in rows]
    assert found == [("A\ntwo\nlines", 0.5, "a.csv", 4, "x"), ("B", 2, "a.csv", 7, "z")]
    printed = capsys.readouterr().out
    assert "left out 1 of 4 rows without a text (rows 5)" in printed
    assert "left out 1 of 4 rows without a label (rows 8)" in printed


def test_folders(tmp_path):
    for split in ("train", "test"):
        for number, (text, label) in enumerate(ROWS):
            (tmp_path / "classes" / split / label).mkdir(parents=True, exist_ok=True)
            (tmp_path / "classes" / split / label / f"{number}.txt").write_text(f"{split} {text}", encoding="cp1252")
    (tmp_path / "classes/train/urls.txt").write_text("no review")
    assert sorted(read(tmp_path / "classes", split="test")) == sorted((f"test {text}", label) for text, label in ROWS)

    (tmp_path / "files").mkdir()
    (tmp_path / "files/Train.csv").write_text(table(ROWS[:4]))
    (tmp_path / "files/dev.jsonl").write_text(json.dumps({"Text": "New.", "Label": 10.0}))
    splits = load_text_dataset(tmp_path / "files")
    assert splits["train"].features["label"].names == splits["validation"].features["label"].names == ["1", "5", "10"]
    assert splits["validation"][0]["label"] == 2


def test_stored_classes_keep_their_order_and_hidden_labels_are_counted(tmp_path, capsys, monkeypatch):
    features = datasets.Features(
        {"sentence": datasets.Value("string"), "label": datasets.ClassLabel(names=["pos", "neg"])}
    )
    parts = {"train": [1, 0], "test": [-1, -1]}
    stored = datasets.DatasetDict(
        {k: datasets.Dataset.from_dict({"sentence": ["a b", "c d"], "label": v}, features) for k, v in parts.items()}
    )
    stored.save_to_disk(tmp_path)
    assert read(tmp_path) == [("a b", "neg"), ("c d", "pos")]
    assert "test: left out 2 of 2 rows without a label" in capsys.readouterr().out
    monkeypatch.setattr(datasets, "load_dataset", lambda *names: {("someone/reviews", "en"): stored}[names])
    assert load_text_dataset("someone/reviews", config_name="en")["train"].features["label"].names == ["pos", "neg"]


def test_label_spellings_merge_and_minus_one_can_be_a_class(tmp_path):
    labels = ["Very good", "very  GOOD ", "Very good", "-1", "star 10", "star 9", "2"]
    (tmp_path / "a.csv").write_text(table([(f"Text number {n}.", label) for n, label in enumerate(labels)]))
    assert load_text_dataset(tmp_path / "a.csv")["train"].features["label"].names == [
        "-1",
        "2",
        "star 9",
        "star 10",
        "Very good",
    ]


def test_repeats_are_pointed_out(tmp_path):
    (tmp_path / "train.csv").write_text(table([*ROWS, ("never  again, SORRY.", "5")]))
    (tmp_path / "test.csv").write_text(table(ROWS[:2]))
    with pytest.warns(UserWarning) as caught:
        load_text_dataset(tmp_path)
    assert [str(one.message)[:40] for one in caught] == [
        "1 training texts have more than one labe",
        "2 test texts also appear in training, su",
    ]


REFUSED = {
    "empty.csv": ("", {}, "no rows"),
    "header_only.csv": ("text,label\n", {}, "no rows"),
    "typo.csv": (table(), {"text_column": "txt"}, '--text_column "txt" is not in typo.csv. Did you mean "text"'),
    "ambiguous.csv": (
        "text,stars,rating\nGood.,1,2\n",
        {},
        "could be stars or rating. Name it with --label_column(?s:.*)stars: '1'",
    ),
    "ragged.csv": (table() + "a,b,c,d\n", {}, "Row 8 does not have the 2 cells"),
    "wrong_encoding.csv": (table().encode("cp1252"), {"encoding": "utf-8"}, "at .*Caf.*Set --encoding"),
    "no_encoding.csv": (table(), {"encoding": "hex"}, "--encoding hex is unknown"),
    "cut.csv.gz": (gzip.compress(table().encode(), mtime=0)[:-12], {}, "does not open or unpack"),
    "unpacked.csv.gz": (table(), {}, "Not a gzipped file.*Check its suffix"),
    "packed.csv": (gzip.compress(table().encode(), mtime=0), {}, "If it is compressed, its name must say so"),
    "broken.jsonl": ('{"text": "a", "label": 1}\n{"text": \n', {}, "Line 2 is not valid JSON"),
    "comment.json": ('// exported\n[{"text": "a", "label": 1}]', {}, "Line 1 is not valid JSON"),
    "archive.xlsx": (archive(a="b"), {}, "no readable .xlsx"),
    "several.zip": (archive(a=table(), b=table()), {}, "archive of several files"),
    "weights.csv": ("text,label,w\nGood.,1,1\nBad.,2,-3\n", {"weight_column": "w"}, "Row 3 .* '-3'"),
    "deep.json": ("[" * 200_000, {}, "nested too deeply"),
    "deep.jsonl": ('{"a": 1}\n{"a":' + "[" * 200_000 + "]" * 200_000 + "}", {}, "nested too deeply"),
    "long.csv": (table([("word " * 200_001, "1")]), {}, "Row 2 .* over 1,000,000 characters"),
    "classes.csv": (table([("Some text.", n) for n in range(10_001)]), {}, "limit is 10,000 classes"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refusals_name_the_cause(name, tmp_path):
    content, options, message = REFUSED[name]
    with pytest.raises(InputError, match=message):
        read(tmp_path / name, content, **options)


@pytest.mark.parametrize(
    ("name", "columns", "expected"),
    [
        ("bom_crlf_float_labels.csv", (), [143] * 5),
        ("fasttext.ft.txt", (), [209, 206]),
        ("jsonl_named_json.json", (), [13, 7, 21, 64, 395]),
        ("latin1_noheader.tsv", ("3", "4"), (2691, 6)),
        ("multiline_quoted.csv", (), [16, 15, 5, 18, 24]),
        ("out_of_5_stars.csv", (), (713 - 20, 5)),
        ("reviews.xlsx", (), (1616 - 1, 5)),
        ("stray_quotes.tsv", (), [500, 500]),
    ],
)
@pytest.mark.filterwarnings("ignore:.* training texts have more than one label")
def test_files_from_public_projects(name, columns, expected):
    path = Path(__file__).parents[3] / "shared/data/as-saved" / name
    if not path.exists():
        pytest.skip("third-party data, which is not part of the repository")
    counts = Counter(load_text_dataset(path, *columns)["train"]["label"])
    assert expected in ([counts[label] for label in sorted(counts)], (counts.total(), len(counts)))


@pytest.mark.parametrize(
    "index",
    [
        pd.RangeIndex(6),
        pd.Index([5, 5, 3, 9, 0, -1]),
        pd.date_range("2024-01-01", periods=6),
        pd.MultiIndex.from_product([["b", "a"], [3, 2, 1]]),
    ],
)
def test_a_frame_gives_its_rows_in_order_whatever_its_index(index):
    frame = FRAME.set_index(index)
    assert read(frame) == ROWS
    assert list(load_text_dataset(frame)["train"]["source_row"]) == [1, 2, 3, 4, 5, 6]
    assert frame.equals(FRAME.set_index(index))


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (pd.Categorical(["b", None, "a"]), ["b", "a"]),
        (pd.array([2, None, 1], "Int64"), ["2", "1"]),
        ([2.0, float("nan"), 1.0], ["2", "1"]),
        ([2, pd.NA, "two"], ["2", "two"]),
        ([True, None, False], ["True", "False"]),
        (pd.cut([1, float("nan"), 7], [0, 5, 10]), ["(0.0, 5.0]", "(5.0, 10.0]"]),
        ([("a", "b"), None, ["b"]], [["a", "b"], ["b"]]),
    ],
)
def test_a_frames_labels_may_have_any_type(labels, expected):
    frame = pd.DataFrame({0: ["The first.", "The second.", "The third."], 1: labels})
    assert read(frame, text_column="0") == list(zip(["The first.", "The third."], expected))


def test_a_frames_named_index_is_a_column():
    frame = FRAME.set_index(pd.Index(list("uvwxyz"), name="id"))
    assert list(load_text_dataset(frame)["train"]["id"]) == list("uvwxyz")


def test_a_mapping_names_the_splits(tmp_path):
    for folder, rows in [("a", ROWS[:3]), ("b", ROWS[3:5])]:
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "rows.csv").write_text(table(rows), encoding="utf-8")
    source = {"train": tmp_path / "a/rows.csv", "dev": tmp_path / "b/rows.csv", "test": FRAME[5:]}
    assert [row for split in ("train", "validation", "test") for row in read(source, split=split)] == ROWS
    assert len({split[0]["source_file"] for split in load_text_dataset(source).values()}) == 3
    with pytest.raises(InputError, match="'text' is no split"):
        load_text_dataset({"text": ["One."], "label": [1]})
    with pytest.raises(InputError, match="is a list. Pass a path"):
        load_text_dataset(["One."])


@pytest.mark.parametrize("form", ["jsonl", "parquet", "frame", "csv"])
@pytest.mark.parametrize("last", [2**64 - 1, 2**63 - 1])
def test_ids_of_64_bits_survive(form, last, tmp_path, monkeypatch):
    monkeypatch.setattr("iwfit_hf.data.tables.BATCH_ROWS", 2)  # so that only the last batch has a large one
    ids = [0, 7, 2**53 + 1, 3, 2, last]
    source = frame = FRAME.assign(id=ids)
    if form != "frame":
        source = tmp_path / f"a.{form}"
        as_lines = "".join(json.dumps(row) + "\n" for row in frame.to_dict("records")).encode()
        source.write_bytes({"jsonl": as_lines, "parquet": frame.to_parquet(), "csv": frame.to_csv().encode()}[form])
    assert list(load_text_dataset(source)["train"]["id"]) == (list(map(str, ids)) if form == "csv" else ids)
