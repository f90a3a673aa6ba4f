import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from fmpt.runtime.pool import Pool
from fmpt.runtime.scopes import autocast
from fmpt.transforms.amp import cpu
from fmpt.transforms.amp.context import half_arithmetic

CPU = torch.device("cpu")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_cpu_follows_the_cuda_policy_only_inside_a_step(dtype):
    x = torch.full((4, 4), 300.0, dtype=dtype)
    ops = [torch.sum, lambda x: x.sum(0), lambda x: x.softmax(0), lambda x: x**2, torch.exp, torch.norm]
    with half_arithmetic(CPU, {dtype}, Pool()), autocast(CPU, dtype):
        assert {op(x).dtype for op in ops} == {torch.float32}
        assert F.layer_norm(x.float(), (4,), x[0], x[0]).dtype == torch.float32
        assert (x.float() @ x.float()).dtype == dtype
        assert x.sum(dtype=torch.float64).dtype == torch.float64
        with torch.autocast("cpu", enabled=False):
            assert (x**2).dtype == dtype
    with torch.autocast("cpu", dtype):
        assert {op(x).dtype for op in ops} == {dtype}


class Products(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(word in op.name() for word in ("mm", "convolution", "attention")):
            self.seen.add((op.name(), args[0].dtype))
        return op(*args, **(kwargs or {}))


def test_bf16_that_onednn_only_emulates_runs_in_fp32(monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_supported", lambda: True)
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: True, raising=False)
    for native in (False, True):
        monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda native=native: native)
        assert cpu.has_units.__wrapped__(torch.bfloat16) == (native and torch.backends.mkldnn.is_available())


def test_upcast_products_run_in_fp32_both_ways_and_still_overflow():
    x = torch.randn(2, 4, 8, 8, dtype=torch.float16, requires_grad=True)
    large = torch.full((512, 512), 16.0, dtype=torch.float16)
    with Products() as products, cpu.Widen(torch.float16, Pool()):
        y = F.scaled_dot_product_attention(x, x, x) @ x
        y = F.linear(F.conv2d(y, x[:, :, :3, :3]), x[0, 0, :, :6])
        y.float().mean().backward()
        assert (large @ large.T).isinf().all()
        assert ((large / 2) @ (large / 2)).eq(32768).all()
    assert y.dtype == x.grad.dtype == torch.float16
    assert len(products.seen) == 6 and {dtype for _, dtype in products.seen} == {torch.float32}
