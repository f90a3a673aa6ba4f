"""Gradients that a script has touched. Each is a tensor of its own, and the next update reads whatever those hold."""

import contextlib
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fmpt.attached.views import view_of
from fmpt.errors import ModelError, listing
from fmpt.runtime.scopes import grad_mode
from fmpt.sharding.collectives import totals
from fmpt.sharding.layout.flat import Flat
from fmpt.sharding.layout.layout import Layout
from fmpt.state import edits_of, layout_of
from fmpt.step.grads import Effects, Grads, raw_sums

if TYPE_CHECKING:
    from fmpt.attached.holder import Holder


class Exposed(dict[str, Tensor]):
    """What `.grad` gives, by name. A weight that has no master has a whole tensor on each rank."""

    def __init__(self, holder: "Holder") -> None:
        super().__init__()
        self._holder = holder
        self._flat: Flat | None = None  # of which they are views, until the script puts others in their place
        self._views: dict[str, Tensor] = {}

    def add(self, name: str, term: Tensor) -> None:
        """Add to one gradient, in place as autograd does."""
        if name not in self:
            self[name] = term
            return
        with grad_mode(False):
            self[name].add_(term)

    def add_all(self, grads: Grads) -> None:
        """Add `grads`, whose buffers are spent by that."""
        with grad_mode(False):
            flat = raw_sums(grads).map_buckets(lambda total: total.float().mul_(grads.factor))
            used = [name for name, flag in zip(flat, grads.used.tolist(), strict=True) if flag]
            views = {name: self._view(flat, name) for name in used}
        if not self:
            self._flat = flat
            self._views = views
        for name, view in views.items():
            self.add(name, view)

    def as_grads(self, names: Collection[str]) -> Grads:
        """Give the gradients of the weights `names` in the form that an update takes, without a loss. Collective."""
        state = self._holder.stored
        layout = layout_of(state)
        with self._holder.meeting("optimizer.step") as vote:
            vote.same = "\n".join(f"a gradient for {name}" for name in sorted(names))
            _require_masters(set(names) - state.master.keys())
        sums = self._flattened(names)
        with self._holder.meeting("optimizer.step"):
            own = totals.squares(sums)
        squares = layout.mesh.world.sum(own)
        zero = torch.zeros((), device=layout.device)
        return Grads(
            _sums=sums,
            factor=zero + 1,
            norm=squares.sqrt().float(),
            used=torch.tensor([name in names for name in sums], device=layout.device),
            finite=squares.isfinite(),
            skipped=~squares.isfinite(),
            lr=zero,  # an update takes that of its state
            loss=zero,
            weight=zero,
            aux={},
            _effects=Effects(dict(state.buffers), edits_of(state)),
        )

    @contextlib.contextmanager
    def carried(self) -> Iterator[None]:
        """Give the scope in which the holder lays its state out anew, and lay the gradients out alike. Collective."""
        old = self._flattened(self.keys() & self._holder.stored.master.keys())
        yield
        layout = layout_of(self._holder.stored)
        new = _zeros(layout)
        for bucket in old.layout.trainable:
            for weight, full in old.full_tensors(bucket):
                new.fill(layout.named[weight.name], full.__getitem__)
        for name in self.keys() & (new.keys() - old.keys()):
            new.fill(layout.named[name], self[name].__getitem__)
        self._flat = new
        self._views = {name: self._view(new, name) for name in new if name in self}
        self.update(self._views)

    def _view(self, flat: Flat, name: str) -> Tensor:
        return view_of(self._holder, lambda: flat, name, f"The .grad of {name}")

    def _flattened(self, names: Collection[str]) -> Flat:
        """Lay gradients out like the masters. Those that are still all the views of one `Flat` need no copy."""
        is_intact = set(names) == self._views.keys() and all(self[name] is self._views[name] for name in names)
        if is_intact and self._flat is not None:
            return self._flat
        with grad_mode(False):
            flat = _zeros(layout_of(self._holder.stored))
            for name in flat:
                if name in names:
                    self._view(flat, name).copy_(self[name])
        return flat


def average(terms: dict[str, Tensor], layout: Layout) -> None:
    """Replace each whole gradient in `terms` by its mean over the ranks, some of which may lack it. Collective."""
    world = layout.mesh.world
    if world.size == 1:
        return
    for name in world.union(terms):
        if name not in terms:
            terms[name] = torch.zeros(layout.named[name].shape, device=layout.device)
        terms[name].copy_(world.sum(terms[name].float().contiguous()) / world.size)


def _zeros(layout: Layout) -> Flat:
    sizes = [layout.size(bucket, "master") for bucket in layout.trainable]
    return Flat(layout, "master", [torch.zeros(size, device=layout.device) for size in sizes])


def _require_masters(without: Collection[str]) -> None:
    if without:
        raise ModelError(
            f"{listing(sorted(without), 4)} got a first gradient in the training step that also updates it. Set "
            "requires_grad, and add it to the optimizer, before that step begins."
        )
