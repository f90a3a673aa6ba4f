"""The trial tells position-wise modules from those that only look so."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fmpt.positions.arguments import Arguments
from fmpt.positions.verdict import Axis, Passed
from fmpt.positions.verdicts import Verdicts

WIDTH = 8


class Layer(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.linear = nn.Linear(WIDTH, WIDTH)
        self.gate = nn.Parameter(torch.zeros(()))
        self.register_buffer("ramp", torch.zeros(()))
        self.register_buffer("table", torch.ones(9999, WIDTH))

    def forward(self, x, *args):
        return self.function(self, x, *args)


def verdict(function, *args, length=40):
    torch.manual_seed(0)
    layer = Layer(function)
    return Verdicts().of("layer", layer, layer.forward, Arguments((torch.randn(2, length, WIDTH), *args), {}))


def attend(x, keys=None, **options):
    keys = x if keys is None else keys
    return F.scaled_dot_product_attention(x[:, None], keys[:, None], keys[:, None], **options)[:, 0]


def with_a_capacity(layer, x):
    chosen = F.one_hot(layer.linear(x).argmax(-1), WIDTH)
    return x + x * (chosen * (chosen.cumsum(1) <= 30)).sum(-1, keepdim=True)


def remembering(layer, x):
    layer.last = x
    return layer.linear(x)


def with_a_hook(layer, x):
    y = layer.linear(x)
    if y.requires_grad:
        y.register_hook(lambda grad: grad.clamp(-99, 99))
    return y


class Odd(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, backward):
        ctx.own = backward
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return ctx.own(grad), None


MIXING = {
    "neighbours": lambda m, x: m.linear(x + x.roll(1, 1)),
    "a statistic": lambda m, x: m.linear(x) / x.abs().max(),
    "behind a gate of zero": lambda m, x: m.linear(x) + m.gate * x.cumsum(1),
    "a capacity": with_a_capacity,
    "a second output": lambda m, x: (m.linear(x), x.mean()),
    "the length": lambda m, x: m.linear(x) * math.log(x.shape[1]),
    "the length, beyond a threshold": lambda m, x: m.linear(x) * (2 if x.shape[1] > 39 else 1),
    "far positions": lambda m, x: m.linear(x) * (1 + (torch.arange(x.shape[1]).float() / 9999).floor())[:, None],
    "a side effect": remembering,
    "a changed argument": lambda m, x: m.linear(x.mul_(2)),
    "noise": lambda m, x: m.linear(x) + 1e-9 * torch.randn_like(x),
    "a coin": lambda m, x: x.cumsum(1) if torch.rand(()) < 1e-9 else m.linear(x),
    "one mask for all positions": lambda m, x: x * F.dropout(torch.ones(2, 1, WIDTH), 0.5),
    "its own mask": lambda m, x: attend(x, attn_mask=torch.ones(x.shape[1], x.shape[1]).tril().bool()),
    "a scale by the length": lambda m, x: attend(x, scale=1 / x.shape[1]),
    "a table's first rows": lambda m, x: attend(x * m.table[: x.shape[1]]),
    "queries scaled by the length": lambda m, x: attend(x * math.log(x.shape[1]), x),
    "behind a buffer of zero": lambda m, x: m.linear(x) + m.ramp * x.cumsum(1),
    "behind two zeros": lambda m, x: m.linear(x) + m.ramp * (m.gate * x).cumsum(1),
    "a branch on a buffer": lambda m, x: x.cumsum(1) if m.ramp > 0 else m.linear(x),
    "a branch on a statistic": lambda m, x: x / 2 if (m.gate * x).max() > 5 else m.linear(x),
    "attention after a branch": lambda m, x: attend(x) if (x != 0).any() else x,
    "noise on a weight": lambda m, x: F.linear(x, m.linear.weight + torch.randn_like(m.linear.weight)),
    "dropout of channels": lambda m, x: F.dropout1d(x.mT, 0.5).mT,
    "a gradient hook": with_a_hook,
    "a penalty in backward": lambda m, x: Odd.apply(m.linear(x), lambda grad: grad + 1e-6),
    "clipping in backward": lambda m, x: Odd.apply(m.linear(x), lambda grad: grad.clamp(-5, 5)),
    "further keys": lambda m, x: attend(x, F.pad(x, (0, 0, 1, 0))),
}


@pytest.mark.parametrize("name", MIXING)
def test_a_module_whose_positions_meet_is_found_out(name):
    assert not verdict(MIXING[name]).is_position_wise


@pytest.mark.parametrize("length", [3, 11, 40, 5000])
def test_a_position_wise_module_passes_at_any_length(length):
    found = verdict(lambda m, x, table: F.dropout(m.linear(x) * table, 0.1), torch.randn(length, WIDTH), length=length)
    assert found.is_position_wise and found.drops_out and not found.attends


def test_a_mask_that_is_still_empty_hides_nothing():
    def with_images(m, x, is_an_image):
        return x + (x * is_an_image[..., None]).cumsum(1) if is_an_image.any() else m.linear(x)

    assert not verdict(with_images, torch.zeros(2, 40, dtype=torch.bool)).is_position_wise


@pytest.mark.parametrize(("length", "holds"), [(40, True), (8000, True), (9000, False)])
def test_a_verdict_ends_where_a_branch_on_the_length_lies_beyond_the_sample(length, holds):
    def windowed(m, x):
        return x.cumsum(1) if len(x) * x.size(1) + 1 > 2 * 8192 else Odd.apply(m.linear(x), torch.clone)

    assert verdict(windowed, length=length).is_position_wise == holds


def test_it_finds_where_each_output_has_its_positions():
    found = verdict(lambda m, x, bias: (m.linear(x).mT, x.flatten(0, 1) * 2, None, bias), torch.ones(3))
    assert found.outputs == (Axis(2), Axis(1, is_flat=True), Passed(1))


def test_it_tells_attention_to_the_row_from_attention_to_another_sequence():
    def both(m, x, mask, memory):
        return attend(attend(m.linear(x), attn_mask=mask), memory)

    found = verdict(both, torch.ones(2, 1, 40, 40).bool(), torch.randn(2, 7, WIDTH))
    assert [form.has_own_keys for form in found.attention] == [True, False]
