"""fmpt trains ordinary PyTorch models with a pure function: `state, metrics = step(state, batch)`."""

import sys

from fmpt import optim
from fmpt.attached.attached import Attached, attach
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
from fmpt.runtime.heirs import recover
from fmpt.runtime.metrics import Metrics, Sum
from fmpt.runtime.stages import Transform
from fmpt.sharding.mesh import mesh
from fmpt.state import State
from fmpt.step import Step
from fmpt.tools.check import check
from fmpt.tools.diagnose import diagnose
from fmpt.tools.launch import launch
from fmpt.tools.laws import check_transform
from fmpt.tools.loop import callbacks
from fmpt.tools.loop.fit import fit
from fmpt.tools.loop.predict import predict
from fmpt.tools.plan import plan
from fmpt.tools.reports import memory, splits
from fmpt.transforms import (
    accumulate,
    amp,
    clip,
    compact,
    fuse,
    offload,
    pipeline,
    quantize,
    remat,
    tensor_parallel,
    unpad,
    zero_shard,
)

sys.modules["fmpt.schedules"] = schedules  # so that `from fmpt.schedules import cosine` works
sys.modules["fmpt.callbacks"] = callbacks

__version__ = "0.3.0.dev0"
__all__ = [
    "Attached", "BatchError", "CheckpointError", "ConfigError", "DivergedError", "Error", "Grads", "LossError",
    "Metrics", "Microbatches", "ModelError", "RankError", "State", "StateError", "Step", "Sum", "Transform",
    "accumulate", "amp", "apply", "attach", "build_step", "callbacks", "check", "check_transform", "clip", "compact",
    "count_tokens", "diagnose", "export", "fit", "fuse", "gather", "group", "latest", "launch", "load", "memory",
    "mesh", "offload", "optim", "pipeline", "plan", "predict", "quantize", "read_config", "read_meta", "recover",
    "remat", "save", "schedules", "splits", "state_dict", "tensor_parallel", "unpad", "zero_shard",
]  # fmt: skip
