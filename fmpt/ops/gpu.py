"""The fused kernels in Triton: the path taken on CUDA. Offsets are 64-bit throughout.

Triton compiles a kernel anew for each dtype and constant, and by whether an integer or an address divides by 16.
`variants.py` lists those differences, so an argument that it does not list must not be specialised. No argument may be
called `params`, `specialization`, `options` or `backend`, which Triton's generated binder uses for itself.
"""

import array
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fmpt.ops.copies import to_device
from fmpt.ops.gpu_codecs import keep, load_master, load_moment, rounded, store_master, store_moment, widened
from fmpt.ops.operands import TILE, Coefficients, Rule, Softmax, Update
from fmpt.ops.stored import BLOCK, Encoded, Stored

# No fused multiply-add, so that every GPU rounds as the C kernels do. The kernels are bound by memory anyway.
_OPTIONS = {"num_warps": 8, "enable_fp_fusion": False}
_SGD, _MOMENTUM, _ADAM, _ADAMW, _LION = (tl.constexpr(int(rule)) for rule in Rule)
_DTYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}
_SMALL_OPERANDS = ["tiles", "factor", "lr", "live", "count", "settings"]
_SMALL_OPERANDS += [f"{age}{slot}_blocks" for age in ("", "new_") for slot in ("master", "mean", "square")]


@triton.jit
def add_kernel(total, values, n: tl.int64, TERMS: tl.constexpr, FIRST: tl.constexpr, BLOCK: tl.constexpr):
    """Add `TERMS` runs of `n` values into the fp32 `total`, or overwrite it if they are the `FIRST`."""
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = widened(tl.load(values + at, at < n))
    if not FIRST:
        x += tl.load(total + at, at < n)
    for _ in tl.static_range(TERMS - 1):
        values += n
        x += widened(tl.load(values + at, at < n))
    tl.store(total + at, x, at < n)


@triton.jit
def pack_kernel(total, sources, DTYPE: tl.constexpr, FIRST: tl.constexpr, BLOCK: tl.constexpr):
    """Add one block of one of `sources` into its place in `total`."""
    source = sources + 3 * tl.program_id(0)  # its address, its start in `total`, and its length
    at = tl.program_id(1).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < tl.load(source + 2)
    target = total + tl.load(source + 1) + at
    x = tl.load(tl.load(source).to(tl.pointer_type(DTYPE)) + at, inside)
    if total.dtype.element_ty == tl.float32:
        x = widened(x)
    if not FIRST:
        x += tl.load(target, inside)
    tl.store(target, x, inside)


@triton.jit(do_not_specialize_on_alignment=["sums"])
def squares_kernel(sums, values, n: tl.int64, BLOCK: tl.constexpr):
    """Write one block's sum of squares, in fp64."""
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = tl.where(at < n, widened(tl.load(values + at, at < n)), 0.0).to(tl.float64)
    tl.store(sums + tl.program_id(0), tl.sum(x * x))


@triton.jit
def _debias(log_beta, count):
    """1 - beta ** count, in fp64 because the subtraction cancels most of fp32's digits."""
    return (1 - tl.exp(tl.maximum(count, 1).to(tl.float64) * log_beta)).to(tl.float32)


@triton.jit(do_not_specialize=["in_place"], do_not_specialize_on_alignment=_SMALL_OPERANDS)
def update_kernel(
    tiles, grad,
    master, master_blocks, mean, mean_blocks, square, square_blocks,
    new_master, new_master_blocks, new_mean, new_mean_blocks, new_square, new_square_blocks,
    compute, new_compute, factor, lr, live, count, settings, in_place,
    RULE: tl.constexpr, MASTER: tl.constexpr, MEAN: tl.constexpr, SQUARE: tl.constexpr, CAST: tl.constexpr,
    BLOCKS: tl.constexpr,
):  # fmt: skip
    """Apply the optimizer's rule to one tile, and write its masters, moments and compute weights."""
    row = tiles + 3 * tl.program_id(0).to(tl.int64)
    # Counting in blocks of 64 lets the compiler see that tiles are aligned, and use wide loads.
    block = tl.load(row) // 64 + tl.arange(0, BLOCKS)[:, None]
    inside = tl.arange(0, BLOCKS)[:, None] < tl.load(row + 1).to(tl.int32) // 64
    at, weight = block * 64 + tl.arange(0, 64)[None, :], tl.load(row + 2)
    if tl.load(live + weight) != 0:
        own, n = settings + 8 * weight, tl.load(count + weight)
        rate, decay = tl.load(lr) * tl.load(own).to(tl.float32), tl.load(own + 1).to(tl.float32)
        beta1, rest1 = tl.load(own + 2).to(tl.float32), (1 - tl.load(own + 2)).to(tl.float32)
        beta2, rest2 = tl.load(own + 3).to(tl.float32), (1 - tl.load(own + 3)).to(tl.float32)

        w = load_master(master, master_blocks, compute, block, inside, MASTER)
        g = widened(tl.load(grad + at, inside)) * tl.load(factor)
        if RULE == _ADAMW or RULE == _LION:
            w *= 1 - rate * decay
        else:
            g += w * decay
        if RULE != _SGD:
            m = load_moment(mean, mean_blocks, block, inside, MEAN)
        if RULE == _MOMENTUM:
            m = beta1 * m + g
            g = tl.where(tl.load(own + 5) != 0, g + beta1 * m, m)
        if RULE == _LION:
            mixed = beta1 * m + rest1 * g
            m = beta2 * m + rest2 * g
            g = (mixed > 0).to(tl.float32) - (mixed < 0).to(tl.float32)
        if RULE == _ADAM or RULE == _ADAMW:
            m += rest1 * (g - m)
            v = beta2 * load_moment(square, square_blocks, block, inside, SQUARE) + rest2 * g * g
            rate /= _debias(tl.load(own + 6), n)
            g = m / (tl.sqrt_rn(v) * (1 / tl.sqrt_rn(_debias(tl.load(own + 7), n))) + tl.load(own + 4).to(tl.float32))
        if MASTER or MEAN:
            tl.debug_barrier()  # no thread may overwrite a block's scale that another has yet to read
        store_master(new_master, new_master_blocks, new_compute, block, inside, w - rate * g, n, MASTER, CAST)
        if RULE != _SGD:
            store_moment(new_mean, new_mean_blocks, block, inside, m, n, MEAN)
        if RULE == _ADAM or RULE == _ADAMW:
            store_moment(new_square, new_square_blocks, block, inside, v, n, SQUARE)
    else:
        if MASTER:
            tl.store(new_compute + at, tl.load(compute + at, inside), inside)
        elif CAST:
            tl.store(new_compute + at, rounded(tl.load(master + at, inside), new_compute.dtype.element_ty), inside)
        if in_place == 0:
            keep(master, master_blocks, new_master, new_master_blocks, block, inside, MASTER)
            if RULE != _SGD:
                keep(mean, mean_blocks, new_mean, new_mean_blocks, block, inside, MEAN)
            if RULE == _ADAM or RULE == _ADAMW:
                keep(square, square_blocks, new_square, new_square_blocks, block, inside, SQUARE)


@triton.jit
def _values(row, at, inside, scale, cap, CAPPED: tl.constexpr):
    """z, and its derivative by the logit."""
    z = widened(tl.load(row + at, inside, other=0.0)) * scale
    if CAPPED:
        tanh = 1 - 2 / (tl.exp(2 * tl.minimum(z, 20.0, propagate_nan=tl.PropagateNan.ALL)) + 1)
        return cap * tanh, scale * cap * (1 - tanh * tanh)
    else:
        return z, tl.full(z.shape, 1, tl.float32) * scale


@triton.jit(do_not_specialize_on_alignment=["labels", "summary", "class_weights", "pull"])
def softmax_kernel(
    logits, labels, summary, class_weights, pull, scale, cap,
    CLASSES: tl.constexpr, CAPPED: tl.constexpr, WEIGHTED: tl.constexpr, SUMMARISE: tl.constexpr, PULL: tl.constexpr,
    STRIDE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Summarise one row of logits, or turn it into its gradient, or both."""
    number = tl.program_id(0).to(tl.int64)
    row, label, own = logits + number * STRIDE, tl.load(labels + number), summary + 3 * number
    if SUMMARISE:
        top = tl.full((), -3e38, tl.float32)  # finite, so that a block of -inf adds nothing
        total, picked, weighted = tl.zeros((), tl.float32), tl.zeros((), tl.float32), tl.zeros((), tl.float32)
        for start in range(0, CLASSES, BLOCK):
            at = start + tl.arange(0, BLOCK)
            inside = at < CLASSES
            z, _ = _values(row, at, inside, scale, cap, CAPPED)
            higher = tl.maximum(top, tl.max(tl.where(inside, z, -3e38)))
            total = total * tl.exp(top - higher) + tl.sum(tl.exp(tl.where(inside, z - higher, -3e38)))
            top = higher
            picked += tl.sum(tl.where(inside & (at == label), z, 0.0))
            if WEIGHTED:
                weighted += tl.sum(z * tl.load(class_weights + at, inside, other=0.0))
        normaliser = top + tl.log(total)
        tl.store(own, normaliser)
        tl.store(own + 1, picked)
        tl.store(own + 2, weighted)
    else:
        normaliser = tl.load(own)
    if PULL:
        tl.debug_barrier()  # no thread may overwrite a logit that another has yet to read
        of_normaliser, of_label = tl.load(pull + 3 * number), tl.load(pull + 3 * number + 1)
        for start in range(0, CLASSES, BLOCK):
            at = start + tl.arange(0, BLOCK)
            inside = at < CLASSES
            z, slope = _values(row, at, inside, scale, cap, CAPPED)
            grad = of_normaliser * tl.exp(tl.where(inside, z - normaliser, 0.0)) + tl.where(at == label, of_label, 0.0)
            if WEIGHTED:
                grad += tl.load(pull + 3 * number + 2) * tl.load(class_weights + at, inside, other=0.0)
            tl.store(row + at, rounded(grad * slope, logits.dtype.element_ty), inside)


def add(total: Tensor, sources: Sequence[Tensor], first: bool) -> None:
    """Add `sources` into the fp32 `total`, or overwrite it if they are the `first`."""
    n = total.numel()
    grid = (_tile_count(n),)
    for values in sources:
        add_kernel[grid](total, values, n, TERMS=values.numel() // n, FIRST=first, BLOCK=TILE, **_OPTIONS)
        first = False


def pack(total: Tensor, starts: Sequence[int], sources: Sequence[Tensor], first: bool) -> None:
    """Add each of `sources` into `total` at its start, in one launch. The kernel finds them by a table of addresses."""
    rows = array.array("q")
    for start, values in zip(starts, sources, strict=True):
        rows.extend((values.data_ptr(), start, values.numel()))
    lengths = rows[2::3]
    if first and sum(lengths) < total.numel():
        total.zero_()
    table = to_device(torch.frombuffer(rows, dtype=torch.int64), total.device)
    grid = len(sources), _tile_count(max(lengths))
    pack_kernel[grid](total, table, DTYPE=_DTYPES[sources[0].dtype], FIRST=first, BLOCK=TILE, **_OPTIONS)


def squares(buffers: Sequence[Tensor]) -> Tensor:
    """Give the sum of squares in fp64."""
    blocks = [_tile_count(len(values)) for values in buffers]
    sums = buffers[0].new_empty(sum(blocks), dtype=torch.float64)
    for values, part in zip(buffers, sums.split(blocks), strict=True):
        squares_kernel[(len(part),)](sums=part, values=values, n=len(values), BLOCK=TILE, **_OPTIONS)
    return sums.sum()


def update(shard: Update, rule: Rule, coefficients: Coefficients) -> None:
    """Apply the optimizer to one shard."""
    master, mean, square = _slots(shard.old)
    new_master, new_mean, new_square = _slots(shard.new)
    update_kernel[(len(shard.tiles),)](
        tiles=shard.tiles, grad=shard.grad,
        master=master.codes, master_blocks=master.blocks,
        mean=mean.codes, mean_blocks=mean.blocks,
        square=square.codes, square_blocks=square.blocks,
        new_master=new_master.codes, new_master_blocks=new_master.blocks,
        new_mean=new_mean.codes, new_mean_blocks=new_mean.blocks,
        new_square=new_square.codes, new_square_blocks=new_square.blocks,
        compute=master.base, new_compute=shard.params,
        factor=coefficients.factor, lr=coefficients.lr, live=coefficients.live, count=coefficients.updates,
        settings=coefficients.settings, in_place=int(shard.in_place),
        RULE=int(rule), MASTER=master.codec, MEAN=mean.codec, SQUARE=square.codec, CAST=shard.params is not None,
        BLOCKS=TILE // BLOCK, **_OPTIONS,
    )  # fmt: skip


class _Slot(NamedTuple):
    """A master or a moment as the kernel takes it. What is None is never read."""

    codes: Tensor | None = None
    blocks: Tensor | None = None
    base: Tensor | None = None
    codec: int = 0


def _slots(stored: Sequence[Stored]) -> list[_Slot]:
    """A master and two moments."""
    slots = [_Slot()] * 3
    for at, each in enumerate(stored):
        if isinstance(each, Encoded):
            slots[at] = _Slot(each.codes, each.blocks, each.base, each.codec.number)
        else:
            slots[at] = _Slot(each)
    return slots


def softmax(job: Softmax) -> None:
    """Summarise each row of logits, or turn them into their gradient, or both."""
    rows, classes = job.logits.shape
    next_power_of_2 = 1 << (classes - 1).bit_length()
    softmax_kernel[(rows,)](
        logits=job.logits, labels=job.labels, summary=job.summary, class_weights=job.class_weights, pull=job.pull,
        scale=float(job.scale), cap=float(job.cap or 1),
        CLASSES=classes, CAPPED=job.cap is not None, WEIGHTED=job.class_weights is not None, SUMMARISE=job.summarise,
        PULL=job.pull is not None, STRIDE=job.logits.stride(0), BLOCK=min(next_power_of_2, TILE), **_OPTIONS,
    )  # fmt: skip


def _tile_count(size: int) -> int:
    """Triton's own helpers, such as `triton.cdiv`, add microseconds to each launch."""
    return -(-size // TILE)
