"""A copy of a backbone with made-up weights, which one rank can run alone.

The real weights would not do. A mixer that starts at zero hides its leak, and a rank may hold only a part of them.
"""

import math
from collections import Counter
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from fmpt.model.copying import copy_model
from fmpt.model.index import ModelIndex
from fmpt.model.template import Template

_SMALL = 1 << 16  # values. Larger weights are views of one pool, so the copy has about the memory of one matrix.
_STEP = 64  # values between the starts of two views, which keeps them aligned for any kernel
_STARTS = 509


def twin_of(
    template: Template, name: str, buffers: Mapping[str, Tensor], device: torch.device, dtype: torch.dtype
) -> nn.Module:
    """Copy the module `name`, in eval mode. Its weights are the same in every call and on every rank."""
    index = ModelIndex(template.index.modules[name])
    replacements: dict[int, Tensor] = {}
    for blank, values in _made_up(index, device, dtype).items():
        replacements[blank] = nn.Parameter(values, requires_grad=False)
    inside = set(map(id, index.buffers.values()))
    for key in template.buffer_names:
        blank = id(template.index.buffers[key])
        if blank in inside:
            replacements[blank] = buffers[key].to(device, copy=True)
    copied, _ = copy_model(index, replacements, device)
    return copied.model.eval()


def _made_up(index: ModelIndex, device: torch.device, dtype: torch.dtype) -> dict[int, Tensor]:
    """Give values for each weight, by its id."""
    generator = torch.Generator().manual_seed(0)
    made = {}
    large = []
    for ref in index.weight_refs():
        blank = ref.tensor
        if not blank.is_floating_point():
            made[id(blank)] = torch.zeros(blank.shape, dtype=blank.dtype, device=device)
        elif blank.numel() <= _SMALL:
            made[id(blank)] = _small(ref.key, blank.shape, generator).to(device, dtype)
        else:
            large.append((blank, _strides(blank.shape, isinstance(ref.module, nn.Embedding))))
    if not large:
        return made

    ((width, _),) = Counter(blank.shape[-1] for blank, _ in large).most_common(1)
    size = max(_extent(blank.shape, strides) for blank, strides in large) + _STARTS * _STEP
    pool = torch.randn(size, generator=generator, device="cpu").div_(math.sqrt(width)).to(device, dtype)
    for number, (blank, strides) in enumerate(large):
        made[id(blank)] = pool.as_strided(blank.shape, strides, number % _STARTS * _STEP)
    return made


def _small(key: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
    """Draw a weight that lets a signal through at about its size: a gain is near 1, and a bias near 0."""
    values = torch.randn(shape, generator=generator, device="cpu")
    if len(shape) > 1:
        return values / math.sqrt(max(shape[-1], 1))
    if "bias" in key:
        return values / 10
    return 0.9 + values / 20


def _strides(shape: torch.Size, is_a_table: bool) -> list[int]:
    """Give contiguous strides, but let the rows of an embedding and the matrices of stacked experts overlap."""
    strides = [math.prod(shape[at + 1 :]) for at in range(len(shape))]
    if is_a_table or len(shape) == 3:
        strides[0] = min(strides[0], _STEP)
    return strides


def _extent(shape: torch.Size, strides: list[int]) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
