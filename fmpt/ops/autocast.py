"""One autocast policy for both devices: the CPU gets the rules that torch gives only to CUDA.

The rules are kernels on the CPU's autocast key, so they follow autocast into recomputation and out of regions that
turn it off, and cost other operators nothing. Outside `cuda_policy()` they pass straight through.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

_IN_FP32 = """
    acos asin cosh sinh tan erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt softplus logsumexp renorm
    pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar softmax.int log_softmax.int sum sum.dim_IntList cumsum cumprod
    layer_norm group_norm rms_norm cosine_similarity dist pdist norm.Scalar norm.ScalarOpt_dim linalg_vector_norm
    linalg_matrix_norm linalg_matrix_norm.str_ord upsample_nearest1d upsample_nearest2d upsample_nearest3d
    upsample_linear1d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d
"""
_RECURRENT = "lstm.input lstm.data gru.input gru.data rnn_tanh.input rnn_tanh.data rnn_relu.input rnn_relu.data"
_IN_16_BITS = "mv addmv addr einsum linalg_multi_dot"
_IN_WIDEST = "addcdiv addcmul atan2 bilinear cross dot vdot index_put scatter_add tensordot"

_KEY = torch._C.DispatchKey.AutocastCPU
_active = contextvars.ContextVar("fmpt_cuda_policy", default=False)


@contextlib.contextmanager
def cuda_policy() -> Iterator[None]:
    """Within this, CPU autocast picks the dtypes that CUDA autocast would."""
    _register()
    token = _active.set(True)
    try:
        yield
    finally:
        _active.reset(token)


@functools.cache
def _register() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    rules: dict[str, Callable[[tuple], torch.dtype]] = {
        _IN_FP32: lambda args: torch.float32,
        _RECURRENT: lambda args: torch.float32,  # the CPU has no fp16 kernels for these
        _IN_16_BITS: lambda args: torch.get_autocast_dtype("cpu"),
        _IN_WIDEST: _widest,
    }
    for names, choose in rules.items():
        for name in names.split():
            if not torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", _KEY):
                packet, _, overload = name.partition(".")
                op = getattr(getattr(torch.ops.aten, packet), overload or "default")
                library.impl(name, functools.partial(_run, op, choose), "AutocastCPU", with_keyset=True)
    return library


def _run(op: Any, choose: Callable[[tuple], torch.dtype], keys: Any, *args: Any, **kwargs: Any) -> Any:
    if not _active.get():
        return op.redispatch(keys.remove(_KEY), *args, **kwargs)
    dtype = choose(args)
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(_KEY)):
        return op(*[_cast(arg, dtype) for arg in args], **kwargs)


def _widest(args: tuple) -> torch.dtype:
    wide = any(isinstance(arg, Tensor) and arg.dtype == torch.float32 for arg in args)
    return torch.float32 if wide else torch.get_autocast_dtype("cpu")


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16, torch.float32):
        return value.to(dtype)
    return [_cast(item, dtype) for item in value] if isinstance(value, list) else value
