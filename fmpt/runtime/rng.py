"""Random numbers that are a function of the state's key, drawn without disturbing the caller's generators.

Models draw from the default generators of torch, NumPy and Python, so a call seeds those and puts them back. A process
has only one set of them, so one thread steps at a time, under a lock.
"""

import contextlib
import functools
import hashlib
import random
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from fmpt.runtime import twisters
from fmpt.runtime.locks import WatchedLock

_lock = WatchedLock()


def derive(*parts: object) -> int:
    """Make a 62-bit key that depends on all of `parts`."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 2


@contextlib.contextmanager
def borrowed(device: torch.device) -> Iterator[Callable[[int], None]]:
    """Give a function that seeds Python's, NumPy's, the host's and the device's generators, and put them all back."""
    with _lock:
        before = States(_default_generators(device))
        try:
            with twisters.replayed_by_checkpoints:
                yield functools.partial(_seed, _default_generators(device))
        finally:
            before.restore()


@contextlib.contextmanager
def branched(device: torch.device, choose: Callable[[int], int] | None) -> Iterator[None]:
    """Give a scope that draws new numbers each time, which `torch.manual_seed` makes repeatable.

    Its key is the next number of torch's host generator, which is used up only if the scope draws. `choose` turns
    that into this rank's key. Without `choose`, torch's own generators simply go on.
    """
    with _lock:
        generators: tuple[torch.Generator, ...] = ()
        key = _next_key(torch.default_generator.clone_state())
        if choose is not None:
            generators = _default_generators(device)
            key = choose(key)
        before = States(generators)
        _seed(generators, key)
        fresh = States(generators)
        try:
            yield
        finally:
            has_drawn = not fresh.are_current()
            before.restore()
            if has_drawn:
                _next_key(torch.default_generator)


@contextlib.contextmanager
def host_seeded(key: int) -> Iterator[None]:
    """Seed the generators on the host for a while, in which other threads may still borrow them.

    This is for a loader, which may wait for a thread that calls fmpt. Saved runs depend on these very seeds.
    """
    with _lock:
        before = States((torch.default_generator,))
        seed_host(key)
    try:
        yield
    finally:
        with _lock:
            before.restore()


def seed_host(key: int) -> None:
    """Seed the generators on the host, inside `host_seeded` or in a loader's worker."""
    torch.default_generator.manual_seed(key)
    random.seed(key)
    twisters.seed_numpy(key % 2**32)


def are_borrowed() -> bool:
    """Tell whether this thread draws from a key of fmpt's, and not from the script's own streams."""
    return _lock.is_held_here


def mark(device: torch.device) -> int:
    """Give 32 bits that tell the generators' present states from others."""
    _, keys, position, *_ = _numpy_state()
    states = [state.numpy() for state in torch_states(device)]
    arrays = [*states, keys, np.array([position, hash(random.getstate()[1])])]
    return zlib.crc32(b"".join(array.tobytes() for array in arrays))


def _numpy_state() -> tuple:
    return tuple(np.random.get_state())


def share(device: torch.device, all_gather: Callable[[Any], list[Any]]) -> None:
    """Put the generators of some ranks in the states that the first of them has. Collective among those ranks."""
    set_portable_states(device, all_gather(portable_states(device))[0])


def portable_states(device: torch.device) -> Any:
    """Give the states of all generators as plain numbers, which another rank can take."""
    name, keys, *rest = _numpy_state()
    return [state.tolist() for state in torch_states(device)], random.getstate(), [name, keys.tolist(), *rest]


def set_portable_states(device: torch.device, states: Any) -> None:
    """Put all generators in the states that `portable_states` gave."""
    of_torch, (version, words, gauss), of_numpy = states
    set_torch_states(device, [torch.tensor(state, dtype=torch.uint8, device="cpu") for state in of_torch])
    random.setstate((version, tuple(words), gauss))
    np.random.set_state(tuple(of_numpy))


def torch_states(device: torch.device) -> list[torch.Tensor]:
    """Give the states of torch's generators for the host and for `device`."""
    return [generator.get_state() for generator in _default_generators(device)]


def set_torch_states(device: torch.device, states: list[torch.Tensor]) -> None:
    """Put torch's generators in the states that `torch_states` gave."""
    for generator, state in zip(_default_generators(device), states, strict=True):
        generator.set_state(state)


def watch(device: torch.device) -> Callable[[], bool]:
    """Give a function that tells whether any random number has been drawn since now."""
    before = States(_default_generators(device))
    return lambda: not before.are_current()


def seed_torch(device: torch.device, key: int) -> None:
    """Seed torch's generators for the host and for `device`, inside `borrowed`. Python's and NumPy's go on."""
    for generator in _default_generators(device):
        generator.manual_seed(key)


def with_own_twisters(key: int, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `function` with Python's and NumPy's generators seeded from `key`. They then go on as if it had not run."""
    before = twisters.get_states()
    _seed((), key)
    try:
        return function(*args, **kwargs)
    finally:
        twisters.set_states(before)


def _seed(generators: tuple[torch.Generator, ...], key: int) -> None:
    for generator in generators:
        generator.manual_seed(key)
    random.seed(key)
    twisters.seed_numpy(key >> 30 & 0xFFFFFFFF)  # torch's twister takes the low 32 bits, and would give the same words


def _next_key(generator: torch.Generator) -> int:
    return int(torch.randint(1 << 62, (), generator=generator, device="cpu"))


class States:
    """The states of Python's and NumPy's generators, and of some of torch's."""

    def __init__(self, generators: tuple[torch.Generator, ...]) -> None:
        self._of_torch = {generator: generator.get_state() for generator in generators}
        self._of_twisters = twisters.get_states()

    @classmethod
    def on(cls, device: torch.device) -> "States":
        """Take the states of all default generators that a model on `device` draws from."""
        return cls(_default_generators(device))

    def are_current(self) -> bool:
        """Tell whether nothing has been drawn since."""
        for generator, state in self._of_torch.items():
            if not torch.equal(generator.get_state(), state):
                return False
        return twisters.get_states() == self._of_twisters

    def restore(self) -> None:
        """Put the generators back in these states."""
        for generator, state in self._of_torch.items():
            generator.set_state(state)
        twisters.set_states(self._of_twisters)


@functools.cache
def _default_generators(device: torch.device) -> tuple[torch.Generator, ...]:
    if device.type != "cuda":
        return (torch.default_generator,)
    torch.cuda.init()
    return torch.default_generator, torch.cuda.default_generators[device.index]
