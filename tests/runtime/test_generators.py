"""A generator's state can be read, compared and put back, in the forms that checkpoints hold."""

import random

import numpy as np
import pytest
import torch

from fmpt.model.snapshots import snapshots_of
from fmpt.runtime import generators

MAKERS = {
    "torch": lambda: torch.Generator().manual_seed(0),
    "python": lambda: random.Random(0),
    "numpy": lambda: np.random.default_rng(0),
    "RandomState": lambda: np.random.RandomState(0),
    "RandomState of PCG64": lambda: np.random.RandomState(np.random.PCG64(0)),
}


def draw(generator):
    if isinstance(generator, torch.Generator):
        return torch.rand((), generator=generator).item()
    return generator.random()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", MAKERS)
def test_a_generator_that_is_put_back_draws_the_same_again(kind):
    generator = MAKERS[kind]()
    assert isinstance(generator, generators.KINDS)
    state = generators.get_state(generator)
    assert generators.has_state(generator, state)
    first = draw(generator)
    assert not generators.has_state(generator, state)
    generators.set_state(generator, state)
    assert generators.has_state(generator, state)
    assert draw(generator) == first


def test_a_random_state_gives_a_tuple_and_its_snapshot_also_takes_the_dict_of_format_1():
    saved = np.random.RandomState(1)
    saved.normal()  # which leaves a second number cached
    loaded = np.random.RandomState(2)
    assert type(generators.get_state(loaded)) is tuple
    (snapshot,) = [each for each in snapshots_of(loaded) if each.kind == "contents"]
    snapshot.apply({"all": saved.get_state(legacy=False)})
    assert loaded.normal(size=3).tolist() == saved.normal(size=3).tolist()
