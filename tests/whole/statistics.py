"""Blocks that take statistics over their rows."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.whole.losses import Block, Tagger, tokens


class Normalised(Block):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.norm = nn.BatchNorm1d(8)

    def forward(self, h):
        return super().forward(self.norm(h.transpose(1, 2)).transpose(1, 2))


class Counting(Block):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        for name, size in {"total": 8, "peak": (), "rows": (), "calls": (), "average": 8, "uses": 8}.items():
            self.register_buffer(name, torch.zeros(size))
        self.peak -= torch.inf

    def forward(self, h):
        seen = h.detach().float().flatten(0, 1)
        self.total += seen.sum(0)
        self.peak = torch.maximum(self.peak, seen.abs().max())
        self.rows += len(h)
        self.calls += 1
        self.average.data.mul_(0.9).add_(seen.mean(0), alpha=0.1)
        self.uses.index_add_(0, seen.argmax(1), torch.ones_like(seen[:, 0]))
        return super().forward(h)


class Routed(Block):
    """Sends each position to one of two experts by their counts, and leaves a loss for their balance."""

    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.router = nn.Linear(8, 2)

    def forward(self, h):
        flat = h.flatten(0, 1)
        gates = self.router(flat).float().softmax(-1)
        chosen = gates.argmax(1)
        counts = F.one_hot(chosen, 2).sum(0)
        self.balance = (counts / len(flat) * gates.mean(0)).sum()
        order = chosen.argsort(stable=True)
        first, second = flat[order].split(counts.tolist())
        return h + torch.cat([super().forward(first), second.sin()])[order.argsort()].view_as(h)


def with_balance(model, batch):
    return tokens(model, batch) + sum(block.balance for block in model.blocks)


# By name: the model, and its loss.
STATISTICS = {
    "BatchNorm": (lambda: Tagger(Normalised), tokens),
    "counting buffers": (lambda: Tagger(Counting), tokens),
    "a router's balance": (lambda: Tagger(Routed), with_balance),
}
