"""Has a buffer move once in a step, as on the whole batch, and not once for each microbatch."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from fmpt._compat import own_buffers
from fmpt.model.runnable import Runnable
from fmpt.reductions.piece import Piece


class MovingBuffers:
    """The buffers of these `names`. Each piece starts from the state's, and ends with the same new ones."""

    def __init__(self, runnable: Runnable, old: Mapping[str, Tensor], names: Collection[str]) -> None:
        self._old = old
        self._is_fresh = True
        self._places = {}
        self._attributes = []  # of the buffers' modules, which may say what the buffers hold, as a cache's length does
        for name in sorted(names):
            prefix, _, key = name.rpartition(".")
            module = runnable.module(prefix)
            self._places[name] = own_buffers(module), key, own_buffers(module)[key]
            plain = {
                key: value for key, value in vars(module).items() if isinstance(value, int | float | Tensor | None)
            }
            self._attributes.append((vars(module), plain))

    def reset(self) -> None:
        """Put the buffers back as they were before the first piece."""
        if self._is_fresh:
            self._is_fresh = False
            return
        for name, (buffers, key, bound) in self._places.items():
            buffers[key] = bound
            bound.data.copy_(self._old[name])
        for attributes, plain in self._attributes:
            attributes.update(plain)

    def settle(self, piece: Piece) -> None:
        """Give the whole batch's value to each buffer that the model has replaced by a function of totals."""
        for buffers, key, _ in self._places.values():
            if piece.ledger.term_of(buffers.get(key)):
                with torch.no_grad():
                    buffers[key] = piece.whole(buffers[key])
