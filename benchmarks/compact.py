"""Peak memory and step time with compact storage, and the state under quantize: python -m benchmarks.compact"""

import argparse
import functools
import os

import peft
import torch
import torch.distributed as dist

import fmpt
from benchmarks import common, memory, trainers

MODEL = "gpt2-88m"
STORAGE = {"plain": False, "compact(32, 32)": fmpt.compact(32, 32), "compact": True}
CASES = {1: [(0, 2), (0, 1)], 2: [(2, 2), (3, 2)]}  # by ranks, the levels and counts of microbatches


def peaks():
    ranks, rows = dist.get_world_size(), []
    with torch.device("meta"):
        count = sum(weight.numel() for weight in common.build(MODEL).parameters())
    for zero, accum in CASES[ranks]:
        name, peer = "autocast", trainers.autocast
        if ranks > 1:
            name, peer = "FSDP2", functools.partial(trainers.fsdp2, zero=zero)
        each = functools.partial(memory.peak, model=MODEL, ids=common.tokens(accum, 32), accum=accum)
        ours = [each(functools.partial(trainers.ours, zero=zero, compact=how)) for how in STORAGE.values()]
        theirs = each(peer)
        figures = [f"{held / count:.2f} ({held / theirs:.2f}x)" for held in ours]
        rows.append([str(ranks), str(zero), str(accum), f"{name} {theirs / count:.2f}", *figures])
    return rows


def times():
    rows = []
    for count, length in [(2, 32), (8, 128)]:
        ids = common.tokens(count, length)
        runs = {name: trainers.ours(common.build(MODEL), 2, compact=how) for name, how in STORAGE.items()}
        seconds = common.interleaved({name: functools.partial(train, ids) for name, train in runs.items()}, 11, 2)
        ratios = [f"{common.ratio(seconds, name, 'plain'):.2f}" for name in list(STORAGE)[1:]]
        rows.append([f"{count}x{length}", common.spread(seconds["plain"]), *ratios])
    return rows


def quantized():
    """The bytes of a Llama's frozen linear weights, which are those that differ between the two states."""
    model = peft.get_peft_model(common.build("llama"), peft.LoraConfig(target_modules="all-linear"))
    plain, small = (
        fmpt.memory(fmpt.build_step(common.loss_fn, amp="bf16", quantize=kind).init(model)) for kind in (None, "nf4")
    )
    in_4_bits = sum(size for (_, kind, _), size in small.bytes.items() if kind == "nf4")
    in_16_bits = plain.total - small.total + in_4_bits
    return [[f"{in_16_bits / 2**20:.1f}", f"{in_4_bits / 2**20:.1f}", f"{in_4_bits / in_16_bits:.3f}"]]


def main():
    parts = ["memory", "time", "quantize"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", default=parts, choices=parts)
    options = parser.parse_args()
    if "time" in options.parts:
        rows = times()
        common.publish("compact-time", rows, ["tokens", "plain, ms", *list(STORAGE)[1:]], rows)
    if "quantize" in options.parts:
        rows = quantized()
        common.publish("quantize", rows, ["bf16, MiB", "nf4, MiB", "ratio"], rows)
    if "memory" in options.parts:
        os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # or the workers' freed memory would stay resident
        rows = [row for ranks in CASES for row in fmpt.launch(peaks, ranks)]
        common.publish("compact", rows, ["ranks", "zero", "accum", "peer", *STORAGE], rows)


if __name__ == "__main__":
    main()
