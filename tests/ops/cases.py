"""Checks of one set of kernels against the reference. They serve the C kernels, Triton's interpreter and a GPU."""

import itertools

import torch

from fmpt.ops import reference
from fmpt.ops.operands import TILE, Coefficients, Rule, Update

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
RULES = [
    Rule(0),
    Rule(1, 0.9),
    Rule(1, 0.9, nesterov=True),
    Rule(2, 0.9, 0.999, 1e-8),
    Rule(2, 0.0, 0.95, 1e-6, decoupled=True),
]
LENGTHS = [64, 16 * TILE + 192, 128, 64]


def check_add(kernels, device):
    for size, dtype, first in itertools.product([1, 63, TILE + 1, 70_001], DTYPES, [False, True]):
        total, values = torch.randn(size + 1, device=device), torch.randn(size, device=device).to(dtype)
        values[0], values[size // 2] = float("inf"), float("nan")
        want = total.clone()
        want[:size] = (0 if first else want[:size]) + values.float() + values.flip(0) + values.roll(1) + values
        kernels.add(total[:size], [torch.cat([values, values.flip(0), values.roll(1)]), values], first)
        torch.testing.assert_close(total, want, rtol=0, atol=0, equal_nan=True)


def check_pack(kernels, device):
    slots = [[(64, 1), (128, 0), (128, 63)], [(0, 64), (64, 70_001), (80_000, 5)], [(0, 90_048)]]
    for slot, dtype, (wide, first) in itertools.product(slots, DTYPES, [(True, True), (True, False), (False, True)]):
        total = torch.randn(sum(slot[-1]) + 70, device=device).to(torch.float32 if wide else dtype)
        sources = [torch.randn(1, size, device=device).to(dtype) for _, size in slot]
        want = total.clone()
        want[:-1] *= not first
        for (start, size), values in zip(slot, sources, strict=True):
            want[start : start + size] += values[0]
        kernels.pack(total[:-1], [start for start, _ in slot], sources, first)
        assert torch.equal(total, want)


def check_squares(kernels, device):
    for size, dtype in itertools.product([1, 63, TILE + 1, 70_001], DTYPES):
        values, largest = torch.randn(size, device=device).to(dtype), torch.finfo(dtype).max
        torch.testing.assert_close(
            kernels.squares([values, values]), 2 * values.double().square().sum(), rtol=1e-12, atol=0
        )
        for last, finite in [(largest, True), (float("inf"), False), (-float("inf"), False), (float("nan"), False)]:
            values[-1] = last
            assert bool(kernels.squares([values]).isfinite()) is finite


def operands(rule, dtype, device, live, in_place, masters=None):
    torch.manual_seed(0)
    lengths = LENGTHS if masters is None else [len(masters), 64, 64, 64]
    starts = [0, *itertools.accumulate(lengths)]
    tiles = [(at, min(TILE, starts[w + 1] - at), w) for w in range(4) for at in range(starts[w], starts[w + 1], TILE)]
    grad, *old = (torch.randn(starts[-1]) for _ in range(2 + rule.moments))
    old = [values.abs() if at == 2 else values for at, values in enumerate(old)]
    if masters is not None:
        old[0][: len(masters)] = masters
    for weight in (at for at, on in enumerate(live) if not on):
        grad[starts[weight]], grad[starts[weight] + 1] = float("nan"), float("inf")
    old = tuple(values.to(device) for values in old)
    new = old if in_place else tuple(torch.full_like(values, 7) for values in old)
    params = dtype and torch.zeros(starts[-1], dtype=dtype, device=device)
    grad = grad if in_place else grad.to(dtype or grad.dtype)
    columns = [0.25, 0.01, live, [1, 3, 0 if not live[2] else 2, 10_000], [1.0, 0.5, 2.0, 1.0], [0.1, 0.0, 0.2, 0.01]]
    table = Coefficients(*(torch.tensor(column, device=device) for column in columns))
    return Update(torch.tensor(tiles, device=device), grad.to(device), old, new, params), rule, table


def check_update(kernels, device):
    lives = [[True, True, False, True], [False] * 4]
    for at, (rule, dtype, live) in enumerate(itertools.product(RULES, [None, *DTYPES], lives)):
        got, want = (operands(rule, dtype, device, live, in_place=at % 3 == 0) for _ in range(2))
        before = [values.clone() for values in got[0].old]
        kernels.update(*got)
        reference.update(*want)
        torch.testing.assert_close(got[0].new, want[0].new, rtol=2e-6, atol=2e-7)
        if not any(live):
            assert all(map(torch.equal, got[0].new, before))
        if got[0].old is not got[0].new:
            assert all(map(torch.equal, got[0].old, before))
        if dtype:
            assert torch.equal(got[0].params, got[0].new[0].to(dtype))


def check_rounding(kernels, device):
    """Every 16-bit value, and the ties and near-ties between neighbours, convert as torch converts them."""
    for dtype, shift in [(torch.float16, 12), (torch.bfloat16, 15)]:
        every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
        widened = torch.empty(len(every), device=device)
        kernels.add(widened, [every.to(device)], True)
        torch.testing.assert_close(widened.cpu(), every.float(), rtol=0, atol=0, equal_nan=True)
        bits, tiny = every.float().view(torch.int32), torch.arange(4096) * 2.0**-26
        masters = torch.cat([tiny, *((bits + (1 << shift) + nudge).view(torch.float32) for nudge in (-1, 0, 1))])
        shard, rule, table = operands(Rule(0), dtype, device, [False] * 4, True, masters)
        kernels.update(shard, rule, table)
        torch.testing.assert_close(
            shard.params[: len(masters)].cpu(), masters.to(dtype), rtol=0, atol=0, equal_nan=True
        )


CHECKS = [check_add, check_pack, check_squares, check_update, check_rounding]
