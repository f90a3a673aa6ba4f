"""Random numbers that are a function of the state's key, drawn without disturbing torch's own generators.

Models, `torch.manual_seed` and activation checkpointing all use torch's default generators, so a call seeds those and
puts them back. A process has only one set of them, so one thread steps at a time, under a lock.
"""

import contextlib
import functools
import hashlib
from collections.abc import Callable, Iterator

import torch

from fmpt.runtime.locks import WatchedLock

_lock = WatchedLock()


def derive(*parts: object) -> int:
    """Make a 62-bit key that depends on all of `parts`."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 2


@contextlib.contextmanager
def borrowed(device: torch.device) -> Iterator[Callable[[int], None]]:
    """Give a function that seeds the host's and the device's generators, and put both back afterwards."""
    generators = _default_generators(device)
    with _lock:
        before = {generator: generator.get_state() for generator in generators}
        try:
            yield functools.partial(seed, device)
        finally:
            for generator, state in before.items():
                generator.set_state(state)


@contextlib.contextmanager
def host_seeded(key: int) -> Iterator[None]:
    """Seed the host's generator for a while, in which other threads may still borrow it.

    This is for a loader, which may wait for a thread that calls fmpt.
    """
    with _lock:
        before = torch.default_generator.get_state()
        torch.default_generator.manual_seed(key)
    try:
        yield
    finally:
        with _lock:
            torch.default_generator.set_state(before)


def seed(device: torch.device, key: int) -> None:
    """Seed the default generators of the host and of `device`, inside `borrowed`."""
    for generator in _default_generators(device):
        generator.manual_seed(key)


@functools.cache
def _default_generators(device: torch.device) -> tuple[torch.Generator, ...]:
    if device.type != "cuda":
        return (torch.default_generator,)
    torch.cuda.init()
    return torch.default_generator, torch.cuda.default_generators[device.index]
