"""A library's own kernels read weights by address: wherever those live, in the dtype that they claim, with no copy."""

import copy
import ctypes
import functools
import weakref
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from torch import nn

import fmpt
from fmpt import _compat
from fmpt.sharding import layout
from fmpt.sharding.zero.source import Source
from tests import models
from tests.laws.test_unusual_models import Stack
from tests.oracle import distance, obeys_law, plain, same_bits, trained
from tests.ranks import on


def address_in_cpp(tensor):
    """What `at::Tensor::data_ptr()` gives an extension, which asks no Python."""
    with torch._C.DisableTorchFunction():
        return tensor.data_ptr(), tensor.dtype


def address_in_python(tensor):
    return tensor.data_ptr(), tensor.dtype


def read_on_the_host(address_of, tensor):
    address, dtype = address_of(tensor)
    reach = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    memory = bytearray((ctypes.c_char * (reach * dtype.itemsize)).from_address(address))
    return torch.frombuffer(memory, dtype=dtype).as_strided(tensor.shape, tensor.stride())


@triton.jit
def copy_kernel(target, source, down, across, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row, column = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    tl.store(target + row * COLUMNS + column, tl.load(source + row * down + column * across))


def read_in_triton(tensor):
    if tensor.is_cpu:  # as the plain result is
        return tensor.detach().clone()
    values = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    copy_kernel[(1,)](values, tensor, *tensor.stride(), *tensor.shape, enable_fp_fusion=False)
    return values


IN_CPP, IN_PYTHON = (functools.partial(read_on_the_host, each) for each in (address_in_cpp, address_in_python))


class Product(torch.autograd.Function):
    """It keeps the weight as libraries do: among the saved tensors, or a view of it on the context."""

    @staticmethod
    def forward(ctx, x, weight, read):
        ctx.save_for_backward(x, weight)
        ctx.read, ctx.transposed = read, weight.detach().t()
        return x @ read(ctx.transposed).to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        values = ctx.read(weight)
        assert torch.equal(ctx.read(ctx.transposed).T, values)
        return (grad @ values.to(grad.dtype)).to(x.dtype), grad.T @ x.to(grad.dtype), None


product = Product.apply  # bound before any call, as libraries do


class Raw(nn.Linear):
    def __init__(self, read):
        super().__init__(16, 16)
        self.read = read

    def forward(self, x):
        return (product(x, self.weight.contiguous(), self.read) + self.bias).tanh()


LAYOUTS = [{"zero": 3}, {"zero": 3, "amp": "bf16", "remat": True, "accum": 2}, {"tp": 2}, {}]


def obeys_the_law_through(read):
    for settings in LAYOUTS:
        plan = fmpt.tensor_parallel(2, plan={"blocks.*": "column"}) if "tp" in settings else 1
        make = functools.partial(Stack, functools.partial(Raw, read))
        _, state = obeys_law(make, models.mse, models.points(), lr=0.02, **settings | {"tp": plan})
        assert not settings or state.params["blocks.0.weight"].numel() == 128


def test_a_cpp_kernel_at_level_3_and_under_tp():
    on(2, obeys_the_law_through, IN_CPP)


@pytest.mark.gpu
def test_a_triton_kernel_at_level_3_and_under_tp():
    on(2, obeys_the_law_through, read_in_triton)


def test_a_cpp_kernel_under_quantize_and_only_the_weights_in_use_are_whole():
    held, most = weakref.WeakSet(), []

    def hold(source, whole, real=Source._hold):
        real(source, whole)
        (held.discard if whole is None else held.add)(source)
        most.append(len(held))

    step = fmpt.build_step(models.mse, quantize="nf4", optimizer=fmpt.optim.sgd(0.1))
    model = Stack(functools.partial(Raw, IN_CPP))
    state = step.init(model, trainable=lambda name: not name.startswith("blocks") or name.endswith("bias"))
    with pytest.warns(UserWarning, match="rounded"):
        model.load_state_dict(fmpt.state_dict(state))
    for name, weight in model.named_parameters():
        weight.requires_grad_(name in state.master)
    start = copy.deepcopy(trained(model))
    with mock.patch.object(Source, "_hold", hold):
        for batch in models.points():
            state, _ = step(state, batch)
    want, _ = plain(model, models.mse, models.points(), functools.partial(torch.optim.SGD, lr=0.1))
    assert distance(dict(state.master), trained(want), start) < 1e-4 and max(most) == 1


def test_outside_a_function_python_gets_an_address_and_cpp_an_error_with_the_remedy():
    def run():
        model = Stack(functools.partial(nn.Linear, 16, 16), 6)
        state = fmpt.build_step(models.mse, zero=3).init(model)

        def read_all(model):
            addresses = [block.weight.data_ptr() for block in model.blocks]  # a table, as for a grouped product
            return [read_on_the_host(lambda _, at=at: (at, torch.float32), torch.empty(16, 16)) for at in addresses]

        assert same_bits(fmpt.apply(state, read_all), [block.weight for block in model.blocks])
        with pytest.raises(fmpt.ModelError, match=r"C\+\+ extension.*weight\.clone"):
            fmpt.apply(state, lambda model: IN_CPP(model.blocks[0].weight))

    on(2, lambda: torch.manual_seed(0) and run())


@pytest.mark.parametrize("zero", [0, 3])
def test_where_autocast_is_off_the_address_has_the_dtype_that_the_weight_claims(zero):
    def read(model):
        weight = model[0].weight
        with torch.autocast("cpu", enabled=False):
            views = weight, weight.t(), weight[3:, 1:]
            assert {(view.dtype, view.element_size()) for view in views} == {(torch.float32, 4)}
            return [(IN_PYTHON(view), view.float()) for view in views]

    state = lambda: fmpt.build_step(models.mse, amp="bf16", zero=zero).init(models.mlp())  # noqa: E731
    for got, want in on(2, lambda: fmpt.apply(state(), read))[0]:
        assert torch.equal(got, want)


def test_such_an_address_outlives_its_region():
    def read(model):
        with torch.autocast("cpu", enabled=False):
            found = address_in_python(model[0].weight)
        litter = [torch.zeros(16, 6) for _ in range(50)]  # which would take the memory if it were free
        return read_on_the_host(lambda _: found, litter[0]), model[0].weight.float()

    assert torch.equal(*fmpt.apply(fmpt.build_step(models.mse, amp="bf16").init(models.mlp()), read))


@pytest.mark.any_device
@pytest.mark.parametrize("address_of", [address_in_cpp, address_in_python])
def test_after_one_call_a_kernel_that_only_reads_gets_the_states_own_memory(address_of):
    seen = []

    def loss_fn(model, batch):
        seen[:] = [address_of(weight)[0] for weight in model.parameters()]
        return models.mse(model, batch)

    step, state = obeys_law(models.mlp, loss_fn, models.points(), donate=True)
    own = list(map(_compat.read_address, (state.params[name] for name, _ in models.mlp().named_parameters())))
    step(state, models.points()[0])
    assert seen == own


def test_a_model_is_saved_and_copied_alike_once_its_kernels_have_taken_addresses(tmp_path):
    model = models.llama()
    state = fmpt.build_step(models.own_loss).init(model)

    def save(model, folder):
        model.save_pretrained(folder)
        torch.save(model.state_dict(), folder / "weights.pt")
        return copy.deepcopy(model).state_dict(), [address_in_cpp(weight) for weight in model.parameters()]

    for folder in (tmp_path / "first", tmp_path / "second"):
        copied, _ = fmpt.apply(state, save, folder)
        pickled = torch.load(folder / "weights.pt", weights_only=True)
        for found in (copied, pickled, type(model).from_pretrained(folder).state_dict()):
            assert same_bits(dict(found), dict(model.state_dict()))


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.stack = nn.Parameter(torch.randn(4, 3, 6))

    def forward(self, x):
        self.address = address_in_cpp(self.stack.transpose(1, 2))[0]  # as CUDA's grouped_mm does
        return torch.einsum("ri,eoi->ro", x, self.stack)


@pytest.mark.any_device
def test_large_experts_are_not_copied_even_once_and_no_write_reaches_them():
    def doubled(model):
        model.stack.data *= 2
        return model.stack.sum(), address_in_cpp(model.stack)[0]

    def writing(model, batch):
        torch._foreach_mul_([model.stack.data], 2)
        return models.mse(model, batch)

    with mock.patch.object(layout, "LARGEST", 64):
        _, state = obeys_law(Experts, models.mse, models.points())
        before, own = copy.deepcopy(state), _compat.read_address(state.params["stack"])
        assert fmpt.apply(state, lambda model, x: (model(x), model.address)[1], torch.ones(1, 6)) == own
        total, address = fmpt.apply(state, doubled)
        assert total == 2 * state.params["stack"].sum() and address != own
        with pytest.raises(fmpt.ModelError, match="changed the weight stack"):
            fmpt.build_step(writing, optimizer=fmpt.optim.sgd(momentum=0.9))(state, models.points()[0])
        assert same_bits(fmpt.apply(state, copy.deepcopy).stack, state.params["stack"])
    assert same_bits(state, before)
