"""Finds writes that torch cannot see: those of a kernel that has been given a weight's address.

Such memory is summed when its address is handed out, and again when that is over.
"""

import contextlib
import contextvars
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from fmpt._compat import read_address
from fmpt.errors import ModelError
from fmpt.runtime.scalars import HostCopy

INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by their size

_broken: contextvars.ContextVar[list[tuple[str, Tensor]]] = contextvars.ContextVar("fmpt_seals")


class Seals:
    """Checks the sealed weights of one model's calls.

    On a GPU each call is judged at the end of the next, so that the host need not wait.
    """

    def __init__(self) -> None:
        self._names: list[str] = []
        self._flags = HostCopy([])

    @contextlib.contextmanager
    def checked(self) -> Iterator[None]:
        """Collect the seals of one call, and raise at its end if a kernel has broken one."""
        found: list[tuple[str, Tensor]] = []
        token = _broken.set(found)
        try:
            yield
        finally:
            _broken.reset(token)
        self._refuse_writes()
        self._names = [name for name, _ in found]
        self._flags = HostCopy([flag for _, flag in found])
        if all(flag.is_cpu for _, flag in found):
            self._refuse_writes()

    def _refuse_writes(self) -> None:
        for name, is_broken in zip(self._names, self._flags.numbers(), strict=True):
            if is_broken:
                raise ModelError(
                    f"A kernel wrote to the weight {name} through its address, which a pure step cannot allow. The "
                    "state may hold that write. Give the kernel weight.clone(), or make the weight a buffer."
                )


@contextlib.contextmanager
def sealed(name: str, values: Tensor) -> Iterator[None]:
    """Have the call refused if the dense `values` change within this scope."""
    if not values.numel():
        yield
        return
    words = values.detach().as_strided([values.numel()], [1])
    words = words.view(INTEGERS[math.gcd(8, words.nbytes, read_address(words))])
    before = words.sum(dtype=words.dtype)
    yield
    _broken.get([]).append((name, words.sum(dtype=words.dtype) != before))
