"""What decides which batches a loader gives: its epoch, its own generators, and the process's random streams."""

import contextlib
import itertools
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from fmpt.runtime import rng
from fmpt.runtime.batch import Grouped, Microbatches, checksum
from fmpt.sharding.layout import HOST

END = object()
_USUAL_PARTS = {"loader", "dataloader", "sampler", "batch_sampler", "dataset", "datasets", "collate_fn", "transform"}
_GENERATORS = torch.Generator | np.random.Generator | np.random.RandomState | random.Random


def source_of(loader: Any) -> Any:
    """What `fmpt.group` groups."""
    return source_of(loader.loader) if isinstance(loader, Grouped) else loader


def parts_of(loader: Any) -> list[Any]:
    """The loader, and its samplers, data sets and generators, however they are nested."""
    found = {id(loader): loader}
    waiting = [loader]
    while waiting:
        for name, value in getattr(waiting.pop(), "__dict__", {}).items():
            for part in value if name == "datasets" and isinstance(value, list | tuple) else [value]:
                is_a_part = name in _USUAL_PARTS or isinstance(part, DataLoader | Dataset | Sampler | _GENERATORS)
                if is_a_part and id(part) not in found:
                    found[id(part)] = part
                    waiting.append(part)
    return list(found.values())


def set_epoch(loader: Any, epoch: int) -> None:
    for part in parts_of(loader):
        if hasattr(part, "set_epoch"):
            part.set_epoch(epoch)


def generators_of(loader: Any) -> list[Any]:
    return [part for part in parts_of(loader) if isinstance(part, _GENERATORS) and part is not torch.default_generator]


def get_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, random.Random):
        return generator.getstate()
    return generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


@contextlib.contextmanager
def seeded(key: int) -> Iterator[None]:
    """Inside, torch, `random` and NumPy draw from `key`. Afterwards they go on where they were."""
    pythons, numpys = random.getstate(), np.random.get_state()
    try:
        with rng.borrowed(HOST) as seed:
            seed(key)
            random.seed(key)
            np.random.seed(key % 2**32)
            yield
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)


def one_pass(loader: Any) -> Iterator[Any]:
    """For held-out data: the same batches on every rank and at every time, whatever the loader draws."""
    batches = itertools.chain(loader)  # calls iter() late, inside the scope
    for number in itertools.count():
        with seeded(rng.derive(number)):
            batch = next(batches, END)
        if batch is END:
            return
        yield batch


def checksum_of(batch: Any) -> int:
    return checksum(batch if isinstance(batch, Microbatches) else [batch])
