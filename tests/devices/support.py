"""Runs many cases in one process, since starting torch takes longer than they do, and compares their outcomes."""

import gc
import os
import traceback
import warnings
from unittest import mock

import pandas as pd
import pytest
import torch
from accelerate.state import AcceleratorState, GradientState

from iwfit_hf import report_table


def run_cases(cases, folder, result_name):
    """Each case is a function of a folder. Its result, or its traceback, is saved under its name."""
    warnings.filterwarnings("error", category=UserWarning, module="iwfit_hf")
    results = {}
    for name, case in cases.items():
        gc.freeze()  # as in conftest.py
        with mock.patch.dict(os.environ):
            try:
                results[name] = case(folder / name)
            except Exception:
                results[name] = traceback.format_exc()
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
        torch.save(results, folder / result_name)


def result_of(results, name):
    if isinstance(results[name], str):
        pytest.fail(results[name], pytrace=False)
    return results[name]


def copied_parameters(model):
    return {name: parameter.detach().cpu().clone() for name, parameter in model.named_parameters()}


def outcome(trainer, parameters_of=copied_parameters):
    """All that a user sees of a finished run."""
    history = trainer.loss_history.to_dataset()
    table = report_table(trainer)
    found = {
        "parameters": parameters_of(trainer.model),
        "history": {name: list(history[name]) for name in ("visits", "mean_loss", "last_weight")},
        "log": [entry["loss"] for entry in trainer.state.log_history if "loss" in entry],
        "report": table.get("final_loss", pd.Series()).astype(float).tolist(),
    }
    if trainer.eval_dataset is not None:
        found["eval_loss"] = trainer.evaluate()["eval_loss"]
    return found


def assert_same_outcome(found, expected, tolerance=1e-5):
    found, expected = dict(found), dict(expected)
    torch.testing.assert_close(found.pop("log"), expected.pop("log"), atol=2e-4, rtol=0)  # Trainer rounds it
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=0, equal_nan=True)
