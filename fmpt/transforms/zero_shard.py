"""ZeRO: each data rank holds its share of the state instead of a copy."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fmpt.errors import ConfigError
from fmpt.model.binding import Binding
from fmpt.model.blocks import Blocks, find_blocks
from fmpt.model.index import ModelIndex
from fmpt.runtime.stages import Stage, Transform
from fmpt.sharding.layout import SLOTS, Policy
from fmpt.sharding.zero.lazy import Lazy
from fmpt.sharding.zero.reduce import GradientBucket


def zero_shard(level: int, blocks: Blocks = None) -> Transform:
    """Level 1 shards masters and moments, 2 also gradients, and 3 also compute weights.

    At level 3 the weights of one block are gathered together. `blocks` names them, by patterns or classes; by
    default they are the model's repeated modules.
    """
    if type(level) is not int or not 0 <= level <= 3:
        raise ConfigError(
            f"zero={level!r} is not a ZeRO level. Use 0 (off), 1 (shard masters and moments), 2 (also gradients) "
            "or 3 (also compute weights)."
        )

    settings: dict[str, Any] = {"level": level}
    if blocks is not None:
        settings["blocks"] = blocks
    if level == 0:
        return Transform("zero_shard", settings=settings, depth=-70)

    def layout(inner: Stage, index: ModelIndex | None, policy: Policy) -> Policy:
        if index and level == 3:
            policy = replace(policy, units=find_blocks(index, blocks))
        return inner(index, policy.shard(SLOTS[level - 1]))

    return Transform("zero_shard", settings=settings, depth=-70, layout=layout, bind=_bind, reduce=_reduce)


def _reduce(inner: Stage, bucket: GradientBucket) -> GradientBucket:
    """A rank updates only its share of the masters, so it needs only that share of the sum."""
    return inner(bucket.scattered())


def _bind(inner: Stage, binding: Binding, values: Sequence[Tensor] | None) -> list[Tensor]:
    """Where compute weights are sharded, vectors are gathered for the whole call, and others whenever they are read."""
    layout = binding.layout
    if "params" not in layout.sharded:
        return inner(binding, values)
    gatherer = binding.collectives.gatherer
    vectors = gatherer.vectors(binding.number)
    gathered: list[Tensor] = []
    for bucket in layout.buckets:
        if bucket.index in vectors:
            gathered += binding.views(bucket, vectors[bucket.index])
            continue
        for weight in bucket.weights:
            form = torch.empty(weight.local_shape, dtype=bucket.dtype, device="meta")
            fetch = functools.partial(gatherer.fetch, binding.number, weight)
            gathered.append(Lazy(form, layout.device, fetch, weight.name))
    return inner(binding, gathered)
