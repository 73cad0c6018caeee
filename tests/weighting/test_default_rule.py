"""What a user gets who names no rule, and how the paper's rules keep the classes' shares."""

import datasets
import numpy as np
import pytest
import torch
from transformers import BertForTokenClassification, GPT2Config, GPT2LMHeadModel, TrainerCallback

from iwfit_hf import InputError, WeightingConfig

from tests.history.test_rows import Indexed
from tests.tiny import assert_same_parameters, assert_same_run, bert, fit, make, reference, rows


def skewed_rows(count, common_share):
    """The labels have nothing to do with the tokens."""
    return [row | {"labels": 0 if n % 12 < 12 * common_share else 1 + n % 2} for n, row in enumerate(rows(count))]


@pytest.mark.parametrize("wrap", [list, datasets.Dataset.from_list])
@pytest.mark.parametrize(
    ("common_share", "setting", "is_kept"),
    [(7 / 12, None, False), (8 / 12, None, True), (8 / 12, False, False), (4 / 12, True, True)],
)
def test_shares_are_kept_where_one_class_dominates_or_on_request(wrap, common_share, setting, is_kept, tmp_path):
    data = skewed_rows(24, common_share)
    trainer = fit(
        tmp_path, data=wrap(data), weighting=WeightingConfig(keep_class_shares=setting), batch=4, accumulate=2
    )
    assert_same_parameters(trainer, reference(bert(), data, keep_shares=is_kept)[0])


@pytest.mark.parametrize("rule", ["loss", "variance", "hard_mixing"])
def test_each_of_the_papers_rules_keeps_the_shares(rule, tmp_path):
    data = skewed_rows(24, 9 / 12)
    trainer = fit(tmp_path, data=data, weighting=rule, warns=rule == "variance" and "uniform for the first 2")
    assert_same_parameters(trainer, reference(bert(), data, rule, keep_shares=True)[0], 1e-4)


@pytest.mark.parametrize("wrap", [list, Indexed])
def test_a_rare_class_is_predicted_as_under_uniform(wrap, tmp_path):
    """The labels of a torch data set cannot be counted beforehand."""
    data = [{"input_ids": [1], "labels": int(n % 16 == 0)} for n in range(320)]

    def rare_probability(rule, **settings):
        weighting = WeightingConfig(rule, **settings)
        model = fit(tmp_path, bert(num_labels=2), wrap(data), weighting=weighting, batch=64, learning_rate=0.1).model
        return model(torch.tensor([[1]])).logits.softmax(1)[0, 1].item()

    assert rare_probability("loss") == pytest.approx(rare_probability("uniform"), abs=0.015)
    assert rare_probability("loss", keep_class_shares=False) > 2 / 16


def test_a_resume_keeps_the_shares_as_the_unbroken_run_does(tmp_path):
    options = {"data": Indexed(skewed_rows(48, 11 / 12)), "batch": 16, "save_strategy": "steps", "save_steps": 5}
    unbroken = fit(tmp_path, **options)
    assert_same_run(fit(tmp_path, resume=str(tmp_path / "checkpoint-5"), **options), unbroken)


class Scorer(torch.nn.Module):
    """It has no config that would name its task."""

    def __init__(self):
        super().__init__()
        self.scores = torch.nn.EmbeddingBag(30, 1)

    def forward(self, input_ids, labels):
        logits = self.scores(input_ids)
        return {"loss": (logits[:, 0] - labels).square().mean(), "logits": logits}


SHIFTED = {
    "scores": (lambda: bert(num_labels=1), 2.0, "outliers"),
    "scores without a config": (Scorer, 2.0, "outliers"),
    "multi-label": (lambda: bert(problem_type="multi_label_classification"), [0.0, 1.0, 0.0], "rare labels"),
    "multi-label by its labels": (bert, [0.0, 1.0, 0.0], "rare labels"),
    "tagging": (lambda: bert(BertForTokenClassification), [0, 0, 1, 0, 2, 0], "rare tags"),
}


@pytest.mark.parametrize("task", SHIFTED)
def test_tasks_that_the_loss_would_bias_default_to_uniform(task, tmp_path, capsys):
    model, label, reason = SHIFTED[task]
    data = [row | {"labels": label} for row in rows(8, extra=True)]
    options = {"epochs": 3, "learning_rate": 0.01}
    history = fit(tmp_path, model(), data, weighting=WeightingConfig(id_column="key"), **options).loss_history
    assert history.notes.rule == "uniform"
    assert history.to_pandas().last_weight.tolist() == pytest.approx([1] * 8)
    assert reason in capsys.readouterr().out
    named = fit(tmp_path, model(), data, weighting="soft_mixing", **options).loss_history
    assert named.to_pandas().last_weight.std() > 0


def test_class_ids_that_are_stored_as_floats_keep_the_default(tmp_path):
    data = [row | {"labels": float(row["labels"])} for row in rows()]
    assert make(tmp_path, data=data).weighting.rule == "soft_mixing"


def test_a_language_model_whose_config_has_one_label_keeps_the_default(tmp_path):
    config = GPT2Config(num_labels=1, vocab_size=30, n_embd=8, n_layer=1, n_head=2)  # as distilgpt2's has
    assert make(tmp_path, GPT2LMHeadModel(config)).weighting.rule == "soft_mixing"


def test_shares_cannot_be_kept_without_classes(tmp_path):
    data = [row | {"labels": 1.0} for row in rows()]
    with pytest.raises(InputError, match="keep_class_shares needs a single-label task"):
        fit(tmp_path, bert(num_labels=1), data, weighting=WeightingConfig("loss", keep_class_shares=True))


class StopAfterFour(TrainerCallback):
    def on_epoch_end(self, args, state, control, **kwargs):
        control.should_training_stop = state.epoch >= 4


@pytest.mark.parametrize(("rule", "betas"), [("soft_mixing", [1, 2 / 3, 1 / 3, 0]), ("hard_mixing", [1, 1, 0, 0])])
def test_the_mixing_runs_its_course_in_a_run_that_stops_early(rule, betas, tmp_path):
    weighting = WeightingConfig(rule, mixing_epochs=4)
    trainer = fit(tmp_path, weighting=weighting, epochs=50, logging_strategy="epoch", callbacks=[StopAfterFour()])
    assert_same_parameters(trainer, reference(bert(), rows(), rule, epochs=4)[0])
    assert [entry["mixing_beta"] for entry in trainer.state.log_history[:4]] == pytest.approx(betas)


def test_the_logged_epsilon_is_the_moving_average_of_the_metric(tmp_path):
    log = fit(tmp_path, weighting="loss", epochs=1, logging_steps=1).state.log_history[:3]
    expected = np.convolve([10, *(entry["plain_loss"] for entry in log)], 0.1 * 0.9 ** np.arange(4))[1:4]
    assert [entry["epsilon"] for entry in log] == pytest.approx(expected)
