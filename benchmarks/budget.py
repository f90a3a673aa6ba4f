"""`budget=` from just enough to ample, against the best setting chosen by hand whose peak is within the same budget.

Each setting has a process of its own, whose peak includes the first step. They take their steps in turn.
"""

import argparse
import functools
import multiprocessing
import time
import warnings

import torch
import transformers

import fmpt
from benchmarks import common

MIB = 2**20
BY_HAND = {
    "even": [
        *({"accum": accum} for accum in (1, 2, 4, 8)),
        {"remat": True},
        {"accum": 8, "remat": True},
        {"accum": 8, "tile": 128},
    ],
    "ragged": [
        {"accum": 2, "unpad": True},
        {"accum": 2, "unpad": True, "remat": True},
        {"accum": 2, "unpad": True, "tile": 256},
        {"accum": 2, "unpad": True, "remat": True, "tile": 256},
    ],
}
LENGTHS = {"even": [256] * 8, "ragged": [1280] + [128] * 7}
SHARES = 0, 0.1, 0.25, 0.5, 1.2  # of the way from the least peak by hand to the most


def made(rows):
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 4, "vocab_size": 1024}
    if common.SMALL:
        sizes |= {"hidden_size": 32, "num_hidden_layers": 2}
    torch.manual_seed(0)
    config = transformers.Qwen2Config(**sizes, num_attention_heads=4, num_key_value_heads=2, use_cache=False)
    lengths = torch.tensor(LENGTHS[rows])[:, None]
    mask = torch.arange(lengths.max()) < lengths
    ids = torch.randint(1024, mask.shape)
    batch = {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}
    return transformers.Qwen2ForCausalLM(config), batch


def serve(pipe, rows, settings):
    """Take a step each time that the pipe asks. Answer with its seconds, its loss, the peak so far, and the way."""
    warnings.simplefilter("ignore")
    model, batch = made(rows)
    step = fmpt.build_step(common.loss_fn, donate=True, **settings)
    state = step.init(model)
    del model
    common.reset_peak()
    clock = time.perf_counter if torch.cuda.is_available() else time.process_time
    while pipe.recv():
        start = clock()
        try:
            state, metrics = step(state, batch)
        except (torch.OutOfMemoryError, fmpt.ConfigError):
            pipe.send(None)
            return
        loss = float(metrics.loss)
        seconds = clock() - start
        ways = [line.partition("batches run ")[2].partition(". The")[0] for line in str(step).splitlines()]
        pipe.send((seconds, loss, common.memory_now(peak=True), "; ".join(filter(None, ways)) or "as it is"))


class Worker:
    def __init__(self, rows, settings):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["benchmarks.common", "fmpt", "transformers.models.qwen2.modeling_qwen2"])
        self.pipe, theirs = context.Pipe()
        context.Process(target=serve, args=(theirs, rows, settings), daemon=True).start()
        self.name = ", ".join(f"{key}={value}" for key, value in settings.items()) or "no keyword"
        self.seconds, self.losses, self.fits = [], [], True

    def step(self):
        if not self.fits:
            return
        self.pipe.send(True)
        answer = self.pipe.recv()
        self.fits = answer is not None
        if self.fits:
            seconds, loss, self.peak, self.way = answer
            self.seconds.append(seconds)
            self.losses.append(loss)

    def stop(self):
        if self.fits:
            self.pipe.send(False)


def measure(rows, rounds):
    by_hand = list(map(functools.partial(Worker, rows), BY_HAND[rows]))
    for worker in by_hand:
        worker.step()
    least, most = min(each.peak for each in by_hand), max(each.peak for each in by_hand)
    budgets = [int(least + share * (most - least)) + 24 * MIB for share in SHARES]  # a process's peak varies by less
    budgeted = [Worker(rows, {"budget": budget}) for budget in budgets]
    for worker in budgeted:
        worker.step()
    for turn in range(rounds):
        for worker in [*by_hand, *budgeted][:: 1 if turn % 2 else -1]:
            worker.step()
    table = []
    for budget, worker in zip(budgets, budgeted, strict=True):
        if not worker.fits:
            table.append([rows, f"{budget / MIB:.0f}", "does not fit", "", "", "", ""])
            continue
        torch.testing.assert_close(worker.losses, by_hand[0].losses, rtol=1e-3, atol=0)
        best = min(
            (each for each in by_hand if each.peak <= budget), key=lambda each: min(each.seconds[1:]), default=None
        )
        against = ["none fits", ""]
        if best is not None:
            against = [best.name, f"{min(worker.seconds[1:]) / min(best.seconds[1:]):.2f}"]
        first = f"{worker.seconds[0] / min(worker.seconds[1:]):.1f}"
        table.append([rows, f"{budget / MIB:.0f}", f"{worker.peak / MIB:.0f}", worker.way, *against, first])
    for worker in [*by_hand, *budgeted]:
        worker.stop()
    return table, {
        each.name: {"peak": each.peak, "seconds": each.seconds} for each in [*by_hand, *budgeted] if each.fits
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=list(LENGTHS), default=list(LENGTHS))
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    table, data = [], {}
    for rows in options.rows:
        lines, data[rows] = measure(rows, options.rounds)
        table += lines
    header = ["rows", "budget, MiB", "peak, MiB", "it runs", "best by hand", "time, of that", "first step, in steps"]
    common.publish("budget", data, header, table)


if __name__ == "__main__":
    main()
