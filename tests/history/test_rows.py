"""Any data set and any collator give the run that a plain list gives."""

import pickle

import datasets
import pytest
import torch
from torch.utils import data as torch_data
from transformers import Trainer, TrainerCallback, default_data_collator
from transformers.trainer_pt_utils import get_length_grouped_indices

from iwfit_hf import InstanceWeightedTrainer, WeightingConfig

from tests.tiny import assert_same_parameters, assert_same_run, bert, fit, make, pad, reference, rows

BY_COLUMNS = WeightingConfig(weight_column="w", id_column="key")


class Indexed(torch_data.Dataset):
    def __init__(self, data):
        self.data = data
        self.reads = 0
        self.epochs = []

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        self.reads += 1
        return self.data[index]

    def set_epoch(self, epoch):
        self.epochs.append(epoch)


class Stream(torch_data.IterableDataset):
    def __init__(self, data):
        self.data = data

    def __iter__(self):
        return iter(self.data)


class SizedStream(Stream):
    def __len__(self):
        return len(self.data)


def strict_collator(batch):
    assert all(row.keys() == {"input_ids", "labels"} for row in batch)
    return default_data_collator(batch)


def renamed_by_a_transform(data):
    table = datasets.Dataset.from_list(data).rename_column("input_ids", "raw")
    return table.with_transform(lambda batch: {"input_ids": batch["raw"], "labels": batch["labels"]})


FORMS = {
    "arrow": (datasets.Dataset.from_list, {}),
    "torch_format": (
        lambda data: datasets.Dataset.from_list(data).with_format("torch", columns=["input_ids", "labels"]),
        {},
    ),
    "numpy_format": (lambda data: datasets.Dataset.from_list(data).with_format("numpy"), {}),
    "selected": (lambda data: datasets.Dataset.from_list(data[::-1]).select(range(19, -1, -1)), {}),
    "transform": (renamed_by_a_transform, {"remove_unused_columns": False}),
    "all_columns_kept": (list, {"remove_unused_columns": False}),
    "torch": (Indexed, {}),
    "workers": (Indexed, {"dataloader_num_workers": 2, "dataloader_persistent_workers": True}),
    "sized_stream": (SizedStream, {}),
}


@pytest.mark.parametrize("form", FORMS)
def test_weights_and_ids_survive(form, tmp_path):  # transformers 31570, trl 5951, datasets 3333
    data = rows(extra=True)
    (wrap, options) = FORMS[form]
    dataset = wrap(data)
    trainer = fit(tmp_path, data=dataset, data_collator=strict_collator, weighting=BY_COLUMNS, **options)
    expected, losses = reference(bert(), data, fixed=[row["w"] for row in data])
    assert_same_parameters(trainer, expected)
    history = trainer.loss_history.to_dataset()
    assert list(history["id"]) == [row["key"] for row in data]
    assert list(history["last_loss"]) == pytest.approx([losses[n][-1] for n in range(20)], abs=1e-5)
    assert trainer.train_dataset is dataset
    assert trainer.data_collator is strict_collator


def test_a_stream_of_unknown_length_follows_the_share_of_steps(tmp_path):
    data = rows(8, extra=True)  # one step a pass, so that steps and epochs coincide
    stream = datasets.Dataset.from_list(data).to_iterable_dataset()
    streamed = fit(
        tmp_path,
        data=stream,
        weighting=BY_COLUMNS,
        max_steps=5,
        batch=4,
        accumulate=2,
        warns="Unless the stream repeats",
    )
    assert_same_run(streamed, fit(tmp_path, data=data, weighting=BY_COLUMNS, epochs=5))


def test_a_stream_without_ids_takes_rules_without_history(tmp_path):
    streamed = fit(tmp_path, data=Stream(rows()), weighting="loss", max_steps=6)
    assert_same_parameters(streamed, reference(bert(), rows(), "loss", epochs=2)[0])
    with pytest.raises(ValueError, match="a stream has no row positions.*id_column"):
        fit(tmp_path, data=Stream(rows()), max_steps=6)


def test_rows_are_read_and_told_the_epoch_as_by_stock(tmp_path):
    ours = Indexed(rows())
    stock = Indexed(rows())
    fit(tmp_path, data=ours, weighting="soft_mixing")  # choosing a default would read one row
    fit(tmp_path, data=stock, cls=Trainer)
    assert (ours.reads, ours.epochs) == (stock.reads, stock.epochs)


def test_length_grouping_gives_stocks_kind_of_batches_and_the_right_ids(tmp_path):
    data = [row | {"input_ids": row["input_ids"][: 1 + n % 6]} for n, row in enumerate(rows())]
    lengths = [len(row["input_ids"]) for row in data]
    batches = []

    def collate(batch):
        batches.extend(batch)
        return pad(batch)

    ours = fit(tmp_path, data=data, data_collator=collate, train_sampling_strategy="group_by_length", data_seed=5)
    generators = [torch.Generator().manual_seed(5 + epoch) for epoch in range(4)]
    assert batches == [data[n] for one in generators for n in get_length_grouped_indices(lengths, 8, generator=one)]
    assert list(ours.loss_history.to_dataset()["label"]) == [row["labels"] for row in data]


def test_a_callback_reaches_the_data_set_through_the_loader(tmp_path):
    class Curriculum(Indexed):
        visible = 2

        def __getitem__(self, index):
            return self.data[index] | {"input_ids": self.data[index]["input_ids"][: self.visible]}

        def longest(self):
            return 6

    class Harder(TrainerCallback):
        def on_epoch_end(self, *_, train_dataloader, **__):
            train_dataloader.dataset.visible = train_dataloader.dataset.longest()
            assert train_dataloader.dataset[3] == rows()[3]

    ours = fit(tmp_path, data=Curriculum(rows()), callbacks=[Harder()], weighting="uniform")
    assert_same_parameters(ours, fit(tmp_path, data=Curriculum(rows()), callbacks=[Harder()], cls=Trainer))


def test_a_data_set_that_grows_is_refused(tmp_path):
    data = rows(8)

    class Adding(TrainerCallback):
        def on_epoch_end(self, *_, **__):
            data.extend(rows(4))

    with pytest.raises(ValueError, match="grew from 8 to 12 rows"):
        fit(tmp_path, data=data, callbacks=[Adding()])


def test_the_wrapped_data_set_can_be_sent_to_a_spawned_worker(tmp_path):
    dataset = make(tmp_path, data=Indexed(rows())).get_train_dataloader().dataset
    assert pickle.loads(pickle.dumps(dataset)).data == rows()


def test_a_sampler_may_repeat_rows(tmp_path):
    class Repeating(InstanceWeightedTrainer):
        def _get_train_sampler(self, train_dataset=None):
            return [0, 0, 0, 2, 1, 2]

    trainer = fit(tmp_path, data=rows(4), cls=Repeating, batch=4, epochs=3)
    assert list(trainer.loss_history.to_dataset()["visits"]) == [9, 3, 6, 0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda batch: batch[1:], "given 8 rows and the model returned 7"),
        (lambda batch: batch[::-1], "changed the order"),
    ],
)
def test_a_collator_that_drops_or_reorders_rows_is_refused(change, message, tmp_path):
    trainer = make(tmp_path, data_collator=lambda batch: default_data_collator(change(batch)))
    with pytest.raises(ValueError, match=message):
        trainer.train()
    assert trainer.state.global_step == 0


@pytest.mark.parametrize("stored", ["stars", "labels"])
def test_balanced_counts_the_labels_that_a_transform_gives(stored, tmp_path):
    data = [row | {"labels": int(n >= 6)} for n, row in enumerate(rows(8))]
    raw = datasets.Dataset.from_list([{"raw": row["input_ids"], stored: 1 - row["labels"]} for row in data])
    raw.set_transform(lambda batch: {"input_ids": batch["raw"], "labels": [1 - label for label in batch[stored]]})
    config = WeightingConfig("uniform", class_weights="balanced")
    trainer = fit(tmp_path, bert(num_labels=2), raw, weighting=config, remove_unused_columns=False)
    assert list(trainer.loss_history.to_dataset()["last_weight"]) == pytest.approx([2 / 3] * 6 + [2] * 2)


def test_the_training_loader_gives_tensors_outside_a_run(tmp_path):
    batch = next(iter(make(tmp_path).get_train_dataloader()))
    assert all(isinstance(value, torch.Tensor) for value in batch.values())
