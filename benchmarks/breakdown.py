"""Where a step's time goes, from the profiler's ranges, beside the floor: python -m benchmarks.breakdown"""

import statistics
from collections import Counter

import torch
import torch.distributed as dist
from torch.profiler import profile, record_function

import fmpt
from benchmarks import common, trainers

PARTS = ["agree", "forward", "backward", "reduce", "norm", "update"]
ROUNDS = 21


def measure(zero):
    ids = common.tokens(4, 32)
    runs = {
        "step": trainers.ours(common.build("llama"), 1, zero=zero),
        "floor": trainers.floor(common.build("llama"), 1),
    }
    rounds = []
    for _ in range(ROUNDS):
        spent = Counter()
        for name, train in runs.items():
            train(ids)
            common.settle()
            with profile() as found, record_function(f"fmpt.{name}"):
                train(ids)
            for event in found.events():
                spent[event.name] += event.time_range.elapsed_us() / 1e3
        rounds.append(spent)
    times = [statistics.median(spent[f"fmpt.{name}"] for spent in rounds) for name in [*PARTS, *runs]]
    return [str(dist.get_world_size()), str(zero), *(f"{ms:.1f}" for ms in times)]


def main():
    rows = fmpt.launch(lambda: [measure(0)], 1)
    if torch.cuda.device_count() != 1:
        rows += fmpt.launch(lambda: [measure(zero) for zero in range(4)], 2)
    common.publish("breakdown", rows, ["ranks", "zero", *PARTS, "whole step", "floor"], rows)


if __name__ == "__main__":
    main()
