"""Random numbers that are a function of the state's key, drawn without disturbing torch's own generators."""

import functools
import hashlib
from collections.abc import Callable

import torch


def derive(*parts: object) -> int:
    """A 62-bit key that depends on all of `parts`."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 2


class borrowed:
    """A scope that gives a function to seed the host's and the device's generators, and puts both back afterwards."""

    def __init__(self, device: torch.device) -> None:
        self._generators = _generators(device)

    def __enter__(self) -> Callable[[int], None]:
        self._states = [*map(torch.Generator.get_state, self._generators)]
        return self._seed

    def _seed(self, key: int) -> None:
        for generator in self._generators:
            generator.manual_seed(key)

    def __exit__(self, *error: object) -> None:
        for generator, state in zip(self._generators, self._states, strict=True):
            generator.set_state(state)


@functools.cache
def _generators(device: torch.device) -> tuple[torch.Generator, ...]:
    if device.type != "cuda":
        return (torch.default_generator,)
    torch.cuda.init()
    return torch.default_generator, torch.cuda.default_generators[device.index]
