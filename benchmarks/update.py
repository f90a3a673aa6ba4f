"""The update against torch's fused operators, and each kernel against a copy: python -m benchmarks.update"""

import dataclasses
import functools

import torch

from benchmarks import common
from fmpt.ops import kernels
from fmpt.ops.codecs import CORRECTIONS, MOMENTS
from fmpt.ops.operands import TILE, Coefficients, Rule, Settings, Update
from fmpt.ops.stored import BufferSpec
from fmpt.runtime.pool import zeros
from fmpt.sharding.comm.devices import compute_device

WEIGHTS, SIZE = 32, 2**17 if common.SMALL else 2**28 if torch.cuda.is_available() else 2**25


def main():
    device = compute_device()
    fused = kernels(device)
    # Both sides work on the same buffers.
    grad, master, mean, square = (zeros(SIZE, torch.float32, device).uniform_(0.5, 1) for _ in range(4))
    params = zeros(SIZE, torch.float16, device)
    starts = torch.arange(0, SIZE, TILE)
    tiles = torch.stack([starts, torch.full_like(starts, TILE), starts // (SIZE // WEIGHTS)], 1).to(device)
    shard, rule = Update(tiles, grad, (master, mean, square), (master, mean, square), params), Rule.ADAMW
    one, ones = torch.ones((), device=device), torch.ones(WEIGHTS, device=device)
    rows = torch.tensor([Settings(1, 0.01, 0.9, 0.999, 1e-8).row()] * WEIGHTS, dtype=torch.float64, device=device)
    table, max_norm = Coefficients(one, one / 1000, ones.bool(), ones.long(), rows), 1e9
    coded = [
        BufferSpec(SIZE, torch.float32, device, codec).make(zeros) for codec in (CORRECTIONS[24], *MOMENTS.values())
    ]
    coded[0] = dataclasses.replace(coded[0], base=master.bfloat16())
    compact = Update(tiles, grad, tuple(coded), tuple(coded), coded[0].base)

    def ours():
        norm = (fused.squares([grad]).sqrt() * one).float()
        factor = one * (max_norm / (norm + 1e-6)).clamp(max=1)
        fused.update(shard, rule, table._replace(factor=factor, live=table.live & norm.isfinite()))

    grads, masters, means, squares, casts = (list(flat.chunk(WEIGHTS)) for flat in (grad, master, mean, square, params))
    found, counts = torch.zeros((), device=device), [one.clone() for _ in grads]
    settings = {
        "lr": 1e-3,
        "beta1": 0.9,
        "beta2": 0.999,
        "weight_decay": 0.01,
        "eps": 1e-8,
        "amsgrad": False,
        "maximize": False,
    }

    def theirs():
        torch._amp_foreach_non_finite_check_and_unscale_(grads, found, one)
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(grads)))
        torch._foreach_mul_(grads, (max_norm / (norm + 1e-6)).clamp(max=1))
        torch._fused_adamw_(masters, grads, means, squares, [], counts, **settings, found_inf=found)
        torch._foreach_copy_(casts, masters)

    others = tuple(zeros(SIZE, torch.float32, device) for _ in range(3))
    scratch = others[0]
    runs = {  # with the bytes that each moves for a parameter
        "torch: unscale, norm, clip, fused AdamW, cast": (theirs, 54),
        "fmpt: norm, fused update": (ours, 34),
        "update kernel": (functools.partial(fused.update, shard, rule, table), 30),
        "update kernel, not donating": (functools.partial(fused.update, shard._replace(new=others), rule, table), 30),
        "update kernel, compact": (functools.partial(fused.update, compact, rule, table), 14.25),
        "norm kernel": (functools.partial(fused.squares, [grad]), 4),
        "add kernel": (functools.partial(fused.add, scratch, [params], False), 10),
        "a plain copy": (functools.partial(scratch.copy_, master), 8),
    }
    seconds = common.interleaved({name: run for name, (run, _) in runs.items()}, *((2, 1) if common.SMALL else (15, 3)))
    speeds = {name: nbytes * SIZE / seconds[name]["median"] / 1e9 for name, (_, nbytes) in runs.items()}
    rows = [
        [name, common.spread(seconds[name]), f"{speed:.0f}", f"{speed / speeds['a plain copy']:.0%}"]
        for name, speed in speeds.items()
    ]
    ratio = common.ratio(seconds, *list(seconds)[:2])
    common.publish(
        "update", seconds, ["work", "ms", "GB/s", "of a copy's"], [*rows, ["ratio", f"{ratio:.2f}x", "", ""]]
    )


if __name__ == "__main__":
    main()
