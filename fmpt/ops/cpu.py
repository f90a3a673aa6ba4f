"""Calls the fused C kernels. Importing this builds them, or raises `OSError`. `reference` defines what each does."""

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
_HOST = torch.device("cpu")

_C = library()
_C.add.argtypes = [c_void_p, c_char_p, c_int, c_int64, c_int, c_int, c_int]
_C.add.restype = None
_C.pack.argtypes = [c_void_p, c_int64, c_char_p, c_int, c_int, c_int, c_int, c_int]
_C.pack.restype = None
_C.squares.argtypes = [c_void_p, c_int64, c_int, c_int]
_C.squares.restype = c_double
_C.update.argtypes = [c_char_p, c_int]
_C.update.restype = None
_C.softmax.argtypes = [c_char_p, c_int]
_C.softmax.restype = None


def add(total: Tensor, sources: Sequence[Tensor], first: bool) -> None:
    """Add `sources` into the fp32 `total`, or overwrite it if they are the `first`."""
    size = total.numel()
    dtype = sources[0].dtype
    term_bytes = max(size, 1) * dtype.itemsize
    terms: list[int] = []
    for values in sources:
        start = values.data_ptr()
        terms += range(start, start + values.nbytes, term_bytes)
    addresses = struct.pack("P" * len(terms), *terms)
    _C.add(total.data_ptr(), addresses, len(terms), size, _DTYPES[dtype], first, torch.get_num_threads())


def pack(total: Tensor, starts: Sequence[int], sources: Sequence[Tensor], first: bool) -> None:
    """Add each of `sources` into `total` at its start."""
    rows = b"".join(map(_ROW.pack, starts, map(Tensor.numel, sources), map(Tensor.data_ptr, sources)))
    dtype = _DTYPES[sources[0].dtype]
    is_fp32 = total.dtype is torch.float32
    _C.pack(total.data_ptr(), total.numel(), rows, len(sources), dtype, is_fp32, first, torch.get_num_threads())


def squares(buffers: Sequence[Tensor]) -> Tensor:
    """Give the sum of squares in fp64."""
    total = 0.0
    for values in buffers:
        total += _C.squares(values.data_ptr(), values.numel(), _DTYPES[values.dtype], torch.get_num_threads())
    return torch.scalar_tensor(total, dtype=torch.float64, device=_HOST)


def update(shard: Update, rule: Rule, coefficients: Coefficients) -> None:
    """Apply the optimizer to one shard."""
    tiles, grad, old, new, params, threads = shard
    write = Tensor.data_ptr
    # Another thread may be running the old state, whose memory it shares by copy on write.
    read = write if shard.in_place else read_address
    master, master_blocks, mean, mean_blocks, square, square_blocks = _addresses(read, old)
    new_master, new_master_blocks, new_mean, new_mean_blocks, new_square, new_square_blocks = _addresses(write, new)
    master_codec, mean_codec, square_codec = _codecs(old)
    base = getattr(old[0], "base", None)
    old_params = 0 if base is None else read(base)
    new_params = 0 if params is None else write(params)
    params_dtype = 0 if params is None else _DTYPES[params.dtype]
    factor, lr, live, count, settings = map(write, coefficients)
    job = _JOB.pack(
        write(tiles), write(grad),
        master, master_blocks, mean, mean_blocks, square, square_blocks,
        new_master, new_master_blocks, new_mean, new_mean_blocks, new_square, new_square_blocks,
        old_params, new_params,
        factor, lr, live, count, settings,
        tiles.shape[0], _DTYPES[grad.dtype], params_dtype, rule,
        master_codec, mean_codec, square_codec,
    )  # fmt: skip
    _C.update(job, threads or torch.get_num_threads())


def _addresses(address: Callable[[Tensor], int], slots: Sequence[Stored]) -> list[int]:
    """The codes and the blocks of a master and two moments. What is not there is 0."""
    addresses = [0] * 6
    for at, slot in enumerate(slots):
        if isinstance(slot, Encoded):
            addresses[2 * at] = address(slot.codes)
            addresses[2 * at + 1] = address(slot.blocks)
        else:
            addresses[2 * at] = address(slot)
    return addresses


def _codecs(slots: Sequence[Stored]) -> list[int]:
    numbers = [0] * 3
    for at, slot in enumerate(slots):
        if type(slot) is Encoded:
            numbers[at] = slot.codec.number
    return numbers


def softmax(job: Softmax) -> None:
    """Summarise each row of logits, or turn them into their gradient, or both."""
    rows, classes = job.logits.shape
    class_weights = 0 if job.class_weights is None else job.class_weights.data_ptr()
    pull = 0 if job.pull is None else job.pull.data_ptr()
    capped = job.cap is not None
    packed = _SOFTMAX.pack(
        job.logits.data_ptr(), job.labels.data_ptr(), job.summary.data_ptr(), class_weights, pull,
        rows, classes, _DTYPES[job.logits.dtype], job.summarise, capped,
        job.scale, job.cap or 1,
    )  # fmt: skip
    _C.softmax(packed, torch.get_num_threads())
