"""The built-in transforms, one a file. None imports or asks for another."""

from fmpt.transforms.accumulate import accumulate
from fmpt.transforms.amp import amp
from fmpt.transforms.clip import clip
from fmpt.transforms.compact import compact
from fmpt.transforms.compile import compile_blocks
from fmpt.transforms.fuse import fuse
from fmpt.transforms.offload import offload
from fmpt.transforms.pipeline import pipeline
from fmpt.transforms.quantize import quantize
from fmpt.transforms.remat import remat
from fmpt.transforms.tensor_parallel import tensor_parallel
from fmpt.transforms.unpad import unpad
from fmpt.transforms.zero_shard import zero_shard

__all__ = [
    "accumulate",
    "amp",
    "clip",
    "compact",
    "compile_blocks",
    "fuse",
    "offload",
    "pipeline",
    "quantize",
    "remat",
    "tensor_parallel",
    "unpad",
    "zero_shard",
]
