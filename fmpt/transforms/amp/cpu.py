"""16-bit products on a CPU that lacks the units: multiply in fp32, then round, so that overflow still shows."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fmpt._compat import (
    CPU_ATTENTION,
    CPU_ATTENTION_BACKWARD,
    QuietDispatchMode,
    has_avx512_without_bf16,
    onednn_accepts,
)
from fmpt.runtime.pool import Pool
from fmpt.runtime.scopes import ProcessWide

_NAMES = ("mm", "addmm", "bmm", "baddbmm", "addbmm", "mv", "addmv", "convolution", "convolution_backward")
_PRODUCTS = {getattr(torch.ops.aten, name).default for name in _NAMES}
_PRODUCTS |= {CPU_ATTENTION, CPU_ATTENTION_BACKWARD}
_INTO = {product.out: product.default for product in (torch.ops.aten.mm, torch.ops.aten.addmm)}
_LARGE = 1 << 18


@functools.cache
def has_units(dtype: torch.dtype) -> bool:
    """Tell whether torch has fast CPU products in this 16-bit dtype."""
    if dtype == torch.bfloat16 and has_avx512_without_bf16():
        return False  # oneDNN accepts bf16 there, and emulates it at a fifth of the speed of fp32
    return onednn_accepts(dtype)


@contextlib.contextmanager
def _turning_the_fast_path_off() -> Iterator[None]:
    """torch's fused inference of transformer layers needs one dtype. It gives way to CUDA's autocast only."""
    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)


without_the_fast_path = ProcessWide(_turning_the_fast_path_off)


class Widen(QuietDispatchMode):
    """Runs 16-bit products in fp32.

    It works below autograd, so backward is covered too and saved activations stay in 16 bits.
    """

    def __init__(self, dtype: torch.dtype, pool: Pool) -> None:
        super().__init__()
        self.dtype = dtype
        self.pool = pool

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if op in _INTO and args[0].dtype == self.dtype and args[0].is_cpu:
            others = dict(kwargs)
            out = others.pop("out")
            return out.copy_(_INTO[op](*map(self._as_fp32, args), **others))
        if op not in _PRODUCTS or args[0].dtype != self.dtype or not args[0].is_cpu:
            return op(*args, **kwargs)
        result = op(*map(self._as_fp32, args), **{key: self._as_fp32(value) for key, value in kwargs.items()})
        if op is CPU_ATTENTION:  # its second result, the log-sum-exp, is fp32 in every precision
            output, log_sum_exp = result
            return output.to(self.dtype), log_sum_exp
        if isinstance(result, Tensor):
            return result.to(self.dtype)
        return tuple(map(self._as_half, result))

    def _as_half(self, value: Tensor | None) -> Tensor | None:
        return None if value is None else value.to(self.dtype)

    def _as_fp32(self, value: Any) -> Any:
        if not isinstance(value, Tensor) or value.dtype != self.dtype:
            return value
        if value.numel() < _LARGE or value.dim() != 2 or not (value.is_contiguous() or value.t().is_contiguous()):
            return value.float()
        # Sizes are rounded up to a power of two, so that batches of changing shape share a few buffers.
        memory = self.pool.empty(1 << (value.numel() - 1).bit_length(), torch.float32, value.device)
        return memory.as_strided(value.shape, value.stride()).copy_(value)
