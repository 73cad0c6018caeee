"""A round of corrections without leaving Python."""

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from iwfit_hf import (
    InstanceWeightedTrainer,
    WeightingConfig,
    apply_corrections,
    load_text_dataset,
    report_table,
    train_word_tokenizer,
    write_report,
)
from iwfit_hf.utils.messages import InputError

from tests.tiny import bert, cross_entropy, fit, rows

NAMES = ["poor", "fair", "good"]


def named_bert():
    return bert(id2label=dict(enumerate(NAMES)))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Bare ids as labels, and a model that has names for them."""
    data = datasets.DatasetDict(
        train=datasets.Dataset.from_list(rows()), validation=datasets.Dataset.from_list(rows(7))
    )
    trainer = fit(tmp_path_factory.mktemp("run"), named_bert(), data["train"], eval_dataset=data["validation"])
    return data, trainer, report_table(trainer)


def test_the_table_is_the_reports_file_and_writes_nothing(trained):
    _, trainer, table = trained
    folder = write_report(trainer, table_format="parquet").parent
    stored = pd.read_parquet(folder / "report.parquet")
    pd.testing.assert_frame_equal(table.drop(columns="correction"), stored.drop(columns="correction"))
    before = {path: path.stat().st_mtime_ns for path in folder.iterdir()}
    assert len(report_table(folder.parent)) == 20
    assert {path: path.stat().st_mtime_ns for path in folder.iterdir()} == before


@given(st.dictionaries(st.integers(0, 25), st.sampled_from([*NAMES, "(keep)", "(drop)"]), min_size=1))
def test_corrections_do_what_a_plain_loop_does(trained, decided):
    data, _, table = trained
    table = table.assign(correction=pd.Series(decided)).sample(frac=1, random_state=0)
    expected = []
    for place, row in enumerate(rows() + rows(7)):
        if decided.get(place) != "(drop)":
            expected.append(row | ({"labels": NAMES.index(decided[place])} if decided.get(place) in NAMES else {}))
    result = apply_corrections(data, table)
    assert result["train"].to_list() + result["validation"].to_list() == expected
    assert result["train"].features == data["train"].features


def test_one_split_takes_its_own_corrections_from_a_file_and_keeps_its_format(trained, tmp_path, capsys):
    data, _, table = trained
    table = table.copy()
    table.loc[[0, 22], "correction"] = "(drop)"
    table.loc[21, "label"] = NAMES[rows()[1]["labels"] - 1]
    table.to_csv(tmp_path / "c.csv", index=False)
    result = apply_corrections(data["validation"].with_format("torch"), tmp_path / "c.csv", split="validation")
    assert "1 corrections are for train rows, which were not given" in capsys.readouterr().out
    assert (len(result), result[1]["labels"]) == (6, torch.tensor((rows()[1]["labels"] - 1) % 3))
    assert isinstance(result[0]["input_ids"], torch.Tensor)


def test_ids_that_no_longer_fit_are_refused(trained):
    data, _, table = trained
    table = table.assign(correction=pd.Series({3: "(drop)"}))
    for other in (data["train"].shuffle(0), apply_corrections(data["train"], table)):
        with pytest.raises(InputError, match="that row's label is .* use the data that the report was made from"):
            apply_corrections(other, table)


def exported(*corrections, label=""):
    return pd.DataFrame(corrections, columns=["id", "correction"]).assign(split="train", label=label)


def test_a_shifted_row_of_the_same_label_shows_in_its_text():
    data = datasets.Dataset.from_dict({"text": ["New.", "Cold soup!", "Warm bread."], "label": [0, 0, 1]})
    with pytest.raises(InputError, match="the text there is 'New.' and not 'cold soup !'"):
        apply_corrections(data, exported([0, "(drop)"]).assign(text="cold soup !"))
    assert len(apply_corrections(data, exported([1, "(drop)"]).assign(text="cold [UNK] !"))) == 2


@pytest.mark.parametrize(
    ("labels", "written", "options", "expected"),
    [
        ([0, 1], "LABEL_1", {}, 1),
        ([0, 1], 1, {}, 1),
        ([0, 1], "good", {"label_names": NAMES}, 2),
        (["no", "yes"], "YES", {}, "yes"),
        ([0.5, 2.0], 3.25, {}, 3.25),
        ([[1.0, 0, 0], [0, 1.0, 0]], "LABEL_1; LABEL_2", {}, [0, 1, 1]),
        ([[1.0, 0, 0], [0, 1.0, 0]], "[]", {}, [0, 0, 0]),
    ],
)
def test_a_label_is_stored_as_the_column_has_them(labels, written, options, expected):
    result = apply_corrections(datasets.Dataset.from_dict({"labels": labels}), exported([0, written]), **options)
    assert list(result["labels"]) == [expected, labels[1]]


def test_rows_of_tags_can_only_be_kept_or_dropped():
    features = datasets.Features({"labels": datasets.List(datasets.ClassLabel(names=["O", "PER"]))})
    data = datasets.Dataset.from_dict({"labels": [[0, 1, 0], [1, 1]]}, features)
    result = apply_corrections(data, exported([0, "(keep)"], [1, "(drop)"], label="PER"))
    assert list(result["labels"]) == [[0, 1, 0]]
    with pytest.raises(InputError, match="cannot be corrected"):
        apply_corrections(data, exported([0, "O"]))


def test_an_id_column_finds_rows_in_any_order(tmp_path):
    data = datasets.Dataset.from_list(rows(extra=True))
    table = report_table(fit(tmp_path, data=data, weighting=WeightingConfig(id_column="key")))
    table.loc[3, "correction"] = "(drop)"
    assert set(data["key"]) - set(apply_corrections(data.shuffle(0), table, id_column="key")["key"]) == {"row-é3"}
    with pytest.raises(InputError, match="name their column as id_column"):
        apply_corrections(data, table)


def test_a_second_round_on_a_users_file_remembers_the_first(tmp_path):
    texts = [f"Word{n % 5}, {NAMES[n % 3]} {n % 4}!" for n in range(20)]
    pd.DataFrame({"text": texts, "label": [NAMES[n % 3] for n in range(20)]}).to_csv(tmp_path / "a.csv", index=False)
    tokenizer = train_word_tokenizer(texts)

    def table_of(data):
        encoded = data.shuffle(0).map(lambda row: tokenizer(row["text"]))
        model = bert(id2label=dict(enumerate(data.features["label"].names)))
        return report_table(fit(tmp_path, model, encoded, processing_class=tokenizer)).set_index("text")

    data = load_text_dataset(tmp_path / "a.csv")["train"]
    first = table_of(data)
    first.loc[texts[:3], "correction"] = ["good", "(keep)", "(drop)"]
    second = table_of(apply_corrections(data, first.reset_index()))
    assert second.reviewed.dropna().to_dict() == {texts[0]: "changed", texts[1]: "kept"}
    assert (second.label[texts[0]], second.source_row[texts[4]], texts[2] in second.index) == ("good", 6, False)


def test_a_row_that_was_never_drawn_is_ranked_by_its_final_loss(tmp_path):
    class Sampling(InstanceWeightedTrainer):
        def _get_train_sampler(self, dataset=None):
            return torch.utils.data.WeightedRandomSampler([row != 10 for row in range(40)], 40)

    data = [{"input_ids": [1 + n % 2] * 3, "labels": n % 2} for n in range(40)]
    data[10]["labels"] = 1
    trainer = fit(tmp_path, bert(num_labels=2), data, cls=Sampling, optim="adamw_torch", learning_rate=0.03)
    row = report_table(trainer).loc[10]
    assert (row.visits, row.error_rank, row.suggestion) == (0, 1, "LABEL_0")
    np.testing.assert_allclose(row.final_loss, cross_entropy(trainer.model.eval(), data)[0][10].item(), rtol=1e-4)
