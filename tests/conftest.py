import os

import pytest

# The suite runs on gloo ranks, also on a machine with GPUs. `make test-gpu` lifts this for the tests marked gpu.
if not os.environ.get("FMPT_TEST_GPU"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

import torch
from hypothesis import HealthCheck, settings

from tests import ranks

settings.register_profile(
    "quick", max_examples=150, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("long", settings.get_profile("quick"), max_examples=5000)
settings.load_profile("quick")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


def pytest_sessionfinish():
    ranks.stop_all()
