"""`Grads`: the result of the first half of a step, and what the second half takes."""

import functools
import math
import weakref
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fmpt.errors import StateError, invalid, require_number
from fmpt.model.attributes import Edits
from fmpt.runtime.interrupts import uninterrupted
from fmpt.runtime.scopes import refuse_function_transforms
from fmpt.sharding.collectives import totals
from fmpt.sharding.comm.vote import Vote
from fmpt.sharding.layout.conform import conform_weights
from fmpt.sharding.layout.flat import Flat
from fmpt.state import State, Static, has_weights_of, layout_of, static_of


class Effects(NamedTuple):
    """What the passes through the model have changed besides, which an update that is not skipped keeps."""

    buffers: dict[str, Tensor]
    edits: Edits


@dataclass(frozen=True, repr=False)
class Grads:
    """The gradient of the whole batch's mean loss, which is `sums * factor`. The other tensors are 0-d or flags."""

    _sums: Flat  # as the kernels take them: 16-bit where they hold one 16-bit term
    factor: Tensor
    norm: Tensor
    used: Tensor  # for each trainable weight, whether any rank gave it a gradient
    finite: Tensor
    skipped: Tensor  # not finite, or the batch weighs nothing
    lr: Tensor
    loss: Tensor
    weight: Tensor
    aux: Any
    _effects: Effects
    _origin: "weakref.ref[State] | None" = None  # the state that they belong to, if a user may hold them
    _static: Static | None = None  # of that state, which its copies share
    _scale: Tensor | None = None  # the loss scale, if a hook has found that the state's is too high

    @functools.cached_property
    def sums(self) -> Flat:
        """The sums over the ranks in fp32, laid out like `state.master`."""
        return self._sums.map_buckets(Tensor.float)

    @functools.cached_property
    def values(self) -> Flat:
        """The unscaled gradient, a pytree like `state.master`."""
        device = self._sums.layout.master_device
        return self._sums.map_buckets(lambda total: total.to(torch.float32, copy=True).mul_(self.factor).to(device))

    def norms(self) -> dict[str, Tensor]:
        """Compute each weight's whole norm, by name. Collective."""
        norms = (_squares(self._sums, "grads.norms").sqrt() * self.factor.abs()).float()
        return dict(zip(self._sums, norms, strict=True))

    def with_values(self, values: Flat | dict[str, Tensor]) -> "Grads":
        """Put `values` in the place of the gradient, or of some weights' gradients. Collective.

        The norm is theirs, and if they are not finite the step is skipped.
        """
        refuse_function_transforms("grads.with_values")
        layout = self._sums.layout
        with Vote(layout.mesh.world, "grads.with_values", only_errors=True):
            like = self.values if isinstance(values, dict) else self._sums
            sums = conform_weights("grads.values", values, like).map_buckets(lambda part: part.to(layout.device))
        squares = _squares(sums, "grads.with_values")
        finite = self.finite & squares.sum().isfinite()
        return replace(
            self,
            _sums=sums,
            factor=torch.ones_like(self.factor),
            norm=squares.sum().sqrt().float(),
            used=self.used | (squares > 0),
            finite=finite,
            skipped=self.skipped | ~finite,
        )

    def times(self, factor: Any) -> "Grads":
        """Multiply this gradient by a scalar, which touches no large buffer."""
        if not isinstance(factor, Tensor):
            require_number("factor", factor, least=-math.inf)
        elif factor.numel() != 1 or factor.is_complex():
            raise invalid("factor", factor, "one real number")
        elif factor.ndim:
            factor = factor.reshape(())
        return replace(self, factor=self.factor * factor, norm=self.norm * abs(factor))

    def plus(self, values: Flat) -> "Grads":
        """Add `values`, laid out like the masters, to this gradient. `norm` stays as it was."""
        if not isinstance(values, Flat) or (values.layout, values.kind) != (self._sums.layout, "master"):
            raise StateError("grads.plus takes values that are laid out like state.master, such as a tree_map over it.")
        sums = self.sums.map_buckets(lambda total, more: total * self.factor + more.to(total), values)
        return replace(self, _sums=sums, factor=torch.ones_like(self.factor))

    def __repr__(self) -> str:
        return f"Grads({len(self._sums)} weights, norm={float(self.norm):.6g}, skipped={bool(self.skipped)})"


def raw_sums(grads: Grads) -> Flat:
    """Give the sums as the kernels take them, which may be in 16 bits."""
    return grads._sums


def effects_of(grads: Grads) -> Effects:
    """Give the buffers and attributes that came with `grads`."""
    return grads._effects


def taken_at_scale(grads: Grads, scale: Tensor) -> Grads:
    """Mark `grads` as taken at another loss scale than their state's. The update goes on from that one."""
    return replace(grads, _scale=scale)


def scale_of(state: State, grads: Grads) -> Tensor:
    """Give the loss scale at which `grads` were taken for `state`."""
    if grads._scale is None:
        return state.scaler.scale
    return grads._scale


def require_fitting(state: State, grads: object) -> Grads:
    """Check what a `gradients` hook gave. It may have been taken at other weights, as in two-pass methods."""
    if not isinstance(grads, Grads) or grads._sums.layout != layout_of(state):
        raise StateError("A gradients hook must return the Grads that its inner hook gave, or some made from them.")
    return grads


def belonging_to(state: State, grads: Grads) -> Grads:
    """Mark `grads` as taken at `state`, before a user gets them."""
    return replace(grads, _origin=weakref.ref(state), _static=static_of(state))


def require_grads_of(state: State, grads: object) -> None:
    """Refuse anything but the `Grads` that were taken at `state`."""
    if not isinstance(grads, Grads):
        raise StateError(
            f"step.update takes Grads, not a {type(grads).__name__}. Get grads from step.gradients(state, batch), and "
            "change them with grads.with_values(values)."
        )
    origin = None
    if grads._origin:
        origin = grads._origin()
    if grads._static is not static_of(state) or not has_weights_of(state, origin):
        raise StateError(
            "These Grads were taken at another state. Update the state that step.gradients was given. To apply them "
            "elsewhere on purpose, write own.with_values(grads.values), where own are the Grads of this state."
        )


@uninterrupted
def _squares(sums: Flat, call: str) -> Tensor:
    world = sums.layout.mesh.world
    with Vote(world, call):
        own = totals.squares_by_weight(sums)
    return world.sum(own)
