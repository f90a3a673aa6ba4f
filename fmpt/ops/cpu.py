"""Calls the fused C kernels. Importing this builds them, or raises `OSError`."""

import struct
from collections.abc import Sequence
from ctypes import c_char_p, c_double, c_int, c_int64, c_void_p

import torch
from torch import Tensor

from fmpt.ops.build import library
from fmpt.ops.operands import Rule, Table, Update

_DTYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
_JOB = struct.Struct("15P5q3d")  # `Job` in kernels.c
_C = library()
_C.add.argtypes = [c_void_p, c_char_p, c_int, c_int64, c_int, c_int, c_int]
_C.squares.argtypes = [c_void_p, c_int64, c_int]
_C.update.argtypes = [c_char_p, c_int]
_C.add.restype, _C.squares.restype, _C.update.restype = None, c_double, None


def add(total: Tensor, sources: Sequence[Tensor], first: bool) -> None:
    count, dtype = len(sources), _DTYPES[sources[0].dtype]
    addresses = struct.pack("P" * count, *map(Tensor.data_ptr, sources))
    _C.add(total.data_ptr(), addresses, count, total.numel(), dtype, first, torch.get_num_threads())


def squares(buffers: Sequence[Tensor]) -> Tensor:
    total = sum([_C.squares(values.data_ptr(), values.numel(), torch.get_num_threads()) for values in buffers])
    return torch.scalar_tensor(total, dtype=torch.float64, device="cpu")


def update(shard: Update, rule: Rule, table: Table) -> None:
    absent = (None,) * (2 - rule.moments)
    tensors = (shard.tiles, shard.grad, *shard.old, *absent, *shard.new, *absent, shard.params, *table)
    dtype = 0 if shard.params is None else _DTYPES[shard.params.dtype]
    job = _JOB.pack(
        *[0 if tensor is None else tensor.data_ptr() for tensor in tensors],
        *(shard.tiles.shape[0], dtype, rule.moments, rule.nesterov, rule.decoupled),
        *(rule.beta1, rule.beta2, rule.eps),
    )
    _C.update(job, torch.get_num_threads())
