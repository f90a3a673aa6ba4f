"""`remat` keeps the results of attention, which changes no bit."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.profiler import profile

import fmpt
from tests import models
from tests.oracle import obeys_law, same_bits
from tests.ranks import on

aten = torch.ops.aten
CPU_KERNEL = aten._scaled_dot_product_flash_attention_for_cpu
KEEPING = fmpt.remat(keep_attention=True)


def kernels_in(run):
    """Count the calls of the CPU's kernel that have computed something, which they allocate their results for."""
    with profile() as profiler:
        result = run()
    calls = [event for event in profiler.events() if event.name == "aten::_scaled_dot_product_flash_attention_for_cpu"]
    return sum(any(child.name == "aten::empty" for child in call.cpu_children) for call in calls), result


def two_steps(model, batch, loss_fn=models.own_loss, **settings):
    """Give the kernels of the second step, and its state."""
    step = fmpt.build_step(loss_fn, **settings)
    state, _ = step(step.init(model, seed=0), step.shard(batch))
    count, (state, _) = kernels_in(lambda: step(state, step.shard(batch)))
    return count, state


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        (1, {}),
        (1, {"amp": fmpt.amp("fp16", init_scale=256)}),
        (1, {"unpad": True}),
        (2, {"tp": 2, "amp": "bf16"}),
        (2, {"zero": 3, "accum": 2}),
        pytest.param(2, {"pp": 2, "accum": 2}, marks=pytest.mark.long),
        pytest.param(1, {"compile": True}, marks=pytest.mark.long),
    ],
    ids=str,
)
def test_attention_runs_once_and_gives_the_same_bits(ranks, settings):
    def run():
        torch.manual_seed(0)
        model, batch = models.llama(use_cache=False), models.text(1)[0]
        twice, want = two_steps(model, batch, remat=fmpt.remat(keep_attention=False), **settings)
        once, got = two_steps(model, batch, remat=KEEPING, **settings)
        assert twice == 2 * once > 0
        assert same_bits(got, want) and got.step == 2

    on(ranks, run)


@pytest.mark.long
def test_the_packed_rows_compiled_attention_is_kept():
    model, batch, settings = models.llama(use_cache=False), models.text(1)[0], {"compile": True, "unpad": True}
    thrice, want = two_steps(model, batch, remat=fmpt.remat(keep_attention=False), **settings)
    twice, got = two_steps(model, batch, remat=KEEPING, **settings)  # its backward runs it too
    assert 2 * thrice == 3 * twice > 0 and same_bits(got, want)


def test_by_default_it_is_kept_on_long_rows_if_there_is_room(monkeypatch):
    def kernels(length):
        return two_steps(models.llama(use_cache=False), models.text(1, 2, length)[0], remat=True, unpad=False)[0]

    assert (kernels(31), kernels(32)) == (4, 2)
    monkeypatch.setattr("fmpt.sharding.collectives.rereads._free_host_memory", lambda: 2 * 32 * 32 * 4 * 2)
    assert kernels(32) == 4


class Attending(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.attend, self.qkv, self.out = attend, nn.Linear(6, 48), nn.Linear(16, 6)

    def forward(self, x):
        query, key, value = self.qkv(x).view(1, -1, 3, 2, 8).permute(2, 0, 3, 1, 4)
        return x + self.out(self.attend(query, key, value).transpose(1, 2).reshape(-1, 16)).tanh()


def stack(attend):
    return nn.Sequential(Attending(attend), Attending(attend), nn.Linear(6, 3))


def written_to(query, key, value):
    return F.scaled_dot_product_attention(query.detach(), key.detach(), value.detach()).mul_(2) * query


def with_a_call_that_comes_once(query, key, value, seen=set()):  # noqa: B006
    if query[0, 0, 0, 0].item() not in seen:
        seen.add(query[0, 0, 0, 0].item())
        with torch.no_grad():
            F.scaled_dot_product_attention(value, query, key)
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved):
            F.scaled_dot_product_attention(key, value, query)
    return F.scaled_dot_product_attention(query, key, value)


def twice_over(query, key, value):
    return F.scaled_dot_product_attention(F.scaled_dot_product_attention(query, key, value), value, key)


@pytest.mark.parametrize("attend", [written_to, with_a_call_that_comes_once, twice_over])
def test_each_call_gets_its_own_results_as_they_were(attend):
    def loss_fn(model, batch):
        loss = models.mse(model, batch)
        (slope,) = torch.autograd.grad(loss, model[0].out.bias, retain_graph=True)  # so that it recomputes twice
        return loss * (1 + slope.norm())

    obeys_law(functools.partial(stack, attend), loss_fn, models.points(2), remat=KEEPING)


def noted(function):
    """Stand in for a kernel of CUDA's: draw for dropout, and keep the draw where backward expects its seed."""

    def kernel(*args, **kwargs):
        kernel.calls += 1
        query, key, value, *rest = args
        rate = next((arg for arg in rest if isinstance(arg, float)), 0.0)
        seed = (torch.rand(()) if rate else torch.ones(())).to(query.device)
        output, normaliser = CPU_KERNEL(query, key, value * seed)
        return function(output, normaliser, seed, seed.new_empty(0))

    kernel.calls = 0
    return kernel


def gradients(grad, query, key, value, output, normaliser, seed):
    backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
    of_query, of_key, of_value = backward(grad, query, key, value * seed, output, normaliser, 0.0, False)
    return of_query, of_key, of_value * seed


CUDA_KERNELS = {  # the arguments before the rate, the results, and where backward has what it needs
    "flash": ((), lambda y, lse, seed, no: (y, lse, None, None, 1, 1, seed, no, no), (4, 5, 12)),
    "efficient": ((None, True), lambda y, lse, seed, no: (y, lse, seed, no), (5, 6, 7)),
    "cudnn": ((None, True), lambda y, lse, seed, no: (y, lse, None, None, 1, 1, seed, no, None), (4, 5, 6)),
}


@pytest.mark.gpu(simulated=True)
@pytest.mark.parametrize("name", CUDA_KERNELS)
def test_cudas_operators_with_dropout_before_more_dropout(name):
    """The operators and their derivatives are torch's. Their kernels are imitations."""
    before, results, saved = CUDA_KERNELS[name]
    operator = f"_scaled_dot_product_{name}_attention"
    kernel = noted(results)

    def backward(*args, **kwargs):
        return gradients(*args[:4], *(args[at] for at in saved)) + (None,) * (name == "efficient")

    def attend(*operands):
        return F.dropout(getattr(aten, operator)(*operands, *before, 0.5)[0], 0.3)

    model, batch, found = stack(attend), models.points(1)[0], []
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(operator, kernel, "CUDA")
        library.impl(f"{operator}_backward", backward, "CUDA")
        for remat in (False, KEEPING, fmpt.remat(keep_attention=True, offload=True), fmpt.remat(keep_attention=False)):
            step = fmpt.build_step(models.mse, remat=remat)
            kernel.calls = 0
            found.append((step(step.init(model, seed=0), batch)[0], kernel.calls))
    assert [calls for _, calls in found] == [2, 2, 2, 4]
    assert all(same_bits(state, found[0][0]) for state, _ in found)


def test_plan_counts_what_is_kept():
    from fmpt.state import layout_of, template_of
    from fmpt.step.step import recipe_of
    from fmpt.tools.activations import trace

    def kept(remat):
        step = fmpt.build_step(lambda model, ids: model(ids).logits.sum(), remat=remat)
        state = step.init(models.llama(use_cache=False))
        return trace(recipe_of(step), template_of(state), layout_of(state), torch.ones(2, 32).long()).as_pass().end.kept

    layers, positions, width, heads = 2, 2 * 32, 32, 4
    assert kept(True) - kept(fmpt.remat(keep_attention=False)) == layers * positions * (width + heads) * 4
