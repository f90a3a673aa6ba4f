"""ZeRO: each data rank holds its share of the state instead of a copy."""

from dataclasses import replace

from fmpt.errors import ConfigError
from fmpt.model.blocks import Blocks, find_blocks
from fmpt.model.template import Parts
from fmpt.sharding.layout import Policy
from fmpt.stages import Stage, Transform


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

    def layout(inner: Stage, parts: Parts | None, policy: Policy) -> Policy:
        units = find_blocks(parts, blocks) if parts and level == 3 else ()
        return inner(parts, replace(policy, zero=level, units=units))

    settings = {"level": level, **({} if blocks is None else {"blocks": blocks})}
    return Transform("zero_shard", settings=settings, depth=-70, layout=layout)
