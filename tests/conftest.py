import os

import pytest

# The suite runs on gloo ranks, also on a machine with GPUs. `make test-gpu` lifts this for the tests marked gpu.
if not os.environ.get("FMPT_TEST_GPU"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

import torch

from tests import ranks


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


def pytest_sessionfinish():
    ranks.stop_all()
