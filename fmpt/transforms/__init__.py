"""The built-in transforms. Each file or folder holds all of one transform's behaviour."""

from enum import IntEnum


class Depth(IntEnum):
    """How the built-in transforms nest, the least outermost. A user's transform has depth 0, and so is inside all.

    Depth orders only hooks of the same name. A comment marks each place where one built-in relies on that order.
    """

    BUDGET = -99  # bounds what all the others allocate
    EMA = -95  # sees what every other `update` hook has done to the weights
    AMP = -90
    QUANTIZE = -85
    TENSOR_PARALLEL = -80
    PIPELINE = -75  # binds before ZeRO, which would all-gather the parameters of every stage
    CONTEXT_PARALLEL = -72  # cuts the row that unpad has packed
    EXPERT_PARALLEL = -71  # cuts what tensor parallelism has, and gives it the parameters to split
    ZERO_SHARD = -70  # `within` divides the ranks that tensor parallelism and the pipeline leave
    ACCUMULATE = -60
    UNPAD = -55
    PACKING = -54  # wraps a backbone from outside, so that unpad sees the rows that it makes
    CLIP = -50
    COMPACT = -45
    OFFLOAD = -40
    FUSE = -35  # keeps the output layer out of the next two
    REMAT = -30  # recomputes the compiled block, and chooses the blocks before compile looks for some
    TILE = -25  # a block's recomputation has tiles too, and each tile is compiled
    COMPILE = -20
