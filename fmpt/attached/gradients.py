"""What `.grad` gives for an attached model, from a backward until it is zeroed.

Gradients stay in the form that the kernels take, with one factor for unscaling and clipping, until a script touches
one. Then they are *exposed*.
"""

import dataclasses
import math
from collections.abc import Collection
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fmpt._compat import is_in_backward
from fmpt.attached.exposed import Exposed, average
from fmpt.attached.parameters import AttachedParameter
from fmpt.attached.unsummed import Unsummed
from fmpt.errors import ConfigError, ModelError
from fmpt.runtime.scopes import NOTHING, Scope, grad_mode
from fmpt.sharding.comm.group import VoteResult
from fmpt.sharding.layout.layout import Layout
from fmpt.state import layout_of
from fmpt.step.grads import Grads, belonging_to

if TYPE_CHECKING:
    from fmpt.attached.holder import Holder

_USED = "has used the gradients"


class Gradients:
    """The gradients of one attached model. Each is the sum of what `_summed` or `_exposed` has, and of the rest."""

    def __init__(self, holder: "Holder") -> None:
        self.holder = holder
        self.unsummed: Unsummed | None = None
        self.local: dict[str, Tensor] = {}  # whole, of this rank's rows, and taken outside the buckets
        self.scale_of_backward: Tensor | float | None = None  # while a call's runs
        self._summed: Grads | None = None  # over the ranks. Once they are exposed, it has only their loss and aux.
        self._exposed: Exposed | None = None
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
            names.update(self._layout.trained_names)
        return names

    def get(self, name: str) -> Tensor | None:
        """Give a weight's `.grad`. In the middle of an accumulation, that is collective where gradients are sharded."""
        if self._is_empty():
            return None
        grad = self._current(name).get(name)
        if grad is not None and (tries := self.holder.retries.running):
            tries.read.add(name)
        return grad

    def put(self, name: str, grad: Tensor | None) -> None:
        """Set a weight's `.grad`."""
        if grad is None:
            self.drop([name])
            return
        shape = self.holder.weights.parameters[name].shape
        if not isinstance(grad, Tensor) or grad.shape != shape or grad.is_sparse:
            raise ModelError(f"The .grad of {name} must be None, or a dense tensor of shape {list(shape)}.")
        self.holder.retries.forbid(_USED)
        self._current(name)[name] = grad

    def drop(self, names: Collection[str]) -> None:
        """Set the `.grad` of the weights `names` to None."""
        if tries := self.holder.retries.running:
            tries.read.difference_update(names)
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
        self.unsummed = self._summed = self._exposed = self._overflowed = None
        self.local = {}
        self._differ_by_rank = False

    def drop_after_an_error(self, error: BaseException, had_some: bool) -> None:
        """Ranks stop at different places after an error, and free their sums to follow each other."""
        if self._layout.mesh.ranks == 1:
            return
        self.unsummed = None
        self.clear()
        if had_some:
            error.add_note("The gradients of this step's earlier batches were dropped too. Start the step again.")

    def take(self, names: Collection[str]) -> Grads | None:
        """Give the gradients for an update of the weights `names`, or None if they have none. Collective."""
        self._agree("optimizer.step")
        state = self.holder.state
        if self._summed is not None and self._exposed is None and self._layout.trained_names.issubset(names):
            grads = self._summed
        else:
            taken = self._current("").keys() & set(names)
            if not taken:
                return None
            grads = self._with_what_was_summed(self._expose().as_grads(taken))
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
        self.holder.retries.forbid("has added a gradient outside a training step's backward")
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
        self.holder.retries.forbid("has ended a backward after which the ranks summed their gradients")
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
            self._expose().add_all(grads)
        self._summed = grads

    def carried(self) -> Scope:
        """Give the scope in which the holder lays its state out anew, and keep the gradients through it. Collective."""
        self._agree("a change of the trained weights")
        if self._current(""):
            return self._expose().carried()
        self.clear()
        return NOTHING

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
        return names >= self._layout.trained_names

    def _agree(self, what: str) -> None:
        """Complete the sums. If one rank has exposed its gradients all do, so that they round alike from here on."""
        self.holder.retries.forbid(_USED)
        with self.holder.meeting(what) as vote:
            is_incomplete = self.has_unsummed or self.numbers()["local"]
            vote.submit(incomplete=is_incomplete, exposed=self._exposed is not None)
        if vote.result.any("incomplete"):
            self.holder.sum_over_ranks()
        if vote.result.any("exposed"):
            self._expose()

    def _current(self, name: str) -> Exposed:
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
            self.holder.retries.forbid(_USED)
            if self._are_whole_on_each_rank():
                self._take_in_local_terms()
            else:
                self.holder.sum_over_ranks()
        return self._expose()

    def _are_whole_on_each_rank(self) -> bool:
        mesh = self._layout.mesh
        return "master" not in self._layout.sharded and mesh.ranks == mesh.data_ranks and mesh.ep == 1

    def _expose(self) -> Exposed:
        if self._exposed is None:
            self._exposed = Exposed(self.holder)
            if self._summed is not None:
                self._exposed.add_all(self._summed)
        return self._exposed

    def _take_in_local_terms(self) -> None:
        """Show this rank's own gradients, as DDP does before it has averaged them."""
        if self.unsummed is not None and self.unsummed.has_terms:
            self.unsummed.has_terms = False
            with grad_mode(False):
                for name, values in self.unsummed.take_out():
                    self._expose().add(name, values.float().div_(self.holder.stored.scaler.scale))
        self._expose_local()
        self._differ_by_rank = self._layout.mesh.ranks > 1

    def _average_local_terms(self) -> None:
        if self._are_whole_on_each_rank():
            self._expose_local()
            average(self._expose(), self._layout)
        else:
            average(self.local, self._layout)
            self._expose_local()
        self._differ_by_rank = False

    def _expose_local(self) -> None:
        while self.local:
            self._expose().add(*self.local.popitem())

    def _with_what_was_summed(self, grads: Grads) -> Grads:
        """Give exposed gradients the loss and aux of the last backward, and any overflow since the last update."""
        if self._summed is not None:
            grads = dataclasses.replace(grads, loss=self._summed.loss, weight=self._summed.weight, aux=self._summed.aux)
        if self._overflowed is None:
            return grads
        finite = grads.finite & ~self._overflowed
        return dataclasses.replace(grads, finite=finite, skipped=~finite)
