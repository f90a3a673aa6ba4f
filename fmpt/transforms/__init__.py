"""The built-in transforms, one a file. None imports or asks for another."""

from fmpt.transforms.accumulate import accumulate
from fmpt.transforms.amp import amp
from fmpt.transforms.clip import clip
from fmpt.transforms.compile import compile_blocks
from fmpt.transforms.offload import offload
from fmpt.transforms.remat import remat
from fmpt.transforms.tensor_parallel import tensor_parallel
from fmpt.transforms.zero_shard import zero_shard

__all__ = ["accumulate", "amp", "clip", "compile_blocks", "offload", "remat", "tensor_parallel", "zero_shard"]
