"""The history is kept by the rows' own ids, and is joined to a data set by them."""

import random

import datasets
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import TrainerCallback

from iwfit_hf import LossHistory, WeightingConfig
from iwfit_hf.history.callback import find_rows
from iwfit_hf.history.columns import row_ids

from tests.history.test_rows import Indexed, SizedStream
from tests.tiny import assert_same_history, assert_same_parameters, fit, make, rows

IDS = {"strings": [f"é{n}" for n in range(20)], "hashes": [2**64 - 1 - 7 * n if n % 2 else n for n in range(20)]}


def with_ids(ids):
    return [row | {"id": row_id} for row, row_id in zip(rows(), ids)]


def arrow(data):
    columns = {name: [row[name] for row in data] for name in data[0]}
    if isinstance(data[0]["id"], int):
        columns["id"] = np.array(columns["id"], np.uint64)
    return datasets.Dataset.from_dict(columns)


@pytest.fixture(scope="module")
def by_position(tmp_path_factory):
    return fit(tmp_path_factory.mktemp("by_position"), save_strategy="epoch")


@pytest.mark.parametrize("wrap", [list, arrow])
@pytest.mark.parametrize("kind", IDS)
def test_a_column_named_id_is_used_unasked(kind, wrap, by_position, tmp_path):
    trainer = fit(tmp_path, data=wrap(with_ids(IDS[kind])))
    history = LossHistory.load(tmp_path).to_dataset()
    assert list(history["id"]) == IDS[kind]
    assert list(history["mean_loss"]) == list(by_position.loss_history.to_dataset()["mean_loss"])
    order = [*range(7, 20), *range(7)]
    assert find_rows(trainer.loss_history, wrap([with_ids(IDS[kind])[n] for n in order])).tolist() == order


@pytest.mark.parametrize("kind", IDS)
def test_a_streams_ids_survive(kind, tmp_path):
    trainer = fit(tmp_path, data=SizedStream(with_ids(IDS[kind])), weighting=WeightingConfig(id_column="id"))
    assert list(trainer.loss_history.to_dataset()["id"]) == IDS[kind]


@pytest.mark.parametrize("ids", [[n // 2 for n in range(20)], [None, *range(19)], [n / 2 for n in range(20)]])
def test_a_column_that_identifies_no_row_is_passed_over(ids, by_position, tmp_path):
    trainer = fit(tmp_path, data=datasets.Dataset.from_list(with_ids(ids)), warns="known by their positions")
    assert_same_history(trainer.loss_history, by_position.loss_history)


@given(
    ids=st.one_of(
        *(
            st.lists(kind, min_size=1, unique=True)
            for kind in (st.text(), st.integers(0, 2**64 - 1), st.integers(-(2**63), 2**63 - 1))
        )
    )
)
def test_any_ids_are_read_as_they_are(ids):
    assert row_ids([{"id": row_id} for row_id in ids]).tolist() == ids


def test_the_named_column_comes_first_and_positions_last():
    both = [{"key": "a", "id": 5}, {"key": "b", "id": 3}]
    assert row_ids(both, "key").tolist() == ["a", "b"]
    assert row_ids(both, "other").tolist() == [5, 3]
    assert row_ids([{"text": "a"}, {"text": "b"}], "key").tolist() == [0, 1]


class Shuffling(TrainerCallback):
    def __init__(self, data):
        self.data = data

    def on_epoch_end(self, *_, **__):
        random.Random(0).shuffle(self.data)


@pytest.mark.parametrize("wrap", [lambda data: data, Indexed], ids=["list", "torch"])
def test_rows_that_are_shuffled_in_place_keep_their_histories_and_weights(wrap, tmp_path):
    """With all rows in one batch, their order makes no difference."""
    options = {"weighting": WeightingConfig(id_column="key", weight_column="w"), "batch": 20}
    data = rows(extra=True)
    shuffled = fit(tmp_path, data=wrap(data), callbacks=[Shuffling(data)], **options)
    unshuffled = fit(tmp_path, data=rows(extra=True), **options)
    assert_same_parameters(shuffled, unshuffled)
    assert_same_history(shuffled.loss_history, unshuffled.loss_history)


def test_shuffling_in_place_without_ids_is_refused(tmp_path):
    data = rows()
    with pytest.raises(ValueError, match='reordered during training.*an "id"'):
        fit(tmp_path, data=data, callbacks=[Shuffling(data)])


def test_other_rows_are_not_joined(by_position, tmp_path):
    assert find_rows(by_position.loss_history, rows()).tolist() == list(range(20))
    with pytest.raises(ValueError, match="changed or reordered"):
        find_rows(by_position.loss_history, rows()[::-1])
    with pytest.raises(ValueError, match="other ids.*lacks 20"):
        find_rows(LossHistory(20, list(range(20))), with_ids(range(1, 21)))


def test_a_history_by_position_takes_the_ids_on_a_resume(by_position, tmp_path):
    resumed = fit(tmp_path, data=with_ids(IDS["strings"]), resume=f"{by_position.args.output_dir}/checkpoint-6")
    assert_same_parameters(resumed, by_position)
    assert list(resumed.loss_history.to_dataset()["id"]) == IDS["strings"]


def test_a_saved_history_can_be_attached(by_position, tmp_path):
    trainer = make(tmp_path)
    trainer.loss_history = LossHistory.load(by_position.args.output_dir)
    assert_same_history(trainer.loss_history, by_position.loss_history)
    with pytest.raises(ValueError, match=r"LossHistory.load\(folder\)"):
        trainer.loss_history = by_position.args.output_dir
