"""Random numbers that are a function of the state's key, drawn without disturbing torch's own generators."""

import contextlib
import hashlib
from collections.abc import Callable, Iterator

import torch


def derive(*parts: object) -> int:
    """A 62-bit key that depends on all of `parts`."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 2


@contextlib.contextmanager
def borrowed(device: torch.device) -> Iterator[Callable[[int], None]]:
    """Gives a function that seeds the host's and the device's generators, and puts both back afterwards."""
    generators = [torch.default_generator]
    if device.type == "cuda":
        torch.cuda.init()
        generators.append(torch.cuda.default_generators[device.index])
    states = [generator.get_state() for generator in generators]

    def seed(key: int) -> None:
        for generator in generators:
            generator.manual_seed(key)

    try:
        yield seed
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
