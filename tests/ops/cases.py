"""Checks of one set of kernels against the reference. They serve the C kernels, Triton's interpreter and a GPU."""

import itertools
from dataclasses import replace

import torch

from fmpt.ops import reference
from fmpt.ops.codecs import CORRECTIONS, MOMENTS
from fmpt.ops.operands import TILE, Coefficients, Rule, Settings, Softmax, Update
from fmpt.ops.stored import BufferSpec, decoded, map_arrays, store
from fmpt.runtime.pool import zeros
from tests import covering, cuda
from tests.programs import LONG

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
MOMENTS_OF = {Rule.SGD: 0, Rule.MOMENTUM: 1, Rule.ADAM: 2, Rule.ADAMW: 2, Rule.LION: 1}
SETTINGS = [
    Settings(1.0, 0.1, 0.9, 0.999, 1e-8),
    Settings(0.5, 0.0, 0.8, 0.99, 1e-8, nesterov=True),
    Settings(2.0, 0.2, 0.9, 0.999, 1e-8),
    Settings(1.0, 0.01, 0.0, 0.95, 1e-6),
]
LENGTHS = [64, 16 * TILE + 192, 128, 64]


def cases_of(device, every, *values):
    """Every combination of `values`. Triton's interpreter is slow, so it gets a sweep of them."""
    cases = list(itertools.product(*values))
    if LONG or not (cuda.SIMULATED and device.type == "cuda"):
        return cases
    (chosen,) = covering.choose(cases, every)
    return [cases[at] for at in chosen]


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
    for slot, dtype, (in_fp32, first) in itertools.product(slots, DTYPES, [(True, True), (True, False), (False, True)]):
        total = torch.randn(sum(slot[-1]) + 70, device=device).to(torch.float32 if in_fp32 else dtype)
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
    grad, *old = (torch.randn(starts[-1]) for _ in range(2 + MOMENTS_OF[rule]))
    old = [values.abs() if at == 2 else values for at, values in enumerate(old)]
    if masters is not None:
        old[0][: len(masters)] = masters
    for weight in (at for at, on in enumerate(live) if not on):
        grad[starts[weight]], grad[starts[weight] + 1] = float("nan"), float("inf")
    old = tuple(values.to(device) for values in old)
    new = old if in_place else tuple(torch.full_like(values, 7) for values in old)
    params = dtype and torch.zeros(starts[-1], dtype=dtype, device=device)
    grad = grad if in_place else grad.to(dtype or grad.dtype)
    columns = [0.25, 0.01, live, [1, 3, 0 if not live[2] else 2, 10_000]]
    shard = Update(torch.tensor(tiles, device=device), grad.to(device), old, new, params)
    return shard, rule, coefficients(columns, SETTINGS, device)


def coefficients(columns, settings, device):
    rows = torch.tensor([each.row() for each in settings], dtype=torch.float64, device=device)
    return Coefficients(*(torch.tensor(column, device=device) for column in columns), rows)


def encoded(values, codec, dtype=None):
    stored = BufferSpec(len(values), torch.float32, values.device, codec).make(zeros)
    stored = replace(stored, base=dtype and torch.zeros_like(values, dtype=dtype))
    store(stored, values)
    return stored


def compacted(shard, master, moments):
    """The same operands, with a master of so many bits, and moments in 8 if asked."""
    old = [encoded(shard.old[0], CORRECTIONS[master], shard.params.dtype) if master else shard.old[0]]
    for values, codec in zip(shard.old[1:], MOMENTS.values(), strict=False):
        old.append(encoded(values, codec) if moments else values)
    if shard.old is shard.new:
        return shard._replace(old=(old := tuple(old)), new=old, params=getattr(old[0], "base", shard.params))
    new = [map_arrays(lambda array: torch.full_like(array, 7), slot) for slot in old]
    if master:
        new[0] = replace(new[0], base=shard.params)
    return shard._replace(old=tuple(old), new=tuple(new))


def check_compact_update(kernels, device):
    """A last bit of the arithmetic may move a value to the next code, so a few differ by one step."""
    storage = [(24, True), (32, True), (32, False), (None, True)]
    cases = cases_of(device, 4, [Rule.ADAMW, Rule.LION, Rule.SGD], DTYPES[1:], storage)
    for at, (rule, dtype, bits) in enumerate(cases):
        for live in [[True, True, False, True], *([[False] * 4] * (rule == Rule.ADAMW))]:
            (got, _, table), (want, _, _) = (operands(rule, dtype, device, live, at % 3 == 0) for _ in range(2))
            got, want = compacted(got, *bits), compacted(want, *bits)
            before = [decoded(slot).clone() for slot in got.old]
            kernels.update(got, rule, table)
            reference.update(want, rule, table)
            for ours, theirs, step in zip(got.new, want.new, [2.0**-14, 0.1, 0.1], strict=False):
                ours, theirs = decoded(ours), decoded(theirs)
                torch.testing.assert_close(ours, theirs, rtol=step, atol=step / 100)
                assert ours.isclose(theirs, rtol=2e-6, atol=2e-7).float().mean() > 0.99
            assert torch.equal(got.params, decoded(got.new[0]).to(dtype))
            if not any(live) or got.old is not got.new:
                assert all(map(torch.equal, map(decoded, got.old if any(live) else got.new), before))


def check_corrections(kernels, device):
    """With nothing to add, an update decodes and encodes. Ties, subnormals and infinities come back as they were."""
    for dtype, bits in itertools.product(DTYPES[1:], CORRECTIONS):
        masters = hard_values(dtype)
        masters = masters[masters.isfinite() & (masters.abs() < torch.finfo(dtype).max)][::3]
        shard, rule, _ = operands(Rule.SGD, dtype, device, [True] * 4, False, masters[: len(masters) // 64 * 64])
        shard = compacted(shard, bits, False)
        kernels.update(shard, rule, coefficients([1.0, 0.0, [True] * 4, [bits] * 4], SETTINGS, device))
        assert torch.equal(decoded(shard.new[0]), decoded(shard.old[0]))
        assert torch.equal(shard.params, decoded(shard.old[0]).to(dtype))


def hard_values(dtype):
    """The ties and near-ties between all neighbours in a 16-bit dtype, and some below its normal range."""
    bits = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).float().view(torch.int32)
    half = 1 << (12 if dtype == torch.float16 else 15)
    return torch.cat(
        [torch.arange(4096) * 2.0**-26, *((bits + half + nudge).view(torch.float32) for nudge in (-1, 0, 1))]
    )


def check_update(kernels, device):
    lives = [[True, True, False, True], [False] * 4]
    for at, (rule, dtype, live) in enumerate(cases_of(device, 3, Rule, [None, *DTYPES], lives)):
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
    for dtype in DTYPES[1:]:
        every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
        widened = torch.empty(len(every), device=device)
        kernels.add(widened, [every.to(device)], True)
        torch.testing.assert_close(widened.cpu(), every.float(), rtol=0, atol=0, equal_nan=True)
        masters = hard_values(dtype)
        shard, rule, table = operands(Rule.SGD, dtype, device, [False] * 4, True, masters)
        kernels.update(shard, rule, table)
        torch.testing.assert_close(
            shard.params[: len(masters)].cpu(), masters.to(dtype), rtol=0, atol=0, equal_nan=True
        )


def check_softmax(kernels, device):
    """Against autograd in fp64. Rows have a label out of range, a masked class, large values, and a NaN."""
    settings = itertools.product([1, 67, TILE + 5], [(1.0, None), (-0.3, None), (0.2, 30.0)], [False, True])
    for dtype, (classes, (scale, cap), weighted) in zip(itertools.cycle([*DTYPES, torch.float32]), settings):
        torch.manual_seed(0)
        logits, labels = (
            torch.randn(5, classes) * torch.tensor([[3], [3], [3], [200], [3]]),
            torch.randint(classes, (5,)),
        )
        weights, pull = torch.rand(classes) if weighted else None, torch.randn(5, 3)
        labels[1], logits[4, 0] = classes, float("nan")
        if classes > 1 and not weighted and scale > 0:
            labels[2], logits[2, 1:] = 0, -float("inf")
        exact = logits.to(dtype).double().requires_grad_()
        z = exact * scale if cap is None else cap * (exact * scale).tanh()
        picked = z.gather(1, labels.clamp(max=classes - 1)[:, None])[:, 0] * (labels < classes)
        want = torch.stack([z.logsumexp(1), picked, z @ weights.double() if weighted else torch.zeros(5)], 1)
        want.backward(pull.double())

        def job(**changes):
            tensors = [logits.to(dtype, copy=True), labels, torch.zeros(5, 3), weights]  # noqa: B023
            return Softmax(*(x if x is None else x.to(device) for x in tensors), scale, cap)._replace(**changes)  # noqa: B023

        first, both = job(), job(pull=pull.to(device))
        second = job(summary=first.summary, summarise=False, pull=pull.to(device))
        for each in (first, second, both):
            kernels.softmax(each)
        assert torch.equal(first.logits[:4].cpu(), logits[:4].to(dtype)) and first.summary[4, 0].isnan()
        for each in (second, both):
            torch.testing.assert_close(each.summary[:4, :2].cpu().double(), want[:4, :2], rtol=1e-6, atol=1e-5)
            torch.testing.assert_close(each.summary[:4, 2].cpu().double(), want[:4, 2], rtol=1e-4, atol=1e-2)
            rounding = max(torch.finfo(dtype).eps, 1e-4)
            torch.testing.assert_close(each.logits[:4].cpu().double(), exact.grad[:4], rtol=rounding, atol=1e-5)
            assert each.logits[4].isnan().all()


CHECKS = [check_softmax, check_add, check_pack, check_squares, check_update, check_rounding]
CHECKS += [check_compact_update, check_corrections]
