"""Gets and sets the state of a random generator of torch, NumPy or Python."""

import pickle
import random
from typing import Any

import numpy as np
import torch

KINDS = torch.Generator | np.random.Generator | np.random.RandomState | random.Random


def get_state(generator: Any) -> Any:
    """Give a copy of a generator's state, in its library's default form. Checkpoints and `fit`'s folders store it."""
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.RandomState):
        state = generator.get_state(legacy=False)
        if state["bit_generator"] != "MT19937":  # it has no tuple form, and NumPy warns if asked for one
            return state
    return generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    """Put a generator in a state that `get_state` gave. A `RandomState` also takes the dict that format 1 may hold."""
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.set_state(state.cpu())


def seed(generator: Any, key: int) -> None:
    """Put a generator in the state that `key`, a number below 2**32, gives it."""
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(key).state
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(key)
    elif isinstance(generator, random.Random) or isinstance(get_state(generator), tuple):  # else it cannot be seeded
        generator.seed(key)


def has_state(generator: Any, state: Any) -> bool:
    """Tell whether a generator is in a state that `get_state` gave."""
    now = get_state(generator)
    if isinstance(generator, torch.Generator):
        return torch.equal(now, state)
    if isinstance(generator, random.Random):
        return now == state
    return pickle.dumps(now) == pickle.dumps(state)  # NumPy's states may hold arrays
