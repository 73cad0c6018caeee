"""FSDP2 and ZeRO's three stages, in two processes on CPUs, against one plain process with the whole batch."""

import pytest
import torch

from iwfit_hf import FineTuningConfig

from tests.devices import cases
from tests.devices import sharded_worker as worker
from tests.devices.support import assert_same_outcome, outcome, result_of
from tests.launching import launch

pytestmark = pytest.mark.sharded


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    launch(worker.__file__, folder)
    return folder


@pytest.fixture(scope="module")
def ranks(folder):
    return [torch.load(folder / f"rank-{rank}.pt") for rank in (0, 1)]


def in_one_process(name, folder):
    """Without skipping padding, and in one batch, unless a router's loss depends on the micro-batches."""
    step = {"batch": 2, "accumulate": 4} if name == "experts" else {"batch": 8}
    whole_batches = FineTuningConfig(skip_padding=False)
    return outcome(getattr(cases, name)(folder, finetuning=whole_batches, **step, **worker.SHARED))


@pytest.mark.parametrize("name", worker.RUNS)
@pytest.mark.parametrize("engine", worker.ENGINES)
def test_it_equals_one_process(engine, name, folder, ranks, tmp_path):
    expected = in_one_process(name, tmp_path)
    for results in ranks:
        assert_same_outcome(result_of(results, f"{engine} {name}"), expected)
    assert (folder / f"{engine} {name}/_iwfit/report.html").exists()
    assert "Instance weighting" in (folder / f"{engine} {name}/README.md").read_text()


@pytest.mark.parametrize("name", worker.RESUMED)
@pytest.mark.parametrize("engine", worker.ENGINES)
def test_a_resume_equals_the_unbroken_run(engine, name, ranks):
    for results in ranks:
        assert_same_outcome(result_of(results, f"{engine} {name} resumed"), result_of(results, f"{engine} {name}"))


@pytest.mark.parametrize("engine", ["fsdp2", "zero3"])
def test_padding_is_skipped(engine, ranks):
    tokens = result_of(ranks[0], f"{engine} tokens")
    assert tokens[True] < 0.9 * tokens[False]


@pytest.mark.parametrize("engine", ["fsdp2", "zero3"])
def test_two_full_evaluations_in_bf16_equal_stocks(engine, ranks):
    losses = result_of(ranks[0], f"{engine} full evaluations")
    assert losses["InstanceWeightedTrainer"] == pytest.approx(losses["Trainer"])


def test_the_slanted_triangle_drives_an_optimizer_from_deepspeeds_config(ranks, tmp_path):
    expected = worker.rates(cases.classifier(tmp_path, **worker.SLANTED))
    # DeepSpeed steps its scheduler within the backward pass, so Trainer logs the rate of the step to come.
    assert result_of(ranks[0], "slanted rates")[:-1] == pytest.approx(expected[1:])
