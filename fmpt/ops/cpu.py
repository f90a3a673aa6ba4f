"""Calls the fused C kernels. Importing this builds them, or raises `OSError`."""

import struct
from collections.abc import Callable, Sequence
from ctypes import c_char_p, c_double, c_int, c_int64, c_void_p

import torch
from torch import Tensor

from fmpt._compat import read_address
from fmpt.ops.build import library
from fmpt.ops.operands import Coefficients, Rule, Softmax, Update
from fmpt.ops.stored import Encoded, Stored

_DTYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
_JOB = struct.Struct("21P7q")  # `Job` in update.c
_SOFTMAX = struct.Struct("5P5q2d")  # `Softmax` in softmax.c
_ROW = struct.Struct("3q")
_C = library()
_C.add.argtypes = [c_void_p, c_char_p, c_int, c_int64, c_int, c_int, c_int]
_C.pack.argtypes = [c_void_p, c_int64, c_char_p, c_int, c_int, c_int, c_int, c_int]
_C.squares.argtypes = [c_void_p, c_int64, c_int, c_int]
_C.update.argtypes = _C.softmax.argtypes = [c_char_p, c_int]
_C.softmax.restype = None
_C.add.restype, _C.pack.restype, _C.squares.restype, _C.update.restype = None, None, c_double, None
_HOST = torch.device("cpu")


def add(total: Tensor, sources: Sequence[Tensor], first: bool) -> None:
    size, dtype = total.numel(), sources[0].dtype
    terms: list[int] = []
    for values in sources:
        terms += range(values.data_ptr(), values.data_ptr() + values.nbytes, max(size, 1) * dtype.itemsize)
    addresses = struct.pack("P" * len(terms), *terms)
    _C.add(total.data_ptr(), addresses, len(terms), size, _DTYPES[dtype], first, torch.get_num_threads())


def pack(total: Tensor, starts: Sequence[int], sources: Sequence[Tensor], first: bool) -> None:
    rows = b"".join(map(_ROW.pack, starts, map(Tensor.numel, sources), map(Tensor.data_ptr, sources)))
    dtype, is_fp32 = _DTYPES[sources[0].dtype], total.dtype is torch.float32
    _C.pack(total.data_ptr(), total.numel(), rows, len(sources), dtype, is_fp32, first, torch.get_num_threads())


def squares(buffers: Sequence[Tensor]) -> Tensor:
    total = 0.0
    for values in buffers:
        total += _C.squares(values.data_ptr(), values.numel(), _DTYPES[values.dtype], torch.get_num_threads())
    return torch.scalar_tensor(total, dtype=torch.float64, device=_HOST)


def update(shard: Update, rule: Rule, coefficients: Coefficients) -> None:
    tiles, grad, old, new, params, threads = shard
    write = Tensor.data_ptr
    # Another thread may be running the old state, whose memory it shares by copy on write.
    read = write if shard.in_place else read_address
    base = getattr(old[0], "base", None)
    codecs = [slot.codec.number if type(slot) is Encoded else 0 for slot in old]
    job = _JOB.pack(
        *(write(tiles), write(grad), *_slots(read, old), *_slots(write, new)),
        0 if base is None else read(base),
        0 if params is None else write(params),
        *map(write, coefficients),
        *(tiles.shape[0], _DTYPES[grad.dtype], 0 if params is None else _DTYPES[params.dtype], rule),
        *(*codecs, 0, 0)[:3],
    )
    _C.update(job, threads or torch.get_num_threads())


def _slots(address: Callable[[Tensor], int], slots: Sequence[Stored]) -> list[int]:
    addresses = [0] * 6
    for at, slot in enumerate(slots):
        if isinstance(slot, Encoded):
            addresses[2 * at : 2 * at + 2] = address(slot.codes), address(slot.blocks)
        else:
            addresses[2 * at] = address(slot)
    return addresses


def softmax(job: Softmax) -> None:
    tensors = job.logits, job.labels, job.summary, job.class_weights, job.pull
    addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
    flags = _DTYPES[job.logits.dtype], job.summarise, job.cap is not None
    _C.softmax(_SOFTMAX.pack(*addresses, *job.logits.shape, *flags, job.scale, job.cap or 1), torch.get_num_threads())
