"""A CUDA device for the tests marked `gpu`: the real one if there is one, and else a simulated one.

FMPT_TEST_GPU=1 asks for it. Import this package before torch.
"""

import importlib.util
import os
import sys
from pathlib import Path

WANTED = bool(os.environ.get("FMPT_TEST_GPU"))
TORCH = Path(importlib.util.find_spec("torch").origin).parent
# A build of torch that has CUDA's kernels leaves no room for simulated ones.
SIMULATED = WANTED and sys.platform == "linux" and not (TORCH / "lib/libtorch_cuda.so").exists()

if SIMULATED:
    from tests.cuda import driver, simulated  # noqa: F401


def prepare_rank(ranks):
    """Before a process joins `ranks` others. NCCL needs a GPU for each, so where there are fewer, gloo stands in."""
    import torch

    if SIMULATED:
        simulated.machine.gpus = ranks
    if WANTED and torch.cuda.is_available() and (SIMULATED or ranks > torch.cuda.device_count()):
        from tests.cuda import nccl

        nccl.install()


def require_gpus(count):
    """Skip a test whose ranks cannot share a GPU, as those of stock DDP cannot."""
    import pytest
    import torch

    if not SIMULATED and torch.cuda.device_count() < count:
        pytest.skip(f"needs {count} GPUs")


def reach_child_processes():
    """Have programs that the tests start, such as torchrun's ranks, use the same device."""
    folders = [str(Path(__file__).with_name("site")), str(Path(__file__).parents[2])]
    sys.path[:0] = folders
    os.environ["PYTHONPATH"] = os.pathsep.join([*folders, *filter(None, [os.environ.get("PYTHONPATH")])])
