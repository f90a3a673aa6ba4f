"""Two stages beside torch.distributed.pipelining's 1F1B, and beside one rank's memory: python -m benchmarks.pipeline"""

import argparse
import functools
import math
import os
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

import fmpt
from benchmarks import common, memory, trainers
from fmpt.sharding.comm.devices import compute_device
from fmpt.transforms.pipeline.lockstep import chains

MICROBATCHES = 8


class Half(nn.Module):
    """A Llama's stage, written out as torch's pipelines need it."""

    def __init__(self, model, is_first):
        super().__init__()
        body, middle = model.model, len(model.model.layers) // 2
        self.before = body.embed_tokens if is_first else nn.Identity()
        self.layers, self.rotary = body.layers[:middle] if is_first else body.layers[middle:], body.rotary_emb
        self.after = nn.Identity() if is_first else nn.Sequential(body.norm, model.lm_head)

    def forward(self, x):
        with torch.autocast(x.device.type, torch.bfloat16):
            hidden = self.before(x)
            angles = self.rotary(hidden, torch.arange(x.shape[1], device=x.device)[None])
            for layer in self.layers:
                hidden = layer(hidden, position_embeddings=angles)
            return self.after(hidden)


def next_token_loss(logits, ids):
    return F.cross_entropy(logits.float().flatten(0, 1), F.pad(ids[:, 1:], (0, 1), value=-100).flatten())


def torchs(model, accum):
    """Its shapes are fixed by the first batch."""
    device, is_first = compute_device(), dist.get_rank() == 0
    half, scope = Half(model, is_first).to(device), trainers.products("bf16")
    schedule = Schedule1F1B(PipelineStage(half, dist.get_rank(), 2, device), accum, next_token_loss)
    optimizer = torch.optim.AdamW(half.parameters(), **trainers.ADAMW, fused=True)

    def train(ids):
        losses = []
        with scope:
            schedule.step(*[ids] * is_first, target=ids, losses=losses, return_outputs=False)
        squares = nn.utils.get_total_norm([weight.grad for weight in half.parameters()], foreach=True).square()
        totals = torch.stack([squares, sum(losses, torch.zeros_like(squares)).detach() / accum])
        dist.all_reduce(totals)
        nn.utils.clip_grads_with_norm_(half.parameters(), 1.0, totals[0].sqrt(), foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return totals[1]

    return train


def same_tokens(rows, length):
    ids = common.tokens(MICROBATCHES * rows, length)
    dist.broadcast(ids, 0)
    return ids


def speed(model, rows, length, rounds):
    makers, ids = {"fmpt": functools.partial(trainers.ours, pp=2), "torch": torchs}, same_tokens(rows, length)
    runs = {name: make(model(), MICROBATCHES) for name, make in makers.items()}
    common.share_fmpts_scheduling()
    common.check_losses(runs, ids)
    seconds = common.interleaved({name: functools.partial(train, ids) for name, train in runs.items()}, rounds, 1)
    return [*map(common.spread, seconds.values()), f"{common.ratio(seconds, 'torch', 'fmpt'):.2f}x"]


def attached(model, rows, length, rounds):
    """A script's own loop under pp=2: with stages that overlap, with stages that take turns, and a plain loop."""
    ids = same_tokens(rows, length)

    def loop(keywords, smallest_turn=chains.SMALLEST_TURN):
        net = model().to(ids.device)
        optimizer = torch.optim.AdamW(net.parameters(), **trainers.ADAMW, fused=True)
        run = fmpt.attach(net, optimizer, **keywords).run if keywords else lambda function, batch: function(batch)

        def backward(ids):
            loss = net(ids, labels=ids).loss
            loss.backward()
            return loss.detach()

        def train(ids):
            with mock.patch.dict(chains.SMALLEST_TURN, smallest_turn):
                loss = run(backward, ids)
            optimizer.step()
            optimizer.zero_grad()
            return loss

        return train

    never = dict.fromkeys(chains.SMALLEST_TURN, math.inf)
    runs = {"fmpt": loop({"pp": 2}), "in turns": loop({"pp": 2}, never), "plain": loop({})}
    common.check_losses(runs, ids)
    seconds = common.interleaved({name: functools.partial(train, ids) for name, train in runs.items()}, rounds, 1)
    return [*map(common.spread, seconds.values()), f"{common.ratio(seconds, 'plain', 'fmpt'):.2f}x"]


def peak(make, rows, length):
    return memory.peak(make, "llama-deep", same_tokens(rows, length), MICROBATCHES, warm_up=common.llama(64, 2))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", default=["speed"], choices=["speed", "memory", "attached"])
    parser.add_argument("--rounds", type=int, default=11)
    options = parser.parse_args()
    if "speed" in options.parts:
        model = functools.partial(common.build, "llama")
        rows = [[f"{MICROBATCHES} x 1x32", *fmpt.launch(speed, 2, (model, 1, 32, options.rounds))]]
        common.publish("pipeline", rows, ["microbatches", "fmpt, ms", "Schedule1F1B, ms", "ratio"], rows)
    if "attached" in options.parts:
        model = functools.partial(common.build, "llama")
        rows = [[f"{MICROBATCHES}x128", *fmpt.launch(attached, 2, (model, 1, 128, options.rounds))]]
        common.publish("pipeline_attached", rows, ["batch", "pp=2, ms", "in turns, ms", "one rank, ms", "ratio"], rows)
    if "memory" in options.parts:
        os.environ["MALLOC_MMAP_THRESHOLD_"], rows = "65536", []
        makers = [(1, trainers.ours), (2, functools.partial(trainers.ours, pp=2)), (2, torchs)]
        for count, length in [(1, 32), (1, 128)]:
            alone, *staged = (fmpt.launch(peak, ranks, (make, count, length)) for ranks, make in makers)
            shares = [f"{most / 2**20:.0f} ({most / alone:.2f}x)" for most in staged]
            rows.append([f"{MICROBATCHES} x {count}x{length}", f"{alone / 2**20:.0f}", *shares])
        common.publish("pipeline_memory", rows, ["microbatches", "one rank, MiB", "pp=2", "Schedule1F1B"], rows)


if __name__ == "__main__":
    main()
