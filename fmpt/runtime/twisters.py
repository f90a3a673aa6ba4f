"""Saves, restores and replays the Mersenne twisters behind `random` and `numpy.random`, which torch knows nothing of.

NumPy's own `get_state` and `set_state` convert 624 words one at a time, which takes a tenth of a small step. So the
words are copied through the generator's `ctypes` interface.
"""

import ctypes
import functools
import pickle
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.random.mtrand import get_bit_generator, set_bit_generator

from fmpt.runtime.recomputations import AroundRecomputations

_WORDS = 624  # of 32 bits. One more holds the position among them.
_BYTES = 4 * (_WORDS + 1)


class States(NamedTuple):
    """The states of both generators. Equal ones give equal numbers."""

    python: tuple
    bits: Any  # NumPy's bit generator, which a program can exchange
    numpy: bytes  # its memory, or else its pickled state
    normal: float | None  # NumPy makes normal numbers in pairs, and keeps the second


def get_states() -> States:
    """Give the states of Python's and NumPy's generators."""
    bits = get_bit_generator()
    if not _has_plain_words(bits):
        return States(random.getstate(), bits, pickle.dumps(np.random.get_state(legacy=False)), None)
    memory = _memory_of(bits)
    normal: float | None = np.random.standard_normal()
    if _memory_of(bits) != memory:  # so it had kept none
        normal = None
    _set_words(bits, memory, normal)
    return States(random.getstate(), bits, memory, normal)


def set_states(states: States) -> None:
    """Put both generators in the states that `get_states` gave."""
    random.setstate(states.python)
    if _has_plain_words(states.bits):
        _set_words(states.bits, states.numpy, states.normal)
    else:
        set_bit_generator(states.bits)
        np.random.set_state(pickle.loads(states.numpy))


def seed_numpy(seed: int) -> None:
    """Seed NumPy's generator. `numpy.random.seed` alone drops a kept normal number only for a twister."""
    set_bit_generator(get_bit_generator())
    np.random.seed(seed)


def _memory_of(bits: Any) -> bytes:
    with bits.lock:
        return ctypes.string_at(bits.ctypes.state_address, _BYTES)


def _set_words(bits: Any, memory: bytes, normal: float | None) -> None:
    set_bit_generator(bits)  # which drops a kept normal number
    if normal is None:
        with bits.lock:
            ctypes.memmove(bits.ctypes.state_address, memory, _BYTES)
    else:
        words: Any = memoryview(memory).cast("I").tolist()
        np.random.set_state(("MT19937", words[:_WORDS], words[_WORDS], 1, normal))


def _has_plain_words(bits: Any) -> bool:
    return type(bits) is np.random.MT19937 and _memory_is_as_expected()


@functools.cache
def _memory_is_as_expected() -> bool:
    """Tell whether this NumPy's twister has the words and then the position in its memory."""
    sample = np.random.MT19937(0)
    state = sample.state["state"]
    return memoryview(_memory_of(sample)).cast("I").tolist() == [*state["key"], state["pos"]]


def _replaying(recompute: Callable[..., Any]) -> Callable[..., Any]:
    return functools.partial(_run_from, get_states(), recompute)


def _run_from(states: States, function: Callable[..., Any], /, *args: Any) -> Any:
    later = get_states()
    set_states(states)
    try:
        return function(*args)
    finally:
        set_states(later)


replayed_by_checkpoints = AroundRecomputations(_replaying)  # a recomputation draws what the first run drew
