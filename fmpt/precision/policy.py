"""One autocast policy for both devices: each gets the rules that torch gives only to the other.

Plain autocast does without many of them because its weights are fp32. Ours are not, and an FFT or a solver that is
given a 16-bit weight would raise.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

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
_IN_WIDEST = """
    addcdiv addcmul atan2 bilinear cross dot vdot index_copy index_put scatter_add tensordot
    index_add masked_scatter scatter.src lerp.Scalar lerp.Tensor
"""
_IN_THE_TARGETS = "index_put_ index_add_ index_copy_ scatter_.src scatter_add_ masked_scatter_"


def one_policy(kind: str) -> dict[str, Rule]:
    """The rules for a kind of device. Where torch has its own, that one stays."""
    choices: dict[str, Callable[[tuple], torch.dtype]] = {
        f"{_CUDA_HAS_IN_FP32} {_CPU_HAS_IN_FP32} {_RECURRENT}": lambda args: torch.float32,
        _IN_16_BITS: lambda args: torch.get_autocast_dtype(kind),
        _IN_WIDEST: functools.partial(_widest, kind),
        _IN_THE_TARGETS: lambda args: args[0].dtype,
    }
    return {name: functools.partial(_run_in, choose) for names, choose in choices.items() for name in names.split()}


def _run_in(choose: Callable[[tuple], torch.dtype], op: Any, /, *args: Any, **kwargs: Any) -> Any:
    dtype = choose(args)
    return op(*[_cast(arg, dtype) for arg in args], **{name: _cast(arg, dtype) for name, arg in kwargs.items()})


def _widest(kind: str, args: tuple) -> torch.dtype:
    wide = any(isinstance(arg, Tensor) and arg.dtype == torch.float32 for arg in args)
    return torch.float32 if wide else torch.get_autocast_dtype(kind)


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16, torch.float32):
        return value.to(dtype)
    return [_cast(item, dtype) for item in value] if isinstance(value, list) else value
