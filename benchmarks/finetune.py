"""Fine-tuning with a real vocabulary, `fuse` and `unpad`, beside peers: python -m benchmarks.finetune"""

import argparse
import functools
import importlib.util
import itertools
import os

import torch
import torch.distributed as dist

import fmpt
from benchmarks import common, front_ends, memory, trainers

ROWS, MICROBATCHES = 16, 4
WARM_UP = 3  # steps, over which the losses are compared
# Left out on a CPU, where each takes minutes. `--without` and no names brings them back.
SLOW_PEERS = ["compiled loop", "Trainer", "TRL", "TRL, not recomputing", "FSDP2"]
OURS = functools.partial(trainers.ours, fuse=True, unpad=True)


def microbatch(lengths, unlabelled, generator):
    ids = torch.randint(1, 4096, (len(lengths), int(lengths.max())), generator=generator)
    places, lengths = torch.arange(ids.shape[1]), lengths[:, None]
    labels = ids.where((places < lengths) & (places >= (unlabelled * lengths).long()), -100)
    return {"input_ids": ids.where(places < lengths, 0), "attention_mask": (places < lengths).long(), "labels": labels}


def ragged(generator):
    lengths = (80 * (0.7 * torch.randn(ROWS, generator=generator)).exp()).clamp(16, 256).long()
    return fmpt.Microbatches(microbatch(some, 0.4, generator) for some in lengths.chunk(MICROBATCHES))


def full(rows, length, generator):
    return fmpt.Microbatches([microbatch(torch.full((rows,), length), 0, generator)])


def own_rows(piece):
    """This rank's rows of a microbatch, padded to the longest of them."""
    own = {key: leaf.chunk(dist.get_world_size())[common.rank()] for key, leaf in piece.items()}
    return {key: leaf[:, : own["attention_mask"].sum(1).max()].contiguous() for key, leaf in own.items()}


WORKLOADS = {"ragged": ragged, "16x128": functools.partial(full, 16, 128)}


def peers(plan, zero, steps):
    """Each is `make(model, accum, amp)`."""

    def front_end(make, **more):
        return lambda model, accum, amp: make(model, steps, amp, **more)

    if dist.get_world_size() > 1:
        return {name: make for name, make in trainers.at_level(2, zero).items() if name != "fmpt"}
    found = {"stock loop": trainers.autocast, "compiled loop": trainers.compiled}
    if plan == "ragged":
        found |= {"tuned loop": trainers.tuned, "Trainer": front_end(front_ends.trainer)}
        if importlib.util.find_spec("trl"):
            found["TRL"] = front_end(front_ends.sft_trainer)
            found["TRL, not recomputing"] = front_end(front_ends.sft_trainer, gradient_checkpointing=False)
        if torch.cuda.is_available() and importlib.util.find_spec("liger_kernel"):
            found["Trainer with Liger"] = front_end(front_ends.trainer, use_liger_kernel=True)
    return found


def measure(model, plan, zero, options):
    """Each round has a new batch, which is the same for all trainers."""
    generator = torch.Generator().manual_seed(0)
    steps = [WORKLOADS[plan](generator) for _ in range(options.rounds + 2)]
    if dist.get_world_size() > 1:  # the ranks share the same work
        steps = [fmpt.Microbatches(map(own_rows, step)) for step in steps]
    steps = [steps[0]] * WARM_UP + steps
    makers = {"fmpt": functools.partial(OURS, zero=zero), **peers(plan, zero, steps)}
    amp = "bf16" if options.dtype == "bf16" else None
    runs = {
        name: make(common.build(model), len(steps[0]), amp)
        for name, make in makers.items()
        if name not in options.without
    }
    common.share_fmpts_scheduling()
    common.check_losses(runs, steps[0])
    turns = {name: functools.partial(next, map(train, steps[WARM_UP:])) for name, train in runs.items()}
    seconds = common.interleaved(turns, options.rounds, repeats=1)
    ratios = {name: common.ratio(seconds, name, "fmpt") for name in seconds}
    case = [model, plan, str(dist.get_world_size()), str(zero)]
    return [[*case, name, common.spread(seconds[name]), f"{ratios[name]:.2f}x"] for name in seconds]


def peaks(model, dtype):
    batch, amp = (
        full(8, 64 if common.SMALL else 512, torch.Generator().manual_seed(0)),
        "bf16" if dtype == "bf16" else None,
    )
    makers = {"stock loop": trainers.autocast, "fmpt": OURS}
    found = {name: memory.peak(functools.partial(make, amp=amp), model, batch) for name, make in makers.items()}
    with torch.device("meta"):
        blank = common.build(model)
    found["fmpt.plan"] = fmpt.plan(blank, batch=batch[0], amp=amp, fuse=True, unpad=True).settings[0].total
    return [[model, name, f"{most / 2**20:.0f}", f"{most / found['stock loop']:.2f}x"] for name, most in found.items()]


def main():
    parts = ["ragged", "16x128", "sharded", "memory"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", default=["ragged", "sharded"], choices=parts)
    parser.add_argument("--models", nargs="+", default=["distilgpt2"], choices=common.MODELS)
    parser.add_argument("--dtype", default="bf16", choices=["bf16", "fp32"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--without", nargs="*", default=[] if torch.cuda.is_available() else SLOW_PEERS, metavar="TRAINER"
    )
    options = parser.parse_args()
    cases = [(1, plan, 0) for plan in WORKLOADS if plan in options.parts]
    if "sharded" in options.parts:
        cases.append((2, "ragged", 3))
    rows, header = [], ["model", "workload", "ranks", "zero", "trainer", "ms", "of fmpt's time"]
    for (ranks, plan, zero), model in itertools.product(cases, options.models):
        rows += fmpt.launch(measure, ranks, (model, plan, zero, options))
        common.publish("finetune", rows, header, rows)  # each time, since the whole takes minutes
    if "memory" in options.parts:
        os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # or the worker's freed memory would stay resident
        rows = fmpt.launch(peaks, 1, (options.models[-1], options.dtype))
        common.publish("finetune-memory", rows, ["model", "trainer", "peak, MiB", "of the stock loop's"], rows)


if __name__ == "__main__":
    main()
