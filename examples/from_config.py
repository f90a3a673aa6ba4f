"""Trains from a DeepSpeed or ColossalAI config: python examples/from_config.py [FILE]"""

import sys
from pathlib import Path

from data import byte_batches, loss_fn, small_gpt2

import fmpt

path = sys.argv[1] if len(sys.argv) > 1 else Path(__file__).with_name("ds_config.json")
config = fmpt.read_config(path, auto={"optimizer.params.lr": 3e-3})
step = fmpt.build_step(loss_fn, **config)
loader = byte_batches(24, config.micro_batch or 4, 32, seed=step.data_rank)
state, history = fmpt.fit(step, step.init(small_gpt2()), config.group(loader))
if step.data_rank == 0:
    print(config, f"loss: {history['loss'][0]:.3f}", f"loss: {history['loss'][-1]:.3f}", sep="\n")
