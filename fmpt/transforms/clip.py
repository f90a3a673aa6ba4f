"""Gradient clipping."""

from fmpt.errors import require_number
from fmpt.state import State
from fmpt.step.grads import Grads
from fmpt.step.transform import Adjust, Transform
from fmpt.transforms import Depth


def clip(max_norm: float) -> Transform:
    """Scale the gradient down so that its global norm is at most `max_norm`."""
    require_number("clip's max_norm", max_norm, above=0)

    def adjust(inner: Adjust, state: State, grads: Grads) -> Grads:
        factor = (max_norm / (grads.norm + 1e-6)).clamp(max=1)
        return inner(state, grads.times(factor))

    return Transform("clip", settings={"max_norm": max_norm}, depth=Depth.CLIP, adjust=adjust)
