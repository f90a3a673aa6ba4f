"""The variants of each kernel, which Triton compiles apart, and a small input for each."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from fmpt.ops.codecs import Correction
from fmpt.ops.operands import TILE, Coefficients, Rule, Settings, Softmax, Update
from fmpt.ops.stored import BLOCK, BufferSpec, Codec, Encoded, Stored, codec_of, map_arrays, store

Put = Callable[[Tensor], Tensor]  # gives a host tensor on the device of the kernels that are being tried
_HOST = torch.device("cpu")

# Tolerances
_EXACT = 0.0
_FP32_ARITHMETIC = 1e-5
_FAST_EXP = 1e-4
_24_BITS = 1e-4
_8_BITS = 4e-2


class Result(NamedTuple):
    """What a kernel wrote, and how far from the reference's it may be."""

    values: Stored
    tolerance: float  # as a share of the largest value


class Variant(Protocol):
    """All that decides which binary a launch takes."""

    def try_out(self, kernels: Any, put: Put) -> list[Result]:
        """Run this variant of `kernels` on a small input, which is the same every time."""


@dataclass(frozen=True)
class AddKernel:
    """A variant of `add`."""

    dtype: torch.dtype
    terms: int
    first: bool
    ragged: bool

    @classmethod
    def of(cls, total: Tensor, values: Tensor, first: bool) -> "AddKernel":
        """Give the variant that these operands need."""
        return cls(values.dtype, values.numel() // total.numel(), first, _is_ragged(total))

    def try_out(self, kernels: Any, put: Put) -> list[Result]:
        """Add into more than one tile."""
        size = _size(self.ragged)
        total = put(_noise(1, size))
        kernels.add(total, [put(_noise(2, self.terms * size).to(self.dtype))], self.first)
        return [Result(total, _FP32_ARITHMETIC)]


@dataclass(frozen=True)
class PackKernel:
    """A variant of `pack`."""

    total: torch.dtype
    sources: torch.dtype
    first: bool

    def try_out(self, kernels: Any, put: Put) -> list[Result]:
        """Pack a short source, and one of more than a tile."""
        total = put(_noise(1, TILE + 3 * BLOCK).to(self.total))
        sources = [put(_noise(2, size).to(self.sources)) for size in (3, TILE + 5)]
        kernels.pack(total, [0, BLOCK], sources, self.first)
        return [Result(total, _EXACT)]


@dataclass(frozen=True)
class SquaresKernel:
    """A variant of `squares`."""

    dtype: torch.dtype
    ragged: bool

    @classmethod
    def of(cls, values: Tensor) -> "SquaresKernel":
        """Give the variant that these operands need."""
        return cls(values.dtype, _is_ragged(values))

    def try_out(self, kernels: Any, put: Put) -> list[Result]:
        """Sum over more than one tile."""
        values = put(_noise(1, _size(self.ragged)).to(self.dtype))
        return [Result(kernels.squares([values]), _FP32_ARITHMETIC)]


@dataclass(frozen=True)
class UpdateKernel:
    """A variant of `update`."""

    rule: Rule
    grad: torch.dtype
    params: torch.dtype | None
    codecs: tuple[Codec | None, ...]  # of the master and of each moment
    in_place: bool

    @classmethod
    def of(cls, shard: Update, rule: Rule) -> "UpdateKernel":
        """Give the variant that these operands need."""
        params = None if shard.params is None else shard.params.dtype
        return cls(rule, shard.grad.dtype, params, tuple(map(codec_of, shard.old)), shard.in_place)

    def try_out(self, kernels: Any, put: Put) -> list[Result]:
        """Update two weights, of which the second is not live."""
        tiles = torch.tensor([[0, 2 * BLOCK, 0], [2 * BLOCK, BLOCK, 1]], device=_HOST)
        grad = _noise(0, 3 * BLOCK).to(self.grad)
        old = new = self._slots(1, put)
        if not self.in_place:
            new = self._slots(4, put)
        params = None
        if isinstance(new[0], Encoded):
            params = new[0].base
        elif self.params is not None:
            params = put(torch.zeros_like(grad, dtype=self.params))
        kernels.update(Update(put(tiles), put(grad), old, new, params), self.rule, _coefficients(put))
        results = [Result(slot, _tolerance_of(codec_of(slot))) for slot in new]
        if params is not None:
            results.append(Result(params, _rounding(params.dtype, _FP32_ARITHMETIC)))
        return results

    def _slots(self, seed: int, put: Put) -> tuple[Stored, ...]:
        slots: list[Stored] = []
        for at, codec in enumerate(self.codecs):
            values = _noise(seed + at, 3 * BLOCK)
            if at == 2:  # a mean of squares
                values = values.abs() + 0.1
            slot = BufferSpec(len(values), torch.float32, _HOST, codec).make(_zeros)
            if isinstance(codec, Correction):
                slot = replace(slot, base=torch.zeros_like(values, dtype=self.params))
            store(slot, values)
            slots.append(placed(slot, put))
        return tuple(slots)


@dataclass(frozen=True)
class SoftmaxKernel:
    """A variant of `softmax`."""

    dtype: torch.dtype
    classes: int
    capped: bool
    weighted: bool
    summarise: bool
    pulls: bool
    room: int = 0  # between one row and the next

    @classmethod
    def of(cls, job: Softmax) -> "SoftmaxKernel":
        """Give the variant that these operands need."""
        capped = job.cap is not None
        weighted = job.class_weights is not None
        classes = job.logits.shape[1]
        room = job.logits.stride(0) - classes
        return cls(job.logits.dtype, classes, capped, weighted, job.summarise, job.pull is not None, room)

    def try_out(self, kernels: Any, put: Put) -> list[Result]:
        """Run on two rows."""
        job = Softmax(
            logits=put(_noise(1, 2, self.classes + self.room).to(self.dtype))[:, : self.classes],
            labels=put(torch.tensor([self.classes - 1, self.classes // 2], device=_HOST)),
            summary=put(_noise(2, 2, 3) + 4),
            class_weights=put(_noise(3, self.classes) / self.classes) if self.weighted else None,
            scale=0.7,
            cap=3.0 if self.capped else None,
            summarise=self.summarise,
            pull=put(_noise(4, 2, 3)) if self.pulls else None,
        )
        kernels.softmax(job)
        return [Result(job.summary, _FAST_EXP), Result(job.logits, _rounding(self.dtype, _FAST_EXP))]


def placed(stored: Stored, put: Put) -> Stored:
    """Give a slot with all of its memory where `put` puts it."""
    stored = map_arrays(put, stored)
    if isinstance(stored, Encoded) and stored.base is not None:
        return replace(stored, base=put(stored.base))
    return stored


def _is_ragged(values: Tensor) -> bool:
    return values.numel() % 16 != 0


def _size(ragged: bool) -> int:
    return TILE + BLOCK + 1 if ragged else TILE + BLOCK


def _noise(seed: int, *shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator(_HOST).manual_seed(seed), dtype=torch.float32, device=_HOST)


def _zeros(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.zeros(size, dtype=dtype, device=device)


def _coefficients(put: Put) -> Coefficients:
    """Each setting is large enough for a mistake in it to show."""
    settings = Settings(lr_scale=0.5, decay=0.2, beta1=0.8, beta2=0.9, eps=0.1, nesterov=True)
    return Coefficients(
        factor=put(torch.tensor(0.5, dtype=torch.float32, device=_HOST)),
        lr=put(torch.tensor(0.4, dtype=torch.float32, device=_HOST)),
        live=put(torch.tensor([True, False], device=_HOST)),
        updates=put(torch.tensor([3, 2], device=_HOST)),
        settings=put(torch.tensor([settings.row()] * 2, dtype=torch.float64, device=_HOST)),
    )


def _tolerance_of(codec: Codec | None) -> float:
    """A last bit of the arithmetic may move a value to the next code."""
    if codec is None:
        return _FP32_ARITHMETIC
    return _24_BITS if isinstance(codec, Correction) else _8_BITS


def _rounding(dtype: torch.dtype, arithmetic: float) -> float:
    return torch.finfo(dtype).eps + arithmetic
