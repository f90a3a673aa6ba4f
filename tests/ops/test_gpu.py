"""The Triton kernels: compiled for three architectures, and run on the CUDA device, real or simulated."""

import inspect
import re

import pytest
import torch

from fmpt.ops import kernels
from fmpt.ops.operands import TILE, Coefficients, Rule, Update
from tests.ops.cases import CHECKS

triton = pytest.importorskip("triton")


def compiled(kernel, arch, types, constants):
    from triton.backends.compiler import GPUTarget

    from fmpt.ops.gpu import WARPS

    names = list(inspect.signature(kernel.fn).parameters)
    signature = {name: "constexpr" if name in constants else types.get(name, "*fp32") for name in names}
    aligned = {(at,): [["tt.divisibility", 16]] for at, name in enumerate(names) if signature[name][0] in "*i"}
    source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
    return triton.compile(source, GPUTarget("cuda", arch, 32), {"num_warps": WARPS}).asm["ptx"]


@pytest.mark.parametrize("arch", [70, 80, 90])
def test_compiles_with_wide_loads_and_64_bit_offsets(arch):
    from fmpt.ops import gpu

    types = {"n": "i64", "sums": "*fp64", "tiles": "*i64", "live": "*i1", "count": "*i64"}
    types |= dict.fromkeys(["beta1", "beta2", "rest1", "rest2", "log_beta1", "log_beta2", "eps"], "fp32")
    programs = []
    for moments, dtype in enumerate(["*fp32", "*fp16", "*bf16"]):
        programs.append(
            compiled(gpu.add_kernel, arch, types | {"values": dtype}, {"TERMS": 3, "FIRST": not moments, "BLOCK": TILE})
        )
        programs.append(compiled(gpu.squares_kernel, arch, types | {"values": dtype}, {"BLOCK": TILE}))
        for flag in (False, True):
            constants = {"MOMENTS": moments, "NESTEROV": flag, "DECOUPLED": flag, "CAST": True, "BLOCK": TILE}
            pointers = {"params": dtype, "grad": dtype if flag else "*fp32"}
            programs.append(compiled(gpu.update_kernel, arch, types | pointers, constants))
    for ptx in programs:
        assert f".target sm_{arch}" in ptx
        assert re.search(r"ld\.global\S*\.v4\.b32", ptx)
        assert re.search(r"(shl\.b64|mul\.wide\.[su]32|mad\.wide\.[su]32)", ptx)


@pytest.mark.gpu
@pytest.mark.parametrize("check", CHECKS)
def test_gpu_matches_reference(check):
    device = torch.device("cuda")
    assert kernels(device).__name__ == "fmpt.ops.gpu"
    check(kernels(device), device)


@pytest.mark.gpu(simulated=False)
def test_gpu_offsets_beyond_32_bits():
    size, device = 2**31 + 128, torch.device("cuda")
    if torch.cuda.mem_get_info()[0] < 11 * size:
        pytest.skip("needs 22 GiB of GPU memory")
    master, grad = torch.zeros(size, device=device), torch.zeros(size, device=device)
    params = torch.zeros(size, dtype=torch.bfloat16, device=device)
    master[-64:], params[-64:] = 5, 2
    kernels(device).add(grad, [params], False)
    assert kernels(device).squares([grad]) == 64 * 4
    table = Coefficients(*(torch.tensor(column, device=device) for column in [0.5, 1.0, [True], [1], [1.0], [0.0]]))
    tiles = torch.tensor([[size - 64, 64, 0]], device=device)
    kernels(device).update(Update(tiles, grad, (master,), (master,), params), Rule(0), table)
    assert params[-65:].tolist() == [0] + [4] * 64
