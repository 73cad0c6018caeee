"""What skipping padding saves and costs on an accelerator, counted on a stand-in."""

import json

import pytest

from tests.launching import python


@pytest.fixture(scope="module")
def results():
    printed = python("-m", "tests.padding.on_standin")
    return json.loads(next(line for line in printed.splitlines() if line.startswith("{")))


def test_bert_on_reviews_saves_most_multiply_adds_for_few_more_operations(results):
    stock = results["reviews"]["stock"]
    ours = results["reviews"]["ours"]
    assert ours["multiply_adds"] <= 0.45 * stock["multiply_adds"]
    assert ours["operations"] <= 1.2 * stock["operations"]
    assert ours["kernels"] <= 1.2 * stock["kernels"]


@pytest.mark.parametrize("batch", ["little_padding", "no_padding"])
def test_a_batch_that_is_nearly_full_runs_whole(batch, results):
    assert results[batch]["ours"]["multiply_adds"] == results[batch]["stock"]["multiply_adds"]


@pytest.mark.parametrize("batch", ["reviews", "little_padding", "no_padding"])
def test_the_gradients_are_stocks_for_no_more_reads_to_the_host(batch, results):
    assert results[batch]["gap"] < 1e-5
    assert results[batch]["ours"]["reads"] <= results[batch]["stock"]["reads"]
