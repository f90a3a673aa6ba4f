"""fmpt trains ordinary PyTorch models with a pure function: `state, metrics = step(state, batch)`."""

from fmpt import callbacks, optim, schedules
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
from fmpt.loop.fit import fit
from fmpt.loop.predict import predict
from fmpt.runtime.batch import Microbatches, count_tokens, group
from fmpt.sharding.comm.mesh import mesh
from fmpt.state import State
from fmpt.step.apply import apply
from fmpt.step.gather import gather
from fmpt.step.grads import Grads
from fmpt.step.metrics import Metrics, Sum
from fmpt.step.recover import recover
from fmpt.step.step import Step
from fmpt.step.transform import Transform
from fmpt.tools import advice as _advice  # noqa: F401  # it adds itself to the error for a lack of memory
from fmpt.tools.check import check
from fmpt.tools.check_transform import check_transform
from fmpt.tools.diagnose import diagnose
from fmpt.tools.launch import launch
from fmpt.tools.memory import memory, splits
from fmpt.tools.plan import plan
from fmpt.transforms.accumulate import accumulate
from fmpt.transforms.amp import amp
from fmpt.transforms.budget import budget
from fmpt.transforms.clip import clip
from fmpt.transforms.compact import compact
from fmpt.transforms.context_parallel import context_parallel
from fmpt.transforms.ema import averaged, ema
from fmpt.transforms.expert_parallel import expert_parallel
from fmpt.transforms.fuse import fuse
from fmpt.transforms.offload import offload
from fmpt.transforms.pipeline import pipeline
from fmpt.transforms.quantize import quantize
from fmpt.transforms.remat import remat
from fmpt.transforms.tensor_parallel import tensor_parallel
from fmpt.transforms.tile import tile
from fmpt.transforms.unpad import unpad
from fmpt.transforms.zero_shard import zero_shard

__version__ = "0.3.0.dev0"
__all__ = [
    "Attached", "BatchError", "CheckpointError", "ConfigError", "DivergedError", "Error", "Grads", "LossError",
    "Metrics", "Microbatches", "ModelError", "RankError", "State", "StateError", "Step", "Sum", "Transform",
    "accumulate", "amp", "apply", "attach", "averaged", "budget", "build_step", "callbacks", "check", "check_transform",
    "clip", "compact", "context_parallel", "count_tokens", "diagnose", "ema", "expert_parallel", "export", "fit",
    "fuse", "gather", "group", "latest", "launch", "load", "memory", "mesh", "offload", "optim", "pipeline", "plan",
    "predict", "quantize", "read_config", "read_meta", "recover", "remat", "save", "schedules", "splits", "state_dict",
    "tensor_parallel", "tile", "unpad", "zero_shard",
]  # fmt: skip
