"""Chooses the parameters that stay in fp32.

Plain autocast rounds a weight only where it enters a product, so holding such a weight in 16 bits loses nothing. Any
other is added to an activation or scales one, and makes it fp32. That is what keeps a residual stream in fp32.
"""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from fmpt._compat import forward_pre_hooks, own_parameters
from fmpt.model.blocks import OUTSIDE, by_block
from fmpt.model.huggingface import layers
from fmpt.model.index import ModelIndex, dotted

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_PRODUCTS = (nn.Linear, nn.Bilinear, nn.MultiheadAttention, nn.RNNBase, nn.RNNCellBase, *_CONVOLUTIONS)
_MAKE_WEIGHTS = ("torch.nn.utils.weight_norm", "torch.nn.utils.spectral_norm")  # the modules of the older hooks
LARGEST_TABLE = 1 << 22  # values. A larger one is held in 16 bits, and its lookups give fp32.


def fp32_weights(index: ModelIndex, dtype: torch.dtype) -> frozenset[str]:
    """Name the parameters that stay in fp32 when the model computes in `dtype`."""
    asked_for = layers.kept_in_fp32(index.modules, index.weights, dtype)
    return frozenset([*asked_for, *_parametrized(index), *_outside_products(index)])


def _parametrized(index: ModelIndex) -> Iterator[str]:
    """Yield the parameters that weights are made from."""
    for prefix, module in index.modules.items():
        if isinstance(module, ParametrizationList):
            yield from (name for name, _ in module.named_parameters(prefix, remove_duplicate=False))
        elif any(type(hook).__module__ in _MAKE_WEIGHTS for hook in forward_pre_hooks(module)):
            yield from (dotted(prefix, key) for key in own_parameters(module))


def _outside_products(index: ModelIndex) -> Iterator[str]:
    """Yield the norms' weights, scales, class tokens and position tables.

    A bare matrix is taken for a product's if it is large or in a repeated block. A wrong guess the other way costs only
    memory, since autocast rounds the weight for its product.
    """
    outside_blocks = set(by_block(index)[OUTSIDE])
    in_products = set()
    tables = set()
    for ref in index.weight_refs():
        if isinstance(ref.module, _PRODUCTS) or layers.is_conv1d(ref.module):
            if "weight" in ref.key or "bias" in ref.key:
                in_products.add(id(ref.tensor))
        elif isinstance(ref.module, nn.Embedding) or ref.name in outside_blocks:
            tables.add(id(ref.tensor))
    for name, weight in index.weights.items():
        is_small_table = id(weight) in tables and weight.numel() <= LARGEST_TABLE
        if id(weight) not in in_products and (is_small_table or _is_shaped_to_broadcast(weight)):
            yield name


def _is_shaped_to_broadcast(weight: Tensor) -> bool:
    """Tell whether this is a scalar, a vector along any axis, or a table with an axis for the batch."""
    long_axes = sum(size > 1 for size in weight.shape)
    return long_axes <= 1 or weight.shape[0] == 1
