"""ZeRO: each data rank holds its share of the state instead of a copy."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from fmpt.errors import MOST_RANKS, ConfigError, require_count, shown
from fmpt.model.binding import Binding
from fmpt.model.blocks import Blocks, find_blocks, require_blocks
from fmpt.model.index import ModelIndex
from fmpt.sharding.collectives.grad_buffers import GradientBucket
from fmpt.sharding.layout.layout import SHARDABLE, Policy
from fmpt.step.transform import Bind, MakePolicy, Reduce, Transform
from fmpt.transforms import Depth


def zero_shard(level: int, blocks: Blocks = None, *, within: int | None = None) -> Transform:
    """Shard the state over the data ranks: at level 1 masters and moments, at 2 also gradients, at 3 also parameters.

    At level 3 the parameters of one block are all-gathered together. `blocks` names the blocks, by patterns or classes;
    by default they are the model's repeated modules. `within` shards among so many consecutive data ranks, such as one
    machine's, and replicates across those groups.
    """
    if type(level) is not int or not 0 <= level <= 3:
        raise ConfigError(
            f"zero={shown(level)} is not a ZeRO level. Use 0 (off), 1 (shard masters and moments), 2 (also gradients) "
            "or 3 (also compute weights)."
        )

    require_blocks(blocks)
    settings: dict[str, Any] = {"level": level}
    if blocks is not None:
        settings["blocks"] = blocks
    if within is not None:
        require_count("within", within, most=MOST_RANKS)
        settings["within"] = within
    if level == 0:  # nothing is sharded, so every rank is a replica already
        return Transform("zero_shard", settings=settings, depth=Depth.ZERO_SHARD)

    def layout(inner: MakePolicy, index: ModelIndex | None, policy: Policy) -> Policy:
        if within is not None:
            policy = replace(policy, mesh=policy.mesh.with_shards(within))
        if index and level == 3:
            policy = replace(policy, units=find_blocks(index, blocks))
        return inner(index, policy.shard(SHARDABLE[level - 1]))

    return Transform("zero_shard", settings=settings, depth=Depth.ZERO_SHARD, layout=layout, bind=_bind, reduce=_reduce)


def _reduce(inner: Reduce, bucket: GradientBucket) -> GradientBucket:
    """Reduce-scatter the bucket. A rank updates only its share of the masters, so it needs only that of the sum."""
    return inner(bucket.scattered())


def _bind(inner: Bind, binding: Binding, values: Sequence[Tensor] | None) -> list[Tensor]:
    if values is None and "params" in binding.layout.sharded:
        by_bucket = binding.gathered(binding.layout.buckets)
        values = list(itertools.chain.from_iterable(by_bucket.values()))
    return inner(binding, values)
