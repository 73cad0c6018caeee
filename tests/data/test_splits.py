from collections import Counter

import datasets
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from iwfit_hf.data.repeats import has_key_among, text_keys
from iwfit_hf.data.splits import complete_splits, sample, split_by_date
from iwfit_hf.utils.messages import InputError

WANTED = ["validation", "test"]


def train_only(texts, labels, **more):
    columns = {"text": texts, "label": labels, "source_row": range(len(texts)), "source_file": ["a.csv"] * len(texts)}
    return datasets.DatasetDict({"train": datasets.Dataset.from_dict(columns | more)})


@given(st.lists(st.integers(0, 40), max_size=40), st.integers(0, 5))
def test_every_row_lands_in_one_split_with_all_copies_of_its_text(repeats, seed):
    numbers = [*range(40), *repeats]
    texts = [f"Text {number}" if place % 2 else f"text  {number}" for place, number in enumerate(numbers)]
    splits = complete_splits(train_only(texts, [number % 3 for number in numbers]), WANTED, seed)
    assert sorted(row for split in splits.values() for row in split["source_row"]) == list(range(len(numbers)))
    assert sum(len({numbers[row] for row in split["source_row"]}) for split in splits.values()) == len(set(numbers))


def test_splits_and_samples_are_stratified_and_seeded():
    data = train_only([str(n) for n in range(1001)], [0] * 700 + [1] * 200 + [2] * 100 + [3])
    first, again, other = (complete_splits(data, WANTED, seed) for seed in (1, 1, 2))
    for split in (first["validation"], first["test"], sample(data["train"], 100, 0)):
        assert Counter(split["label"]) == {0: 70, 1: 20, 2: 10}
    assert list(first["test"]["text"]) == list(again["test"]["text"]) != list(other["test"]["text"])


def test_a_text_whose_hash_fills_64_bits_is_found():
    rows = train_only([f"Text {number}" for number in range(8)], [0] * 8)["train"]
    keys = text_keys(rows)
    assert keys.max() >= 2**63
    assert has_key_among(rows, keys[[keys.argmax()]]).tolist() == (keys == keys.max()).tolist()


def test_too_few_rows_are_refused():
    with pytest.raises(ValueError, match="too few to cut out a test split"):
        complete_splits(train_only(["a", "b", "c"], [0, 0, 1]), WANTED, 0)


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
