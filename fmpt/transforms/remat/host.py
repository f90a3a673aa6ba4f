"""Keeps what blocks save in pinned host memory, between their forward and their backward.

One side stream copies in both directions. Device memory belongs to the main stream, and two rules prevent races:

- A copy starts after all that the main stream has been given so far.
- The main stream waits for a copy before it reads that device memory, and before the memory is freed.

The host waits for neither.
"""

import contextvars
import functools
import weakref

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fmpt._compat import has_storage, version
from fmpt.model.recompute import Fetch, changed_since_it_was_saved
from fmpt.sharding.layout.layout import HOST

# Bytes. torch keeps pinned memory for reuse, in powers of two. In pages little is wasted, and any length reuses them.
_PAGE = 1 << 26

_latest: "contextvars.ContextVar[weakref.ref[HostStore] | None]" = contextvars.ContextVar("fmpt_stores", default=None)
_inputs = WeakIdKeyDictionary()  # that some block has been given


class HostStore:
    """What one call of a block has saved.

    It leaves the device when the next block begins, and is prefetched when that block is recomputed. So the last block
    before backward has nothing to wait for.
    """

    def __init__(self) -> None:
        self._copies: list[weakref.ref[_HostCopy]] = []
        self._before = _latest.get()
        _latest.set(weakref.ref(self))
        for copy in self._copies_of_the_block_before():
            copy.release()

    def save_input(self, tensor: Tensor) -> Fetch | None:
        """Save an activation. Masks, tables and whatever an earlier block has had too stay where they are."""
        if not tensor.requires_grad or tensor in _inputs:
            return None
        _inputs[tensor] = True
        return self.save(tensor)

    def save(self, tensor: Tensor) -> Fetch | None:
        """Start to copy a tensor to the host, and give a function that brings it back. Gives None if it must stay."""
        if type(tensor) is not Tensor or not tensor.is_cuda or not _is_one_run_of_memory(tensor):
            return None
        copy = _HostCopy(tensor)
        self._copies.append(weakref.ref(copy))
        return functools.partial(self._take, copy)

    def _take(self, copy: "_HostCopy") -> Tensor:
        copy.prefetch()
        for other in [*self._alive(), *self._copies_of_the_block_before()]:
            if not other.was_taken:
                other.prefetch()
        return copy.take()

    def _alive(self) -> list["_HostCopy"]:
        return list(filter(None, (reference() for reference in self._copies)))

    def _copies_of_the_block_before(self) -> list["_HostCopy"]:
        store = None if self._before is None else self._before()
        if store is None:
            return []
        return store._alive()


class _HostCopy:
    """One tensor's values on the host. They are on the device too, until `release` and from `prefetch` on."""

    _on_device: Tensor | None = None

    def __init__(self, tensor: Tensor) -> None:
        self.was_taken = False
        self._like = torch.empty_like(tensor.detach(), device="meta")
        self._device = tensor.device
        self._main = torch.cuda.current_stream(tensor.device)
        self._has_changed = False
        self._pages = []
        for page in _pages_of(tensor.detach()):
            self._pages.append(torch.empty(page.shape, dtype=page.dtype, device=HOST, pin_memory=True))
        self._start(tensor.detach(), to_host=True)

    def __del__(self) -> None:
        self.release()  # a copy may be in flight, after an error or where no backward has come

    def release(self) -> None:
        """Let go of the device memory."""
        if self._on_device is None:
            return
        self._main.wait_event(self._copied)
        self._has_changed |= version(self._on_device) != self._version
        self._on_device = None

    def prefetch(self) -> None:
        """Start to copy the values back, unless they are on the device."""
        if self._on_device is None:
            self._start(torch.empty_like(self._like, device=self._device), to_host=False)

    def take(self) -> Tensor:
        """Give the values on the device. Only the caller holds them there, so a graph that is retained does not."""
        self.prefetch()
        tensor = self._on_device
        assert tensor is not None
        self.release()
        self.was_taken = True
        if self._has_changed:
            raise changed_since_it_was_saved()
        return tensor

    def _start(self, tensor: Tensor, to_host: bool) -> None:
        side = _side_stream(self._device)
        side.wait_stream(torch.cuda.current_stream(self._device))
        try:
            with torch.cuda.stream(side):
                for on_device, on_host in zip(_pages_of(tensor), self._pages, strict=True):
                    if to_host:
                        on_host.copy_(on_device, non_blocking=True)
                    else:
                        on_device.copy_(on_host, non_blocking=True)
        finally:
            self._copied = side.record_event()
            self._version = version(tensor)
            self._on_device = tensor


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _is_one_run_of_memory(tensor: Tensor) -> bool:
    """Such a tensor comes back with the strides that it had, and so takes the same kernels."""
    if not has_storage(tensor) or tensor.is_nested or not tensor.numel():
        return False
    return torch.empty_like(tensor.detach(), device="meta").stride() == tensor.stride()


def _pages_of(tensor: Tensor) -> tuple[Tensor, ...]:
    return tensor.as_strided([tensor.numel()], [1]).split(_PAGE // tensor.itemsize)
