"""A script's backward under `pp`, where every stage computes the loss and all gradients outside the blocks."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fmpt.errors import ModelError
from fmpt.model.collector import Take
from fmpt.model.index import ModelIndex
from fmpt.sharding.collectives.lockstep import Lockstep, Message
from fmpt.sharding.layout.layout import Layout, ParamInfo, Policy
from fmpt.step.transform import MakePolicy, QuietTransform


def _layout(inner: MakePolicy, index: ModelIndex | None, policy: Policy) -> Policy:
    return inner(index, replace(policy, lockstep=True))


IN_LOCKSTEP = QuietTransform("lockstep", layout=_layout)


def on_the_first_holder(layout: Layout, take: Take) -> Take:
    """Have each weight's gradient count on one stage. Those that share the weight add theirs up later."""
    if layout.mesh.stages == 1:
        return take

    def take_own(weights: Sequence[ParamInfo], grads: Sequence[Tensor]) -> None:
        if layout.buckets[weights[0].bucket].stages[0] == layout.mesh.stage:
            take(weights, grads)

    return take_own


def require_one_loss(lockstep: Lockstep, layout: Layout, roots: list[Tensor]) -> None:
    """Refuse a backward that starts from other values on other stages, whose gradients would not belong together."""
    own = sum(root.detach().abs().sum(dtype=torch.float32).item() for root in roots)
    first, *others = (message.note for message in lockstep.exchange("a backward", Message(own)))
    rounding = 1e-5 if layout.policy.dtype == torch.float32 else 1e-3  # for kernels that are not deterministic
    for stage, other in enumerate(others, 1):
        if not math.isclose(first, other, rel_tol=rounding) and (math.isfinite(first) or math.isfinite(other)):
            raise ModelError(
                f"The loss is {first:.6g} on stage 0 of the pipeline, and {other:.6g} on stage {stage}. Either it "
                "depends on the rank, or a block passes something on through a global or a closure. Keep that in the "
                "block's output, arguments or attributes, or use zero=3 in the place of pp."
            )
