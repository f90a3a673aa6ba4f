"""The Triton kernels: compiled for three architectures, and run on the CUDA device, real or simulated."""

import inspect
import re

import pytest
import torch

from fmpt.ops import kernels
from fmpt.ops.operands import TILE, Rule, Settings, Update
from tests.ops.cases import CHECKS, coefficients

triton = pytest.importorskip("triton")
UPDATES = [  # a rule, the compute dtype, the number of the master's codec, and whether moments have 8 bits
    (Rule.SGD, "*fp32", 0, False),
    (Rule.MOMENTUM, "*fp16", 2, False),
    (Rule.ADAM, "*bf16", 0, False),
    (Rule.ADAMW, "*bf16", 1, True),
    (Rule.LION, "*fp16", 1, True),
]


def compiled(kernel, arch, types, constants):
    from triton.backends.compiler import GPUTarget

    from fmpt.ops.gpu import WARPS

    names = list(inspect.signature(kernel.fn).parameters)
    signature = {name: "constexpr" if name in constants else types.get(name, "*fp32") for name in names}
    aligned = {(at,): [["tt.divisibility", 16]] for at, name in enumerate(names) if signature[name][0] in "*i"}
    source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
    return triton.compile(source, GPUTarget("cuda", arch, 32), {"num_warps": WARPS}).asm["ptx"]


@pytest.mark.parametrize("arch", [70, 80, 90])
@pytest.mark.sweep(every=2)
def test_compiles_with_wide_loads_and_64_bit_offsets(arch):
    from fmpt.ops import gpu

    types = {"n": "i64", "sums": "*fp64", "tiles": "*i64", "live": "*i1", "count": "*i64"}
    programs = []
    for rule, dtype, master, moments in UPDATES:
        constants = {"RULE": int(rule), "MASTER": master, "MEAN": 3 * moments, "SQUARE": 4 * moments, "CAST": True}
        constants |= {"IN_PLACE": moments, "BLOCKS": TILE // 64}
        slots = {"master": ["*fp32", "*i8", "*i16"][master], "master_blocks": "*i64"}
        slots |= {"mean": "*i8", "square": "*u8"} if moments else {}
        pointers = {"params": dtype, "old_params": dtype, "grad": dtype, "settings": "*fp64"}
        pointers |= slots | {f"new_{name}": kind for name, kind in slots.items()}
        programs.append(compiled(gpu.update_kernel, arch, types | pointers, constants))
    for moments, dtype in enumerate(["*fp32", "*fp16", "*bf16"]):
        programs.append(
            compiled(gpu.add_kernel, arch, types | {"values": dtype}, {"TERMS": 3, "FIRST": not moments, "BLOCK": TILE})
        )
        programs.append(compiled(gpu.squares_kernel, arch, types | {"values": dtype}, {"BLOCK": TILE}))
        flags = {"CAPPED": moments == 1, "WEIGHTED": moments == 2, "SUMMARISE": moments != 1, "PULL": True}
        pointers = {"logits": dtype, "labels": "*i64", "scale": "fp32", "cap": "fp32"}
        programs.append(compiled(gpu.softmax_kernel, arch, pointers, {"CLASSES": 65536, **flags, "BLOCK": TILE}))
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
    table = coefficients([0.5, 1.0, [True], [1]], [Settings()], device)
    tiles = torch.tensor([[size - 64, 64, 0]], device=device)
    kernels(device).update(Update(tiles, grad, (master,), (master,), params), Rule.SGD, table)
    assert params[-65:].tolist() == [0] + [4] * 64
