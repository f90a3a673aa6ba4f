"""The fused kernels in Triton: the path taken on CUDA. Offsets are 64-bit throughout."""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from fmpt.ops import reference
from fmpt.ops.operands import TILE, Coefficients, Rule, Update

WARPS = 8


@triton.jit
def _widened(x):
    if x.dtype == tl.bfloat16:  # by hand, since the interpreter's cast gets subnormals wrong
        return (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        return x.to(tl.float32)


@triton.jit
def add_kernel(total, values, n, TERMS: tl.constexpr, FIRST: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = _widened(tl.load(values + at, at < n))
    if not FIRST:
        x += tl.load(total + at, at < n)
    for _ in tl.static_range(TERMS - 1):
        values += n
        x += _widened(tl.load(values + at, at < n))
    tl.store(total + at, x, at < n)


@triton.jit
def squares_kernel(sums, values, n, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = tl.where(at < n, _widened(tl.load(values + at, at < n)), 0.0).to(tl.float64)
    tl.store(sums + tl.program_id(0), tl.sum(x * x))


@triton.jit
def _rounded(x, dtype: tl.constexpr):
    if dtype == tl.bfloat16:
        # To nearest even, by hand: the interpreter's cast truncates, and sm_70 has no such instruction.
        bits = x.to(tl.uint32, bitcast=True)
        high = tl.where(x != x, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
        return high.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return x.to(dtype)


@triton.jit
def _debias(log_beta, count):
    """1 - beta ** count, in fp64 because the subtraction cancels most of fp32's digits."""
    return (1 - tl.exp(tl.maximum(count, 1).to(tl.float64) * log_beta)).to(tl.float32)


@triton.jit
def update_kernel(
    tiles, grad, master, mean, square, new_master, new_mean, new_square, params,
    factor, lr, live, count, lr_scale, decay,
    beta1, beta2, rest1, rest2, log_beta1, log_beta2, eps,
    MOMENTS: tl.constexpr, NESTEROV: tl.constexpr, DECOUPLED: tl.constexpr, CAST: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tiles + 3 * tl.program_id(0).to(tl.int64)
    # Tiles are aligned to 64 elements. Dividing and multiplying lets the compiler see it, and use wide loads.
    at = tl.load(row) // 64 * 64 + tl.arange(0, BLOCK)
    inside = tl.arange(0, BLOCK) < tl.load(row + 1).to(tl.int32) // 64 * 64
    weight = tl.load(row + 2)
    on = tl.load(live + weight) != 0
    rate = tl.load(lr) * tl.load(lr_scale + weight)

    old = tl.load(master + at, inside)
    g = _widened(tl.load(grad + at, inside)) * tl.load(factor)
    w = old
    if DECOUPLED:
        w = old * (1 - rate * tl.load(decay + weight))
    else:
        g += old * tl.load(decay + weight)
    if MOMENTS == 1:
        old_m = tl.load(mean + at, inside)
        m = beta1 * old_m + g
        tl.store(new_mean + at, tl.where(on, m, old_m), inside)
        g = g + beta1 * m if NESTEROV else m
    if MOMENTS == 2:
        old_m, old_v = tl.load(mean + at, inside), tl.load(square + at, inside)
        m, v = old_m + rest1 * (g - old_m), beta2 * old_v + rest2 * g * g
        tl.store(new_mean + at, tl.where(on, m, old_m), inside)
        tl.store(new_square + at, tl.where(on, v, old_v), inside)
        n = tl.load(count + weight)
        rate = rate / _debias(log_beta1, n)
        g = m / (tl.sqrt_rn(v) * (1 / tl.sqrt_rn(_debias(log_beta2, n))) + eps)
    w = tl.where(on, w - rate * g, old)
    tl.store(new_master + at, w, inside)
    if CAST:
        tl.store(params + at, _rounded(w, params.dtype.element_ty), inside)


def try_out() -> None:
    """Triton builds its launcher with a C compiler at the first launch, so only a launch shows that it can work."""
    values = torch.zeros(64, device="cuda")
    add(values, [values], True)


def add(total: Tensor, sources: Sequence[Tensor], first: bool) -> None:
    n = total.numel()
    for values in sources if n else ():
        add_kernel[(triton.cdiv(n, TILE),)](total, values, n, values.numel() // n, first, TILE, num_warps=WARPS)
        first = False


pack = reference.pack  # it serves small weights, for which torch's foreach operators need the fewest launches


def squares(buffers: Sequence[Tensor]) -> Tensor:
    blocks = [triton.cdiv(len(values), TILE) for values in buffers]
    sums = buffers[0].new_empty(sum(blocks), dtype=torch.float64)
    for values, part in zip(buffers, sums.split(blocks), strict=True):
        squares_kernel[(len(part),)](part, values, len(values), TILE, num_warps=WARPS)
    return sums.sum()


def update(shard: Update, rule: Rule, coefficients: Coefficients) -> None:
    unread = (shard.grad,) * (2 - rule.moments)
    logs = [math.log(beta) if beta else -1e30 for beta in (rule.beta1, rule.beta2)]
    update_kernel[(len(shard.tiles),)](
        *(shard.tiles, shard.grad, *shard.old, *unread, *shard.new, *unread),
        shard.grad if shard.params is None else shard.params,
        *coefficients,
        *(rule.beta1, rule.beta2, 1 - rule.beta1, 1 - rule.beta2, *logs, rule.eps),
        *(rule.moments, rule.nesterov, rule.decoupled, shard.params is not None, TILE),
        num_warps=WARPS,
    )
