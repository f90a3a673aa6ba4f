"""`linear` on a lazy weight is one node of autograd, and gives what torch's own gives."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch.autograd.functional import jacobian
from torch.utils.checkpoint import checkpoint

from fmpt.runtime.lazy.source import Source
from fmpt.runtime.lazy.tensor import LazyTensor

USES = {
    "rows": lambda x, w, b: F.linear(x, w, b),
    "no bias": lambda x, w, b: F.linear(x, w) * b,
    "keywords": lambda x, w, b: F.linear(x, w, bias=b) + F.linear(input=x, weight=w, bias=b),
    "a vector": lambda x, w, b: F.linear(x[0, 0], w, b),
    "no rows": lambda x, w, b: F.linear(x[:0], w, b).sum() + F.linear(x, w, b),
    "strided rows": lambda x, w, b: F.linear(x.transpose(0, 1), w, b),
    "part of the weight": lambda x, w, b: F.linear(x[..., :2], w[1:, 2:], b[1:]),
    "transposed": lambda x, w, b: F.linear(F.linear(x, w, b), w.t()),
    "one row of the weight": lambda x, w, b: F.linear(x, w[0]) * b[0],
    "a bias that broadcasts": lambda x, w, b: F.linear(x, w, b[:1]),
    "a changed product": lambda x, w, b: F.linear(x, w, b).mul_(2).relu_(),
    "a second derivative": lambda x, w, b: torch.autograd.grad(F.linear(x, w, b).sin().sum(), x, create_graph=True)[0],
    "recomputed": lambda x, w, b: checkpoint(lambda: F.linear(x, w, b).sin(), use_reentrant=False),
    "a sparse gradient": lambda x, w, b: F.linear(x[0], w).gather(1, torch.tensor([[2], [0]]), sparse_grad=True) * b,
    "vmap": lambda x, w, b: torch.vmap(lambda rows: F.linear(rows, w, b))(x),
}


def lazy(values):
    return LazyTensor(values.to("meta"), values.device, Source(lambda: values, "weight")).as_parameter(True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("use", USES)
def test_values_and_gradients(use, dtype):
    def results(make):
        torch.manual_seed(0)
        x, bias = torch.randn(2, 5, 4, requires_grad=True), torch.randn(3, requires_grad=True)
        weight = make(torch.randn(3, 4).to(dtype))
        with contextlib.nullcontext() if dtype == torch.float32 else torch.autocast("cpu", dtype):
            product = USES[use](x, weight, bias)
        return product, torch.autograd.grad(product.float().square().sum(), [x, weight, bias])

    got, want = results(lazy), results(torch.nn.Parameter)
    tolerance = 1e-5 if dtype == torch.float32 else 2**-7  # a rounding of bf16, where sums are grouped differently
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance)


def test_batched_gradients():
    def results(make):
        torch.manual_seed(0)
        x, bias, weight = torch.randn(2, 5, 4), torch.randn(3, requires_grad=True), make(torch.randn(3, 4))
        slopes = jacobian(lambda rows: F.linear(rows, weight, bias).sin(), x, create_graph=True, vectorize=True)
        return slopes, torch.autograd.grad(slopes.square().sum(), [weight, bias])

    torch.testing.assert_close(results(lazy), results(torch.nn.Parameter))


def test_the_weight_is_fetched_once_in_each_pass_and_not_kept_between():
    values, fetched = torch.randn(3, 4), []
    weight = LazyTensor(values.to("meta"), values.device, Source(lambda: fetched.append(1) or values, "weight"))
    product = F.linear(torch.ones(2, 4, requires_grad=True), weight.as_parameter(True))
    assert len(fetched) == 1 and [type(each) for each in product.grad_fn.saved_tensors] == [torch.Tensor, LazyTensor]
    product.sum().backward()
    assert len(fetched) == 2


def test_an_input_of_another_subclass_keeps_its_own_linear():
    class Doubling(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            result = super().__torch_function__(function, types, args, kwargs)
            return result * 2 if function is F.linear and result is not NotImplemented else result

    x, values = torch.ones(2, 4).as_subclass(Doubling), torch.randn(3, 4)
    product = F.linear(x, lazy(values))
    assert type(product) is Doubling and torch.equal(product, F.linear(x, values))
