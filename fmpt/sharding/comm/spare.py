"""Memory for stand-ins, set aside before a call, because a lack of memory may be why a rank has failed."""

import mmap

import torch
from torch import Tensor


class Spare:
    """Pages of host memory cost nothing until they are touched, so they are held. On a GPU that would be a waste.

    There the allocation only shows that the largest message fits, as it will again once a failed call has unwound.
    """

    def __init__(self, nbytes: int, device: torch.device) -> None:
        self.nbytes, self.device = nbytes, device
        self._memory: Tensor | None = None
        if nbytes and device.type == "cpu":
            self._memory = torch.frombuffer(mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY), dtype=torch.uint8)
        elif nbytes:
            torch.empty(nbytes, dtype=torch.uint8, device=device)

    def take(self, size: int, dtype: torch.dtype) -> Tensor:
        """Every buffer is the same memory, since no value matters."""
        if self._memory is None:
            self._memory = torch.zeros(self.nbytes, dtype=torch.uint8, device=self.device)
        return self._memory[: size * dtype.itemsize].view(dtype)
