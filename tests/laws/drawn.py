"""Strategies for models, batches, optimizers and compositions."""

import dataclasses
import functools

import torch
from hypothesis import strategies as st
from torch import nn

import fmpt
from fmpt.sharding.comm.mesh import divisors
from tests.laws.grammar import Loss
from tests.laws.uses import USES, Use
from tests.optim.papers import Lamb


@dataclasses.dataclass(frozen=True)
class Shape:
    width: int
    blocks: int
    tied: bool
    frozen: frozenset
    seed: int
    uses: tuple = ()  # keys of USES
    mixture: str | None = None  # how it holds a layer of experts, if it has one


class Mixture(nn.Module):
    """Experts that are chosen by the input, which no rounding changes. Any `ep` divides the stack's twelve."""

    def __init__(self, kind, width):
        super().__init__()
        if kind == "listed":
            self.experts = nn.ModuleList(nn.Linear(width, width) for _ in range(3))
        else:
            self.stack = nn.Parameter(torch.randn(12, width, width) / width)

    def forward(self, x, h):
        choice = (x[:, 2] > 0).long() + (x[:, 1] > 0.5)
        if hasattr(self, "experts"):
            return sum((choice == at)[:, None] * expert(h) for at, expert in enumerate(self.experts))
        by_expert = torch.bmm(h.expand(12, -1, -1), self.stack).transpose(0, 1)
        return (by_expert * (5 * choice[:, None] == torch.arange(12, device=x.device))[..., None]).sum(1)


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
        self.uses = nn.ModuleList(Use(name, width) for name in shape.uses)
        self.mixture = shape.mixture and Mixture(shape.mixture, width)
        for name in shape.frozen:
            self.get_parameter(name).requires_grad_(False)

    def forward(self, x, live):
        h = self.norm(self.first(x) + self.shift)
        for block in self.blocks:
            h = h + block(h).tanh() * self.scalar
        for use in self.uses:
            h = h + use(h).tanh() / 2
        if self.mixture:
            h = h + self.mixture(x, h).tanh() / 2
        if (chosen := (x[:, 0] > 0.5) & live).any():
            h = h + chosen[:, None] * self.expert(h)
        return self.last(h)


loss_fn = Loss()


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
    st.lists(st.sampled_from(list(USES)), max_size=3).map(tuple),
    st.sampled_from(["listed", "stacked"]),
)
batches = st.tuples(st.lists(st.integers(0, 3), max_size=9), st.integers(0, 99))
# Adam with a small eps divides rounding errors by themselves, so no tolerance would hold. tests/optim covers it.
OPTIMIZERS = {
    "sgd": (torch.optim.SGD, {"lr": 0.02, "weight_decay": 0.1}),
    "momentum": (torch.optim.SGD, {"lr": 0.02, "momentum": 0.9, "nesterov": True}),
    "adam": (torch.optim.Adam, {"lr": 0.02, "eps": 0.1, "weight_decay": 0.1}),
    "adamw": (torch.optim.AdamW, {"lr": 0.02, "eps": 0.1, "weight_decay": 0.1}),
}
# Lion takes a sign, and Muon rounds to bf16, so only gradients that are equal to the bit can test them on any model.
OTHERS = {
    "lamb": (Lamb, fmpt.optim.lamb, {"lr": 0.02, "eps": 0.1}),
    "adafactor": (torch.optim.Adafactor, fmpt.optim.adafactor, {"lr": 0.02, "eps": (0.3, 1e-3)}),
    "elementwise class": (torch.optim.NAdam, None, {"lr": 0.02, "eps": 0.1}),
    "unknown class": (Lamb, None, {"lr": 0.02, "eps": 0.1}),
}
optimizers = st.sampled_from([*OPTIMIZERS, *OTHERS])


def optimizer_pair(name):
    if name in OTHERS:
        kind, ours, settings = OTHERS[name]
        ours = ours or functools.partial(fmpt.optim.from_torch, kind)
    else:
        kind, settings = OPTIMIZERS[name]
        ours = getattr(fmpt.optim, kind.__name__.lower())
    return ours(**settings), functools.partial(kind, **settings)


def pipeline(stages):
    """The last layer counts as a block, so that the smallest `Net` can have two stages."""
    return fmpt.pipeline(stages, blocks=["blocks.*", "last"])


def remat(offload):
    return fmpt.remat(offload=offload)


def zero_shard(level, within):
    return fmpt.zero_shard(level, within=within)


@st.composite
def compositions(draw, ranks, precisions=(None, "fp16", "bf16"), most_stages=1, has_experts=False):
    """Any subset of the transforms in any order, as (name, arguments)."""
    stages = draw(st.sampled_from([size for size in divisors(ranks) if size <= most_stages]))
    ranks //= stages
    grid = draw(st.sampled_from([(tp, "1d") for tp in divisors(ranks)] + [(4, "2d")] * (ranks == 4)))
    is_split, precision = draw(st.booleans()), draw(st.sampled_from(precisions))
    data_ranks = ranks // grid[0] if is_split else ranks
    options = {
        "zero_shard": st.tuples(st.integers(0, 3), st.sampled_from([None, *divisors(data_ranks)])),
        "accumulate": st.tuples(st.integers(1, 5)),
        "clip": st.tuples(st.sampled_from([0.5, 50.0])),
        "remat": st.tuples(st.booleans()),
        "tile": st.tuples(st.integers(1, 4)),
        "offload": st.just(()),
    }
    chosen = [(name, draw(arguments)) for name, arguments in options.items() if draw(st.booleans())]
    chosen += [("context_parallel", (size,)) for size in [draw(st.sampled_from(divisors(data_ranks)))] if size > 1]
    if has_experts and (size := draw(st.sampled_from(divisors(data_ranks)[::-1]))) > 1:
        chosen.append(("expert_parallel", (size,)))
    chosen += [("tensor_parallel", grid)] * is_split + [("pipeline", (stages,))] * (stages > 1)
    if precision == "bf16" and draw(st.booleans()):
        chosen.append(("compact", (32, 32)))
    return draw(st.permutations(chosen + [("amp", (precision, 256))] * bool(precision)))


def transforms(composition, without=(), pipeline=pipeline):
    own = {"pipeline": pipeline, "zero_shard": zero_shard, "remat": remat}
    return [own.get(name, getattr(fmpt, name))(*arguments) for name, arguments in composition if name not in without]


def build(composition, optimizer, loss_fn=loss_fn, **keywords):
    optimizer = optimizer_pair(optimizer)[0]
    return fmpt.build_step(loss_fn, *transforms(composition), optimizer=optimizer, **keywords)
