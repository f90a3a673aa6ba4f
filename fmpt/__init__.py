"""fmpt trains ordinary PyTorch models with a pure function: `state, metrics = step(state, batch)`."""

from fmpt import optim, schedules
from fmpt.access import apply, state_dict
from fmpt.batch import Microbatches, count_tokens, group
from fmpt.build import build_step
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
from fmpt.gather import gather
from fmpt.metrics import Metrics
from fmpt.sharding.mesh import mesh
from fmpt.stages import Grads, Transform
from fmpt.state import State
from fmpt.step import Step
from fmpt.tools.reports import memory, splits
from fmpt.transforms import accumulate, amp, clip, offload, remat, tensor_parallel, zero_shard

__version__ = "0.1.0"
