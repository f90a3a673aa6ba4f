"""How a flat buffer is held: as a plain tensor, or encoded by a codec. The functions here take either."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

BLOCK = 64  # values that share a scale. Weights and shards start at multiples of it, so no block is ever cut.
_AT_ONCE = 1 << 20  # values that plain operators code together, which bounds their scratch memory

Allocate = Callable[[int, torch.dtype, torch.device], Tensor]
Array = tuple[int, torch.dtype]  # a length and a dtype


class Codec(ABC):
    """Holds values in two arrays: their codes, and something for each block.

    Encoding what was decoded must give the same values again, because checkpoints hold decoded values.
    """

    name: str
    number: int  # by which the kernels know it, if they do
    dtype = torch.float32  # of the values when they are read

    @abstractmethod
    def arrays(self, size: int) -> tuple[Array, Array]:
        """Give the length and the dtype of the codes and of the blocks, for `size` values."""

    @abstractmethod
    def decode(self, stored: "Encoded") -> Tensor:
        """Give the values, flat."""

    @abstractmethod
    def encode(self, stored: "Encoded", values: Tensor, count: Tensor | None) -> None:
        """Round to the nearest code. Given a weight's `count` of updates, round so that errors cancel over time."""


@dataclass(frozen=True)
class _Nothing(Codec):
    """For a slot in the buckets of an optimizer that has no such slot."""

    name = "nothing"

    def arrays(self, size: int) -> tuple[Array, Array]:
        """Take no memory."""
        return (0, torch.uint8), (0, torch.uint8)

    def decode(self, stored: "Encoded") -> Tensor:
        """Give zeros."""
        return torch.zeros(stored.size, device=stored.device)

    def encode(self, stored: "Encoded", values: Tensor, count: Tensor | None) -> None:
        """Drop the values."""


NOTHING = _Nothing()


@dataclass(frozen=True)
class Rounding(Codec):
    """For 16-bit compute weights that have no memory of their own: the codes are their fp32 masters."""

    dtype: torch.dtype
    name = "rounded masters"

    def arrays(self, size: int) -> tuple[Array, Array]:
        """Give a float for each value."""
        return (size, torch.float32), (0, torch.uint8)

    def decode(self, stored: "Encoded") -> Tensor:
        """Round to the nearest, as an update's kernel does where it writes compute weights."""
        return stored.codes.to(self.dtype)

    def encode(self, stored: "Encoded", values: Tensor, count: Tensor | None) -> None:
        """Keep all digits."""
        stored.codes.copy_(values)


@dataclass(frozen=True, eq=False)
class Encoded:
    """A flat buffer of `size` values, as a codec holds them."""

    codec: Codec
    size: int
    codes: Tensor
    blocks: Tensor
    base: Tensor | None = None  # the compute weights that the codes correct. They belong to `state.params`.

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, span: slice) -> "Encoded":
        """Give a view of the blocks that `span` touches. It starts at the start of one."""
        start = span.start
        stop = -(-span.stop // BLOCK) * BLOCK

        def part(array: Tensor) -> Tensor:
            return array[start * len(array) // self.size : stop * len(array) // self.size]

        base = None if self.base is None else part(self.base)
        return Encoded(self.codec, stop - start, part(self.codes), part(self.blocks), base)

    @property
    def device(self) -> torch.device:
        """The device of the codes."""
        return self.codes.device


Stored = Tensor | Encoded


class BufferSpec(NamedTuple):
    """What it takes to make a flat buffer. `dtype` is that of its values when they are read."""

    size: int
    dtype: torch.dtype
    device: torch.device
    codec: Codec | None = None

    @property
    def arrays(self) -> tuple[Array, ...]:
        """The length and the dtype of each tensor that holds it."""
        if self.codec is None:
            return ((self.size, self.dtype),)
        return self.codec.arrays(self.size)

    @property
    def nbytes(self) -> int:
        """The memory that it takes."""
        return sum(length * dtype.itemsize for length, dtype in self.arrays)

    def make(self, allocate: Allocate) -> Any:
        """Make the buffer, out of tensors that `allocate` gives."""
        if self.codec is None:
            return allocate(self.size, self.dtype, self.device)
        codes, blocks = (allocate(length, dtype, self.device) for length, dtype in self.arrays)
        return Encoded(self.codec, self.size, codes, blocks)


def form_of(stored: Stored) -> BufferSpec:
    """Give the spec of a buffer, from which to make another like it."""
    if isinstance(stored, Tensor):
        return BufferSpec(len(stored), stored.dtype, stored.device)
    return BufferSpec(stored.size, stored.codec.dtype, stored.device, stored.codec)


def codec_of(stored: Stored) -> Codec | None:
    """Give a buffer's codec, or None for a plain tensor."""
    return stored.codec if type(stored) is Encoded else None


def arrays_of(stored: Stored) -> tuple[Tensor, ...]:
    """Give the tensors that are a buffer's own memory."""
    return (stored,) if isinstance(stored, Tensor) else (stored.codes, stored.blocks)


def unrounded(stored: Stored) -> Stored:
    """Give the masters of a buffer that rounds them when it is read, and any other buffer as it is."""
    if isinstance(stored, Encoded) and isinstance(stored.codec, Rounding):
        return stored.codes
    return stored


def map_arrays(function: Callable[..., Tensor], first: Stored, *others: Stored) -> Stored:
    """Apply a function that only copies or chooses to the arrays of some buffers, which are all stored alike."""
    arrays = list(map(function, *map(arrays_of, (first, *others))))
    if isinstance(first, Tensor):
        return arrays[0]
    return replace(first, codes=arrays[0], blocks=arrays[1])


def copied(stored: Stored, device: torch.device) -> Stored:
    """Give a copy that depends on no other memory."""
    copy = map_arrays(lambda array: array.to(device, copy=True), stored)
    if isinstance(copy, Encoded) and copy.base is not None:
        return replace(copy, base=copy.base.to(device, copy=True))
    return copy


def decoded(stored: Stored) -> Tensor:
    """Give a buffer's values. A plain tensor is its own result."""
    if isinstance(stored, Tensor):
        return stored
    values = torch.empty(stored.size, dtype=stored.codec.dtype, device=stored.device)
    for span in _spans(stored.size):
        values[span] = stored.codec.decode(stored[span])
    return values


def store(stored: Stored, values: Tensor, count: Tensor | None = None) -> None:
    """Write the flat `values` from the start on. The rest of their last block is padding."""
    if isinstance(stored, Tensor):
        stored[: len(values)] = values
        return
    for span in _spans(len(values)):
        part = stored[span]
        some = values[span].to(stored.device, torch.float32)
        stored.codec.encode(part, torch.nn.functional.pad(some, (0, part.size - len(some))), count)


def _spans(size: int) -> Iterator[slice]:
    return (slice(start, min(start + _AT_ONCE, size)) for start in range(0, size, _AT_ONCE))
