"""What `.grad` gives for an attached model, from a backward until it is zeroed.

Gradients stay in the form that the kernels take, with one factor for unscaling and clipping, until a script touches
one. Then they are *exposed*: each is a tensor of its own, and the next update reads whatever those hold.
"""

import contextlib
import dataclasses
import math
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fmpt._compat import is_in_backward
from fmpt.attached.parameters import AttachedParameter
from fmpt.attached.unsummed import Unsummed
from fmpt.attached.views import view_of
from fmpt.errors import ConfigError, ModelError, listing
from fmpt.runtime.scopes import grad_mode
from fmpt.sharding.collectives import totals
from fmpt.sharding.comm.group import VoteResult
from fmpt.sharding.layout.flat import Flat
from fmpt.sharding.layout.layout import Layout
from fmpt.state import edits_of, layout_of
from fmpt.step.grads import Effects, Grads, belonging_to, raw_sums

if TYPE_CHECKING:
    from fmpt.attached.holder import Holder


class Gradients:
    """The gradients of one attached model. Each is the sum of what `_summed` or `_exposed` has, and of the rest."""

    def __init__(self, holder: "Holder") -> None:
        self.holder = holder
        self.unsummed: Unsummed | None = None
        self.local: dict[str, Tensor] = {}  # whole, of this rank's rows, and taken outside the buckets
        self.scale_of_backward: Tensor | float | None = None  # while a call's runs
        self.backwards = 0
        self.has_reached_others = False  # whether a backward has reached tensors that are not the model's
        self._summed: Grads | None = None  # over the ranks. Once they are exposed, it has only their loss and aux.
        self._exposed: dict[str, Tensor] | None = None
        self._flat: Flat | None = None  # that exposed tensors are views of, unless the script has put others there
        self._views: dict[str, Tensor] = {}
        self._differ_by_rank = False  # the exposed ones hold terms that the other ranks lack
        self._overflowed: Tensor | None = None  # under a loss scale. Clamping the values afterwards cures nothing.

    @property
    def has_unsummed(self) -> bool:
        """Whether a backward has run since the ranks last summed their gradients."""
        return self.unsummed is not None and self.unsummed.has_terms

    def names(self) -> set[str]:
        """Name the weights that may have a gradient."""
        names = {*self.local, *(self._exposed or ())}
        if self.has_unsummed or (self._summed is not None and self._exposed is None):
            names.update(self.holder.stored.master)
        return names

    def get(self, name: str) -> Tensor | None:
        """Give a weight's `.grad`. In the middle of an accumulation, that is collective where gradients are sharded."""
        if self._is_empty():
            return None
        return self._current(name).get(name)

    def put(self, name: str, grad: Tensor | None) -> None:
        """Set a weight's `.grad`."""
        if grad is None:
            self.drop([name])
            return
        shape = self.holder.weights.parameters[name].shape
        if not isinstance(grad, Tensor) or grad.shape != shape or grad.is_sparse:
            raise ModelError(f"The .grad of {name} must be None, or a dense tensor of shape {list(shape)}.")
        self._current(name)[name] = grad

    def drop(self, names: Collection[str]) -> None:
        """Set the `.grad` of the weights `names` to None."""
        if self._is_empty():
            return
        if self.names().issubset(names):
            self.clear()
            return
        exposed = self._current(next(iter(names), ""))
        for name in names:
            exposed.pop(name, None)

    def clear(self) -> None:
        """Set every `.grad` to None. It needs no other rank."""
        if self.unsummed is not None:
            self.unsummed.reducer.discard()
        self.unsummed = self._summed = self._exposed = self._flat = self._overflowed = None
        self.local = {}
        self._views = {}
        self._differ_by_rank = False

    def take(self, names: Collection[str]) -> Grads | None:
        """Give the gradients for an update of the weights `names`, or None if they have none. Collective."""
        self._agree("optimizer.step")
        state = self.holder.state
        if self._summed is not None and self._exposed is None and set(state.master).issubset(names):
            grads = self._summed
        else:
            taken = {name: grad for name, grad in self._current("").items() if name in names}
            if not taken:
                return None
            grads = self._as_grads(taken)
        self._overflowed = None
        return belonging_to(state, grads)

    def clip(self, parameters: list[Tensor], max_norm: float, norm_type: float) -> Tensor:
        """Do what `torch.nn.utils.clip_grad_norm_` does. Collective."""
        self._agree("clip_grad_norm_")
        grads = self._summed
        if grads is None or self._exposed is not None or norm_type != 2 or not self._are_all(parameters):
            return torch.nn.utils.clip_grad_norm_(parameters, max_norm, norm_type)
        if max_norm < math.inf:
            self._summed = grads.times((max_norm / (grads.norm + 1e-6)).clamp(max=1))
        return grads.norm

    def add_local(self, name: str, grad: Tensor) -> None:
        """Add a whole gradient of this rank's rows, which no bucket has taken."""
        scale = self.scale_of_backward
        grad = grad.detach().to_dense().float() / (1.0 if scale is None else scale)
        if name in self.local:
            grad += self.local[name]
        self.local[name] = grad

    def numbers(self) -> dict[str, float]:
        """Give what this rank brings to the vote before `add_summed`."""
        return {"local": bool(self.local) or self._differ_by_rank}

    def add_summed(self, grads: Grads | None, vote: VoteResult) -> None:
        """Add what the ranks have summed in their buckets, and average what they hold besides. Collective."""
        self.unsummed = None
        if vote.any("local"):
            self._average_local_terms()
        if grads is None:
            return
        if self._layout.policy.loss_scale is None:
            earlier = self._overflowed
            self._overflowed = ~grads.finite if earlier is None else earlier | ~grads.finite
        if self._summed is None and not self._exposed:
            self._exposed = None
        else:
            self._expose()
            self._add_all(grads)
        self._summed = grads

    @contextlib.contextmanager
    def carried(self) -> Iterator[None]:
        """Give the scope in which the holder lays its state out anew, and keep the gradients through it. Collective."""
        self._agree("a change of the trained weights")
        exposed = dict(self._current(""))
        old_layout = self._layout
        if not exposed:
            self.clear()
            yield
            return
        old = self._flattened({name: grad for name, grad in exposed.items() if name in self.holder.stored.master})
        yield
        new = _zeros(self._layout)
        for bucket in old_layout.trainable:
            for weight, full in old.full_tensors(bucket):
                new.fill(self._layout.named[weight.name], full.__getitem__)
        for name in exposed.keys() & (new.keys() - old.keys()):
            new.fill(self._layout.named[name], exposed[name].__getitem__)
        self._flat = new
        self._views = {name: self._view(new, name) for name in new if name in exposed}
        self._exposed = exposed | self._views

    @property
    def _layout(self) -> Layout:
        return layout_of(self.holder.stored)

    def _is_empty(self) -> bool:
        return self._summed is None and not (self._exposed or self.local or self.has_unsummed)

    def _are_all(self, parameters: list[Tensor]) -> bool:
        """Tell whether `parameters` are those that have a gradient, and no others."""
        names = set()
        for parameter in parameters:
            if type(parameter) is AttachedParameter and parameter.fmpt_holder is self.holder:
                names.add(parameter.fmpt_name)
            elif parameter.grad is not None:
                return False
        return names.issuperset(self.holder.stored.master)

    def _agree(self, what: str) -> None:
        """Complete the sums. If one rank has exposed its gradients all do, so that they round alike from here on."""
        with self.holder.meeting(what) as vote:
            is_incomplete = self.has_unsummed or self.numbers()["local"]
            vote.submit(incomplete=is_incomplete, exposed=self._exposed is not None)
        if vote.result.any("incomplete"):
            self.holder.sum_over_ranks()
        if vote.result.any("exposed"):
            self._expose()

    def _current(self, name: str) -> dict[str, Tensor]:
        """Give the exposed gradients, with all terms in them."""
        if is_in_backward():
            raise ModelError(
                f"The .grad of {name} was used in the middle of backward, and is complete only after it. Use the "
                "gradient that register_hook gives, or wait until backward has ended."
            )
        if self.has_unsummed and self.holder.has_own_weight:
            raise ConfigError(
                f"The .grad of {name} was used before the last batch of an update. With weight=, it depends on the "
                "weights of the batches that follow. Use it after the last backward, or leave weight= out."
            )
        if self.has_unsummed or self.local:
            if self._are_whole_on_each_rank():
                self._take_in_local_terms()
            else:
                self.holder.sum_over_ranks()
        return self._expose()

    def _are_whole_on_each_rank(self) -> bool:
        return "master" not in self._layout.sharded and self._layout.mesh.tp == 1

    def _expose(self) -> dict[str, Tensor]:
        if self._exposed is None:
            self._exposed = {}
            if self._summed is not None:
                self._add_all(self._summed)
        return self._exposed

    def _add_all(self, grads: Grads) -> None:
        """Add `grads` to the exposed ones. Their buffers are spent."""
        with grad_mode(False):
            flat = raw_sums(grads).map_buckets(lambda total: total.float().mul_(grads.factor))
            used = [name for name, flag in zip(flat, grads.used.tolist(), strict=True) if flag]
            views = {name: self._view(flat, name) for name in used}
        if not self._exposed:
            self._flat = flat
            self._views = views
        for name, view in views.items():
            self._add(name, view)

    def _add(self, name: str, term: Tensor) -> None:
        exposed = self._expose()
        if name not in exposed:
            exposed[name] = term
            return
        with grad_mode(False):
            exposed[name].add_(term)

    def _view(self, flat: Flat, name: str) -> Tensor:
        return view_of(self.holder, lambda: flat, name, f"The .grad of {name}")

    def _take_in_local_terms(self) -> None:
        """Show this rank's own gradients, as DDP does before it has averaged them."""
        if self.unsummed is not None and self.unsummed.has_terms:
            self.unsummed.has_terms = False
            with grad_mode(False):
                for name, values in self.unsummed.take_out():
                    self._add(name, values.float().div_(self.holder.stored.scaler.scale))
        while self.local:
            self._add(*self.local.popitem())
        self._differ_by_rank = self._layout.mesh.ranks > 1

    def _average_local_terms(self) -> None:
        if not self._are_whole_on_each_rank():
            self._average(self.local)
        while self.local:
            self._add(*self.local.popitem())
        if self._are_whole_on_each_rank():
            self._average(self._expose())
        self._differ_by_rank = False

    def _average(self, terms: dict[str, Tensor]) -> None:
        """Replace each of `terms` by its mean over the ranks, some of which may lack it."""
        layout = self._layout
        world = layout.mesh.world
        if world.size == 1:
            return
        for name in world.union(terms):
            if name not in terms:
                terms[name] = torch.zeros(layout.named[name].shape, device=layout.device)
            terms[name].copy_(world.sum(terms[name].float().contiguous()) / world.size)

    def _flattened(self, taken: dict[str, Tensor]) -> Flat:
        """Lay gradients out like the masters. Those that are still the views of one `Flat` need no copy."""
        is_intact = taken.keys() == self._views.keys() and all(taken[name] is self._views[name] for name in taken)
        if is_intact and self._flat is not None:
            return self._flat
        with grad_mode(False):
            flat = _zeros(self._layout)
            for name in flat:
                if name in taken:
                    self._view(flat, name).copy_(taken[name])
        return flat

    def _as_grads(self, taken: dict[str, Tensor]) -> Grads:
        state = self.holder.stored
        layout = self._layout
        if thawed := sorted(taken.keys() - state.master.keys()):
            raise ModelError(
                f"{listing(thawed, 4)} got a first gradient in the training step that also updates it. Set "
                "requires_grad, and add it to the optimizer, before that step begins."
            )
        with self.holder.meeting("optimizer.step") as vote:
            vote.same = "\n".join(f"a gradient for {name}" for name in sorted(taken))
        sums = self._flattened(taken)
        with self.holder.meeting("optimizer.step"):
            own = totals.squares(sums)
        squares = layout.mesh.world.sum(own)
        finite = squares.isfinite()
        if self._overflowed is not None:
            finite = finite & ~self._overflowed
        one = torch.ones((), device=layout.device)
        grads = Grads(
            _sums=sums,
            factor=one,
            norm=squares.sqrt().float(),
            used=torch.tensor([name in taken for name in sums], device=layout.device),
            finite=finite,
            skipped=~finite,
            lr=one,  # the update takes its state's
            loss=one * 0,
            weight=one * 0,
            aux={},
            _effects=Effects(dict(state.buffers), edits_of(state)),
        )
        if self._summed is None:
            return grads
        return dataclasses.replace(grads, loss=self._summed.loss, weight=self._summed.weight, aux=self._summed.aux)


def _zeros(layout: Layout) -> Flat:
    sizes = [layout.size(bucket, "master") for bucket in layout.trainable]
    return Flat(layout, "master", [torch.zeros(size, device=layout.device) for size in sizes])
