"""Runs a loss without the model's arithmetic, for the counts that the batch alone decides."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fmpt._compat import without_function_mode
from fmpt.model.blocks import Block
from fmpt.reductions.piece import Piece
from fmpt.reductions.roles import Roles
from fmpt.reductions.wholes import Wholes

# What stands for a block's output. Any greater number is the length of a tuple of its input and None.
ITS_INPUT = 0
NOTHING_CAN = -1


def stand_in_for(output: Any, args: tuple) -> int:
    """Tell how a block's first argument can stand for its output."""
    first, *rest = output if type(output) is tuple and output else [output]
    if not args or not isinstance(first, Tensor) or not isinstance(args[0], Tensor) or first.shape != args[0].shape:
        return NOTHING_CAN
    if type(output) is not tuple:
        return ITS_INPUT
    if any(each is not None for each in rest):
        return NOTHING_CAN
    return len(output)


class DryPiece(Piece):
    """Skips the blocks that have a stand-in, and gives zeros for the other linear layers and for cross-entropies."""

    def __init__(self, roles: Roles, wholes: Wholes, stand_ins: Mapping[str, int]) -> None:
        super().__init__(roles, wholes)
        self._stand_ins = stand_ins

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if function is torch.nn.functional.linear and type(args[0]) is Tensor and not self.ledger.term_of(args[0]):
            return args[0].new_zeros(*args[0].shape[:-1], *args[1].shape[:-1])
        return super().__torch_function__(function, types, args, kwargs)

    def unseen_block(self, block: Block, args: tuple, kwargs: dict) -> Any:
        """Give the block's stand-in, or else run it."""
        form = self._stand_ins.get(block.name, NOTHING_CAN)
        if form == NOTHING_CAN or not args or block.name in self.roles.blocks:
            return super().unseen_block(block, args, kwargs)
        with without_function_mode(self):
            output = args[0].clone()
        if form == ITS_INPUT:
            return output
        return output, *[None] * (form - 1)

    def run_reduction(self, name: str, function: Any, args: tuple, kwargs: dict) -> Any:
        """Leave out a cross-entropy, whose logits may not have been made yet."""
        if name in ("cross_entropy", "nll_loss"):
            return torch.zeros((), device=args[0].device)
        return super().run_reduction(name, function, args, kwargs)
