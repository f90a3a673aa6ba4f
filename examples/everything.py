"""fp16, ZeRO-2, gradient accumulation, clipping, activation checkpointing and 2D tensor parallelism.

torchrun --nproc_per_node 4 examples/everything.py    (or 8, for two data-parallel groups)
"""

import argparse

import torch.distributed as dist
from data import byte_batches, loss_fn, small_gpt2

import fmpt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rows", type=int, default=8)
parser.add_argument("--tokens", type=int, default=32)
parser.add_argument("--steps", type=int, default=4)
options = parser.parse_args()

optimizer = fmpt.optim.sgd(lr=1.5e-4, weight_decay=1e-2)
step = fmpt.build_step(
    loss_fn, amp="fp16", zero=2, accum=5, clip=1.0, remat=True, tp=4, tp_mode="2d", optimizer=optimizer
)
state = step.init(small_gpt2(options.tokens), seed=0)
say = print if dist.get_rank() == 0 else lambda *words: None
say(fmpt.splits(state))

batch = step.shard(byte_batches(1, options.rows, options.tokens)[0])
say(f"loss: {step.evaluate(state, batch).loss:.5f}")
for _ in range(options.steps):
    state, metrics = step(state, batch)
    say(metrics)
say(f"loss: {step.evaluate(state, batch).loss:.5f}")
