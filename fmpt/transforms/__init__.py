"""The built-in transforms. Each file or folder holds all of one transform's behaviour."""

from enum import IntEnum


class Depth(IntEnum):
    """How the built-in transforms nest, the least outermost. A user's transform has depth 0, and so is inside all."""

    AMP = -90  # sets the dtype that the layouts inside it go by
    QUANTIZE = -85
    TENSOR_PARALLEL = -80  # takes its ranks first, so that they are neighbours
    PIPELINE = -75
    ZERO_SHARD = -70  # shards over the ranks that those two leave
    ACCUMULATE = -60
    UNPAD = -55
    CLIP = -50
    COMPACT = -45
    OFFLOAD = -40
    FUSE = -35  # keeps the output layer out of the next two
    REMAT = -30  # recomputes the compiled block
    COMPILE = -20
