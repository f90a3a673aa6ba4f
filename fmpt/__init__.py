"""fmpt trains ordinary PyTorch models with a pure function: `state, metrics = step(state, batch)`."""

import sys

from fmpt import optim
from fmpt.build import build_step
from fmpt.checkpoint.export import export
from fmpt.checkpoint.folder import latest
from fmpt.checkpoint.load import load, read_meta
from fmpt.checkpoint.save import save
from fmpt.checkpoint.whole import state_dict
from fmpt.errors import (
    BatchError,
    CheckpointError,
    ConfigError,
    DivergedError,
    Error,
    LossError,
    ModelError,
    RankError,
    StateError,
)
from fmpt.integrations.configs.read import read_config
from fmpt.optim import schedules
from fmpt.runtime.apply import apply
from fmpt.runtime.batch import Microbatches, count_tokens, group
from fmpt.runtime.coupling import gather
from fmpt.runtime.grads import Grads
from fmpt.runtime.metrics import Metrics
from fmpt.runtime.stages import Transform
from fmpt.sharding.mesh import mesh
from fmpt.state import State
from fmpt.step import Step
from fmpt.tools.check import check
from fmpt.tools.diagnose import diagnose
from fmpt.tools.fit import fit
from fmpt.tools.launch import launch
from fmpt.tools.laws import check_transform
from fmpt.tools.plan import plan
from fmpt.tools.reports import memory, splits
from fmpt.transforms import accumulate, amp, clip, offload, remat, tensor_parallel, zero_shard

sys.modules["fmpt.schedules"] = schedules  # so that `from fmpt.schedules import cosine` works

__version__ = "0.1.0"
__all__ = [
    "BatchError", "CheckpointError", "ConfigError", "DivergedError", "Error", "Grads", "LossError", "Metrics",
    "Microbatches", "ModelError", "RankError", "State", "StateError", "Step", "Transform", "accumulate", "amp", "apply",
    "build_step", "check", "check_transform", "clip", "count_tokens", "diagnose", "export", "fit", "gather", "group",
    "latest", "launch", "load", "memory", "mesh", "offload", "optim", "plan", "read_config", "read_meta", "remat",
    "save", "schedules", "splits", "state_dict", "tensor_parallel", "zero_shard",
]  # fmt: skip
