"""`noise_robust` and `prediction_pull` against a plain loop, and what they are for."""

import math
import statistics
from collections import defaultdict

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F
from transformers import AutoModelForSequenceClassification

from iwfit_hf import TextCNNConfig, WeightingConfig
from iwfit_hf.weighting.weigher import ClassBalance

from tests.history.test_rows import Stream
from tests.step.test_tasks import gpt2, task_rows
from tests.tiny import RATE, assert_same_parameters, assert_same_run, bert, fit, make, relative_to_class, rows


def plain_loop(robust, pull):
    model = bert().train()
    data = rows()
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    margins = defaultdict(list)
    predictions = defaultdict(list)
    earlier = []
    losses = []
    for step, start in enumerate([0, 8, 16] * 4):
        total = weights = 0
        for i, row in list(enumerate(data))[start : start + 8]:
            logits = model(torch.tensor([row["input_ids"]])).logits[0]
            label = row["labels"]
            margins[i].append(logits[label].item() - max(logits[k].item() for k in range(3) if k != label))
            trust = min(1, math.exp(statistics.mean(margins[i]))) ** [0, 0.5, 1, 1][step // 3]
            earlier.append((step, label, trust))
            target = F.one_hot(torch.tensor(label), 3).float()
            if predictions[i]:
                sharpened = torch.stack(predictions[i]).mean(0) ** 2
                target = target + pull * sharpened / sharpened.sum()
            predictions[i].append(logits.detach().softmax(0))
            weight = relative_to_class(step, label, trust, earlier) if robust else 1
            total = total + weight * F.cross_entropy(logits, target)
            weights = weights + weight
        optimizer.zero_grad()
        (total / weights).backward()
        optimizer.step()
        losses.append((total / weights).item())
    return model, losses


@pytest.mark.parametrize(("rule", "pull"), [("noise_robust", 0), ("uniform", 1.5), ("noise_robust", 1.5)])
@pytest.mark.parametrize("cut", [{}, {"batch": 2, "accumulate": 4}])
def test_they_equal_a_plain_loop(rule, pull, cut, tmp_path):
    trainer = fit(tmp_path, weighting=WeightingConfig(rule, prediction_pull=pull), logging_steps=1, **cut)
    model, losses = plain_loop(rule == "noise_robust", pull)
    assert_same_parameters(trainer, model)
    assert [entry["loss"] for entry in trainer.state.log_history[:-1]] == pytest.approx(losses, abs=1e-4)


@pytest.mark.parametrize("stream", [False, True])
def test_a_resume_is_exact(stream, tmp_path):
    config = WeightingConfig("noise_robust", id_column="key", prediction_pull=0.5)
    data = rows(extra=True)
    options = {"weighting": config, "max_steps": 8, "save_strategy": "steps", "save_steps": 1}
    whole = fit(tmp_path / "whole", data=Stream(data) if stream else data, **options)
    checkpoint = str(tmp_path / f"whole/checkpoint-{2 if stream else 4}")
    assert_same_run(fit(tmp_path, data=Stream(data) if stream else data, resume=checkpoint, **options), whole)


@given(st.integers(0, 2**32 - 1), st.floats(1e-9, 1))
def test_a_rare_class_keeps_its_share_however_badly_it_fits(seed, fit_of_the_rare):
    rng = np.random.default_rng(seed)
    balance = ClassBalance(torch.zeros(3, 2).double())
    sums = np.zeros(2)
    counts = np.zeros(2)
    for _ in range(150):
        labels = (rng.random(32) < 0.03).astype(int)
        trust = rng.uniform(0.05, 1, 32) * np.where(labels, fit_of_the_rare, 1)
        pair = torch.from_numpy(trust), torch.from_numpy(labels)
        sums += np.bincount(labels, balance.balanced(*pair), 2)
        counts += np.bincount(labels, minlength=2)
        balance.add_step(*pair, torch.ones(32, dtype=torch.bool))
    assert sums / counts == pytest.approx([1, 1], abs=0.1)


def test_wrong_labels_get_less_weight(tmp_path):
    data = [{"input_ids": [1 + n % 3], "labels": (n + (n % 5 == 0)) % 3} for n in range(90)]
    config = TextCNNConfig(
        vocab_size=4, embedding_size=8, num_filters=8, classifier_size=16, num_labels=3, dropout=0.0
    )
    model = AutoModelForSequenceClassification.from_config(config)
    options = {"optim": "adamw_torch", "learning_rate": 0.02, "batch": 15, "epochs": 8}
    weights = np.array(
        fit(tmp_path, model, data, weighting="noise_robust", **options).loss_history.to_dataset()["last_weight"]
    )
    assert weights[::5].max() < 0.2 < 0.8 < np.delete(weights, np.s_[::5]).min()


@pytest.mark.parametrize("config", [WeightingConfig("noise_robust"), WeightingConfig("loss", prediction_pull=0.5)])
def test_they_need_classes_and_a_history(config, tmp_path):
    with pytest.raises(ValueError, match="needs a single-label task"):
        fit(tmp_path, gpt2(), task_rows("causal"), weighting=config)
    with pytest.raises(ValueError, match="id_column"):
        fit(tmp_path, data=Stream(rows()), weighting=config, max_steps=2)
    with pytest.warns(UserWarning, match="A single pass has no"):
        make(tmp_path, weighting=config, epochs=1).train()


@pytest.mark.parametrize("pull", [math.inf, -0.1, math.nan, "half"])
def test_a_wrong_prediction_pull_is_refused(pull):
    with pytest.raises(ValueError, match="prediction_pull=.* at least 0"):
        WeightingConfig(prediction_pull=pull)
