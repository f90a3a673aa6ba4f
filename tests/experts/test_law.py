"""Spread, split and quantised experts give the plain result, beside every other transform."""

import pytest
import torch
from transformers.integrations import moe

import fmpt
from fmpt.sharding.collectives.dispatch import Dispatcher
from tests import models
from tests.experts import mixtures
from tests.experts.mixtures import balanced, gpt_oss, lora, own, qlora, qwen, rounded, shared
from tests.experts.test_ranks import started
from tests.experts.test_states import frozen_but_the_router
from tests.oracle import law_on, obeys_law
from tests.ranks import on, rank
from tests.traffic import calls_of

TEXT = models.text(2, 8, 10)
LONG = pytest.mark.long


@pytest.mark.parametrize(
    ("ranks", "make", "keywords"),
    [
        (2, balanced, {"ep": 2, "clip": 0.1}),
        (2, shared, {"ep": 2, "zero": 3, "accum": 3, "remat": True, "donate": True}),
        (2, gpt_oss, {"ep": 2, "zero": 1, "offload": True}),
        (2, qwen, {"ep": 2, "cp": 2, "zero": 2, "tile": 4}),
        (2, qlora(), {"ep": 2, "quantize": "nf4", "zero": 3, "remat": True}),
        (2, qlora(gpt_oss), {"tp": 2, "quantize": "nf4"}),
        (2, mixtures.to_all_experts, {"ep": 2, "amp": "bf16", "compact": fmpt.compact(32, 32)}),
        (2, lora(mixtures.to_all_experts), {"ep": 2, "amp": "fp16", "accum": 2}),
        (2, mixtures.dbrx, {"ep": 2}),
        (2, gpt_oss, {"tp": 2, "remat": True}),
        (1, qlora(), {"quantize": "nf4", "tile": 4, "accum": 2}),
        (4, balanced, {"ep": 2, "accum": 2, "clip": 0.1}),
        (4, qwen, {"ep": 2, "zero": 1}),
        (4, balanced, {"ep": 2, "zero": 3, "accum": 2, "clip": 0.1}),
        (4, qlora(), {"ep": 2, "tp": 2, "quantize": "nf4", "zero": 2}),
        (4, balanced, {"ep": 2, "pp": 2, "accum": 2, "zero": 2}),
        pytest.param(4, qwen, {"ep": 4, "zero": fmpt.zero_shard(3, within=2)}, marks=LONG),
        pytest.param(4, gpt_oss, {"ep": 2, "tp": 2, "zero": 3, "remat": True}, marks=LONG),
        pytest.param(4, lora(gpt_oss), {"ep": 2, "cp": 2, "zero": 3}, marks=LONG),
        pytest.param(4, qlora(), {"ep": 2, "pp": 2, "quantize": "nf4", "zero": 3, "accum": 3}, marks=LONG),
        pytest.param(4, qwen, {"tp": 4, "tp_mode": "2d"}, marks=LONG),
        pytest.param(2, qwen, {"ep": 2, "compile": True}, marks=LONG),
    ],
    ids=lambda value: str(value) if isinstance(value, dict | int) else "",
)
def test_the_law_for_transformers_experts(ranks, make, keywords):
    law_on(ranks, make, models.own_loss, TEXT, **keywords)


KINDS = [mixtures.Moe, mixtures.ListedMoe, mixtures.GroupedMoe, mixtures.BatchedMoe, mixtures.IndexedMoe]
KINDS += [mixtures.EinsumMoe, mixtures.BareMoe]


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("ranks", "keywords"),
    [(2, {}), (2, {"zero": 3, "accum": 2, "remat": True}), (4, {"zero": 3}), (4, {"tp": 2, "zero": 1}), (4, {"pp": 2})],
    ids=str,
)
def test_the_law_for_experts_that_are_written_by_hand(kind, ranks, keywords):
    law_on(ranks, own(kind), models.mse, models.points(2), ep=2, clip=1.0, **keywords)


def test_a_hook_on_a_view_is_called_and_one_expert_is_fetched_alone():
    def run():
        with calls_of(Dispatcher, "fetch") as fetch, pytest.warns(UserWarning, match="ep fetches"):
            obeys_law(own(mixtures.CopyingMoe), models.mse, models.points(2), ep=2)
        assert {call.args[3].stop - call.args[3].start for call in fetch.call_args_list} == {8 * 16}

    on(2, run)


def clamped():
    def forward(experts, *args):
        return moe.grouped_mm_experts_forward(experts, *args).clamp(-0.05, 0.05)

    moe.ALL_EXPERTS_FUNCTIONS.register("clamped", forward)
    model = qwen()
    model.set_experts_implementation("clamped")
    return model


def with_one_stack_tied():
    model = qwen()
    first, second = (layer.mlp.experts for layer in model.model.layers)
    second.down_proj = first.down_proj
    return model


@pytest.mark.parametrize(
    ("make", "keywords"), [(clamped, {"ep": 2}), (clamped, {"tp": 2}), (with_one_stack_tied, {"ep": 2})]
)
def test_fused_experts_that_a_user_has_changed(make, keywords):
    law_on(2, make, models.own_loss, TEXT, **keywords)


def test_an_activation_with_dropout_has_the_gradient_of_its_own_mask():
    def make():
        model = qwen(num_hidden_layers=1).model.layers[0].mlp
        model.experts.act_fn = torch.nn.Sequential(torch.nn.SiLU(), torch.nn.Dropout(0.5))
        return model

    def run():
        step, state = started(make, lambda model, x: model(x).mean(), ep=2)
        x = torch.randn(4, 5, 32, generator=torch.Generator().manual_seed(rank()))
        grads = step.gradients(state, x)
        of_down = fmpt.state_dict(state.replace(master=grads.values))["experts.down_proj"]
        linear_in_it = (of_down * fmpt.state_dict(state)["experts.down_proj"]).sum()
        torch.testing.assert_close(linear_in_it, grads.loss, rtol=1e-3, atol=0)

    on(2, run)


@pytest.mark.parametrize("kind", [mixtures.Moe, pytest.param(mixtures.BatchedMoe, marks=LONG)])
@pytest.mark.parametrize("keywords", [{"quantize": "nf4"}, pytest.param({"ep": 2}, marks=LONG)], ids=str)
def test_the_compiler_takes_no_expert_for_another(kind, keywords):
    law_on(keywords.get("ep", 1), frozen_but_the_router(kind), models.mse, models.points(1), compile=True, **keywords)


def with_a_learnt_gate():
    model = qwen().requires_grad_(False)
    for layer in model.model.layers:
        experts = layer.mlp.experts

        class Swish(type(experts)):
            def _apply_gate(self, features):
                gate, up = features.clone().clamp_(max=1).chunk(2, -1)
                return gate * (self.beta * gate).sigmoid() * up

        experts.__class__ = Swish
        experts.beta = torch.nn.Parameter(torch.tensor(2.0))
    return rounded(model)


def with_another_activation_once(model, batch):
    experts = next(module for module in model.modules() if hasattr(module, "has_gate"))
    first = models.own_loss(model, batch)
    own, experts.act_fn = experts.act_fn, torch.nn.Tanh()
    second = models.own_loss(model, batch)
    experts.act_fn = own
    return first + second


def added_in_place():
    model = qwen()
    for layer in model.model.layers:
        layer.mlp.gate.requires_grad_(False)
        layer.mlp.experts.register_forward_hook(lambda _, args, result: args[0].add_(result))
    return model


@pytest.mark.parametrize(
    ("make", "loss_fn", "keywords"),
    [
        (with_a_learnt_gate, models.own_loss, {"quantize": "nf4"}),
        (with_a_learnt_gate, models.own_loss, {"ep": 2}),
        (qlora(), with_another_activation_once, {"quantize": "nf4"}),
        (added_in_place, models.own_loss, {"ep": 2}),
    ],
)
def test_backward_sees_what_forward_saw(make, loss_fn, keywords):
    law_on(keywords.get("ep", 1), make, loss_fn, TEXT[:1], **keywords)
