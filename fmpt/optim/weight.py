"""One weight as an optimizer's update sees it: this rank's piece, and what it may ask of the other ranks."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fmpt.errors import ConfigError
from fmpt.sharding.collectives.requests import Argument, OnFullTensors, Sum
from fmpt.sharding.layout.shard import Piece


@dataclass(frozen=True, eq=False)
class Weight:
    """One weight, as an optimizer's update is given it.

    `master`, `grad` and each slot without a shape of its own are pieces: some of the weight's rows and columns.
    A piece has at least one dimension, may be empty, and may have padding, which is left out of all results.
    """

    name: str
    shape: torch.Size  # of the whole weight
    master: Tensor
    grad: Tensor  # unscaled and clipped. The update may overwrite it.
    slots: dict[str, Tensor]
    count: Tensor  # of this weight's updates, this one included
    _piece: Piece
    _unsharded_slots: list[Tensor] = field(default_factory=list)  # the slots that are not pieces

    def sum(self, piece: Tensor, dim: int | None = None) -> Sum:
        """Yield this to get the sum over the whole weight, or along one dimension of it, which is kept."""
        return Sum(self._piece.partial_sum(self._checked(piece), dim))

    def piece_of(self, whole: Tensor) -> Tensor:
        """Give this rank's piece of a tensor that broadcasts to the weight's shape. Do not write to it."""
        return self._piece.of(whole)

    def whole(self, function: Callable[..., Any], *tensors: Tensor) -> OnFullTensors:
        """Yield this to have one rank call `function` with the whole of each piece or slot in `tensors`.

        What it changes in place reaches every rank, except a change to `grad`.
        """
        arguments = []
        for tensor in tensors:
            is_piece = not any(tensor is slot for slot in self._unsharded_slots)
            if is_piece:
                self._checked(tensor)
            is_written = tensor is not self.grad
            arguments.append(Argument(tensor, is_piece, is_written))
        return OnFullTensors(self._piece, function, arguments)

    def _checked(self, piece: Any) -> Tensor:
        if not isinstance(piece, Tensor) or piece.shape != self.master.shape or not piece.is_contiguous():
            raise ConfigError(
                f"An optimizer's update of {self.name} passed weight.sum or weight.whole something that is not a "
                "piece. Pass a contiguous tensor in the shape of weight.master, such as weight.grad.square()."
            )
        return piece
