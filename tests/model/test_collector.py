"""A small bucket has one hook, and yields the same gradients in whichever order backward reaches its weights."""

import functools

import pytest
from torch import nn
from torch.utils.checkpoint import checkpoint

import fmpt
from fmpt import _compat
from fmpt.state import layout_of
from tests import models
from tests.laws.test_unusual_models import Stack
from tests.oracle import obeys_law
from tests.ranks import on

ORDERS = {
    "as defined": lambda a, b, c, x: c(b(a(x))),
    "reversed": lambda a, b, c, x: a(b(c(x))),
    "the first unused": lambda a, b, c, x: c(b(x)),
    "the last unused": lambda a, b, c, x: b(a(x)),
    "the first twice": lambda a, b, c, x: a(c(b(a(x)))),
    "reentrant": lambda a, b, c, x: checkpoint(a, b(checkpoint(a, c(x), use_reentrant=True)), use_reentrant=True),
}


class Three(nn.Module):
    def __init__(self, order):
        super().__init__()
        self.a, self.b, self.c, self.order = nn.Linear(16, 4), nn.Linear(16, 4), nn.Linear(16, 4), order

    def forward(self, x):
        layers = [lambda x, layer=layer: x + layer(x).tanh().repeat(1, 4) for layer in (self.a, self.b, self.c)]
        return ORDERS[self.order](*layers, x)


@pytest.mark.parametrize("order", ORDERS)
def test_the_law(order):
    def run():
        for settings in ({}, {"zero": 2, "accum": 2, "amp": "fp16"}, {"zero": 3}):
            make = functools.partial(Stack, functools.partial(Three, order))
            _, state = obeys_law(make, models.mse, models.points(2), lr=0.02, **settings)
            assert len(layout_of(state).small_buckets) > 1

    on(2, run)


def test_a_model_whose_order_is_as_defined_has_one_hook_a_bucket():
    def run():
        hooks = []

        def loss_fn(model, batch):
            hooks.append(sum(map(_compat.accumulation_hooks, model.parameters())))
            return models.mse(model, batch)

        step = fmpt.build_step(loss_fn, zero=3, accum=2)
        state = step.init(Stack(functools.partial(Three, "as defined"), 4))
        step(state, models.points()[0])
        layout = layout_of(state)
        alone = sum(len(bucket.weights) for bucket in layout.buckets if bucket.unit and not bucket.is_small)
        assert len(layout.small_buckets) >= 4 and set(hooks) == {len(layout.small_buckets) + alone}

    on(2, run)
