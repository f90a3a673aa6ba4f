"""SUMMA: products of matrices that are held in q x q blocks, block (i, j) on the rank in row i and column j.

The three products A B, A B' and A' B each take q rounds of two collectives, and each one's gradients are the other
two. Only this rank's blocks are saved for backward.
"""

from typing import Any

import torch
from torch import Tensor

from fmpt.runtime.functions import keeps_none

DOWN = 0  # the grid's axis within a column
ACROSS = 1  # and that within a row


def _block_of(grid: Any, mine: Tensor, axis: int, root: int) -> Tensor:
    block = mine.new_empty(mine.shape)
    if grid.cell[axis] == root:
        block.copy_(mine)  # sending a weight itself would end its copy on write
    grid.collective("broadcast", axis, block, root)
    return block


def _ab(grid: Any, a: Tensor, b: Tensor) -> Tensor:
    """One product of whole panels, which rounds once as an unsplit layer does. A sum of q products would not."""
    sources = range(grid.shape[0])
    across = torch.cat([_block_of(grid, a, ACROSS, k) for k in sources], 1)
    down = torch.cat([_block_of(grid, b, DOWN, k) for k in sources], 0)
    return across @ down


def _ab_t(grid: Any, a: Tensor, b: Tensor) -> Tensor:
    return _reduced(grid, ACROSS, lambda k: a @ _block_of(grid, b, DOWN, k).T)


def _a_tb(grid: Any, a: Tensor, b: Tensor) -> Tensor:
    return _reduced(grid, DOWN, lambda k: _block_of(grid, a, ACROSS, k).T @ b)


def _reduced(grid: Any, axis: int, partial: Any) -> Tensor:
    for k in range(grid.shape[0]):
        total = grid.collective("sum", axis, partial(k), k)
        if k == grid.cell[axis]:
            mine = total
    return mine


PRODUCTS = {"ab": _ab, "ab_t": _ab_t, "a_tb": _a_tb}


@keeps_none
class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, grid: Any, kind: Any, a: Tensor, b: Tensor) -> Tensor:
        """Compute the product `kind` of the blocks `a` and `b`."""
        ctx.grid = grid
        ctx.kind = kind
        ctx.save_for_backward(a, b)
        return kind(grid, a, b)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        """Compute each gradient that is needed by one of the other two products."""
        a, b = ctx.saved_tensors
        for_a, for_b = {
            _ab: [(_ab_t, grad, b), (_a_tb, a, grad)],
            _ab_t: [(_ab, grad, b), (_a_tb, grad, a)],
            _a_tb: [(_ab_t, b, grad), (_ab, a, grad)],
        }[ctx.kind]
        _, _, needs_a, needs_b = ctx.needs_input_grad
        grad_a = grad_b = None
        if needs_a:
            kind, left, right = for_a
            grad_a = _Product.apply(ctx.grid, kind, left, right)
        if needs_b:
            kind, left, right = for_b
            grad_b = _Product.apply(ctx.grid, kind, left, right)
        return None, None, grad_a, grad_b


def matmul(grid: Any, a: Tensor, b: Tensor) -> Tensor:
    """Compute this rank's block of A B, from its blocks of A and B."""
    return _Product.apply(grid, _ab, a, b)
