"""What the fused kernels take. The Triton, C and reference kernels share these records."""

import math
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from fmpt._compat import is_zero_tensor
from fmpt.ops.stored import BLOCK, Stored

ALIGN = BLOCK  # every weight and shard starts at a multiple of this many elements
TILE = 4096  # the most elements in a tile; a tile never crosses from one weight into the next
_WIDE_LOAD = 8  # elements; so many 16-bit values are the 16 bytes that a GPU loads at once


def plain_memory(tensor: Tensor) -> Tensor:
    """Give the same values as a kernel can read them, one after another from an aligned address.

    Whatever autograd or a user has made passes through here on its way to a kernel. It copies only if it must.
    """
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    is_plain = type(tensor) is Tensor and tensor.is_contiguous() and not tensor.is_neg() and not is_zero_tensor(tensor)
    if is_plain and tensor.storage_offset() % _WIDE_LOAD == 0:
        return tensor
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor.detach())


class Rule(IntEnum):
    """An optimizer's arithmetic."""

    SGD = 0
    MOMENTUM = 1
    ADAM = 2
    ADAMW = 3
    LION = 4


class Settings(NamedTuple):
    """One weight's hyperparameters, for a `Rule`. Momentum is `beta1`."""

    lr_scale: float = 1.0
    decay: float = 0.0
    beta1: float = 0.0
    beta2: float = 0.0
    eps: float = 0.0
    nesterov: bool = False

    def row(self) -> list[float]:
        """Give the row that a kernel reads. It ends in the betas' logarithms, which are slow in fp64 on a GPU."""
        row = [float(setting) for setting in self]
        for beta in (self.beta1, self.beta2):
            row.append(math.log(beta) if beta else -1e30)
        return row


class Coefficients(NamedTuple):
    """What an update reads from the device: two fp32 scalars, then one entry a trainable weight."""

    factor: Tensor  # gradient = sum * factor
    lr: Tensor
    live: Tensor  # bool; false for an unused weight, and for all of them on a skip
    updates: Tensor  # int64; updates so far, this one included
    settings: Tensor  # fp64 rows of `Settings`


class Update(NamedTuple):
    """One shard's flat buffers. To update in place, give the same ones as old and new."""

    tiles: Tensor  # int64 rows of (start, length, weight)
    grad: Tensor  # fp32 or 16-bit
    old: tuple[Stored, ...]  # master, then the moments
    new: tuple[Stored, ...]
    params: Tensor | None  # receives the new master, rounded to its own dtype. A correction's base is not written.
    threads: int = 0  # for the C kernel; by default, as many as torch uses

    @property
    def in_place(self) -> bool:
        """Whether the update overwrites the old buffers."""
        return self.old[0] is self.new[0]


class Softmax(NamedTuple):
    """Some rows of logits. A row's values are z = cap * tanh(scale * logits), or without a cap scale * logits.

    Three fp32 numbers summarise a row: the log-sum-exp of z, z at the label, and the sum of z * class_weights.
    """

    logits: Tensor  # rows x classes, fp32 or 16-bit. On a GPU there may be room between the rows.
    labels: Tensor  # int64; one that is out of range picks 0
    summary: Tensor  # rows x 3
    class_weights: Tensor | None  # fp32; without them, the third number is 0
    scale: float
    cap: float | None
    summarise: bool = True  # whether to write `summary`. Otherwise it is given, and may be over more classes.
    pull: Tensor | None = None  # the gradient of `summary`. If there is one, the logits are overwritten by theirs.
