"""Compact storage: no weight is held twice, and moments take 8 bits."""

from dataclasses import replace

import torch

from fmpt.errors import ConfigError, invalid
from fmpt.model.index import ModelIndex
from fmpt.sharding.layout.layout import Policy
from fmpt.step.transform import MakePolicy, Transform
from fmpt.transforms import Depth


def compact(master: int = 24, moments: int = 8) -> Transform:
    """Store a master in 24 or 32 bits, its 16-bit compute weight included, and a moment in 8 or 32.

    This trades exactness for memory, except that `compact(32, 32)` under bf16 changes no bit.
    """
    if type(master) is not int or master not in (24, 32):
        raise invalid("master", master, "24 or 32 bits")
    if type(moments) is not int or moments not in (8, 32):
        raise invalid("moments", moments, "8 or 32 bits")

    def layout(inner: MakePolicy, index: ModelIndex | None, policy: Policy) -> Policy:
        policy = inner(index, replace(policy, master_bits=master, moment_bits=moments))
        if policy.dtype == torch.float32 and policy.master_bits and (master, moments) != (32, 8):
            raise ConfigError(
                "compact stores a master as a correction to its 16-bit compute weight, and in fp32 there is none. Pass "
                'amp="bf16" or "fp16", or use compact=fmpt.compact(master=32) to shrink only the moments.'
            )
        return policy

    return Transform("compact", settings={"master": master, "moments": moments}, depth=Depth.COMPACT, layout=layout)
