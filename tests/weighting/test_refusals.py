"""Bad input is refused before step 1 with its cause, and settings that undo a rule are pointed out."""

import math
import warnings

import datasets
import pytest
import torch
from transformers import default_data_collator

from iwfit_hf import InputError, WeightingConfig
from iwfit_hf.history.tagging import TrainingSet

from tests.history.test_rows import SizedStream
from tests.step.test_tasks import TASKS, gpt2, task_rows
from tests.tiny import LENGTH, assert_same_parameters, bert, fit, make, rows


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"rule": "softmixing"}, 'Did you mean "soft_mixing"'),
        ({"epsilon": -1}, "epsilon=-1 must be"),
        ({"focal_gamma": math.nan}, "focal_gamma=nan"),
        ({"burn_in_epochs": 1.5}, "whole number"),
        ({"mixing_epochs": 1}, "whole number of at least 2"),
        ({"keep_class_shares": "yes"}, "True, False or None"),
        ({"metric_bounds": (2, 1)}, "low <= high"),
        ({"class_weights": "auto"}, '"balanced"'),
        ({"class_weights": {"a": -1}}, "class 'a' -1"),
        ({"weight_column": [1, 2]}, "name of a column"),
    ],
)
def test_the_config_checks_itself(fields, message):
    with pytest.raises(ValueError, match=message):
        WeightingConfig(**fields)


@pytest.mark.parametrize("wrap", [list, datasets.Dataset.from_list])
@pytest.mark.parametrize(
    ("fields", "last_row", "message"),
    [
        ({"weight_column": "ww"}, {}, 'weight_column="ww" is not in the training set .*Did you mean "w"'),
        ({"weight_column": "w"}, {"w": -1.0}, "row 19 the weight -1"),
        ({"weight_column": "w", "id_column": "key"}, {"w": math.nan}, "row 'row-é19' the weight nan"),
        ({"weight_column": "w"}, {"w": None}, "row 19 the weight nan"),
        ({"id_column": "key"}, {"key": "row-é3"}, "'row-é3' 2 times"),
        ({"id_column": "w"}, {}, "integers or strings"),
        ({"class_weights": [1, 2]}, {}, "2 entries for 3 classes"),
        ({"class_weights": {"LABEL1": 2}}, {}, 'Did you mean "LABEL_1"'),
        ({"rule": lambda x: -x.losses}, {}, "gives row 0 the weight -"),
        ({"rule": lambda x: x.losses.mean()}, {}, "one number a row"),
        ({}, {"labels": 3}, "Row 19 has the label 3.*0 to 2"),
    ],
)
def test_bad_data_is_refused_before_step_one(wrap, fields, last_row, message, tmp_path):
    data = rows(extra=True)
    data[-1] |= last_row
    trainer = make(tmp_path, data=wrap(data), weighting=WeightingConfig(**fields))
    with pytest.raises(ValueError, match=message):
        trainer.train()
    assert trainer.state.global_step == 0


def test_an_empty_training_set_is_refused(tmp_path):
    with pytest.raises(ValueError, match="missing or empty"):
        make(tmp_path, data=[]).train()


@pytest.mark.parametrize("fields", [{"weight_column": "w"}, {"class_weights": [1, 2, 3]}])
def test_fixed_weights_are_refused_at_one_row_a_step(fields, tmp_path):
    with pytest.raises(ValueError, match="would do nothing. Raise gradient_accumulation_steps"):
        fit(tmp_path, data=rows(extra=True), weighting=WeightingConfig("uniform", **fields), batch=1)


def test_ligers_overwriting_of_the_logits_is_refused(tmp_path):
    with pytest.raises(ValueError, match="Liger's cross_entropy overwrites the logits"):
        make(tmp_path, use_liger_kernel=True, liger_kernel_config={"cross_entropy": True})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch": 1}, "training will be unweighted"),
        ({"weighting": "variance"}, "uniform for the first 2 of 4 epochs"),
        ({"epochs": 1}, "loss alone"),
        ({"epochs": 2}, "the second uniformly"),
        ({"weighting": "hard_mixing", "epochs": 2}, "covers the run"),
        ({"weighting": WeightingConfig("hard_mixing", burn_in_epochs=1)}, "uniform from epoch 2"),
    ],
)
def test_settings_that_undo_a_rule_are_pointed_out(options, message, tmp_path):
    with pytest.warns(UserWarning, match=message):
        make(tmp_path, data=rows(2), **options).train()


def test_ordinary_settings_give_no_warning(tmp_path):
    with warnings.catch_warnings(record=True) as caught:
        make(tmp_path, batch=1, accumulate=2, data=rows(4), epochs=3).train()
    assert [str(one.message) for one in caught if "iwfit_hf" in one.filename] == []


@pytest.mark.parametrize("wrap", [list, datasets.Dataset.from_list, SizedStream])
def test_a_weight_column_of_lists_is_named_as_one(wrap, tmp_path):
    data = wrap([row | {"w": [0.2, 1.0]} for row in rows()])
    with pytest.raises(ValueError, match="weight_column holds lists.*one number a row"):
        fit(tmp_path, data=data, weighting=WeightingConfig("loss", weight_column="w"))


@pytest.mark.parametrize("task", ["regression", "multi_label"])
def test_smoothing_is_refused_where_it_has_no_meaning(task, tmp_path):
    trainer = make(tmp_path, TASKS[task][0](), task_rows(task), label_smoothing_factor=0.2)
    with pytest.raises(ValueError, match=f"label_smoothing_factor=0.2 has no meaning on the task {task}"):
        trainer.train()
    assert trainer.state.global_step == 0


@pytest.mark.parametrize("count", [8, 200])
def test_a_run_without_targets_is_pointed_out(count, tmp_path):
    data = [row | {"labels": [-100] * LENGTH} for row in rows(count)]
    trainer = fit(tmp_path, gpt2(), data, weighting="loss", epochs=1, warns="labels are not all -100")
    assert_same_parameters(trainer, gpt2(), 0)


def test_a_weight_that_turns_negative_late_stops_the_run_before_it_saves(tmp_path):
    data = [row | {"labels": [0.0, 1.0, 0.0] if n < 19 else [50.0, 50.0, 50.0]} for n, row in enumerate(rows())]
    model = bert()
    torch.nn.init.constant_(model.classifier.bias, 3)
    with pytest.raises(ValueError, match='The rule "loss" gives row 19 the weight -'):
        fit(tmp_path, model, data, weighting="loss", learning_rate=1e-4, save_strategy="epoch")
    assert not list(tmp_path.glob("checkpoint-*"))


@pytest.mark.parametrize("other", [{"label": 3}, {"label": 3, "labels": None}])
def test_a_label_out_of_range_is_refused_in_either_column_before_training(other):
    data = [{"labels": 0, "label": None}, {"labels": 0} | other]
    with pytest.raises(InputError, match="Row 1 has the label 3"):
        TrainingSet(data, default_data_collator, bert(), None, None, None)
