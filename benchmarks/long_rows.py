"""Peak memory that one long row adds, and the time of its step: python -m benchmarks.long_rows"""

import argparse
import functools
import gc
import os
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist
import transformers

import fmpt
from benchmarks import common
from fmpt.sharding.comm.devices import compute_device

SHORT = 16  # tokens in the row that makes the optimizer's state, and loads all code
TILE = 16 if common.SMALL else 1024


def qwen2():
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "num_hidden_layers": 4, "intermediate_size": 1024, "vocab_size": 32768}
    if common.SMALL:
        sizes = {"hidden_size": 32, "num_hidden_layers": 2, "intermediate_size": 64, "vocab_size": 4096}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.Qwen2Config(**sizes, **heads, max_position_embeddings=1 << 20, use_cache=False)
    return transformers.Qwen2ForCausalLM(config).train()


def stock():
    model = qwen2().to(compute_device())
    model.gradient_checkpointing_enable()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)

    def train(ids):
        loss = common.loss_fn(model, ids)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return train


def ours(remat=(), **keywords):
    step = fmpt.build_step(common.loss_fn, fuse=True, remat=fmpt.remat(**dict(remat)), donate=True, **keywords)
    state = step.init(qwen2())

    def train(ids):
        nonlocal state
        state, metrics = step(state, ids)
        return metrics.loss

    return train


class Case(NamedTuple):
    """`make()` gives a function that trains on a row. All `ranks` get the same row."""

    description: str
    make: Callable
    ranks: int = 1


TWICE = {"keep_attention": False}
CASES = {
    "stock": Case("the stock loop, with gradient checkpointing", stock),
    "twice": Case("fuse, remat(keep_attention=False)", functools.partial(ours, TWICE)),
    "remat": Case("fuse, remat", ours),
    "tile-twice": Case("fuse, remat(keep_attention=False), tile", functools.partial(ours, TWICE, tile=TILE)),
    "tile": Case("fuse, remat, tile", functools.partial(ours, tile=TILE)),
    "cp": Case("fuse, remat, cp=2", functools.partial(ours, cp=2), ranks=2),
    "cp-tile": Case("fuse, remat, tile, cp=2", functools.partial(ours, cp=2, tile=TILE), ranks=2),
}
if torch.cuda.is_available():
    CASES["offload"] = Case("fuse, remat(offload=True), tile", functools.partial(ours, {"offload": True}, tile=TILE))


def row(length):
    return torch.randint(4096, (1, length), generator=torch.Generator().manual_seed(0)).to(compute_device())


def measure(name, length, steps):
    """Give the most that a rank adds in these steps to what it held after short ones, their time, and the last loss.

    The peak covers the first step on the long row too. The time leaves that one out, unless there is no other.
    """
    train = CASES[name].make()
    for _ in range(3):
        train(row(SHORT))
    ids = row(length)
    gc.collect()
    base = common.memory_now()
    common.reset_peak()
    seconds = []
    for _ in range(steps):
        common.settle()
        start = time.perf_counter(), time.process_time()
        loss = float(train(ids))
        seconds.append((time.perf_counter() - start[0], time.process_time() - start[1]))
    added = torch.tensor(common.memory_now(peak=True) - base, device=compute_device())
    if dist.is_initialized():
        dist.all_reduce(added, dist.ReduceOp.MAX)
    wall, cpu = map(statistics.median, zip(*seconds[1:] or seconds, strict=True))
    return {"bytes": int(added), "seconds": wall, "cpu_seconds": cpu, "loss": loss}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", default=[name for name in CASES if name != "tile-twice"], choices=CASES)
    parser.add_argument("--lengths", nargs="+", type=int, default=[64 if common.SMALL else 8192])
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=1, help="in each of which the cases take turns")
    options = parser.parse_args()
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # or the workers' freed memory would stay resident
    os.environ["OMP_NUM_THREADS"] = "1"

    header = ["case", "ranks", "tokens", "adds, MiB a rank", "KiB a token", "s a step", "CPU s", "loss"]
    rows, data = [], {}
    for length in options.lengths:
        losses = []
        runs = {name: [] for name in options.cases}
        for name in options.cases * options.rounds:
            runs[name].append(fmpt.launch(measure, CASES[name].ranks, (name, length, options.steps)))
        for name, of_a_case in runs.items():
            case = CASES[name]
            found = {key: statistics.median(run[key] for run in of_a_case) for key in of_a_case[0]}
            data[f"{name} {length}"] = found
            memory = [f"{found['bytes'] / 2**20:.0f}", f"{found['bytes'] / 2**10 / length:.1f}"]
            times = [f"{found['seconds']:.2f}", f"{found['cpu_seconds']:.2f}"]
            rows.append([case.description, str(case.ranks), str(length), *memory, *times, f"{found['loss']:.4f}"])
            losses.append(found["loss"])
        common.publish("long_rows", data, header, rows)
        assert max(losses) - min(losses) < 1e-3, losses


if __name__ == "__main__":
    main()
