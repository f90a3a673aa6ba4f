import collections
import itertools
import os
import re

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

from fmpt.sharding.layout import bucketing
from tests import cuda, ranks
from tests.programs import LONG

_MARKS = r"mark\.(gpu|any_device)"

if cuda.WANTED:
    cuda.reach_child_processes()
else:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # this pass runs on the CPU, also on a machine with GPUs

settings.register_profile(
    "quick",
    max_examples=60,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.explicit, Phase.generate],  # shrinking a failure on several ranks takes minutes
)
settings.register_profile("long", settings.get_profile("quick"), max_examples=5000, phases=list(Phase))
settings.load_profile("long" if LONG else "quick")


def pytest_ignore_collect(collection_path):
    """The pass on CUDA does without the packages that only other tests import."""
    if cuda.WANTED and collection_path.suffix == ".py" and not re.search(_MARKS, collection_path.read_text()):
        return True


def pytest_collection_modifyitems(config, items):
    """The suite has two passes. FMPT_TEST_GPU=1 chooses the one on CUDA, and FMPT_LONG=1 the long profile."""

    cases = collections.defaultdict(itertools.count)

    def belongs(item):
        number = next(cases[item.nodeid.partition("[")[0]])
        every = getattr(item.get_closest_marker("sweep"), "kwargs", {}).get("every", 1)
        turn = int(cuda.WANTED and bool(item.get_closest_marker("any_device")))  # each pass takes other cases
        if not LONG and (item.get_closest_marker("long") or (number - turn) % every):
            return False
        return item.get_closest_marker("any_device") or bool(item.get_closest_marker("gpu")) == cuda.WANTED

    kept = list(filter(belongs, items))
    config.hook.pytest_deselected(items=list(set(items) - set(kept)))
    items[:] = kept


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
        monkeypatch.setattr(bucketing, "SMALLEST", 256)


def pytest_sessionfinish():
    ranks.stop_all()
