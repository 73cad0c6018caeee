import shutil

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file
from torch.utils.data import SubsetRandomSampler
from transformers import Trainer, TrainerCallback, default_data_collator

from iwfit_hf import FineTuningConfig, InstanceWeightedTrainer, LossHistory, WeightingConfig

from tests.history.test_rows import Stream
from tests.tiny import assert_same_history, assert_same_run, bert, fit, make, pad, ragged, rows

HISTORY = "_iwfit/loss_history.safetensors"
SAVING = {"save_strategy": "steps", "save_steps": 1}
REALISTIC = SAVING | {
    "optim": "adamw_torch",
    "learning_rate": 0.01,
    "lr_scheduler_type": "linear",
    "train_sampling_strategy": "random",
    "batch": 4,
    "accumulate": 2,
    "eval_dataset": rows(4),
    "eval_strategy": "epoch",
}


@pytest.mark.parametrize(
    "finetuning", [None, FineTuningConfig(layerwise_lr_decay=0.5, slanted_triangular=True, gradual_unfreezing=True)]
)  # transformers 34053
def test_a_resume_within_or_after_an_epoch_is_exact_with_dropout(finetuning, tmp_path):
    whole = fit(tmp_path / "a", bert(dropout=0.2), finetuning=finetuning, **REALISTIC)
    for step in (2, 6, 7):
        checkpoint = str(tmp_path / f"a/checkpoint-{step}")
        resumed = fit(tmp_path / "b", bert(dropout=0.2), finetuning=finetuning, resume=checkpoint, **REALISTIC)
        assert_same_run(resumed, whole)
        assert resumed.loss_history.weight_quantiles() == whole.loss_history.weight_quantiles()


@pytest.mark.parametrize("event", ["on_step_begin", "on_pre_optimizer_step", "on_step_end"])
def test_a_sigterm_checkpoint_holds_only_what_was_stepped(event, tmp_path):
    trainer = make(tmp_path / "a", enable_jit_checkpoint=True)
    [jit] = [one for one in trainer.callback_handler.callbacks if hasattr(one, "jit_manager")]

    def request(args, state, control, **_):
        jit.jit_manager.is_checkpoint_requested = state.global_step == 7

    requester = TrainerCallback()
    setattr(requester, event, request)
    trainer.callback_handler.callbacks.insert(0, requester)
    trainer.train()
    assert [path.name for path in tmp_path.glob("a/checkpoint-*")] == ["checkpoint-7"]
    assert_same_run(fit(tmp_path / "a", resume=True), fit(tmp_path / "b"))


@pytest.fixture
def checkpoint(tmp_path):
    fit(tmp_path, data=rows(extra=True), weighting=WeightingConfig("loss", id_column="key"), epochs=1, **SAVING)
    return tmp_path / "checkpoint-3"


@pytest.mark.parametrize("damage", ["truncated", "flipped", "foreign", "other_step"])
def test_a_damaged_history_is_refused_by_name(damage, checkpoint, tmp_path):
    path = checkpoint / HISTORY
    content = path.read_bytes()
    path.write_bytes(content[:-9] if damage == "truncated" else content[:-9] + bytes([content[-9] ^ 1]) + content[-8:])
    if damage == "foreign":
        save_file({}, path)
    if damage == "other_step":
        shutil.copy(tmp_path / "checkpoint-2" / HISTORY, path)
    with pytest.raises(ValueError, match=f"checkpoint-3/{HISTORY} is (damaged|from step 2)"):
        fit(tmp_path, data=rows(extra=True), weighting=WeightingConfig(id_column="key"), resume=str(checkpoint))


@pytest.mark.parametrize(
    ("data", "column", "message"),
    [
        (rows(21, extra=True), "key", "has 20 rows, and the training set has 21"),
        (rows(21, extra=True)[1:], "key", "other ids.*row-é20"),
        (rows(20, extra=True), None, "was kept by an id_column"),
    ],
)
def test_the_history_of_other_data_is_refused(data, column, message, checkpoint, tmp_path):
    with pytest.raises(ValueError, match=f"{HISTORY} .*{message}"):
        fit(tmp_path, data=data, weighting=WeightingConfig(id_column=column), resume=str(checkpoint))


def test_histories_follow_their_ids_into_another_order(checkpoint, tmp_path):
    data = rows(extra=True)
    trainer = make(tmp_path, data=data[7:] + data[:7], weighting=WeightingConfig("loss", id_column="key"), epochs=1)
    with pytest.warns(UserWarning, match="another order"):
        trainer.train(str(checkpoint))
    saved = LossHistory.load(checkpoint).to_dataset().to_list()
    assert trainer.loss_history.to_dataset().to_list() == saved[7:] + saved[:7]


@pytest.mark.parametrize(("wrap", "message"), [(list, "changed or reordered"), (tuple, "another label")])
def test_a_reordering_without_ids_is_refused(wrap, message, tmp_path):
    fit(tmp_path, data=wrap(rows()), weighting="loss", epochs=1, **SAVING)
    with pytest.raises(ValueError, match=f"{message}.*id_column"):
        fit(tmp_path, data=wrap(rows()[::-1]), resume=True)


def test_a_resume_within_an_epoch_is_exact_under_length_grouping(tmp_path):
    options = {"data": ragged(), "data_collator": pad, "train_sampling_strategy": "group_by_length", **SAVING}
    whole = fit(tmp_path / "a", bert(dropout=0.2), **options)
    assert_same_run(fit(tmp_path, bert(dropout=0.2), resume=str(tmp_path / "a/checkpoint-4"), **options), whole)


def test_a_stock_checkpoint_resumes_with_a_warning(tmp_path):
    fit(tmp_path, cls=Trainer, epochs=1, **SAVING)
    trainer = make(tmp_path)
    with pytest.warns(UserWarning, match="has no loss history"):
        trainer.train(True)
    assert set(trainer.loss_history.to_dataset()["visits"]) == {3}


@pytest.mark.parametrize("name", ["optimizer.pt", "scheduler.pt"])
def test_a_checkpoint_that_lacks_a_file_is_refused(name, checkpoint, tmp_path):
    (checkpoint / name).unlink()
    with pytest.raises(ValueError, match=f"checkpoint-3/{name} is missing"):
        fit(tmp_path, resume=True)


@pytest.mark.parametrize("name", ["optimizer.pt", "rng_state.pth", "model.safetensors", "trainer_state.json"])
def test_a_truncated_file_of_a_checkpoint_is_named(name, checkpoint, tmp_path):
    (checkpoint / name).write_bytes((checkpoint / name).read_bytes()[:-30])
    with pytest.raises(ValueError, match=f"checkpoint-3/{name} is damaged"):
        fit(tmp_path, resume=str(checkpoint))


def test_a_resume_from_a_last_step_within_an_epoch_takes_no_other(tmp_path):
    whole = fit(tmp_path, weighting="loss", max_steps=4, **SAVING)
    assert_same_run(fit(tmp_path, weighting="loss", max_steps=4, resume=True, **SAVING), whole)


def test_save_only_model_keeps_the_history(tmp_path):
    trainer = fit(tmp_path, weighting="loss", epochs=1, save_only_model=True, **SAVING)
    assert_same_history(LossHistory.load(tmp_path / "checkpoint-3"), trainer.loss_history)


class Drawing(InstanceWeightedTrainer):
    def _get_train_sampler(self, train_dataset=None):
        return SubsetRandomSampler(range(20), torch.Generator().manual_seed(0))


def noisy(batch):
    return default_data_collator([row | {"input_ids": np.random.permutation(row["input_ids"])} for row in batch])


INEXACT = {
    "persistent workers": {"dataloader_num_workers": 1, "dataloader_persistent_workers": True},
    "order of a SubsetRandomSampler": {"cls": Drawing},
    "order of a RandomSampler": {"accelerator_config": {"use_seedable_sampler": False}},
    "ignore_data_skip": {"ignore_data_skip": True},
    "draws random numbers": {"data_collator": noisy},
    "no random state": {"save_only_model": True},
    "first pass": {"data": Stream(rows()), "weighting": "loss", "max_steps": 9},
}


@pytest.mark.parametrize("cause", INEXACT)
def test_an_inexact_resume_says_so(cause, tmp_path):
    def run(**more):
        options = {"train_sampling_strategy": "random", "save_strategy": "steps", "save_steps": 4} | INEXACT[cause]
        return fit(tmp_path, bert(dropout=0.2), **options, **more)

    whole = run()
    resumed = run(resume=str(tmp_path / "checkpoint-4"), warns=f"may not end as the unbroken run would: .*{cause}")
    assert not torch.equal(resumed.model.classifier.weight, whole.model.classifier.weight)


@pytest.mark.parametrize("cause", ["ignore_data_skip", "draws random numbers"])
def test_at_the_end_of_an_epoch_these_resume_exactly(cause, tmp_path):
    options = {"save_strategy": "epoch", **INEXACT[cause]}
    whole = fit(tmp_path, bert(dropout=0.2), **options)
    assert_same_run(fit(tmp_path, bert(dropout=0.2), resume=str(tmp_path / "checkpoint-6"), **options), whole)
