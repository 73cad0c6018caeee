import os

# One thread each: the suite runs in several processes, and its models are tiny.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"

import gc
from unittest import mock

import pytest
import torch
from accelerate.state import AcceleratorState, GradientState
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    torch.manual_seed(0)
    # Every train() collects garbage. Searching the libraries' objects each time would take longer than most tests do.
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def forget_accelerate():
    """Accelerate keeps precision and compilation in singletons and in the environment."""
    with mock.patch.dict(os.environ):
        yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
