import os
import re

import pytest
import torch
from hypothesis import HealthCheck, settings

from fmpt.sharding import packing
from tests import cuda, ranks
from tests.programs import LONG

_MARKS = r"mark\.(gpu|any_device)"

if cuda.WANTED:
    cuda.reach_child_processes()
else:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # this pass runs on the CPU, also on a machine with GPUs

settings.register_profile(
    "quick", max_examples=100, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("long", settings.get_profile("quick"), max_examples=5000)
settings.load_profile("long" if LONG else "quick")


def pytest_ignore_collect(collection_path):
    """The pass on CUDA does without the packages that only other tests import."""
    if cuda.WANTED and collection_path.suffix == ".py" and not re.search(_MARKS, collection_path.read_text()):
        return True


def pytest_collection_modifyitems(config, items):
    """The suite has two passes. FMPT_TEST_GPU=1 chooses the one on CUDA."""

    def belongs(item):
        return item.get_closest_marker("any_device") or bool(item.get_closest_marker("gpu")) == cuda.WANTED

    config.hook.pytest_deselected(items=[item for item in items if not belongs(item)])
    items[:] = filter(belongs, items)


def pytest_runtest_setup(item):
    if cuda.WANTED and not torch.cuda.is_available():
        pytest.skip("there is no GPU, and only a CPU build of torch can simulate one")
    needs = getattr(item.get_closest_marker("gpu"), "kwargs", {})
    if needs.get("simulated", cuda.SIMULATED) != cuda.SIMULATED:
        pytest.skip("needs a real GPU" if cuda.SIMULATED else "needs the simulated device's counters")


@pytest.fixture(autouse=True)
def small_buckets(request, monkeypatch):
    """So that tiny models have several buckets too. `tests.ranks` passes the size on with each function."""
    if not request.node.get_closest_marker("real_buckets"):
        monkeypatch.setattr(packing, "SMALLEST", 256)


def pytest_sessionfinish():
    ranks.stop_all()
