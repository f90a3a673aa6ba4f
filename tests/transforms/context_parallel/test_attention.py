"""Attention over spread positions is attention over the row, for any heads, lengths, masks and functions."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from tests import models
from tests.oracle import obeys_law
from tests.programs import LONG
from tests.ranks import on
from tests.transforms.context_parallel.test_models import EVERY, full, packed

MASKS = ["none", "causal", "a window", "keys", "a bias for each head", "another sequence"]


class Block(nn.Module):
    def __init__(self, key_heads, group):
        super().__init__()
        self.query, self.out = nn.Linear(6, 4 * key_heads * group), nn.Linear(4 * key_heads * group, 6)
        self.key, self.value = nn.Linear(6, 4 * key_heads), nn.Linear(6, 4 * key_heads)

    def forward(self, x, memory, mask, is_causal):
        memory = x if memory is None else memory
        operands = [
            each.unflatten(-1, (-1, 4)).transpose(1, 2)
            for each in (self.query(x), self.key(memory), self.value(memory))
        ]
        mixed = F.scaled_dot_product_attention(*operands, mask, is_causal=is_causal, enable_gqa=True)
        return x + self.out(mixed.transpose(1, 2).flatten(2)).tanh()


class Net(nn.Module):
    def __init__(self, key_heads, group, kind):
        super().__init__()
        self.kind = kind
        self.first = nn.Linear(6, 6)
        self.slopes = nn.Parameter(torch.rand(1, key_heads * group, 1, 1))
        self.blocks = nn.ModuleList(Block(key_heads, group) for _ in range(2))

    def forward(self, x):
        x = self.first(x)
        places = torch.arange(x.shape[1], device=x.device)
        distance = (places[:, None] - places)[None, None]
        masks = {"a window": (distance >= 0) & (distance < 3), "a bias for each head": -self.slopes * distance.abs()}
        masks["keys"] = (places % 3 != 1)[None, None, None]
        memory = x[:, :3].flip(1) if self.kind == "another sequence" else None
        for block in self.blocks:
            x = block(x, memory, masks.get(self.kind), self.kind == "causal")
        return x


def obeys(ranks, rows, length, shape, keywords):
    batches = list(torch.randn(2, rows, length, 6, generator=torch.Generator().manual_seed(0)))
    step, _ = obeys_law(
        lambda: Net(*shape), lambda model, x: model(x).diff(dim=1).square().mean(), batches, cp=ranks, **keywords
    )
    assert ("cp: " in repr(step)) == (length >= 2 * ranks)


@settings(max_examples=settings.default.max_examples if LONG else 10)
@given(
    st.integers(2, 4),
    st.integers(1, 3),
    st.integers(3, 21),
    st.tuples(st.integers(1, 3), st.integers(1, 3), st.sampled_from(MASKS)),
    st.fixed_dictionaries({"remat": st.booleans(), "zero": st.integers(0, 3), "accum": st.integers(1, 2)}),
)
def test_the_law_on_drawn_rows(ranks, rows, length, shape, keywords):
    on(ranks, obeys, ranks, rows, length, shape, keywords)


def like_flash(module, query, key, value, mask, scaling, sliding_window, s_aux, position_ids, **others):
    """It takes no mask, as flash attention does not, and finds documents by their positions."""
    key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
    places = torch.arange(query.shape[2], device=query.device)
    distance = places[:, None] - places
    allowed = (distance >= 0) & (distance < (sliding_window or 99)) & (distance <= position_ids[0, :, None])
    scores = (query @ key.mT * scaling).masked_fill(~allowed, -torch.inf)
    weights = torch.cat([scores, s_aux[:, None, None].expand(*scores.shape[:3], 1)], -1).softmax(-1)
    return (weights[..., :-1] @ value).transpose(1, 2), None


def with_its_own_mask(module, query, key, value, mask, scaling, **others):
    result = F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=scaling, enable_gqa=True)
    return result.transpose(1, 2), None


def obeys_with(function, heads):
    name = {like_flash: "flexible", with_its_own_mask: "own"}[function]
    transformers.AttentionInterface.register(name, function)

    def make():
        sizes = {"num_attention_heads": heads, "num_key_value_heads": 1, "num_local_experts": 4, "sliding_window": 4}
        model = models.llama("GptOss", experts_implementation="eager", **sizes)
        model.config._attn_implementation = name
        for layer in model.model.layers:
            nn.init.normal_(layer.self_attn.sinks)
        return model

    step, _ = obeys_law(make, models.own_loss, packed() if function is like_flash else full(), cp=2, remat=True)
    assert EVERY in repr(step), repr(step)


@pytest.mark.parametrize(("function", "heads"), [(like_flash, 4), (like_flash, 3), (with_its_own_mask, 4)])
def test_the_other_attention_functions_of_transformers(function, heads):
    on(2, obeys_with, function, heads)
