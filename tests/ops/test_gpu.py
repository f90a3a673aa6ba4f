"""The Triton kernels on the CUDA device, real or simulated, and how each variant proves itself before it is used."""

import contextlib
import re
import warnings
from unittest import mock

import pytest
import torch

import fmpt
from fmpt.ops import kernels, reference
from fmpt.ops.operands import Rule, Settings, Update
from fmpt.ops.proven import Proven
from tests import cuda, models
from tests.ops.cases import CHECKS, coefficients
from tests.oracle import obeys_law

triton = pytest.importorskip("triton")
GPU = torch.device("cuda", 0)


@pytest.mark.gpu
@pytest.mark.parametrize("check", CHECKS)
def test_gpu_matches_reference(check):
    check(kernels(GPU), GPU)
    assert set(kernels(GPU).chosen.values()) == {kernels(GPU).fused}


@contextlib.contextmanager
def unproven():
    """As in a new process."""
    with mock.patch.multiple(kernels(GPU), chosen={}, _told=set()):
        yield kernels(GPU)


def train_in_every_kernel():
    batches, settings = models.text(2, rows=4), {"amp": "fp16", "accum": 2, "fuse": True, "weight": fmpt.count_tokens}
    obeys_law(lambda: models.gpt2(n_layer=1), models.own_loss, batches, **settings)
    rows = [torch.arange(32.0).view(4, 8).sin()]
    obeys_law(lambda: torch.nn.Linear(8, 8, bias=False), lambda model, x: model(x).square().mean(), rows, accum=2)


@pytest.mark.gpu(simulated=True)
def test_a_step_launches_only_binaries_that_were_proved_and_that_build_for_each_architecture():
    launched = cuda.driver.launches
    proved, prove = set(), Proven._fault_of

    def proving(self, variant):
        before = len(launched)
        fault = prove(self, variant)
        proved.update(list(launched)[before:])
        return fault

    launched.clear()
    with unproven(), mock.patch.object(Proven, "_fault_of", proving):
        train_in_every_kernel()
        step = fmpt.build_step(models.mse, amp="bf16", compact=True, donate=True, accum=2)
        step(step.init(models.mlp(width=7)), models.points()[0])
    assert set(launched) == proved
    assert {name for name, _ in launched} == {
        f"{name}_kernel" for name in ["add", "pack", "squares", "update", "softmax"]
    }
    for name, variant in set(launched):
        for arch in cuda.driver.ARCHITECTURES:
            kernel = cuda.driver.compiled(variant, arch)
            assert kernel.asm["cubin"] and f".target sm_{arch}" in kernel.asm["ptx"]
            assert re.search(r"shl\.b64|mul\.wide\.[su]32|mad\.wide\.[su]32", kernel.asm["ptx"])
            if name in ("update_kernel", "squares_kernel"):
                assert re.search(r"ld\.global\S*\.v4\.b32", kernel.asm["ptx"])


@pytest.mark.gpu(simulated=True)
def test_the_simulation_takes_tritons_own_binder_and_checks_addresses():
    @triton.jit
    def kernel(params):
        pass

    @triton.jit
    def sound(values):
        pass

    with pytest.raises(TypeError):
        kernel[(1,)](torch.zeros(1, device=GPU))
    with pytest.raises(ValueError, match="memory of the host"):
        sound[(1,)](torch.zeros(1))


def slightly_wrong(real):
    def update(shard, rule, coefficients):
        real(shard, rule, coefficients._replace(lr=coefficients.lr * 1.01))

    return update


def without_a_compiler(real):
    return mock.Mock(side_effect=RuntimeError("Failed to find C compiler."))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("broken", "fault", "cause"),
    [
        (["update"], slightly_wrong, "disagrees with plain PyTorch"),
        (["softmax"], lambda real: lambda job: None, "disagrees with plain PyTorch"),
        (
            ["add", "pack", "squares", "update", "softmax"],
            without_a_compiler,
            "RuntimeError: Failed to find C compiler",
        ),
    ],
)
def test_a_variant_that_raises_or_disagrees_gives_way_with_one_warning(broken, fault, cause):
    with unproven() as proven, warnings.catch_warnings(record=True, action="always") as caught:
        with mock.patch.multiple(proven.fused, **{name: fault(getattr(proven.fused, name)) for name in broken}):
            train_in_every_kernel()
        gave_way = {type(variant).__name__ for variant, chosen in proven.chosen.items() if chosen is reference}
    (message,) = [str(each.message) for each in caught if each.category is RuntimeWarning]
    assert cause in message and gave_way == {f"{name.title()}Kernel" for name in broken}


@pytest.mark.gpu
def test_a_lack_of_memory_or_a_ban_on_waiting_does_not_condemn_a_kernel():
    values = torch.ones(64, device=GPU)
    with unproven() as proven:
        full = mock.patch.object(proven.fused, "squares", side_effect=torch.OutOfMemoryError)
        with full, pytest.raises(torch.OutOfMemoryError):
            proven.squares([values])
        torch.cuda.set_sync_debug_mode("error")
        try:
            total = proven.squares([values])
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert total == 64 and list(proven.chosen.values()) == [proven.fused]


@pytest.mark.gpu(simulated=False)
def test_gpu_offsets_beyond_32_bits():
    size, device = 2**31 + 128, GPU
    if torch.cuda.mem_get_info()[0] < 11 * size:
        pytest.skip("needs 22 GiB of GPU memory")
    master, grad = torch.zeros(size, device=device), torch.zeros(size, device=device)
    params = torch.zeros(size, dtype=torch.bfloat16, device=device)
    master[-64:], params[-64:] = 5, 2
    kernels(device).add(grad, [params], False)
    assert kernels(device).squares([grad]) == 64 * 4
    table = coefficients([0.5, 1.0, [True], [1]], [Settings()], device)
    tiles = torch.tensor([[size - 64, 64, 0]], device=device)
    kernels(device).update(Update(tiles, grad, (master,), (master,), params), Rule.SGD, table)
    assert params[-65:].tolist() == [0] + [4] * 64
