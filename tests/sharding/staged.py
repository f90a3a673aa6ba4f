"""Small models that pass things between their blocks in every way that a pipeline must follow, or refuse."""

import types

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

WIDTH = 8


class Block(nn.Module):
    def __init__(self, body=None):
        super().__init__()
        self.linear, self.gate, self.body = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 2), body

    def forward(self, x, *args, **kwargs):
        y = x + self.linear(x).tanh() * self.gate(x).mean(-1, keepdim=True)
        return self.body(self, x, y, *args, **kwargs) if self.body else y


class Chain(nn.Module):
    """`walk(model, x)` calls the blocks, and `body(block, input, output, *arguments)` ends each."""

    def __init__(self, walk=None, body=None, count=4):
        super().__init__()
        self.first = nn.Linear(6, WIDTH)
        self.blocks = nn.ModuleList(Block(body) for _ in range(count))
        self.norm, self.last, self.walk = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3), walk or in_turn

    def forward(self, x):
        return self.last(self.norm(self.walk(self, self.first(x))))


def in_turn(model, x):
    for block in model.blocks:
        x = block(x)
    return x


def residual(model, x):
    for block in model.blocks:
        x = x + block(model.norm(x)) / 2
    return x


def outer_residual(model, x):
    for block in model.blocks:
        x = x + block(x).to(x) / 2
    return x


def in_place(model, x):
    total = torch.zeros_like(x)
    for block in model.blocks:
        x = block(x)
        x *= 0.9
        total[:, :4] += x[:, 4:]
    return x + total


def skips(model, x):
    saved = [x]
    for block in model.blocks:
        saved.append(block(saved[-1] + saved[len(saved) // 2]))
    return torch.stack(saved).mean(0)


def branching(model, x):
    for block in model.blocks:
        x = block(x)
        if x.abs().max().item() < 1e9:
            x = torch.where(x > 0, x, x / 2)
    return x


def penalised(model, x):
    return in_turn(model, x) + sum(weight.square().mean() for weight in model.parameters()) * x


def hooked(model, x):
    for block in model.blocks:
        x = block(x)
        x.register_hook(lambda grad: grad / 2)
    return x


def twice_each(model, x):
    for block in model.blocks:
        x = block(block(x))
    return x


def frozen_start(model, x):
    with torch.no_grad():
        x = model.blocks[1](model.blocks[0](x))
    return model.blocks[3](model.blocks[2](x))


def without_the_last(model, x):
    return model.blocks[1](model.blocks[0](x))


def checkpointed(model, x, reentrant=False):
    for block in model.blocks:
        x = checkpoint(block, x, use_reentrant=reentrant)
    return x


def by_dicts(model, x):
    state = {"x": x, "bias": None}
    for block in model.blocks:
        state = block(state["x"], bias=state["bias"])
    return state["x"] * state["chosen"]


def gives_a_dict(block, x, y, bias):
    bias = block.gate(x)[:, :1] if bias is None else bias
    return {"x": y + bias, "bias": bias, "chosen": (y[:, :1] > -1e9).long(), "note": "text"}


def reads_attributes(model, x):
    return in_turn(model, x) + sum(block.penalty for block in model.blocks)


def leaves_an_attribute(block, x, y):
    block.penalty = y.square()
    return y


def reads_a_list(model, x):
    penalties = []
    for block in model.blocks:
        x = block(x, penalties)
    return x + penalties[0] - penalties[2]


def appends(block, x, y, penalties):
    penalties.append(y.square())
    return y


def with_an_object(model, x):
    shared = types.SimpleNamespace(total=0)
    for block in model.blocks:
        x = block(x, shared)
    return x + shared.total * x


def hides_a_tensor(block, x, y, shared):
    shared.total = shared.total + y
    return y


def counts_in_an_object(block, x, y, shared):
    shared.total += 1
    return y * F.one_hot(torch.tensor(shared.total), WIDTH).to(y)


def penalises_the_gradient(model, x):
    y = in_turn(model, x)
    return y + torch.autograd.grad(y.sum(), x, create_graph=True)[0]


FOLLOWED = {
    **{walk.__name__: (walk,) for walk in (in_turn, residual, outer_residual, in_place, skips, branching, penalised)},
    **{walk.__name__: (walk,) for walk in (hooked, twice_each, frozen_start, without_the_last, checkpointed)},
    "dicts": (by_dicts, gives_a_dict),
    "attributes": (reads_attributes, leaves_an_attribute),
    "lists": (reads_a_list, appends),
}
REFUSED = {
    "a tensor that the block blocks.. makes but does not return": (with_an_object, hides_a_tensor),
    "another loss than the whole model": (with_an_object, counts_in_an_object),
    "calls blocks.0 after blocks.3": (lambda model, x: in_turn(model, in_turn(model, x)),),
    "reads blocks.3.linear.bias, which only a later": (lambda m, x: in_turn(m, x + m.blocks[3].linear.bias),),
    "blocks.0 is called inside a reentrant checkpoint": (lambda model, x: checkpointed(model, x, reentrant=True),),
    "recomputes blocks.0 together": (lambda model, x: checkpoint(in_turn, model, x, use_reentrant=False),),
    "gradient penalty": (penalises_the_gradient,),
    "blocks.0 returns a SimpleNamespace": (None, lambda block, x, y: types.SimpleNamespace(y=y)),
}
