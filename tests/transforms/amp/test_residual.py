"""However a model starts its residual stream, that is in fp32 where it is under plain autocast."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fmpt
from fmpt.tools.precision import fast_products
from fmpt.transforms.amp import weights
from tests import models
from tests.ranks import on
from tests.sweep import trial

WIDTH, LENGTH = 16, 6
IDS = torch.randint(models.VOCABULARY, (8, LENGTH), generator=torch.Generator().manual_seed(0))
STARTS = {
    "tied embedding": lambda model, ids: model.words(ids),
    "frozen embedding": lambda model, ids: model.words(ids),
    "indexed": lambda model, ids: model.words.weight[ids],
    "position table": lambda model, ids: model.patches(ids) + model.table,
    "an embedding's weight": lambda model, ids: model.patches(ids) + model.positions.weight,
    "class token": lambda model, ids: torch.cat([model.token.expand(len(ids), 1, -1), model.patches(ids)[:, 1:]], 1),
    "scale": lambda model, ids: model.patches(ids) * model.gain,
}


class Block(nn.Module):
    """Adds little to the stream, as a trained block does. In 16 bits most of that is lost."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(x).tanh()) / 64


class Stream(nn.Module):
    def __init__(self, start):
        super().__init__()
        self.start = start
        self.words, self.positions = nn.Embedding(models.VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.stem = nn.Conv1d(1, WIDTH, 1)
        self.table = nn.Parameter(torch.randn(LENGTH, WIDTH))
        self.token, self.gain = nn.Parameter(torch.randn(1, 1, WIDTH)), nn.Parameter(torch.randn(WIDTH))
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(WIDTH, models.VOCABULARY, bias=False)
        self.head.weight = self.words.weight
        self.words.requires_grad_(start != "frozen embedding")

    def patches(self, ids):
        return self.stem(ids[:, None].sin()).transpose(1, 2)

    def forward(self, ids):
        first = STARTS[self.start](self, ids)
        return self.head((self.blocks(first) - first.detach()) * 16)


def loss_fn(model, ids):
    return F.cross_entropy(model(ids).flatten(0, 1), ids.flatten())


def plain(model, autocast):
    model = copy.deepcopy(model)
    with fast_products(IDS.device, torch.bfloat16):
        with torch.autocast("cpu", enabled=autocast):
            loss = loss_fn(model, IDS)
        loss.backward()
    return {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


def error(got, want):
    return float(sum((got[name] - grad).square().sum() for name, grad in want.items()).sqrt())


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [(1, {"fuse": True}), (2, {"zero": 3, "remat": True}), (2, {"tp": 2}), (2, {"pp": 2, "accum": 2})],
)
def test_the_gradient_is_as_accurate_as_plain_autocasts(ranks, settings):
    def run():
        step = fmpt.build_step(loss_fn, amp="bf16", optimizer=fmpt.optim.sgd(1), **settings)
        for start in STARTS:
            torch.manual_seed(0)
            model = Stream(start)
            want = plain(model, autocast=False)
            after = fmpt.state_dict(step(step.init(model), step.shard(IDS))[0], frozen=False)
            got = {name: model.get_parameter(name).detach() - after[name].cpu() for name in want}
            ratio = error(got, want) / error(plain(model, autocast=True), want)
            assert ratio < 2, (start, ratio)  # with a 16-bit stream it is over 7

    on(ranks, run)


def test_only_what_is_small_or_is_no_factor_of_a_product_is_held_in_fp32(monkeypatch):
    def in_fp32(model):
        state = fmpt.build_step(loss_fn, amp="bf16").init(model)
        return {name for name, weight in state.params.items() if weight.dtype == torch.float32}

    model = Stream("scale")
    model.blocks[0].experts = nn.Parameter(torch.ones(2, WIDTH, WIDTH))
    assert in_fp32(model) == {"table", "token", "gain", "positions.weight"}
    monkeypatch.setattr(weights, "LARGEST_TABLE", WIDTH)
    assert in_fp32(model) == {"token", "gain"}
    assert in_fp32({"matrix": torch.ones(4, 4), "bias": torch.ones(4)}) == {"bias"}


@pytest.mark.parametrize("name", ["MaskedLM/deberta", "CausalLM/reformer"])
def test_models_that_mix_an_fp32_stream_with_16_bits_by_hand(name):
    """One masks 16-bit scores with fp32's lowest number, and the other recomputes its layers without autocast."""
    model, batch = trial.trainable(name)
    got, _ = trial.applied(model, batch, amp="bf16")
    assert trial.distance(got, trial.plain_gradient(model, [batch])) < 0.06  # plain autocast's Reformer has 0.04
