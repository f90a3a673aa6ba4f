"""fmpt and its peers, each as `trainer(model, accum) -> train(ids) -> loss`: bf16, AdamW and clipping at 1."""

import contextlib
import functools
import importlib.util
import os
import sys

import torch
import torch.distributed as dist

import fmpt
from benchmarks.common import loss_fn
from fmpt.sharding.mesh import compute_device

ADAMW = {"lr": 1e-4, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}


def ours(model, accum, zero=0, donate=True, **keywords):
    optimizer = fmpt.optim.adamw(**ADAMW)
    step = fmpt.build_step(
        loss_fn, optimizer=optimizer, amp="bf16", clip=1.0, zero=zero, accum=accum, donate=donate, **keywords
    )
    states = [step.init(model)]

    def train(ids):
        state, metrics = step(states.pop(), ids)
        states.append(state)
        return metrics.loss

    return train


def _loop(model, optimizer, accum, scope, unsynced=contextlib.nullcontext):
    def train(ids):
        total = 0
        for at, piece in enumerate(ids.chunk(accum)):
            with unsynced() if at < accum - 1 else contextlib.nullcontext():
                with scope():
                    loss = loss_fn(model, piece) / accum
                loss.backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return total

    return train


def _autocast():
    return torch.autocast(compute_device().type, torch.bfloat16)


def floor(model, accum):
    """Forward and backward in bare bf16, with no update."""
    model.to(compute_device(), torch.bfloat16)

    def train(ids):
        for piece in ids.chunk(accum):
            loss_fn(model, piece).backward()
            model.zero_grad()

    return train


def autocast(model, accum):
    model.to(compute_device())
    return _loop(model, torch.optim.AdamW(model.parameters(), **ADAMW, fused=True), accum, _autocast)


def ddp(model, accum, sharded_optimizer=False):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = torch.nn.parallel.DistributedDataParallel(
        model.to(compute_device()), gradient_as_bucket_view=True, broadcast_buffers=False
    )
    if sharded_optimizer:
        optimizer = ZeroRedundancyOptimizer(
            model.parameters(), torch.optim.AdamW, parameters_as_bucket_view=True, **ADAMW, fused=True
        )
    else:
        optimizer = torch.optim.AdamW(model.parameters(), **ADAMW, fused=True)
    return _loop(model, optimizer, accum, _autocast, model.no_sync)


def fsdp2(model, accum, zero):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = dist.init_device_mesh(compute_device().type, (dist.get_world_size(),))
    policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
    blocks = next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
    for module in [*blocks, model]:
        fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=zero == 3 and module is not model)
    return _loop(model, torch.optim.AdamW(model.parameters(), **ADAMW, fused=True), accum, contextlib.nullcontext)


def load_deepspeed():
    os.environ.setdefault("DS_ACCELERATOR", compute_device().type)
    os.environ["MAX_JOBS"], os.environ["PATH"] = "1", os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
    with contextlib.redirect_stdout(None):
        import deepspeed

    deepspeed.utils.logger.setLevel("ERROR")
    return deepspeed


def deepspeed(model, accum, zero):
    size = int(5e6 if compute_device().type == "cpu" else 2e8)
    buckets = {"reduce_bucket_size": size, "allgather_bucket_size": size, "stage3_prefetch_bucket_size": size}
    config = {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": accum, "gradient_clipping": 1.0}
    config |= {"bf16": {"enabled": True}, "zero_optimization": {"stage": zero, **buckets}, "steps_per_print": 10**9}
    optimizer = torch.optim.AdamW(model.to(compute_device()).parameters(), **ADAMW, fused=True)
    engine = load_deepspeed().initialize(model=model, optimizer=optimizer, config=config)[0]

    def train(ids):
        total = 0
        for piece in ids.chunk(accum):
            loss = loss_fn(engine, piece)
            engine.backward(loss)
            engine.step()
            total += loss.detach() / accum
        return total

    return train


def at_level(ranks, zero):
    """fmpt and its peers at one ZeRO level, by name. DeepSpeed is among them if it is installed."""
    found = {"fmpt": functools.partial(ours, zero=zero)}
    if zero == 0:
        return found | ({"autocast": autocast} if ranks == 1 else {"DDP": ddp})
    if zero == 1:
        found["ZeroRedundancyOptimizer"] = functools.partial(ddp, sharded_optimizer=True)
    else:
        found["FSDP2"] = functools.partial(fsdp2, zero=zero)
    if importlib.util.find_spec("deepspeed"):
        found["DeepSpeed"] = functools.partial(deepspeed, zero=zero)
    return found
