"""Layouts that tools and public data sets use. Each is read right, or refused with its cause."""

import json
import shutil
import zipfile
from collections import Counter

import datasets
import openpyxl
import pytest
from datasets.packaged_modules.csv.csv import Csv
from hypothesis import given
from hypothesis import strategies as st

from iwfit_hf import load_text_dataset
from iwfit_hf.data.labels import SINGLE_LABEL, dataset_problem_type
from iwfit_hf.data.loading import load_text_data
from iwfit_hf.data.options import ReadOptions
from iwfit_hf.utils.messages import InputError

from tests.data.test_cases import CASES, labelled, labels_of
from tests.data.test_files import ROWS, read, table

LAYOUTS = CASES / "layouts"
# The topics of the twelve tickets that most of the files hold.
TOPICS = ["b", "s", "l", "b", "s", "l", "bs", "s", "bl", "s", "b", "l"]
NAMES = {"b": "billing", "s": "shipping", "l": "login"}
PLACES = {"b": "0", "s": "1", "l": "2"}


@pytest.mark.parametrize(
    ("name", "options", "names"),
    [
        ("bare_brackets.csv", {}, NAMES),
        ("tuple_labels.csv", {}, PLACES),
        ("numpy_one_hot.csv", {}, PLACES),
        ("one_hot_columns.csv", {}, NAMES),
        ("one_hot_columns.csv", {"label_column": ["billing", "Shipping", "5"]}, NAMES),
        ("repeated_label_header.csv", {}, NAMES),
        ("repeated_label_header.csv", {"label_column": "labels"}, NAMES),
        ("hash_joined.csv", {}, NAMES),
        ("choices_cell.csv", {}, NAMES),
    ],
)
def test_several_labels_a_row(name, options, names):
    found = labels_of(LAYOUTS / name, **options)
    assert list(map(set, found)) == [{names[letter] for letter in row} for row in TOPICS]


def test_a_row_of_zeros_has_no_topic_and_an_empty_row_is_unlabelled(tmp_path):
    content = "text,a,b\nThe first.,1,1\nThe second.,0,0\nThe third.,,\nThe fourth.,0,1.0\n"
    assert labels_of(tmp_path / "a.csv", content, label_column=["a", "b"]) == [["a", "b"], [], ["b"]]


@pytest.mark.parametrize("path", ["annotations.result.value.choices", "annotations.0.result.0.value.choices.0"])
def test_dotted_paths_reach_into_json(path):
    tasks = json.loads((LAYOUTS / "nested_export.json").read_text())
    expected = [(task["data"]["text"], task["annotations"][0]["result"][0]["value"]["choices"][0]) for task in tasks]
    assert read(LAYOUTS / "nested_export.json", text_column="data.text", label_column=path) == expected
    assert len(expected) == 12


def test_commas_between_fasttext_labels():
    found = labels_of(LAYOUTS / "fasttext_comma.txt")
    assert found[3] == ["sport", "weather"]
    assert {name for row in found for name in row} == {"money", "sport", "tech", "weather"}


@pytest.mark.parametrize(
    ("name", "options", "counts"),
    [
        ("dotted_codes.csv", {}, dict.fromkeys(["1.1", "1.10", "1.2", "1.20", "2.1", "2.10"], 2)),
        ("zero_codes.csv", {}, {"0101": 4, "0102": 4, "0201": 4}),
        ("text_equals_header.csv", {}, {"pos": 30, "neg": 30}),
        ("null_among_words.tsv", {}, {"garden": 3, "cars": 3, "baking": 3}),
        ("at_sign.txt", {"separator": "@"}, {"billing": 5, "shipping": 4, "login": 3}),
        ("binary_answers.jsonl", {"label_column": "answer"}, {"accept": 5, "reject": 7}),
    ],
)
def test_one_label_a_row(name, options, counts):
    assert Counter(labels_of(LAYOUTS / name, **options)) == counts


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (["5", "5.0", "4.50", "4.5", "NA"], ["5", "5", "4.5", "4.5"]),
        (["1", "1.0", "1.10", "01"], None),
        (["1.0", "2.0", "beta"], None),
        (["Acme™", "½ price"], None),
        (["C", "C#", "F", "F#"], None),
        (["none", "mild", "NA", "N/A", "nan", r"\N"], ["none", "mild"]),
        (["EU", "NA", "NULL"], ["EU", "NA"]),
    ],
)
def test_a_label_stays_as_typed_unless_the_column_is_plainly_numeric(written, expected, tmp_path):
    assert labels_of(tmp_path / "a.csv", labelled(written)) == (expected or written)


@given(st.lists(st.from_regex(r"[0-2]{1,2}(\.[0-2]{1,2})?", fullmatch=True), max_size=8))
def test_codes_are_never_merged_or_renamed(tmp_path_factory, codes):
    codes = ["1.10", *codes]
    assert labels_of(tmp_path_factory.mktemp("codes") / "a.csv", labelled(codes)) == codes


def test_every_merge_is_printed(tmp_path, capsys):
    labels_of(tmp_path / "a.csv", labelled([f"{n}{end}" for n in range(25) for end in ("", ".0")]))
    printed = capsys.readouterr().out
    assert all(f"'{n}.0' as '{n}'" in printed for n in range(25))


def test_codes_with_leading_zeros_are_no_scores_and_keep_them_in_a_workbook(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["text", "label"])
    for number in range(60):
        book.active.append([f"Text number {number}.", 101 + 7 * (number // 2)])
        book.active.cell(number + 2, 2).number_format = "0000"
    book.save(tmp_path / "a.xlsx")
    rows = load_text_data(tmp_path / "a.xlsx", ReadOptions()).splits["train"]
    assert (dataset_problem_type(rows), rows.features["label"].names[0]) == (SINGLE_LABEL, "0101")


@pytest.mark.parametrize(
    ("header", "rows"),
    [
        (("text", "mood"), [*((f"Text number {n}.", "ab"[n % 2]) for n in range(20)), ("text", "a")]),
        (("message", "spam"), [(f"Text number {n}.", ["spam", "ham"][n % 2]) for n in range(20)]),
        (None, [(f"Text number {n}.", ["question", "feedback"][n % 2]) for n in range(20)]),
    ],
)
def test_a_cell_may_equal_a_column_name(header, rows, tmp_path):
    assert read(tmp_path / "a.csv", table(rows, header)) == rows


def test_a_long_text_is_chosen_over_a_short_one():
    assert read(LAYOUTS / "short_second_text.csv")[0][0].startswith("The invoice shows the wrong sum, and nobody")


@pytest.mark.parametrize("name", ["prefixed_split_folders", "joined_split_names"])
def test_a_split_is_found_in_a_longer_name(name):
    splits = load_text_dataset(LAYOUTS / name)
    assert splits.num_rows == {"train": 9, "test": 3}
    assert splits["test"].features["label"].names == ["baking", "cars", "garden"]


def test_a_class_may_have_a_splits_name_in_its_own(tmp_path):
    for old, new in [("forum-train", "hardware"), ("forum-test", "unit-test")]:
        shutil.copytree(LAYOUTS / "prefixed_split_folders" / old, tmp_path / new)
    assert Counter(labels_of(tmp_path)) == {"hardware": 9, "unit-test": 3}


def test_a_zip_from_the_finder_gives_its_one_real_file(tmp_path):
    with zipfile.ZipFile(tmp_path / "rows.zip", "w") as archive:
        for name in ("__MACOSX/rows/._rows.csv", "rows/", "rows/.DS_Store"):
            archive.writestr(name, "" if name.endswith("/") else "\0\5\26\7junk")
        archive.writestr("rows/rows.csv", table())
    assert read(tmp_path / "rows.zip") == ROWS


@pytest.mark.parametrize(
    ("encoding", "texts"),
    [
        ("mac_roman", ["Don’t go to this café"]),
        ("cp1250", ["Jedzenie było świetne, a obsługa bardzo miła", "Zupa była zimna i słona, więcej nie wrócę"]),
    ],
)
def test_a_code_page_is_detected_and_its_letters_are_shown(encoding, texts, tmp_path, capsys):
    rows = [(text, "good") for text in texts] + [(f"the food was number {n} today", "bad") for n in range(9)]
    assert read(tmp_path / "a.csv", table(rows).encode(encoding)) == rows
    assert repr(next(word for word in texts[0].split() if not word.isascii()))[1:] in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("nested_export.json", "(?s)text column .* was not found.*dotted path"),
        ("splits_of_pairs.json", r"several lists of rows \(train, test\). Save each"),
        ("label_first.label", "no column for labels.*start each line.*put them in a column"),
        ("parallel_files", "no column for labels.*lie in another file"),
        ("file_for_each_class", "holds no tables.*posts.baking.*a folder for each class"),
        ("sheet_for_each_class.xlsx", "no column for labels.*names of files or sheets"),
        ("tickets.arff", "ARFF.*as CSV"),
        ("binary_answers.jsonl", "--label_column answer"),
        ("at_sign.txt", "no column for labels.*--separator"),
    ],
)
def test_a_layout_that_is_not_read_is_refused_with_what_to_do(name, message):
    with pytest.raises(InputError, match=message):
        load_text_dataset(LAYOUTS / name)


def test_a_folders_unknown_configuration_is_the_users_error(tmp_path):
    (tmp_path / "a.csv").write_text(labelled("ab"))
    (tmp_path / "README.md").write_text("---\nconfigs:\n- config_name: en\n  data_files: a.csv\n---\n")
    with pytest.raises(InputError, match="--config_name.*'de' not found"):
        load_text_dataset(tmp_path, config_name="de")


def test_hub_data_comes_with_its_revision(tmp_path, monkeypatch):
    """`datasets` gives a Hub data set's builder the commit as its `hash`."""
    commit = "0123456789abcdef0123456789abcdef01234567"
    (tmp_path / "a.csv").write_text(labelled("ab"))
    builder = Csv(cache_dir=str(tmp_path), hash=commit, data_files={"train": [str(tmp_path / "a.csv")]})
    builder.download_and_prepare()
    monkeypatch.setattr(datasets, "load_dataset", lambda *_: builder.as_dataset())
    assert load_text_data("someone/reviews", ReadOptions()).revision == commit
    assert load_text_data(tmp_path / "a.csv", ReadOptions()).revision is None


TICKETS = [
    (text.format(100 + number), label)
    for number in range(10)
    for text, label in [
        ("the invoice for order {} is wrong", "billing"),
        ("I cannot sign in to account {}", "login"),
        ("parcel {} has not arrived yet", "shipping"),
    ]
]
BY_CLASS = {label: [text for text, other in TICKETS if other == label] for _, label in TICKETS}
OBJECTS = [{"text": text, "intent": label, "entities": []} for text, label in TICKETS]
INTENTS = {"intents": [{"tag": label, "patterns": texts} for label, texts in BY_CLASS.items()]}


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (table(TICKETS, ("posts", "login"), delimiter="\t"), {}),
        (table([(n, *row) for n, row in enumerate(TICKETS)], ("", "what was said here", "what it is about")), {}),
        (
            table([(*row, f"Site A - Q{n % 2}") for n, row in enumerate(TICKETS)], ("feedback", "kind", "question")),
            {"label_column": "kind"},
        ),
        (table([(*row, f"Site A - Q{n % 2}") for n, row in enumerate(TICKETS)], ("reply", "label", "question")), {}),
        (table([(*row, 0, 1, 0, 5) for row in TICKETS], ("text", "kind", "edits", "views", "flags", "rating")), {}),
        (json.dumps({"data": {"examples": OBJECTS, "synonyms": [{"value": "bill"}]}}), {}),
        (json.dumps(BY_CLASS), {}),
        (json.dumps(INTENTS), {"text_column": "patterns", "label_column": "tag"}),
    ],
    ids=["class as header", "index", "survey", "unnamed text", "constants", "deep rows", "by class", "lists of texts"],
)
def test_the_same_tickets_in_other_layouts(content, options, tmp_path):
    assert sorted(read(tmp_path / "tickets", content, **options)) == sorted(TICKETS)
    assert len(set(load_text_dataset(tmp_path / "tickets", **options)["train"]["source_row"])) == 30


@pytest.mark.parametrize(("yes", "no"), [("True", "False"), ("1", ""), ("x", ""), ("Yes", "No"), ("✓", "")])
def test_columns_of_ticks_are_the_labels_if_every_row_has_one(yes, no, tmp_path):
    rows = [
        (f"Text number {n}.", ["web", "phone"][n % 2], *(yes if letter in topics else no for letter in NAMES))
        for n, topics in enumerate(TOPICS)
    ]
    header = ("text", "channel", *NAMES.values())
    assert labels_of(tmp_path / "a.csv", table(rows, header)) == [sorted(map(NAMES.get, row)) for row in TOPICS]
    with pytest.raises(InputError, match="could be channel or billing"):
        labels_of(tmp_path / "a.csv", table([*rows, ("No topic.", "web", no, no, no)], header))


def test_a_stray_cell_among_ticks_does_not_turn_them_into_classes(tmp_path):
    rows = [(f"Text number {n}.", 1, n % 2) for n in range(10)]
    header, columns = ("text", "a", "b"), {"label_column": ["a", "b"]}
    assert labels_of(tmp_path / "a.csv", table([*rows, ("Last.", 1, "NaN")], header), **columns)[-1] == ["a"]
    with pytest.raises(InputError, match="hold ticks, but also '1\\?'"):
        labels_of(tmp_path / "a.csv", table([*rows, ("Last.", 1, "1?")], header), **columns)


def test_numpys_booleans_and_fasttexts_joined_labels(tmp_path):
    expected = [["0", "1"], ["1"]]
    assert labels_of(tmp_path / "a.csv", labelled(["[ True  True]", "[False  True]"])) == expected
    assert read(tmp_path / "a.txt", "__label__0,__label__1 One.\n__label__1 Two.") == list(
        zip(["One.", "Two."], expected)
    )


def test_a_rare_class_does_not_make_its_column_constant(tmp_path):
    rows = [(f"Text number {n}.", "odd" if n == 501 else "usual", n % 2) for n in range(1000)]
    assert labels_of(tmp_path / "a.csv", table(rows, ("text", "class", "shop"))).count("odd") == 1


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("nlu.yml", "nlu:\n- intent: billing\n", "YAML format"),
        ("rows.txt", '<?xml version="1.0"?>\n<rows/>', "XML format"),
        ("ids.csv", table([(n, f"Text number {n}.") for n in range(6)], ("id", "message")), "no column for labels"),
        ("counters.csv", table([(text, 1, 0, 0) for text, _ in TICKETS], ("text", *"abc")), "no column for labels"),
        ("words.jsonl", '{"text": ["A", "film"], "label": 1}\n' * 2, "lists of words. Join"),
    ],
)
def test_what_would_be_misread_is_refused(name, content, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read(tmp_path / name, content)


@pytest.mark.parametrize(("name", "split"), [("validate", "validation"), ("eval", "validation"), ("holdout", "test")])
def test_other_names_for_a_split_count_beside_train(name, split, tmp_path):
    (tmp_path / f"SemEval_{name}.csv").write_text(table(TICKETS[24:]))
    (tmp_path / "more.csv").write_text(table(TICKETS[:24]))
    assert load_text_dataset(tmp_path).num_rows == {"train": 30}
    (tmp_path / "more.csv").rename(tmp_path / "SemEval_train.csv")
    assert load_text_dataset(tmp_path).num_rows == {"train": 24, split: 6}
