import collections
import os
import re

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

from fmpt.sharding.layout import bucketing
from tests import covering, cuda, ranks
from tests.programs import LONG

_MARKS = r"mark\.(gpu|any_device)"

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL reports each trainer that is made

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
    cases_by_test = collections.defaultdict(list)
    for item in filter(_belongs, items):
        cases_by_test[item.nodeid.partition("[")[0]].append(item)
    kept = set()
    for cases in cases_by_test.values():
        kept.update(_thinned(cases))
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


def _belongs(item):
    """Tell whether a case is one of this profile and this pass."""
    if item.get_closest_marker("long") and not LONG:
        return False
    if item.get_closest_marker("any_device"):
        return True
    return bool(item.get_closest_marker("gpu")) == cuda.WANTED


def _thinned(items):
    """Give those of one test's cases that run in this pass."""
    sweep = items[0].get_closest_marker("sweep")
    if LONG or not sweep:
        return items
    cases = [item.callspec.params if hasattr(item, "callspec") else {} for item in items]
    if items[0].get_closest_marker("any_device"):
        on_cpu, on_cuda = covering.choose(cases, sweep.kwargs["every"], passes=2)
        chosen = on_cuda if cuda.WANTED else on_cpu
    else:
        (chosen,) = covering.choose(cases, sweep.kwargs["every"])
    return [items[at] for at in chosen]


def pytest_runtest_setup(item):
    ranks.set_survivors_aside()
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
