"""fmpt and its peers, each as `trainer(model, accum, amp) -> train(ids) -> loss`, with AdamW and clipping at 1.

`amp` is "bf16", or None for fp32.
"""

import contextlib
import functools
import importlib.util
import os
import sys
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F

import fmpt
from benchmarks.common import loss_fn
from fmpt.runtime.pool import Pool
from fmpt.sharding.comm.devices import compute_device
from fmpt.transforms.amp import cpu

ADAMW = {"lr": 1e-4, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}


def ours(model, accum, amp="bf16", zero=0, donate=True, **keywords):
    """By default it does all the work that its peers do, so that only the trainers are compared."""
    keywords = {"fuse": False, "unpad": False} | keywords
    optimizer = fmpt.optim.adamw(**ADAMW)
    step = fmpt.build_step(
        loss_fn, optimizer=optimizer, amp=amp, clip=1.0, zero=zero, accum=accum, donate=donate, **keywords
    )
    states = [step.init(model)]

    def train(ids):
        state, metrics = step(states.pop(), ids)
        states.append(state)
        return metrics.loss

    return train


def products(amp):
    """The scope of a peer's forward and backward.

    On a CPU without bf16 units torch's bf16 products are so slow that fmpt would win several times over, which would
    say nothing of the trainers. So peers multiply as fmpt does there.
    """
    emulated = amp and compute_device().type == "cpu" and not cpu.has_units(torch.bfloat16)
    return cpu.Widen(torch.bfloat16, Pool()) if emulated else contextlib.nullcontext()


def _pieces(batch, accum):
    """Each microbatch on the device, and what its mean loss counts for in a mean over ranks."""
    if isinstance(batch, torch.Tensor):
        return [(piece, 1 / accum) for piece in batch.chunk(accum)]
    counts = torch.tensor(list(map(fmpt.count_tokens, batch)), device=compute_device())
    total = counts.sum()
    dist.all_reduce(total)
    moved = [{key: leaf.to(counts.device, non_blocking=True) for key, leaf in piece.items()} for piece in batch]
    return list(zip(moved, counts / total * dist.get_world_size(), strict=True))


def _loop(model, optimizer, accum, amp, casts=True, unsynced=contextlib.nullcontext, loss_fn=loss_fn):
    scope = products(amp)

    def train(batch):
        total = 0
        for at, (piece, share) in enumerate(_pieces(batch, accum)):
            with unsynced() if at < accum - 1 else contextlib.nullcontext(), scope:
                with torch.autocast(compute_device().type, torch.bfloat16, enabled=bool(amp and casts)):
                    loss = loss_fn(model, piece) * share
                loss.backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return total

    return train


def floor(model, accum, amp="bf16"):
    """Bare forward and backward, with no casts and no update."""
    model.to(compute_device(), torch.bfloat16 if amp else torch.float32)
    scope = products(amp)

    def train(ids):
        for piece in ids.chunk(accum):
            with scope:
                loss_fn(model, piece).backward()
            model.zero_grad()

    return train


def autocast(model, accum, amp="bf16"):
    model.to(compute_device())
    return _loop(model, torch.optim.AdamW(model.parameters(), **ADAMW, fused=True), accum, amp)


def tuned(model, accum, amp="bf16"):
    """The loop of someone who knows the model: its head runs on labelled positions only."""

    def on_labels(model, batch):
        labels = batch["labels"][:, 1:]
        hidden = model.base_model(batch["input_ids"], attention_mask=batch["attention_mask"]).last_hidden_state
        logits = model.get_output_embeddings()(hidden[:, :-1][labels != -100])
        return F.cross_entropy(logits.float(), labels[labels != -100])

    model.to(compute_device())
    return _loop(model, torch.optim.AdamW(model.parameters(), **ADAMW, fused=True), accum, amp, loss_fn=on_labels)


def compiled(model, accum, amp="bf16"):
    """The whole model and its loss in one `torch.compile`."""
    return autocast(torch.compile(model.to(compute_device())), accum, amp)


def ddp(model, accum, amp="bf16", sharded_optimizer=False):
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
    return _loop(model, optimizer, accum, amp, unsynced=model.no_sync)


def fsdp2(model, accum, amp="bf16", *, zero):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = dist.init_device_mesh(compute_device().type, (dist.get_world_size(),))
    policy = MixedPrecisionPolicy(torch.bfloat16 if amp else None, reduce_dtype=torch.float32)
    blocks = next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
    for module in [*blocks, model]:
        fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=zero == 3 and module is not model)
    return _loop(model, torch.optim.AdamW(model.parameters(), **ADAMW, fused=True), accum, amp, casts=False)


def has_deepspeed():
    return importlib.util.find_spec("deepspeed") is not None


def load_deepspeed():
    os.environ.setdefault("DS_ACCELERATOR", compute_device().type)
    os.environ["MAX_JOBS"], os.environ["PATH"] = "1", os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
    with contextlib.redirect_stdout(None):
        import deepspeed

    deepspeed.utils.logger.setLevel("ERROR")
    return deepspeed


def deepspeed(model, accum, amp="bf16", *, zero):
    size = int(5e6 if compute_device().type == "cpu" else 2e8)
    buckets = {"reduce_bucket_size": size, "allgather_bucket_size": size, "stage3_prefetch_bucket_size": size}
    config = {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": accum, "gradient_clipping": 1.0}
    config |= {
        "bf16": {"enabled": bool(amp)},
        "zero_optimization": {"stage": zero, **buckets},
        "steps_per_print": 10**9,
    }
    optimizer = torch.optim.AdamW(model.to(compute_device()).parameters(), **ADAMW, fused=True)
    # At stage 3 DeepSpeed replaces torch's `linear` for good. The other trainers in this process keep torch's.
    with mock.patch.object(F, "linear", F.linear):
        engine = load_deepspeed().initialize(model=model, optimizer=optimizer, config=config)[0]
        own_linear = F.linear
    scope = products(amp)

    def train(batch):
        total = 0
        for piece, share in _pieces(batch, accum):
            with scope, mock.patch.object(F, "linear", own_linear):
                loss = loss_fn(engine, piece) * (share * accum)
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
    if has_deepspeed():
        found["DeepSpeed"] = functools.partial(deepspeed, zero=zero)
    return found
