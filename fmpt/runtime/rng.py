"""Random numbers that are a function of the state's key, drawn without disturbing torch's own generators.

Models, `torch.manual_seed` and activation checkpointing all use torch's default generators, so a call borrows those.
While calls of several threads overlap, each use of a generator first swaps in the calling thread's own stream.
"""

import contextlib
import functools
import hashlib
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fmpt._compat import BACKEND_SELECT, TemporaryKernels, aten_operator, has_kernel, pass_through, random_operators
from fmpt.runtime.scopes import patched

States = dict[torch.Generator, Tensor]
_OUTSIDE = 0  # the stream of all threads that are in no call


def derive(*parts: object) -> int:
    """A 62-bit key that depends on all of `parts`."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 2


class _Streams:
    """Whose stream the default generators hold, and where the others have got to. Hold `lock` to use it."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.borrowers: set[int] = set()  # threads
        self._resident = _OUTSIDE
        self._parked: dict[int, States] = {}
        self._generators: list[torch.Generator] = []
        self._interception: contextlib.ExitStack | None = None

    def join(self, generators: tuple[torch.Generator, ...]) -> None:
        if self.borrowers and self._interception is None:
            self._interception = _intercept()
        for generator in generators:
            if generator not in self._generators:
                self._generators.append(generator)
                for states in self._parked.values():
                    states[generator] = generator.get_state()
        self.borrowers.add(threading.get_ident())
        self.swap_in()

    def leave(self) -> None:
        self.borrowers.remove(threading.get_ident())
        self._parked.pop(threading.get_ident(), None)
        if not self.borrowers:
            if self._resident != _OUTSIDE:
                _set(self._parked[_OUTSIDE])
            self._resident, self._parked, self._generators = _OUTSIDE, {}, []
            if self._interception is not None:
                self._interception.close()
                self._interception = None

    def swap_in(self) -> None:
        """Give the generators the calling thread's stream."""
        wanted = threading.get_ident()
        if wanted not in self.borrowers:
            wanted = _OUTSIDE
        if wanted != self._resident:
            self._parked[self._resident] = {generator: generator.get_state() for generator in self._generators}
            _set(self._parked.pop(wanted, {}))
            self._resident = wanted


_streams = _Streams()


class borrowed:
    """A scope that gives a function to seed the host's and the device's generators, and puts both back afterwards."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._generators = device, _default_generators(device)
        self._outer: States | None = None  # of a scope of this thread that this one is inside

    def __enter__(self) -> Callable[[int], None]:
        with _streams.lock:
            nested = threading.get_ident() in _streams.borrowers
            if nested:
                _streams.swap_in()
                self._outer = {generator: generator.get_state() for generator in self._generators}
            else:
                _streams.join(self._generators)
        return functools.partial(seed, self._device)

    def __exit__(self, *error: object) -> None:
        with _streams.lock:
            if self._outer is None:
                _streams.leave()
            else:
                _streams.swap_in()
                _set(self._outer)


def seed(device: torch.device, key: int) -> None:
    """Seed the calling thread's stream, on the host and on `device`."""
    with _streams.lock:
        _streams.swap_in()
        for generator in _default_generators(device):
            generator.manual_seed(key)


def _set(states: States) -> None:
    for generator, state in states.items():
        generator.set_state(state)


def _intercept() -> contextlib.ExitStack:
    """Have random operators, and torch's functions that read or set a generator, swap in their thread's stream."""
    stack = contextlib.ExitStack()
    stack.enter_context(_swapping_kernels())
    stack.enter_context(patched(vars(torch.random), {"default_generator": _Swapping(torch.default_generator)}))
    if torch.cuda.is_available():
        torch.cuda.init()
        generators = tuple(map(_Swapping, torch.cuda.default_generators))
        stack.enter_context(patched(vars(torch.cuda), {"default_generators": generators}))
    return stack


@functools.cache
def _swapping_kernels() -> TemporaryKernels:
    def kernel(op: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() not in _streams.borrowers:
            _swapping_kernels().note_outsider()
        return _in_own_stream(pass_through, op, BACKEND_SELECT, keys, args, kwargs)

    # A factory such as `rand` has a kernel there already, and draws through one of the others.
    names = [name for name in random_operators() if not has_kernel(name, BACKEND_SELECT)]
    return TemporaryKernels(BACKEND_SELECT, {name: functools.partial(kernel, aten_operator(name)) for name in names})


class _Swapping:
    """Stands for a default generator."""

    def __init__(self, generator: torch.Generator) -> None:
        self.generator = generator

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.generator, name)
        return functools.partial(_in_own_stream, found) if callable(found) else found


def _in_own_stream(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with _streams.lock:
        _streams.swap_in()
        return function(*args, **kwargs)


@functools.cache
def _default_generators(device: torch.device) -> tuple[torch.Generator, ...]:
    if device.type != "cuda":
        return (torch.default_generator,)
    torch.cuda.init()
    generator = torch.cuda.default_generators[device.index]
    return torch.default_generator, getattr(generator, "generator", generator)
