"""Saving and loading a 124M-parameter state, beside torch.distributed.checkpoint: python -m benchmarks.checkpoints"""

import os
import tempfile

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Shard, distribute_tensor

import fmpt
from benchmarks import common
from fmpt.sharding.comm.devices import compute_device


def measure(folder):
    model, step = common.build("gpt2-124m"), fmpt.build_step(common.loss_fn, amp="bf16", zero=3, donate=True)
    state, _ = step(step.init(model), common.tokens(1, 8))
    mesh = dist.init_device_mesh(compute_device().type, (dist.get_world_size(),))
    theirs = {  # what FSDP2 and AdamW would hold
        f"{field}.{name}": distribute_tensor(torch.rand_like(weight), mesh, [Shard(0)], src_data_rank=None)
        for field in ("weight", "exp_avg", "exp_avg_sq")
        for name, weight in model.named_parameters()
    }
    common.share_fmpts_scheduling()
    saves = {
        "fmpt.save": lambda: fmpt.save(state, f"{folder}/ours"),
        "dcp.save": lambda: dcp.save(theirs, checkpoint_id=f"{folder}/theirs"),
    }
    loads = {
        "fmpt.load": lambda: fmpt.load(f"{folder}/ours", state),
        "dcp.load": lambda: dcp.load(theirs, checkpoint_id=f"{folder}/theirs"),
    }
    seconds, rows = common.interleaved(saves, 4, 1) | common.interleaved(loads, 4, 1), []
    for name, run in (saves | loads).items():
        base = common.memory_now()
        common.reset_peak()
        run()
        extra = (common.memory_now(peak=True) - base) / fmpt.memory(state).total
        rows.append(
            [
                name,
                common.spread(seconds[name]),
                f"{common.ratio(seconds, 'dcp.' + name[-4:], name):.2f}x",
                f"{extra:.2f}",
            ]
        )
    return rows


if __name__ == "__main__":
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        found = fmpt.launch(measure, 2, (scratch,))
    common.publish("checkpoints", found, ["call", "ms", "speed over dcp", "extra memory, in shards"], found)
