"""Each way to write a product with a stack of experts gives what torch gives, wherever the experts are."""

import itertools

import pytest
import torch
from torch import nn

import fmpt
from fmpt.sharding.collectives.dispatch import Dispatcher
from tests.programs import LONG
from tests.ranks import on
from tests.traffic import calls_of

SIZES = {"e": 4, "i": 4, "o": 4, "t": 4, "b": 2}  # alike, so that no mistaken index shows in a shape


class Moe(nn.Module):
    def __init__(self):
        super().__init__()
        self.stack = nn.Parameter(torch.randn(4, 4, 4, generator=torch.Generator().manual_seed(0)))


def equations():
    for weight in ["eio", "eoi", "ieo", "oie", "io", "oi"]:
        for x in ["ti", "it", "eti", "tie", "bti", "tebi", "i", "to", "tio", "e"]:
            labels = sorted({*x, *weight})
            for dropped in ["", "i", "ie", "t", "it", "o"]:
                kept = [label for label in labels if label not in dropped]
                for result in {"".join(kept), "".join(kept[::-1])}:
                    yield x, weight, result


def operand(labels):
    return torch.randn([SIZES[label] for label in labels], generator=torch.Generator().manual_seed(1))


def einsums(model):
    for at, (x, weight, result) in enumerate(sorted(equations())[:: 1 if LONG else 7]):
        matrices = model.stack if len(weight) == 3 else model.stack[at % 4]
        yield torch.einsum(f"{x},{weight}->{result}", operand(x), matrices)
        yield torch.einsum(f"{weight},{x}->{result}", matrices, operand(x))


def matmuls(model):
    stack = model.stack
    views = [stack, stack.mT, stack[1:], stack[2:], stack[::2], stack[3], stack[1].T, stack[:, 1], stack[:, :, 1:3]]
    views += [stack[2, :, ::2], stack.view(16, 4)[6:10], stack.transpose(0, 1), stack[:1], stack[1].expand(4, 4, 4)]
    for view, x in itertools.product(views, map(operand, ["i", "ti", "eti", "beti"])):
        if x.ndim < 3 or view.ndim < 3 or len(view) in (1, 4):
            yield x @ view


@pytest.mark.parametrize("products", [einsums, matmuls])
def test_results_and_gradients(products):
    def loss_fn(model, batch):
        results = list(products(model))
        weights = [torch.linspace(0, 1, each.numel()).view(each.shape) for each in results]
        return sum((each * weight).sin().sum() for each, weight in zip(results, weights, strict=True))

    def run():
        model, step = Moe(), fmpt.build_step(loss_fn, ep=2)
        state = step.init(model)
        with calls_of(Dispatcher, "fetch") as fetch, calls_of(Dispatcher, "run") as dispatch:
            got = fmpt.apply(state, lambda model: list(products(model)))
        torch.testing.assert_close(got, list(products(model)))
        assert products is matmuls or [each.stride() for each in got] == [each.stride() for each in products(model)]
        assert dispatch.call_count > fetch.call_count + 10
        optimizer = torch.optim.SGD(model.parameters(), 0)
        (want,) = torch.autograd.grad(loss_fn(model, None), model.stack)
        attached = fmpt.attach(model, optimizer, ep=2)
        attached.run(lambda batch: loss_fn(model, batch).backward(), torch.ones(1))
        torch.testing.assert_close(model.stack.grad.clone(), want, rtol=1e-4, atol=1e-3)
        attached.detach()

    on(2, run)


def test_a_hook_that_comes_too_late_for_a_view_is_refused():
    def loss_fn(model, x):
        matrix = model.stack[1]
        loss = nn.functional.linear(x, matrix).mean()
        matrix.register_hook(torch.neg)
        return loss

    def run():
        step = fmpt.build_step(loss_fn, ep=2)
        with pytest.raises(fmpt.ModelError, match="before the product"):
            step(step.init(Moe()), operand("ti"))

    on(2, run)
