from collections import Counter

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from iwfit_hf.data.repeats import has_key_among, text_keys
from iwfit_hf.data.splits import Splitter, assign_folds, split_by_date
from iwfit_hf.data.tables import as_dataset
from iwfit_hf.jobs.migrations import SPLITTERS
from iwfit_hf.utils.messages import InputError

WANTED = ["validation", "test"]


def train_only(texts, labels, **more):
    columns = {"text": texts, "label": labels, "source_row": range(len(texts)), "source_file": ["a.csv"] * len(texts)}
    return datasets.DatasetDict(train=as_dataset(pa.table(columns | more), datasets.ClassLabel(num_classes=100)))


@given(st.lists(st.integers(0, 40), max_size=40), st.integers(0, 5))
def test_every_row_lands_in_one_split_with_all_copies_of_its_text(repeats, seed):
    numbers = [*range(40), *repeats]
    texts = [f"Text {number}" if place % 2 else f"text  {number}" for place, number in enumerate(numbers)]
    splits = Splitter(seed).complete(train_only(texts, [number % 3 for number in numbers]), WANTED)
    assert sorted(row for split in splits.values() for row in split["source_row"]) == list(range(len(numbers)))
    assert sum(len({numbers[row] for row in split["source_row"]}) for split in splits.values()) == len(set(numbers))


def test_splits_and_samples_are_stratified_and_seeded():
    data = train_only([str(n) for n in range(1001)], [0] * 700 + [1] * 200 + [2] * 100 + [3])
    first, again, other = (Splitter(seed).complete(data, WANTED) for seed in (1, 1, 2))
    for split in (first["validation"], first["test"], Splitter(0).sample(data["train"], 100)):
        assert Counter(split["label"]) == pytest.approx({0: 70, 1: 20, 2: 10}, abs=1)
    assert list(first["test"]["text"]) == list(again["test"]["text"]) != list(other["test"]["text"])


def test_held_out_rows_resemble_a_file_with_many_tiny_classes():
    labels = [*range(4)] * 150 + [*range(4, 64)] * 3
    data = train_only(list(map(str, range(780))), labels)
    for seed in range(5):
        splits = Splitter(seed).complete(data, WANTED)
        for split in (splits["validation"], splits["test"], Splitter(seed).sample(data["train"], 78)):
            assert np.mean(np.array(split["label"]) >= 4) == pytest.approx(180 / 780, abs=0.04)


def test_version_1_draws_the_rows_that_its_release_drew():
    data = train_only([f"Text {n % 35}" for n in range(40)], [n % 3 for n in range(40)])
    splitter = SPLITTERS[1](3)
    splits = splitter.complete(data, WANTED)
    found = [
        list(rows["source_row"]) for rows in (splits["validation"], splits["test"], splitter.sample(data["train"], 5))
    ]
    assert found == [[13, 18, 23, 28], [11, 15, 16, 30], [4, 23, 30, 32, 33]]


CLUSTERED = st.lists(st.tuples(st.integers(1, 4), st.integers(0, 12)), min_size=30, max_size=60)


@given(CLUSTERED, st.integers(0, 5))
def test_clusters_stay_whole_and_training_keeps_every_class(sizes_and_labels, seed):
    clusters = np.arange(len(sizes_and_labels)).repeat([size for size, _ in sizes_and_labels])
    labels = [sizes_and_labels[cluster][1] + row % 2 for row, cluster in enumerate(clusters)]  # mixed in a cluster
    splits = Splitter(seed).complete(train_only(list(map(str, range(len(labels)))), labels), WANTED, clusters=clusters)
    assert sum(len(set(clusters[list(split["source_row"])])) for split in splits.values()) == len(sizes_and_labels)
    assert set(splits["train"]["label"]) == set(labels)


def test_a_few_large_clusters_can_be_split():
    data = train_only(list(map(str, range(120))), [0, 1] * 60)
    splits = Splitter(0).complete(data, WANTED, clusters=np.arange(6).repeat(20))
    assert splits.num_rows == {"train": 80, "validation": 20, "test": 20}


def test_a_new_row_follows_its_cluster_into_the_earlier_training_rows():
    data = train_only(list(map(str, range(100))), [0, 1] * 50)
    keys = text_keys(data["train"])
    splits = Splitter(0).complete(data, WANTED, {"test": keys[:10], "train": keys[50:80]}, np.arange(100) % 50)
    assert {*range(30), *range(50, 80)} <= set(splits["train"]["source_row"])


@given(CLUSTERED, st.integers(2, 6), st.integers(0, 5))
def test_folds_keep_clusters_whole_and_share_each_class_evenly(sizes_and_labels, count, seed):
    sizes, classes = np.array(sizes_and_labels).T
    clusters, labels = np.arange(len(sizes)).repeat(sizes), classes.repeat(sizes)
    folds = assign_folds(train_only([""] * len(labels), labels)["train"], clusters, count, seed)
    assert len(set(zip(clusters, folds))) == len(sizes)
    table = pd.crosstab(labels, folds)
    assert list(table.columns) == list(range(count))
    assert (table.max(axis=1) - table.min(axis=1) <= pd.Series(sizes).groupby(classes).max()).all()


def test_folds_of_single_rows_are_as_even_as_can_be_and_follow_the_seed():
    rows = train_only([""] * 103, [0] * 51 + [*range(1, 27)] * 2)["train"]
    first, again, other = (assign_folds(rows, np.arange(103), 5, seed) for seed in (0, 0, 1))
    assert sorted(np.bincount(first)) == [20, 20, 21, 21, 21]
    assert first.tolist() == again.tolist() != other.tolist()
    with pytest.raises(InputError, match="in 4 clusters.* too few for 5 folds"):
        assign_folds(rows, np.arange(103) % 4, 5, 0)


def test_a_text_whose_hash_fills_64_bits_is_found():
    rows = train_only([f"Text {number}" for number in range(8)], [0] * 8)["train"]
    keys = text_keys(rows)
    assert keys.max() >= 2**63
    assert has_key_among(rows, keys[[keys.argmax()]]).tolist() == (keys == keys.max()).tolist()


def test_too_few_rows_are_refused():
    with pytest.raises(ValueError, match="too few to cut out a test split"):
        Splitter(0).complete(train_only(["a", "b", "c"], [0, 0, 1]), WANTED)


def dated(form, days=20):
    dates = pd.date_range("2024-01-01", periods=days)[::-1]
    written = [int(date.timestamp()) for date in dates] if form == "unix" else list(dates.strftime(form))
    return train_only([str(n) for n in range(days)], [0] * days, Posted=written)


@pytest.mark.parametrize("form", ["%Y-%m-%d", "%Y-%m-%dT%H:%M:%SZ", "%d.%m.%Y", "%m/%d/%Y", "unix"])
def test_a_split_by_date_takes_the_latest_rows(form):
    splits = split_by_date(dated(form), "posted", None, {"validation": None, "test": "2024-01-18"})
    assert [list(splits[name]["source_row"]) for name in ("test", "validation", "train")] == [
        [0, 1, 2],
        [3, 4],
        list(range(5, 20)),
    ]


def test_an_invalid_date_format_is_the_users_error():
    with pytest.raises(InputError, match="--date_format %Q is invalid"):
        split_by_date(dated("%Y-%m-%d"), "Posted", "%Q", dict.fromkeys(WANTED))


def test_ambiguous_dates_need_a_format():
    starts = dict.fromkeys(WANTED)
    with pytest.raises(ValueError, match="could be %d/%m/%Y or %m/%d/%Y.*--date_format"):
        split_by_date(dated("%d/%m/%Y", 10), "Posted", None, starts)
    assert list(split_by_date(dated("%d/%m/%Y", 10), "Posted", "%d/%m/%Y", starts)["test"]["source_row"]) == [0]
