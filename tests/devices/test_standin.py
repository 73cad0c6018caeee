"""The code for accelerators, run on a stand-in device, against the CPU."""

import pytest
import torch

from iwfit_hf import FineTuningConfig

from tests.devices import cases
from tests.devices import standin_worker as worker
from tests.devices.support import assert_same_outcome, copied_parameters, outcome, result_of
from tests.launching import python
from tests.tiny import bert, make

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("standin")
    python("-m", worker.__name__, folder)
    return torch.load(folder / "results.pt")


def on_cpu(name, folder, **options):
    return outcome(getattr(cases, name)(folder, **worker.STEP, **options))


@pytest.mark.parametrize("name", worker.IN_FP32)
def test_it_equals_the_cpu_in_fp32_with_or_without_float64(name, results, tmp_path):
    expected = on_cpu(name, tmp_path)
    assert_same_outcome(result_of(results, f"fp32 {name}"), expected)
    if name in worker.WITHOUT_FLOAT64:
        assert_same_outcome(result_of(results, f"no float64 {name}"), expected)


@pytest.mark.parametrize("name", worker.IN_HALF_PRECISION)
def test_half_precision_moves_the_parameters_as_fp32_does(name, results, tmp_path):
    def flat(found):
        return torch.cat([parameter.flatten() for parameter in found["parameters"].values()])

    expected, start = on_cpu(name, tmp_path), on_cpu(name, tmp_path, learning_rate=0.0)
    for precision, tolerance in [("bf16", 0.1), ("fp16", 0.02)]:
        found = result_of(results, f"{precision} {name}")
        assert 0 < (flat(found) - flat(expected)).norm() < tolerance * (flat(expected) - flat(start)).norm()
        assert found["history"]["mean_loss"] == pytest.approx(expected["history"]["mean_loss"], rel=tolerance)


@pytest.mark.parametrize(("name", "task"), [("own", "next_token"), ("bart", "tokens")])
def test_rounding_does_not_choose_the_task(name, task, results, tmp_path):
    found_task, loss = result_of(results, f"count {name}")
    assert found_task == task
    assert loss == pytest.approx(worker.learn_to_count(tmp_path, name)[1], rel=0.05)


def test_rounding_does_not_hide_a_loss_of_the_models_own(results):
    assert "cannot be split by row" in result_of(results, "own_loss")["error"]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_resume_is_exact(precision, results):
    torch.testing.assert_close(*result_of(results, f"resume {precision}"), atol=0, rtol=0)


def test_steps_that_fp16_skips_spoil_nothing(results):
    found = result_of(results, "overflow")
    assert found["scale"] < 2.0**20
    assert found["history"]["visits"] == [3] * 22
    assert all(parameter.isfinite().all() for parameter in found["parameters"].values())
    assert not torch.equal(found["parameters"]["classifier.weight"], copied_parameters(bert())["classifier.weight"])


@pytest.mark.parametrize("start", ["cpu", "standin"])
def test_a_full_evaluation_in_bf16_frees_the_device_and_gives_the_exact_weights_back(start, results):
    found = result_of(results, f"full evaluation from {start}")
    assert (found["during"], found["end"]) == ([(torch.bfloat16, start == "standin")], start)
    torch.testing.assert_close(found["after"], found["before"], atol=0, rtol=0)


def test_the_report_gathers_nothing_that_nccl_would_refuse(results):
    assert result_of(results, "unlabelled_rows") == {"splits": {"train"}, "gathered": {("standin", True)}}


def test_padding_is_skipped_with_no_more_reads_than_stocks(results):
    found = result_of(results, "work")
    assert 0 < found["ours"]["reads"] <= found["stock"]["reads"]
    assert found["ours"]["tokens"] < 0.7 * found["stock"]["tokens"]


def test_with_two_gpus_visible_the_adversarial_pass_is_refused_with_the_ways_out(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.TrainingArguments.n_gpu", 2)
    with pytest.raises(ValueError, match="2 GPUs are visible.*accelerate launch.*CUDA_VISIBLE_DEVICES"):
        make(tmp_path, finetuning=FineTuningConfig(adversarial=0.05))
