"""Measured peak memory a rank during real steps, for fmpt, its peers and fmpt.plan: python -m benchmarks.memory"""

import argparse
import functools
import gc
import os

import torch
import torch.distributed as dist

import fmpt
from benchmarks import common, trainers
from benchmarks.plans import setting_of
from fmpt.sharding.comm.devices import compute_device

VARIANTS = {"fmpt": {}, "compact=True": {"compact": True}, "donate=False": {"donate": False}}
PLANS = [  # the model, ZeRO level, remat, microbatches, and the rows and length of each
    ("gpt2-124m", 0, False, 2, 1, 32),
    ("gpt2-124m", 3, False, 2, 1, 32),
    ("llama", 3, False, 1, 32, 128),
]


def peak(make, model, ids, accum=1, on_meta=False, warm_up=None):
    """The most bytes that any rank holds in a step, above what it held before the model was built.

    A model that is built on the meta device is measured from the start on. Any other is measured from its second step.
    A small one, `warm_up`, loads the trainer's code first.
    """
    make(warm_up or common.gpt2(64, 1), accum)(ids[:, :32] if isinstance(ids, torch.Tensor) else ids)
    gc.collect()
    base = common.memory_now()
    common.reset_peak()
    with torch.device("meta"):
        built = [common.build(model)]
    if not on_meta:  # random values would take longer than the steps, and change nothing here
        built[0].to_empty(device="cpu").tie_weights()
        torch._foreach_zero_([tensor.detach() for tensor in [*built[0].parameters(), *built[0].buffers()]])
    train = make(built.pop(), accum)
    train(ids)
    if not on_meta:
        gc.collect()
        common.reset_peak()
    assert train(ids).isfinite()
    most = torch.tensor(common.memory_now(peak=True) - base, device=compute_device())
    dist.all_reduce(most, dist.ReduceOp.MAX)
    return int(most)


def planned(model, ranks, ids, **keywords):
    with torch.device("meta"):
        found = fmpt.plan(common.build(model), ranks, batch=ids, loss_fn=common.loss_fn, fuse=False)
    return setting_of(found, **keywords).total


def levels(model):
    """Give a row of peak bytes per parameter for each ZeRO level, with two microbatches of 32 tokens."""
    ranks = dist.get_world_size()
    ids = common.tokens(2, 32)
    with torch.device("meta"):
        count = sum(weight.numel() for weight in common.build(model).parameters())

    def per_parameter(make):
        return f"{peak(make, model, ids, accum=2) / count:.1f}"

    rows = []
    for zero in range(4 if ranks > 1 else 1):
        peers = trainers.at_level(ranks, zero)
        ours = peers.pop("fmpt")
        state = [18, 6 + 12 / ranks, 2 + 16 / ranks, 16 / ranks][zero]
        own = [per_parameter(functools.partial(ours, **keywords)) for keywords in VARIANTS.values()]
        theirs = ", ".join(f"{name} {per_parameter(make)}" for name, make in peers.items())
        rows.append([str(ranks), str(zero), f"{state:.0f}", *own, theirs])
    return rows


def plans():
    """Give a row for each of `PLANS`, with the peak that `fmpt.plan` predicts and the measured one."""
    rows = []
    for model, zero, remat, accum, count, length in PLANS:
        ids = common.tokens(accum * count, length)
        measured = peak(functools.partial(trainers.ours, zero=zero, remat=remat), model, ids, accum)
        guess = planned(model, dist.get_world_size(), ids[:count], zero=zero, remat=remat)
        sizes = [f"{guess / 2**20:.0f}", f"{measured / 2**20:.0f}", f"{guess / measured - 1:+.1%}"]
        rows.append([model, str(zero), str(remat), f"{accum} x {count}x{length}", *sizes])
    return rows


def large():
    return peak(functools.partial(trainers.ours, zero=3), "gpt2-500m", common.tokens(1, 32), on_meta=True)


def drift():
    train, ids, held = trainers.ours(common.gpt2(192, 4), 1, zero=3, remat=True), common.tokens(1, 32), []
    for _ in range(200):
        train(ids)
        held.append(common.memory_now() / 2**20)
    return [[str(step), f"{held[step - 1]:.1f}"] for step in (10, 100, 200)]


def main():
    parts = ["levels", "plan", "large", "drift"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", default=["levels", "plan"], choices=parts)
    parser.add_argument("--model", default="gpt2-88m", choices=common.MODELS)
    parser.add_argument("--ranks", nargs="+", type=int, default=[1, 2])
    options = parser.parse_args()
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # or the workers' freed memory would stay resident

    if "levels" in options.parts:
        rows = []
        for ranks in options.ranks:
            rows += fmpt.launch(levels, ranks, (options.model,))
            common.publish("memory", rows, ["ranks", "zero", "state alone", *VARIANTS, "peers"], rows)
    if "plan" in options.parts:
        rows = fmpt.launch(plans, 2)
        common.publish(
            "plan", rows, ["model", "zero", "remat", "microbatches", "planned, MiB", "measured, MiB", "error"], rows
        )
    if "large" in options.parts:
        peaks = {ranks: fmpt.launch(large, ranks) for ranks in (1, 4)}
        rows = [[str(ranks), f"{most / 2**20:.0f}", f"{most / peaks[1]:.0%}"] for ranks, most in peaks.items()]
        common.publish("large", peaks, ["ranks", "peak a rank with the start, MiB", "of one process"], rows)
    if "drift" in options.parts:
        rows = fmpt.launch(drift, 2)
        common.publish("drift", rows, ["after step", "held, MiB"], rows)


if __name__ == "__main__":
    main()
