"""A save and `state_dict` at the usual size and at ten times that: python -m benchmarks.growth"""

import functools
import tempfile
import time

import numpy as np
import torch

import fmpt
from benchmarks import common

MODELS = {"6 layers": (384, 6), "60 layers": (384, 60), "200 thin layers": (16, 200), "2,000 thin layers": (16, 2000)}
CALLS = 1000, 10_000


def of_models(folder):
    rows = []
    for name, (width, layers) in MODELS.items():
        step = fmpt.build_step(common.loss_fn, amp="bf16", zero=3, offload=True)
        model = common.gpt2(width, layers, vocabulary=256)
        state, count = step.init(model), sum(weight.numel() for weight in model.parameters())
        runs = {
            "save": functools.partial(fmpt.save, state, folder),
            "state_dict": functools.partial(fmpt.state_dict, state),
        }
        seconds = common.interleaved(runs, 5, 1)
        rows.append([f"{name}, {count / 1e6:.1f}M parameters", *map(common.spread, seconds.values())])
    return rows


def of_a_run(folder, calls):
    """The time from one call to the next, once a run of so many calls starts to save after each."""
    step, moments = fmpt.build_step(lambda model, x: model(x).square().mean()), []
    fit = functools.partial(fmpt.fit, step, step.init(torch.nn.Linear(2, 1)), [torch.ones(1, 2)] * 100, progress=False)
    fit(steps=calls, checkpoint=folder)
    fit(steps=calls + 41, checkpoint=folder, checkpoint_every=1, log=lambda row: moments.append(time.perf_counter()))
    return [f"fit, after {calls:,} calls", f"{np.median(np.diff(moments)) * 1e3:.1f}", ""]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        found = fmpt.launch(of_models, 2, (f"{scratch}/models",))
        found += [of_a_run(f"{scratch}/run", calls) for calls in CALLS]
    common.publish("growth", found, ["case", "save, ms", "state_dict, ms"], found)
