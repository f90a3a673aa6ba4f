"""A library's own kernels read weights by address: wherever those live, in the dtype that they claim, with no copy."""

import contextlib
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
from fmpt.runtime.lazy.source import Source
from fmpt.sharding.layout import layout
from tests import models
from tests.laws.test_unusual_models import Stack
from tests.oracle import distance, law_on, obeys_law, plain, same_bits, trained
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


@contextlib.contextmanager
def counting_whole_weights():
    held, most = weakref.WeakSet(), []

    def hold(source, whole, real=Source._hold):
        real(source, whole)
        (held.discard if whole is None else held.add)(source)
        most.append(len(held))

    with mock.patch.object(Source, "_hold", hold):
        yield most


def test_a_cpp_kernel_under_quantize_and_only_the_weights_in_use_are_whole():
    step = fmpt.build_step(models.mse, quantize="nf4", optimizer=fmpt.optim.sgd(0.1))
    model = Stack(functools.partial(Raw, IN_CPP))
    state = step.init(model, trainable=lambda name: not name.startswith("blocks") or name.endswith("bias"))
    model.load_state_dict(fmpt.state_dict(state))
    for name, weight in model.named_parameters():
        weight.requires_grad_(name in state.master)
    start = copy.deepcopy(trained(model))
    with counting_whole_weights() as most:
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


class KeepsTheAddress(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x)
        found = address_in_python(weight)
        ctx.read = functools.partial(read_on_the_host, lambda _: found, torch.empty(16, 16))
        return x @ ctx.read().T

    @staticmethod
    def backward(ctx, grad):
        return grad @ ctx.read(), grad.T @ ctx.saved_tensors[0]


class Keeping(nn.Linear):
    def forward(self, x):
        return (KeepsTheAddress.apply(x, self.weight) + self.bias).tanh()


def test_an_address_that_python_has_taken_lasts_until_backward():
    def run():
        make = functools.partial(Stack, functools.partial(Keeping, 16, 16), 6)
        for settings in ({"zero": 3}, {"tp": fmpt.tensor_parallel(2, plan={"blocks.*": "column"})}):
            obeys_law(make, models.mse, models.points(), lr=0.02, **settings)

    on(2, run)


@pytest.mark.gpu
def test_a_triton_kernel_keeps_only_its_own_weight_whole():
    def run():
        step = fmpt.build_step(models.mse, zero=3)
        state = step.init(Stack(functools.partial(Raw, read_in_triton)))
        with counting_whole_weights() as most:
            step(state, models.points()[0])
        assert max(most) == 1

    on(2, run)


class InFp32(Raw):
    """Its kernel knows no other dtype."""

    def __init__(self):
        super().__init__(functools.partial(read_on_the_host, lambda weight: (weight.data_ptr(), torch.float32)))

    def forward(self, x):
        with torch.autocast("cpu", enabled=False):
            return (product(x.float(), self.weight, self.read) + self.bias).tanh()


@pytest.mark.parametrize("zero", [0, 3])
def test_a_function_that_began_with_autocast_off_has_fp32_weights_in_backward_too(zero):
    law_on(2, lambda: Stack(InFp32), models.mse, models.points(), amp="bf16", zero=zero)


@pytest.mark.parametrize(
    "address_of",
    [
        lambda weight: weight.data.data_ptr(),
        lambda weight: weight.detach()[:].data_ptr(),
        lambda weight: weight.contiguous().data_ptr(),
        lambda weight: weight.float().data_ptr(),
        lambda weight: weight.untyped_storage().data_ptr() + weight.storage_offset() * weight.element_size(),
    ],
)
def test_each_way_to_an_address_gives_fp32_where_autocast_is_off(address_of):
    def read(model):
        weight = model[-1].weight
        with torch.autocast("cpu", enabled=False):
            found = address_of(weight), torch.float32
        litter = [torch.zeros(weight.shape) for _ in range(50)]
        return read_on_the_host(lambda _: found, litter[0]), weight.float()

    assert torch.equal(*fmpt.apply(fmpt.build_step(models.mse, amp="bf16").init(models.mlp()), read))


@triton.jit
def clamp_kernel(values, limit, SIZE: tl.constexpr):
    places = values + tl.arange(0, SIZE)
    tl.store(places, tl.minimum(tl.load(places), limit))


def clamp_on_the_host(weight, limit):
    memory = (ctypes.c_char * weight.nbytes).from_address(weight.data_ptr())
    torch.frombuffer(memory, dtype=weight.dtype).clamp_(max=limit)


def clamp_in_triton(weight, limit):
    clamp_kernel[(1,)](weight, limit, weight.numel())


def clamp_through_a_view(weight, limit):
    if type(weight) is nn.Parameter:
        address_in_cpp(weight)
    if limit < 1:
        weight.data.view(torch.int32).clamp_(max=0)


@pytest.mark.parametrize("zero", [0, 3])
@pytest.mark.parametrize(
    "clamp", [clamp_on_the_host, clamp_through_a_view, pytest.param(clamp_in_triton, marks=pytest.mark.gpu)]
)
def test_a_write_that_begins_in_a_later_step_is_refused(clamp, zero):
    def loss_fn(model, batch, limit):
        clamp(model.blocks[1].weight, limit)
        return models.mse(model, batch)

    def run():
        step, batch = fmpt.build_step(loss_fn, zero=zero), models.points()[0]
        state = step.init(Stack(functools.partial(nn.Linear, 16, 16)))
        for _ in range(2):
            state, _ = step(state, batch, 10.0)
        with pytest.raises(fmpt.ModelError, match=r"weight blocks\.1\.weight"):
            state, _ = step(state, batch, 0.0)
            assert clamp is clamp_in_triton  # which is found one call later
            step(state, batch, 10.0)

    on(2, run)


def test_data_can_be_swapped_and_put_back_once_addresses_were_taken():
    def loss_fn(model, batch):
        weight = model[0].weight
        old, _ = weight.data, weight.data_ptr()
        weight.data = old * 0.5
        with torch.no_grad():
            other = models.mse(model, batch)
        weight.data = old
        return models.mse(model, batch) + other

    obeys_law(models.mlp, loss_fn, models.points())
