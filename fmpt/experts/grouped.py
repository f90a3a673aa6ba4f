"""Products of rows that are sorted by expert, each with its own expert's matrix."""

import functools
import itertools
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fmpt._compat import is_fake
from fmpt.ops.copies import to_device

_ALIGNMENT = 16  # bytes, of the strides that `grouped_mm` takes


class Groups:
    """How many rows each of some experts has."""

    def __init__(self, counts: Sequence[int], device: torch.device) -> None:
        self.counts = list(counts)
        self._device = device

    def times(self, rows: Tensor, matrices: Tensor) -> Tensor:
        """Multiply each expert's rows by its matrix. `matrices` is [expert, in, out]."""
        if len(matrices) == 1 or is_fake(rows):  # `plan` counts as much work and memory for one product
            return rows.mm(matrices[0])
        if _has_a_kernel(rows, matrices):
            return F.grouped_mm(rows, matrices, offs=self._ends)
        if torch.is_grad_enabled():
            return torch.cat(list(map(torch.mm, rows.split(self.counts), matrices.unbind())))
        products = rows.new_empty(len(rows), matrices.shape[2])
        for own, matrix, out in self._by_expert(rows, matrices, products):
            torch.mm(own, matrix, out=out)
        return products

    def add_outer(self, total: Tensor, left: Tensor, right: Tensor, scale: float = 1) -> None:
        """Add to each expert's matrix in `total` the sum of the outer products of its rows, `left` by `right`."""
        if total.stride(1) == 1 and total.stride(2) > 1:  # so that the sum runs along memory
            self.add_outer(total.mT, right, left, scale)
        elif is_fake(left):
            total[0].add_(left.mT.mm(right))
        elif len(total) > 1 and _has_a_kernel(left, right):
            total.add_(F.grouped_mm(left.mT, right, offs=self._ends), alpha=scale)
        else:
            for own, matrix, others in self._by_expert(left, total, right):
                matrix.add_(own.mT.mm(others), alpha=scale)

    def for_each_row(self, values: Tensor) -> Tensor:
        """Give each row its expert's row of `values`."""
        return torch.cat([value.expand(count, -1) for value, count in zip(values, self.counts, strict=True)])

    def sums(self, rows: Tensor) -> Tensor:
        """Add up each expert's rows, in fp32."""
        return torch.stack([own.sum(0, dtype=torch.float32) for own in rows.split(self.counts)])

    def _by_expert(self, rows: Tensor, matrices: Tensor, more_rows: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        triples = zip(rows.split(self.counts), matrices.unbind(), more_rows.split(self.counts), strict=True)
        return itertools.compress(triples, self.counts)

    @functools.cached_property
    def _ends(self) -> Tensor:
        ends = torch.tensor(list(itertools.accumulate(self.counts)), dtype=torch.int32, device="cpu")
        return to_device(ends, self._device)


def _has_a_kernel(*operands: Tensor) -> bool:
    return has_a_kernel_for(operands[0].device, operands[0].dtype) and all(map(_is_aligned, operands))


@functools.cache
def has_a_kernel_for(device: torch.device, dtype: torch.dtype) -> bool:
    """Tell whether `grouped_mm` is one kernel. Elsewhere it is a loop, which first waits for the device."""
    return device.type == "cuda" and dtype == torch.bfloat16 and torch.cuda.get_device_capability(device)[0] in (9, 10)


def _is_aligned(tensor: Tensor) -> bool:
    least, *others = sorted(tensor.stride())
    lengths = [*others, tensor.storage_offset(), *tensor.shape[1:]]
    return least == 1 and not any(length * tensor.itemsize % _ALIGNMENT for length in lengths)
