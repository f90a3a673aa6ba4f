"""1D tensor parallelism beside torch's parallelize_module, on one Llama: python -m benchmarks.tensor_parallel"""

import functools

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import fmpt
from benchmarks import common, trainers
from fmpt.sharding.comm.devices import compute_device
from fmpt.transforms.amp import cpu


class WidenShards(cpu.Widen):
    """Lets a DTensor dispatch first, and then runs the products of its local shards in fp32."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        if any(kind is not torch.Tensor for kind in types):  # DTensor infers shapes on fake tensors
            return op(*args, **(kwargs or {}))
        return super().__torch_dispatch__(op, types, args, kwargs)


def torchs(model):
    device, tp = compute_device(), dist.get_world_size()
    plan = {f"model.layers.*.{name}_proj": ColwiseParallel() for name in ("self_attn.[qkv]", "mlp.gate", "mlp.up")}
    plan |= {f"model.layers.*.{name}_proj": RowwiseParallel() for name in ("self_attn.o", "mlp.down")}
    plan |= {
        "model.embed_tokens": RowwiseParallel(input_layouts=Replicate()),
        "lm_head": ColwiseParallel(output_layouts=Replicate()),
    }
    parallelize_module(model.to(device), dist.init_device_mesh(device.type, (tp,)), plan)
    # Fused and foreach operators cannot mix the two kinds of tensor.
    kinds = [[w for w in model.parameters() if isinstance(w, DTensor) == split] for split in (True, False)]
    optimizer = torch.optim.AdamW([{"params": weights} for weights in kinds], **trainers.ADAMW, fused=True)

    scope = trainers.products("bf16")
    if isinstance(scope, cpu.Widen):
        scope = WidenShards(scope.dtype, scope.pool)

    def train(ids):
        with scope:
            with torch.autocast(device.type, torch.bfloat16):
                loss = common.loss_fn(model, ids)
            loss.backward()
        split, whole = (torch.nn.utils.get_total_norm([w.grad for w in weights]) for weights in kinds)
        for weights in kinds:
            torch.nn.utils.clip_grads_with_norm_(weights, 1.0, torch.hypot(split.full_tensor(), whole), foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return train


def measure():
    runs = {
        "fmpt": trainers.ours(common.build("llama"), 1, tp=dist.get_world_size()),
        "torch": torchs(common.build("llama")),
    }
    common.share_fmpts_scheduling()
    ids = common.tokens(4, 32)
    dist.broadcast(ids, 0)
    common.check_losses(runs, ids)
    seconds = common.interleaved({name: functools.partial(train, ids) for name, train in runs.items()}, 11, 1)
    return [["4x32", *map(common.spread, seconds.values()), f"{common.ratio(seconds, 'torch', 'fmpt'):.2f}x"]]


if __name__ == "__main__":
    found = fmpt.launch(measure, 2)
    common.publish("tensor_parallel", found, ["tokens", "fmpt, ms", "parallelize_module, ms", "ratio"], found)
