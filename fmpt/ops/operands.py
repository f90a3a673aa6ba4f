"""What the fused kernels take. The Triton, C and reference kernels share these records."""

from typing import NamedTuple

from torch import Tensor

ALIGN = 64  # every weight and shard starts at a multiple of this many elements
TILE = 4096  # the most elements in a tile; a tile never crosses from one weight into the next


class Rule(NamedTuple):
    """An optimizer's arithmetic. `moments` is 0 for SGD, 1 with momentum `beta1`, and 2 for Adam."""

    moments: int
    beta1: float = 0.0
    beta2: float = 0.0
    eps: float = 0.0
    nesterov: bool = False
    decoupled: bool = False


class Coefficients(NamedTuple):
    """What an update reads from the device: two fp32 scalars, then one entry a trainable weight."""

    factor: Tensor  # gradient = sum * factor
    lr: Tensor
    live: Tensor  # bool; false for an unused weight, and for all of them on a skip
    updates: Tensor  # int64; updates so far, this one included
    lr_scale: Tensor
    decay: Tensor


class Update(NamedTuple):
    """One shard's flat buffers. To update in place, give the same tensor as old and new."""

    tiles: Tensor  # int64 rows of (start, length, weight)
    grad: Tensor  # fp32 or 16-bit
    old: tuple[Tensor, ...]  # master, then the moments
    new: tuple[Tensor, ...]
    params: Tensor | None  # receives the new master, rounded to its own dtype
    threads: int = 0  # for the C kernel; by default, as many as torch uses
