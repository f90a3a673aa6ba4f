"""Frozen weights in 4 bits, in the blocks and the codes of bitsandbytes, which does the rounding and the expanding."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fmpt.errors import ConfigError, StateError
from fmpt.ops.stored import BLOCK, Array, Codec, Encoded
from fmpt.sharding.layout import split
from fmpt.sharding.layout.split import Box, Cell, Shape, Split

KINDS = "nf4", "fp4"
_AT_ONCE = 1 << 24  # values that are rounded together, which bounds the scratch memory for a stack of experts


@functools.cache
def operators() -> Any:
    """Give bitsandbytes' operators, or raise if it is not installed."""
    try:
        import bitsandbytes  # noqa: F401
    except ImportError:
        raise ConfigError("quantize= needs bitsandbytes. Install it with: pip install bitsandbytes") from None
    return torch.ops.bitsandbytes


@dataclass(frozen=True)
class FourBits(Codec):
    """A codec of 4 bits a value. Each 64 values of the whole weight share a scale, their largest magnitude.

    Tensor parallelism may cut such blocks. Each `run` of values that stays together then has a copy of the scale, so
    that the weight has the same values in every layout.
    """

    name: str
    run: int = BLOCK

    @classmethod
    def under(cls, name: str, shape: Shape, cuts: Split) -> "FourBits":
        """Make the codec for a weight of this shape, with the longest runs that `cuts` leave whole."""
        edges = []
        for cut in cuts:
            stride = math.prod(shape[cut.dim + 1 :])
            for section in cut.sections:
                edges += [section * stride, -(-section // cut.parts) * stride]
        return cls(name, math.gcd(BLOCK, *edges))

    def arrays(self, size: int) -> tuple[Array, Array]:
        """Give the length and dtype of the codes, and of the scales, for `size` values."""
        return (size // 2, torch.uint8), (size // self.run, torch.float32)

    def decode(self, stored: Encoded) -> Tensor:
        """Give the values in fp32."""
        return self.expand(stored, torch.float32)

    def expand(self, stored: Encoded, dtype: torch.dtype) -> Tensor:
        """Give the values in `dtype`, flat."""
        expand = operators().dequantize_4bit
        codes = stored.codes.view(-1, 1)
        if self.run == BLOCK:
            return expand(codes, stored.blocks, BLOCK, self.name, (stored.size // BLOCK, BLOCK), dtype).view(-1)
        ones = stored.blocks.new_ones(stored.size // BLOCK)
        levels = expand(codes, ones, BLOCK, self.name, (len(ones), BLOCK), torch.float32)
        return levels.view(-1, self.run).mul_(stored.blocks[:, None]).view(-1).to(dtype)

    def encode(self, stored: Encoded, values: Tensor, count: Tensor | None) -> None:
        """Round `values` into `stored`. That needs whole blocks."""
        if self.run != BLOCK:
            raise StateError(
                "Tensor parallelism cuts through the blocks of this state's 4-bit weights, so new values for them "
                "cannot be rounded. Leave state.params alone: map over state.master, and use state.replace."
            )
        codes, scales = self._rounded(values)
        stored.codes.copy_(codes)
        stored.blocks.copy_(scales)

    def fill(
        self,
        target: Encoded,
        span: slice,
        shape: Shape,
        cuts: Split,
        cell: Cell,
        read: Callable[[Box], Tensor],
    ) -> None:
        """Write the `span` of the part that `cell` holds of a weight, given a reader of the whole weight."""
        width = math.prod(split.local_shape(shape, cuts)[1:])
        step = math.lcm(width, BLOCK) * max(_AT_ONCE // math.lcm(width, BLOCK), 1)
        for start in range(span.start, span.stop, step):
            stop = min(start + step, span.stop)
            piece = target[start - span.start : stop - span.start]
            self._fill(piece, slice(start, stop), shape, cuts, cell, read)

    def _fill(
        self, target: Encoded, span: slice, shape: Shape, cuts: Split, cell: Cell, read: Callable[[Box], Tensor]
    ) -> None:
        rows_in_step = BLOCK // math.gcd(BLOCK, math.prod(shape[1:]))  # after so many, a block starts where a row does

        @functools.cache
        def rounded(low: int, high: int) -> tuple[Tensor, Tensor]:
            """Give each value's code and scale, for some rows."""
            first = low // rows_in_step * rows_in_step
            last = min(-(-high // rows_in_step) * rows_in_step, shape[0])
            box = slice(first, last), *(slice(0, size) for size in shape[1:])
            values = read(box).to(target.device, torch.float32, copy=True)
            codes, scales = self._rounded(values.reshape(-1))
            codes = torch.stack([codes >> 4, codes & 15], 1).view(-1)
            scales = scales.repeat_interleave(BLOCK)
            rows = slice(low - first, high - first)
            return codes[: values.numel()].view(values.shape)[rows], scales[: values.numel()].view(values.shape)[rows]

        def own(which: int, dtype: torch.dtype) -> Tensor:
            def read_part(box: Box) -> Tensor:
                return rounded(box[0].start, box[0].stop)[which][:, *box[1:]]

            part = torch.zeros(target.size, dtype=dtype, device=target.device)
            split.read_span(part[: span.stop - span.start], span.start, shape, cuts, cell, read_part)
            return part

        codes = own(0, torch.uint8)
        target.codes.copy_(codes[::2] << 4 | codes[1::2])
        target.blocks.copy_(own(1, torch.float32)[:: self.run])

    def round_trip(self, values: Tensor) -> Tensor:
        """Give a whole weight in fp32 as it comes back from 4 bits, in any layout."""
        codes, scales = self._rounded(values.float().flatten())
        shape = (1, values.numel())
        return (
            operators()
            .dequantize_4bit(codes.view(-1, 1), scales, BLOCK, self.name, shape, torch.float32)
            .view_as(values)
        )

    def _rounded(self, values: Tensor) -> tuple[Tensor, Tensor]:
        codes, scales = operators().quantize_4bit(values, BLOCK, self.name, torch.uint8)
        return codes.view(-1), scales
