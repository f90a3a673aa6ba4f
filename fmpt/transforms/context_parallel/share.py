"""Which positions of a row each rank has, and the differentiable moves between those, the whole row, and heads."""

import functools
from collections.abc import Callable, Iterator

import torch
from einops import rearrange
from torch import Tensor

from fmpt._compat import outside_function_modes, version, view_base
from fmpt.sharding.collectives.grid import LinearMap
from fmpt.sharding.collectives.peers import Peers

_ALIKE = "fmpt_alike_on_peers"  # a gradient's attribute: the version at which all peers had the same


class Share:
    """This rank's positions, of a row of some `length`.

    The row is cut into two chunks for each rank, which gets an early one and a late one. So under a causal mask all
    have the same work. Beyond the row's end a chunk repeats the last position, and nothing reads its results there.
    """

    def __init__(self, peers: Peers, length: int) -> None:
        self.peers = peers
        self.length = length
        self.chunk = -(-length // (2 * peers.size))

    @staticmethod
    def is_worth_it(peers: Peers, length: int) -> bool:
        """Tell whether a row has a position for each chunk. A step of generation has not."""
        return length >= 2 * peers.size

    def runs(self, rank: int) -> Iterator[tuple[int, int, int]]:
        """Yield where each of a rank's chunks begins among its own positions and in the row, and its true length."""
        for at, number in enumerate((rank, 2 * self.peers.size - 1 - rank)):
            start = min(number * self.chunk, self.length)
            yield at * self.chunk, start, min(self.chunk, self.length - start)

    def take(self, whole: Tensor, dim: int) -> Tensor:
        """Give this rank's positions of a tensor that all ranks have."""
        return _mapped(whole, functools.partial(self._own, dim=dim), functools.partial(self._averaged, dim=dim))

    def join(self, own: Tensor, dim: int) -> Tensor:
        """All-gather the whole row."""
        return _mapped(own, functools.partial(self._gathered, dim=dim), functools.partial(self._summed, dim=dim))

    def to_heads(self, x: Tensor) -> Tensor:
        """Exchange all heads at this rank's positions for this rank's heads at all positions."""
        return _mapped(x, self._to_heads, functools.partial(self._to_positions, is_a_gradient=True))

    def to_positions(self, x: Tensor) -> Tensor:
        """Undo `to_heads`."""
        return _mapped(x, functools.partial(self._to_positions, is_a_gradient=False), self._to_heads)

    def _own(self, whole: Tensor, dim: int, is_a_gradient: bool = False) -> Tensor:
        own = _laid_out_like(whole, dim, 2 * self.chunk)
        self._copy_chunks(own, whole, dim, self.peers.rank, is_a_gradient)
        return own

    def _gathered(self, own: Tensor, dim: int) -> Tensor:
        whole = _laid_out_like(own, dim, self.length)
        return self._assembled(whole, self.peers.collective("all_gather", own), dim)

    def _averaged(self, grad: Tensor, dim: int) -> Tensor:
        whole = self._gathered(grad / self.peers.size, dim)
        setattr(whole, _ALIKE, version(whole))
        return whole

    def _summed(self, grad: Tensor, dim: int) -> Tensor:
        """Reduce-scatter. That needs no message where the gradient comes straight from the next module's `take`."""
        if getattr(grad, _ALIKE, None) == version(grad):
            return self._own(grad, dim, is_a_gradient=True).mul_(self.peers.size)
        return self.peers.collective("trade", self._dealt(grad, dim, is_a_gradient=True)).sum(0)

    def _to_heads(self, x: Tensor) -> Tensor:
        outgoing = rearrange(x, "row (peer head) position width -> peer row position head width", peer=self.peers.size)
        arrived = self.peers.collective("trade", outgoing.contiguous())
        whole = arrived.new_empty(_with(arrived.shape[1:], 1, self.length))
        return self._assembled(whole, arrived, 1).transpose(1, 2)

    def _to_positions(self, x: Tensor, is_a_gradient: bool) -> Tensor:
        arrived = self.peers.collective("trade", self._dealt(x.transpose(1, 2), 1, is_a_gradient))
        return rearrange(arrived, "peer row position head width -> row position (peer head) width").transpose(1, 2)

    def _dealt(self, whole: Tensor, dim: int, is_a_gradient: bool) -> Tensor:
        """Give each rank's positions, along a new first dimension."""
        parts = whole.new_empty(self.peers.size, *_with(whole.shape, dim, 2 * self.chunk))
        for rank, part in enumerate(parts):
            self._copy_chunks(part, whole, dim, rank, is_a_gradient)
        return parts

    def _assembled(self, whole: Tensor, parts: Tensor, dim: int) -> Tensor:
        """Undo `_dealt`, into `whole`."""
        for rank, part in enumerate(parts):
            for here, there, count in self.runs(rank):
                whole.narrow(dim, there, count).copy_(part.narrow(dim, here, count))
        return whole

    def _copy_chunks(self, own: Tensor, whole: Tensor, dim: int, rank: int, is_a_gradient: bool) -> None:
        for here, there, count in self.runs(rank):
            own.narrow(dim, here, count).copy_(whole.narrow(dim, there, count))
            if count == self.chunk:
                continue
            beyond = own.narrow(dim, here + count, self.chunk - count)
            if is_a_gradient:
                beyond.zero_()
            else:
                beyond.copy_(whole.narrow(dim, self.length - 1, 1))


def _with(shape: tuple[int, ...], dim: int, size: int) -> list[int]:
    sizes = list(shape)
    sizes[dim] = size
    return sizes


def _laid_out_like(x: Tensor, dim: int, size: int) -> Tensor:
    """Give room with another size along `dim`. The model may take a view that needs the order of `x`'s strides."""
    if x.is_contiguous() or 0 in x.stride():
        return x.new_empty(_with(x.shape, dim, size))
    order = sorted(range(x.ndim), key=x.stride, reverse=True)
    return torch.empty_permuted(_with(x.shape, dim, size), order, dtype=x.dtype, device=x.device)


def _mapped(x: Tensor, apply: Callable[[Tensor], Tensor], transpose: Callable[[Tensor], Tensor]) -> Tensor:
    return LinearMap.apply(x, functools.partial(_unobserved, apply), functools.partial(_unobserved, transpose))


def _unobserved(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """A result that autograd knows as a view could not be changed in place."""
    with outside_function_modes():
        result = function(x)
        if view_base(result) is None:
            return result
        return result.data
