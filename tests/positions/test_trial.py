"""The trial tells position-wise modules from those that only look so."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fmpt.positions.arguments import Arguments
from fmpt.positions.trial import Axis, Passed, Verdicts

WIDTH = 8


class Layer(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.linear = nn.Linear(WIDTH, WIDTH)
        self.gate = nn.Parameter(torch.zeros(()))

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
    "further keys": lambda m, x: attend(x, F.pad(x, (0, 0, 1, 0))),
}


@pytest.mark.parametrize("name", MIXING)
def test_a_module_whose_positions_meet_is_found_out(name):
    assert not verdict(MIXING[name]).is_position_wise


@pytest.mark.parametrize("length", [3, 11, 40, 5000])
def test_a_position_wise_module_passes_at_any_length(length):
    found = verdict(lambda m, x, table: F.dropout(m.linear(x) * table, 0.1), torch.randn(length, WIDTH), length=length)
    assert found.is_position_wise and found.drops_out and not found.attends


def test_it_finds_where_each_output_has_its_positions():
    found = verdict(lambda m, x, bias: (m.linear(x).mT, x.flatten(0, 1) * 2, None, bias), torch.ones(3))
    assert found.outputs == (Axis(2), Axis(1, is_flat=True), Passed(1))


def test_it_tells_attention_to_the_row_from_attention_to_another_sequence():
    def both(m, x, mask, memory):
        return attend(attend(m.linear(x), attn_mask=mask), memory)

    found = verdict(both, torch.ones(2, 1, 40, 40).bool(), torch.randn(2, 7, WIDTH))
    assert [form.has_own_keys for form in found.attention] == [True, False]
