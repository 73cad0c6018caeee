"""Real processes against one process with the whole batch."""

import signal

import pytest
import torch

from iwfit_hf import LossHistory

from tests import distributed_worker as worker
from tests.launching import launch, python
from tests.tiny import assert_same_run, fit, skipping_as_for_a_wide_model

pytestmark = pytest.mark.slow


def assert_same(found, expected):
    assert found.pop("ids") == expected["ids"]
    torch.testing.assert_close(
        found, {key: expected[key] for key in expected if key != "ids"}, atol=1e-5, rtol=0, equal_nan=True
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two_processes")
    launch(worker.__file__, folder, *worker.cases(2), *worker.counted_cases(), "resumed")
    return folder


@pytest.mark.parametrize("name", worker.cases(1))
def test_two_processes_equal_one(name, folder, tmp_path):
    expected = worker.outcome(fit(tmp_path, **worker.cases(1)[name]))
    for rank in (0, 1):
        assert_same(torch.load(folder / f"rank-{rank}.pt")[name], expected)
    assert list(LossHistory.load(folder / name).to_dataset()["visits"]) == expected["history"]["visits"]


@pytest.mark.parametrize("name", worker.counted_cases())
def test_each_row_gets_one_visit_an_epoch(name, folder):
    first, second = (torch.load(folder / f"rank-{rank}.pt")[name] for rank in (0, 1))
    assert first["history"]["visits"] == [3] * len(getattr(data := worker.counted_cases()[name]["data"], "data", data))
    assert_same(first, second)


@pytest.mark.parametrize("name", ["plain", "robust", "grouped"])
def test_two_processes_resume_exactly_with_dropout(name, folder):
    resumed, unbroken = (torch.load(folder / "rank-1.pt")[f"{run} {name}"] for run in ("resumed", "unbroken"))
    del resumed["loss"], unbroken["loss"]  # which Trainer averages from the resume on
    assert_same(resumed, unbroken)


def test_two_machines_equal_one_process(tmp_path):
    launch(worker.__file__, tmp_path, "accumulated", machines=2)
    expected = worker.outcome(fit(tmp_path / "one", **worker.cases(1)["accumulated"]))
    for rank in (0, 1):
        assert_same(torch.load(tmp_path / f"rank-{rank}.pt")["accumulated"], expected)


def test_a_killed_run_resumes_from_its_last_complete_checkpoint(tmp_path):
    python(worker.__file__, tmp_path, "killed", exit_code=-signal.SIGKILL)
    assert (tmp_path / "checkpoint-6/model.safetensors").exists()
    with skipping_as_for_a_wide_model():  # as the killed process did, so that dropout falls alike
        resumed = worker.with_dropout(tmp_path, resume=True, warns="checkpoint-6 was not written to its end")
        assert_same_run(resumed, worker.with_dropout(tmp_path / "unbroken"))
