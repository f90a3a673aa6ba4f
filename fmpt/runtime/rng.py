"""Random numbers that are a function of the state's key, drawn without disturbing torch's own generators.

Models, `torch.manual_seed` and activation checkpointing all use torch's default generators, so a call seeds those and
puts them back. A process has only one set of them, so one thread steps at a time, under a lock.
"""

import contextlib
import functools
import hashlib
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType

import torch

from fmpt.errors import ConfigError

PATIENCE = 60.0  # seconds for which the thread that has the lock may wait for another

_lock = threading.RLock()
_holders: list[int] = []  # the thread that has the lock, once for each scope that it is in


def derive(*parts: object) -> int:
    """Make a 62-bit key that depends on all of `parts`."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 2


@contextlib.contextmanager
def borrowed(device: torch.device) -> Iterator[Callable[[int], None]]:
    """Give a function that seeds the host's and the device's generators, and put both back afterwards."""
    generators = _default_generators(device)
    _acquire()
    try:
        _holders.append(threading.get_ident())
        before = {generator: generator.get_state() for generator in generators}
        try:
            yield functools.partial(seed, device)
        finally:
            for generator, state in before.items():
                generator.set_state(state)
    finally:
        _holders.pop()
        _lock.release()


def seed(device: torch.device, key: int) -> None:
    """Seed the default generators of the host and of `device`, inside `borrowed`."""
    for generator in _default_generators(device):
        generator.manual_seed(key)


def _acquire() -> None:
    """Wait for the lock for as long as its holder works. If that is itself waiting, it may well be for this thread."""
    waiting_in = None
    while not _lock.acquire(timeout=PATIENCE / 2):
        before = waiting_in
        waiting_in = _where_the_holder_waits()
        if waiting_in is not None and waiting_in is before:
            raise ConfigError(
                "Threads take turns to step, and the one whose turn it is has long been waiting for another thread, "
                "perhaps this one. From inside a loss or a loader, call fmpt directly and not through a thread."
            )


def _where_the_holder_waits() -> FrameType | None:
    """Give the frame in which the lock's holder waits for an event, a queue, a future or a thread, if it does."""
    for thread in _holders[:1]:
        frame = sys._current_frames().get(thread)
        if frame is not None and frame.f_globals is vars(threading):
            return frame
    return None


@functools.cache
def _default_generators(device: torch.device) -> tuple[torch.Generator, ...]:
    if device.type != "cuda":
        return (torch.default_generator,)
    torch.cuda.init()
    return torch.default_generator, torch.cuda.default_generators[device.index]
