"""The codecs that the fused update reads and writes, in plain PyTorch. codecs.h and gpu_codecs.py do the same."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fmpt.ops.stored import BLOCK, Array, Codec, Encoded


def dither(stored: Encoded, count: Tensor | None) -> Tensor:
    """Give, for each place in a block, where in 256ths of a step a value rounds up.

    Rounding to the nearest would lose every change that is under half a step, as those of Adam's second moment are.
    This threshold moves by the golden ratio in each update, so any run of updates meets all thresholds about equally.
    It needs no seed and no position, and so is the same in every layout.
    """
    lanes = torch.arange(BLOCK, dtype=torch.int32, device=stored.device)
    if count is None:
        return torch.full_like(lanes, 128)
    phase = (count * 40503 & 0xFFFF).to(lanes)
    return (phase + lanes * 49471 + stored.codec.number * 21845 & 0xFFFF) >> 8


@dataclass(frozen=True)
class Moment(Codec):
    """8 bits, and for each block its largest magnitude. Codes are about even in the root of a gradient's size.

    So a mean resolves 1/16,000 of its block's largest, and the root of a mean of squares 1/65,000. The latter never
    rounds to zero, which would make a step without bound. The bits of a float are nearly its logarithm, so a
    subtraction stands for the ratio to the largest, and a shift for the root. Every processor gets the same from those.
    """

    name: str
    number: int
    squares: bool

    def arrays(self, size: int) -> tuple[Array, Array]:
        """Give a byte for each value, and a float for each block."""
        dtype = torch.uint8 if self.squares else torch.int8
        return (size, dtype), (size // BLOCK, torch.float32)

    def decode(self, stored: Encoded) -> Tensor:
        """Give the moments in fp32."""
        codes = stored.codes.view(-1, BLOCK).float()
        largest = stored.blocks.view(torch.int32)[:, None]
        below_the_top = codes.abs().clamp(min=1).view(torch.int32) - self._top
        sizes = ((below_the_top << self._roots) + largest).clamp(min=0).view(torch.float32)
        return (sizes * codes.sign()).view(-1)

    def encode(self, stored: Encoded, values: Tensor, count: Tensor | None) -> None:
        """Write the codes, and each block's largest magnitude."""
        values = values.view(-1, BLOCK)
        sizes = (values.view(torch.int32) & 0x7FFFFFFF).clamp(max=0x7F7FFFFF)
        largest = sizes.amax(1, keepdim=True)
        roots = ((sizes - largest >> self._roots) + self._top).view(torch.float32)
        codes = (roots + (dither(stored, count) + 0.5) / 256).floor()
        codes = codes.clamp(min=1) if self.squares else codes.copysign(values)
        stored.codes.copy_(codes.masked_fill(sizes == 0, 0).view(-1))
        stored.blocks.copy_(largest.view(torch.float32).view(-1))

    @property
    def _top(self) -> int:
        """The bits of the largest code, 255 or 127, as a float."""
        return 0x437F0000 if self.squares else 0x42FE0000

    @property
    def _roots(self) -> int:
        return 2 if self.squares else 1


@dataclass(frozen=True)
class Correction(Codec):
    """A master as its 16-bit compute weight, and where it lies between that and the next, in 8 or 16 more bits.

    Both ties round to an even weight, which makes 65,537 places. So the longer code has a 17th bit, kept by blocks.
    """

    name: str
    number: int
    exact: bool

    def arrays(self, size: int) -> tuple[Array, Array]:
        """Give one or two bytes for each value, and for the longer code a word of 17th bits for each block."""
        if self.exact:
            return (size, torch.int16), (size // BLOCK, torch.int64)
        return (size, torch.int8), (0, torch.int64)

    def decode(self, stored: Encoded) -> Tensor:
        """Give the masters, from the compute weights and their corrections."""
        assert stored.base is not None
        bits = stored.base.to(stored.device).view(torch.int16).int()
        offset = stored.codes.int()
        if self.exact:
            ties = stored.blocks[:, None] >> torch.arange(BLOCK, device=stored.device) & 1
            offset += ties.view(-1).int() << 16
        else:
            offset *= 257
        size = _size_at(((bits & 0x7FFF) << 16) + offset, stored.base.dtype)
        return (size | (bits >> 15 << 31)).view(torch.float32)

    def encode(self, stored: Encoded, values: Tensor, count: Tensor | None) -> None:
        """Write both the compute weights and their corrections."""
        assert stored.base is not None
        place = _place_of(values, stored.base.dtype).view(-1, BLOCK)
        if not self.exact:
            place = (place + ((dither(stored, count) - 128) * 31 >> 5)).clamp(min=0)
        nearest = place + 0x7FFF + (place >> 16 & 1) >> 16
        offset = place - (nearest << 16)
        if self.exact:
            ties = (offset == 0x8000).long() << torch.arange(BLOCK, device=stored.device)
            stored.blocks.copy_(ties.sum(1))
            offset = (offset + 0x8000 & 0xFFFF) - 0x8000
        else:
            offset = (offset * 255 + 0x8000 >> 16).clamp(max=127)
        stored.codes.copy_(offset.view(-1))
        bits = nearest.view(-1) | (values.view(torch.int32) >> 31 << 15)
        stored.base.copy_(bits.short().view(stored.base.dtype))


def _place_of(values: Tensor, dtype: torch.dtype) -> Tensor:
    """A magnitude as a place among those of a 16-bit `dtype`: its bits there, and then 16 bits of fraction."""
    size = values.view(torch.int32) & 0x7FFFFFFF
    if dtype == torch.bfloat16:
        return size.masked_fill(size > 0x7F800000, 0x7FC00000)
    subnormal = (size.clamp(max=113 << 23).view(torch.float32) * 2.0**40).int()
    normal = size.clamp(112 << 23, 143 << 23) - (112 << 23) << 3
    return torch.where(size < 113 << 23, subnormal, normal).masked_fill(size > 0x7F800000, 0x7E000000)


def _size_at(place: Tensor, dtype: torch.dtype) -> Tensor:
    """The bits of the fp32 magnitude at such a place."""
    if dtype == torch.bfloat16:
        return place
    subnormal = (place.float() * 2.0**-40).view(torch.int32)
    normal = (place + 4 >> 3) + (112 << 23)
    normal = torch.where(place >= 0x7C000000, normal + (112 << 23), normal)  # infinity and NaN have the top exponent
    return torch.where(place < 0x04000000, subnormal, normal)


CORRECTIONS = {24: Correction("8-bit corrections", 1, False), 32: Correction("16-bit corrections", 2, True)}
MOMENTS = {"mean": Moment("8 bits", 3, False), "squares": Moment("8 bits", 4, True)}
