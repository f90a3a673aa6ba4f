"""A run that survives a killed rank, and ends with the weights that it would have had anyway.

torchrun --nproc_per_node 2 --max-restarts 3 examples/resume.py runs/resume --crash-at 8
"""

import argparse
import hashlib
import os
import signal

import torch
from data import byte_batches, loss_fn, small_gpt2

import fmpt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder")
parser.add_argument("--crash-at", type=int, help="the call at which the last rank is killed, in the first attempt")
options = parser.parse_args()

torch.manual_seed(0)
optimizer = fmpt.optim.adamw(fmpt.schedules.cosine(1e-3, 12))
step = fmpt.build_step(loss_fn, amp=fmpt.amp("fp16", growth_interval=2), zero=2, optimizer=optimizer)
state = step.init(small_gpt2())
if fmpt.latest(options.folder):
    state = fmpt.load(options.folder, like=state)
    print(f"resumed after call {int(state.calls)}")
    options.crash_at = None

# `calls` counts skipped batches too, so it is the position in the data.
for batch in byte_batches(12, 4, 32)[int(state.calls) :]:
    if state.calls == options.crash_at and step.data_rank == step.data_ranks - 1:
        os.kill(os.getpid(), signal.SIGKILL)
    state, _ = step(state, step.shard(batch))
    if state.calls % 3 == 0:
        fmpt.save(state, options.folder, keep=2)

weights = b"".join(values.numpy().tobytes() for values in fmpt.state_dict(state).values())
if step.data_rank == 0:
    print("weights:", hashlib.sha256(weights).hexdigest())
