"""Finds the parameters that a loss differentiates though no state holds them, and keeps their `.grad` as it was.

Such a gradient would be one rank's, times the loss scale, and would add up for ever with no optimizer to apply it.
"""

import contextlib
import warnings
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from fmpt._compat import as_plain_tensors
from fmpt.errors import listing
from fmpt.model.closures import modules_and_tensors
from fmpt.model.guards import ParameterProxy, nodes_behind
from fmpt.model.runnable import Bound
from fmpt.runtime.scopes import NOTHING, Scope


class Outsiders:
    """The tensors outside the state that one step's backward may reach.

    Each call's arguments are searched. The loss's closure and its graph take longer, and are searched in calls 1, 2, 4,
    8 and so on. What the closure holds is watched from then on, however late it is first used.
    """

    def __init__(self) -> None:
        self._watched: dict[int, tuple[weakref.ref[Tensor], str]] = {}  # by id, each with words for its owner
        self._searched: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._reported: set[str] = set()
        self._calls = 0
        self._searches_the_graph = False

    def begin(self, loss_fn: Any, args: Sequence[Any]) -> None:
        """Look for outsiders before a call's first forward pass, so that none of the loss's own tensors is one."""
        self._calls += 1
        if self._calls.bit_count() == 1:
            self._searches_the_graph = True
            self._searched.clear()
            self._search([loss_fn])
        if args:
            self._search(args)

    def without_gradients(self, roots: Iterable[Tensor], bound: Bound) -> Scope:
        """Give the scope of a backward from `roots`. It warns of any outsider that gets a gradient, and drops that."""
        if self._searches_the_graph:
            self._searches_the_graph = False
            self._search_the_graph(roots, bound)
        if not self._watched:
            return NOTHING
        return self._gradients_dropped()

    def _search(self, roots: Iterable[Any]) -> None:
        for found in modules_and_tensors(roots):
            if isinstance(found, Tensor):
                if isinstance(found, nn.Parameter) or (found.requires_grad and found.is_leaf):
                    self._watch(found, _described(found))
            elif found not in self._searched:
                self._searched.add(found)
                for weight in found.parameters():
                    self._watch(weight, f"a {type(found).__name__} module")

    def _search_the_graph(self, roots: Iterable[Tensor], bound: Bound) -> None:
        own = set(map(id, bound.binding.weights))
        if isinstance(bound.model, nn.Module):  # one that it has just made is refused later, by its gradient
            own.update(map(id, bound.model.parameters()))
        for root in roots:
            for node in nodes_behind(root):
                leaf = getattr(node, "variable", None)
                if isinstance(leaf, nn.Parameter) and id(leaf) not in own:
                    self._watch(leaf, _described(leaf))

    def _watch(self, tensor: Tensor, owner: str) -> None:
        if isinstance(tensor, ParameterProxy):  # it is guarded, or stands for a weight of the state
            return
        known = self._watched.get(id(tensor))
        if known is None or known[0]() is not tensor:
            self._watched[id(tensor)] = weakref.ref(tensor), owner

    @contextlib.contextmanager
    def _gradients_dropped(self) -> Iterator[None]:
        put_aside = []
        with as_plain_tensors():
            for key, (reference, owner) in list(self._watched.items()):
                tensor = reference()
                if tensor is None:
                    del self._watched[key]
                elif tensor.requires_grad:
                    put_aside.append((tensor, tensor.grad, owner))
                    tensor.grad = None
        reached = set()
        try:
            yield
        finally:
            with as_plain_tensors():
                for tensor, before, owner in put_aside:
                    if tensor.grad is not None:
                        reached.add(owner)
                    tensor.grad = before
        self._report(reached - self._reported)

    def _report(self, owners: set[str]) -> None:
        if not owners:
            return
        self._reported |= owners
        warnings.warn(
            f"The loss uses {listing(sorted(owners), 4)}, which the state does not hold, so it is not trained and gets "
            'no .grad. To train it, make it part of the model: step.init({"model": model, "head": head}). To keep it '
            "fixed, call requires_grad_(False) on it.",
            stacklevel=2,
        )


def _described(tensor: Tensor) -> str:
    with as_plain_tensors():
        return f"a trainable tensor of shape {list(tensor.shape)}"
