"""Strategies for models, batches, optimizers and compositions."""

import dataclasses
import functools

import torch
from hypothesis import strategies as st
from torch import nn

import fmpt


@dataclasses.dataclass(frozen=True)
class Shape:
    width: int
    blocks: int
    tied: bool
    frozen: frozenset
    seed: int


class Net(nn.Module):
    """Odd-sized, tied, frozen, unused and scalar weights, a buffer, and an expert that only some rows use."""

    def __init__(self, shape):
        super().__init__()
        torch.manual_seed(shape.seed)
        width = shape.width
        self.first, self.scalar = nn.Linear(3, width), nn.Parameter(torch.tensor(0.8))
        self.blocks = nn.ModuleList(nn.Linear(width, width) for _ in range(shape.blocks))
        self.norm, self.expert, self.unused = nn.LayerNorm(width), nn.Linear(width, width), nn.Linear(2, 2)
        self.last = nn.Linear(width, 2)
        self.register_buffer("shift", torch.linspace(-2, 2, width))
        if shape.tied:
            self.blocks[-1].weight = self.blocks[0].weight
        for name in shape.frozen:
            self.get_parameter(name).requires_grad_(False)

    def forward(self, x, live):
        h = self.norm(self.first(x) + self.shift)
        for block in self.blocks:
            h = h + block(h).tanh() * self.scalar
        if (chosen := (x[:, 0] > 0.5) & live).any():
            h = h + chosen[:, None] * self.expert(h)
        return self.last(h)


def loss_fn(model, batch):
    errors = (model(batch["x"], batch["count"] > 0) - 3).square().mean(1)
    return (errors * batch["count"]).sum() / batch["count"].sum() / 8


def weight(batch):
    return batch["count"].sum()


def batch_of(counts, seed):
    x = torch.randn(len(counts), 3, generator=torch.Generator().manual_seed(seed))
    return {"x": x, "count": torch.tensor(counts, dtype=torch.float32)}


FREEZABLE = ["first.weight", "first.bias", "scalar", "blocks.0.weight", "norm.weight", "last.weight"]
shapes = st.builds(
    Shape,
    st.integers(3, 19),
    st.integers(1, 3),
    st.booleans(),
    st.frozensets(st.sampled_from(FREEZABLE), max_size=3),
    st.integers(0, 9),
)
batches = st.tuples(st.lists(st.integers(0, 3), max_size=9), st.integers(0, 99))
# Adam with a small eps divides rounding errors by themselves, so no tolerance would hold. test_optim.py covers it.
OPTIMIZERS = {
    "sgd": (torch.optim.SGD, {"lr": 0.02, "weight_decay": 0.1}),
    "momentum": (torch.optim.SGD, {"lr": 0.02, "momentum": 0.9, "nesterov": True}),
    "adam": (torch.optim.Adam, {"lr": 0.02, "eps": 0.1, "weight_decay": 0.1}),
    "adamw": (torch.optim.AdamW, {"lr": 0.02, "eps": 0.1, "weight_decay": 0.1}),
}
optimizers = st.sampled_from(list(OPTIMIZERS))


def optimizer_pair(name):
    kind, settings = OPTIMIZERS[name]
    return getattr(fmpt.optim, kind.__name__.lower())(**settings), functools.partial(kind, **settings)


@st.composite
def compositions(draw, ranks, precisions=(None, "fp16", "bf16")):
    """Any subset of the transforms in any order, as (name, arguments)."""
    grids = [(tp, "1d") for tp in range(1, ranks + 1) if ranks % tp == 0] + [(4, "2d")] * (ranks == 4)
    precision = draw(st.sampled_from(precisions))
    options = {
        "zero_shard": st.tuples(st.integers(0, 3)),
        "accumulate": st.tuples(st.integers(1, 5)),
        "clip": st.tuples(st.sampled_from([0.5, 50.0])),
        "tensor_parallel": st.sampled_from(grids),
        "remat": st.just(()),
        "offload": st.just(()),
    }
    chosen = [(name, draw(arguments)) for name, arguments in options.items() if draw(st.booleans())]
    return draw(st.permutations(chosen + [("amp", (precision, 256))] * bool(precision)))


def build(composition, optimizer, **keywords):
    transforms = [getattr(fmpt, name)(*arguments) for name, arguments in composition]
    return fmpt.build_step(loss_fn, *transforms, optimizer=optimizer_pair(optimizer)[0], weight=weight, **keywords)
