"""Rules that are added to torch's autocast for the length of a call.

Plain autocast does without them because its weights are fp32. Ours are 16-bit, which matters in three ways:

- An FFT or a solver that is given a 16-bit weight would raise. So each device gets the rules that torch gives only to
  the other.
- torch adds the gradients of a repeated index one by one in the weight's dtype, and in bf16 such a sum stops growing
  at 256 terms. So a lookup sums its gradient in fp32.
- A lookup in a 16-bit table would start a 16-bit residual stream, which rounds at every block. So it gives fp32.

The rules are kernels on a device's autocast key, so they follow autocast into recomputation and out of regions that
turn it off, and cost other operators nothing. For a thread that is in no call they pass straight through. Once no
thread is in a call they are removed.
"""

import contextlib
import contextvars
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fmpt._compat import (
    AUTOCAST_KEYS,
    FunctionalTensor,
    TemporaryKernels,
    any_transform_is_on,
    aten_operator,
    has_kernel,
    pass_through,
    view_base,
    without_key,
)
from fmpt.runtime.functions import keeps_none
from fmpt.runtime.pool import KEPT, recycled

Rule = Callable[..., Any]  # takes the operator, then its arguments

_CUDA_HAS_IN_FP32 = """
    acos asin cosh sinh tan erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt softplus logsumexp renorm
    pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar softmax.int log_softmax.int sum sum.dim_IntList cumsum cumprod
    layer_norm group_norm rms_norm cosine_similarity dist pdist norm.Scalar norm.ScalarOpt_dim linalg_vector_norm
    linalg_matrix_norm linalg_matrix_norm.str_ord upsample_nearest1d upsample_nearest2d upsample_nearest3d
    upsample_linear1d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d
"""
_CPU_HAS_IN_FP32 = """
    fft_fft fft_fft2 fft_fftn fft_hfft fft_ifft fft_ifft2 fft_ifftn fft_ihfft fft_irfft fft_irfft2 fft_irfftn fft_rfft
    fft_rfft2 fft_rfftn stft stft.center view_as_complex polar trace quantile quantile.scalar nanquantile
    nanquantile.scalar cholesky cholesky_inverse cholesky_solve geqrf inverse lu_solve _lu_with_info orgqr ormqr
    pinverse qr svd triangular_solve linalg_cholesky linalg_cholesky_ex linalg_cond linalg_cond.p_str linalg_eig
    linalg_eigh linalg_eigvals linalg_eigvalsh linalg_householder_product linalg_inv linalg_inv_ex linalg_lstsq
    linalg_matrix_rank linalg_matrix_rank.atol_rtol_float linalg_matrix_rank.atol_rtol_tensor
    linalg_matrix_rank.tol_tensor linalg_qr linalg_solve linalg_svd linalg_svdvals linalg_tensorinv linalg_tensorsolve
    adaptive_avg_pool3d adaptive_max_pool3d avg_pool3d max_pool3d fractional_max_pool2d fractional_max_pool3d
    max_unpool2d max_unpool3d reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d replication_pad3d
    grid_sampler_2d grid_sampler_3d ctc_loss.IntList ctc_loss.Tensor cross_entropy_loss multilabel_margin_loss_forward
    fake_quantize_per_tensor_affine complex _sparse_mm _sparse_addmm
"""
# The CPU has no fp16 kernels for these, and CUDA's autocast would run them in fp16 even under bf16.
_RECURRENT = "lstm.input lstm.data gru.input gru.data rnn_tanh.input rnn_tanh.data rnn_relu.input rnn_relu.data"
_IN_16_BITS = "mv addmv addr einsum linalg_multi_dot"
_PROMOTING = """
    addcdiv addcmul atan2 bilinear cross dot vdot index_copy index_put scatter_add tensordot
    index_add masked_scatter scatter.src lerp.Scalar lerp.Tensor
"""
_IN_THE_TARGETS = "index_put_ index_add_ index_copy_ scatter_.src scatter_add_ masked_scatter_"
_FILLS = ("masked_fill.Scalar", "masked_fill_.Scalar")
_active = contextvars.ContextVar("fmpt_rules", default=False)


@contextlib.contextmanager
def autocast_rules(device: torch.device) -> Iterator[None]:
    """Add the rules to this device's autocast, for this thread."""
    token = _active.set(True)
    try:
        with _kernels(device.type):
            yield
    finally:
        _active.reset(token)


@functools.cache
def _kernels(kind: str) -> TemporaryKernels:
    """Make a kernel of each rule. Where torch has a rule of its own, that one stays."""
    key = AUTOCAST_KEYS[kind]
    kernels = {}
    for name, rule in (one_policy(kind) | fp32_lookups() | dict.fromkeys(_FILLS, _fill_within_range)).items():
        if not has_kernel(name, key):
            kernels[name] = functools.partial(_run, kind, rule, aten_operator(name))
    return TemporaryKernels(key, kernels)


def _run(kind: str, rule: Rule, op: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    key = AUTOCAST_KEYS[kind]
    if not _active.get():
        _kernels(kind).note_outsider()
        return pass_through(op, key, keys, args, kwargs)
    with without_key(key):
        return rule(op, *args, **kwargs)


def one_policy(kind: str) -> dict[str, Rule]:
    """Give the rules that choose an operator's dtype on a kind of device, by the operator's name."""
    choices: dict[str, Callable[[tuple], torch.dtype]] = {
        f"{_CUDA_HAS_IN_FP32} {_CPU_HAS_IN_FP32} {_RECURRENT}": lambda args: torch.float32,
        _IN_16_BITS: lambda args: torch.get_autocast_dtype(kind),
        _PROMOTING: functools.partial(_promoted, kind),
        _IN_THE_TARGETS: lambda args: args[0].dtype,
    }
    rules: dict[str, Rule] = {}
    for names, choose in choices.items():
        for name in names.split():
            rules[name] = functools.partial(_run_in, choose)
    return rules


def _run_in(choose: Callable[[tuple], torch.dtype], op: Any, /, *args: Any, **kwargs: Any) -> Any:
    dtype = choose(args)
    cast_args = [_cast(arg, dtype) for arg in args]
    cast_kwargs = {name: _cast(arg, dtype) for name, arg in kwargs.items()}
    return op(*cast_args, **cast_kwargs)


def _promoted(kind: str, args: tuple) -> torch.dtype:
    if any(isinstance(arg, Tensor) and arg.dtype == torch.float32 for arg in args):
        return torch.float32
    return torch.get_autocast_dtype(kind)


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16, torch.float32):
        return value.to(dtype)
    if isinstance(value, list):
        return [_cast(item, dtype) for item in value]
    return value


def _fill_within_range(op: Any, scores: Tensor, mask: Tensor, value: Any) -> Tensor:
    """Mask 16-bit scores. Models take "the lowest number" from the dtype of a tensor beside them, which may be fp32."""
    if scores.dtype in (torch.float16, torch.bfloat16) and isinstance(value, float) and math.isfinite(value):
        limits = torch.finfo(scores.dtype)
        value = min(max(value, limits.min), limits.max)
    return op(scores, mask, value)


def fp32_lookups() -> dict[str, Rule]:
    """Give the rules by which lookups give fp32 and sum their gradients in it, by the operator's name."""
    rules: dict[str, Rule] = {"embedding": _rows, "embedding_bag": _bags, "embedding_bag.padding_idx": _bags}
    rules |= dict.fromkeys(["index.Tensor", "take", "gather", "index_select"], _elements)
    return {name: functools.partial(_if_half, rule) for name, rule in rules.items()}


def _if_half(rule: Rule, op: Any, table: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    if table.dtype in (torch.float16, torch.bfloat16):
        return rule(op, table, *args, **kwargs)
    return op(table, *args, **kwargs)


def _learns(table: Tensor) -> bool:
    return table.requires_grad and torch.is_grad_enabled()


def _rows(op: Any, table: Tensor, ids: Tensor, padding: int = -1, by_count: bool = False, sparse: bool = False) -> Any:
    """Run an embedding. One place collects the gradients of each id, so the table is never cast to fp32."""
    if not _learns(table) or ids.is_nested:
        return op(table, ids, padding, by_count, sparse).float()
    flat = ids.reshape(-1)
    if isinstance(table, nn.Parameter) and table.is_cpu and table.nbytes > KEPT and not any_transform_is_on():
        rows = _LargeLookup.apply(table, flat, padding)
    else:
        rows = op(table, flat, padding)  # dense, as the step needs it
    flat = flat.long()
    collectors = flat.new_empty(table.shape[0]).scatter(0, flat, torch.arange(flat.shape[0], device=flat.device))
    return op(rows.float(), collectors[flat].view(ids.shape), -1, by_count)


@keeps_none
class _LargeLookup(torch.autograd.Function):
    """An embedding of a large table.

    Its gradient is in recycled memory. Touching so many fresh pages can take a tenth of a step.
    """

    @staticmethod
    def forward(ctx: Any, table: Tensor, ids: Tensor, padding: int) -> Tensor:
        ctx.shape = table.shape
        ctx.padding = padding
        ctx.save_for_backward(ids)
        return torch.embedding(table, ids)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        total = recycled(ctx.shape, grad).zero_().index_add_(0, ctx.saved_tensors[0], grad)
        if ctx.padding >= 0:
            total[ctx.padding] = 0
        return total, None, None


def _bags(
    op: Any,
    table: Tensor,
    ids: Tensor,
    offsets: Tensor,
    by_count: bool = False,
    mode: int = 0,
    sparse: bool = False,
    sample_weights: Tensor | None = None,
    *rest: Any,
) -> Any:
    """Run an embedding bag. Its gradient is dense: the repeats in a sparse one are rounded before they are summed."""
    source = table.float() if _learns(table) else table
    if sample_weights is not None:
        sample_weights = sample_weights.to(source.dtype)
    sums, *others = op(source, ids, offsets, by_count, mode, False, sample_weights, *rest)
    return sums.float(), *others


def _elements(op: Any, table: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Index a tensor. Only a weight or its view is cast to fp32: an activation is 16-bit under plain autocast too.

    The compiler hides which tensors are weights, but also fuses the cast away. What is picked from a stack of matrices
    stays in 16 bits, since it goes into a product.
    """
    base = view_base(table)
    source = table if base is None else base
    if _learns(table) and (source.is_leaf or isinstance(table, FunctionalTensor)):
        picked = op(table.float(), *args, **kwargs)
    else:
        picked = op(table, *args, **kwargs)
    if isinstance(source, nn.Parameter) and source.ndim <= 2:
        return picked.float()
    return picked.to(table.dtype)
