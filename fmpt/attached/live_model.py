"""The user's own model in the place of a working copy, for front ends whose hooks and logging need that very object.

Only its weights are the state's. Its attributes, buffers, modes and random numbers are its own, as in plain PyTorch.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from fmpt._compat import own_buffers, own_children, own_parameters
from fmpt.model.addressed import Addressed
from fmpt.model.attributes import Edits
from fmpt.model.bitsandbytes import ordinary_for_now
from fmpt.model.index import ModelIndex
from fmpt.runtime import rng
from fmpt.runtime.lazy.source import changed_in_place
from fmpt.runtime.scopes import NOTHING, Scope, shadowed
from fmpt.sharding.layout.layout import Layout


class Home:
    """Where the calls on an attached state run. During one, `bound` has its weights by name."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.as_ordinary = ordinary_for_now(model)
        self.bound: Mapping[str, Tensor] = {}

    def working_copy(self, layout: Layout, prepare: Callable[[Any, Layout], Any]) -> "OwnModel":
        with self.as_ordinary():
            return OwnModel(self, layout, prepare)


class OwnModel:
    """Has the interface of a `WorkingCopy`. What `prepare` does to the model is in force only during a call."""

    def __init__(self, home: Home, layout: Layout, prepare: Callable[[Any, Layout], Any]) -> None:
        self._home, self._layout, self._unprepared = home, layout, ModelIndex(home.model)
        self._prepared = _recorded(self._unprepared, lambda: prepare(home.model, layout))
        with self._as_prepared():
            self.index = ModelIndex(home.model)
        slots = [slot for slot in self._unprepared.weight_slots() if slot.name in layout.named]
        self._slots = [(own_parameters(slot.module), slot.key, layout.named[slot.name].index) for slot in slots]
        self._names = [weight.name for weight in layout.weights]
        self._buffer_slots = list(self._unprepared.buffer_slots())
        self._replaced: int | None = None
        self.checked: weakref.WeakSet[Any] = weakref.WeakSet()
        self.hooked: tuple[object, set[str]] = None, set()
        self.addressed = {training: Addressed(training) for training in (False, True)}

    def call(
        self, function: Callable[[Any], Any], weights: Sequence[Tensor], buffers: Mapping[str, Tensor], edits: Edits
    ) -> Any:
        with self._home.as_ordinary(), self._as_prepared():
            before = [owner[key] for owner, key, _ in self._slots]
            for owner, key, at in self._slots:
                owner[key] = weights[at]
            self._home.bound, self._replaced = dict(zip(self._names, weights, strict=True)), None
            try:
                return function(self._home.model)
            finally:
                self._home.bound = {}
                for (owner, key, at), original in zip(self._slots, before, strict=True):
                    if owner.get(key) is not weights[at] and owner.get(key) is not original:
                        self._replaced = at
                    owner[key] = original

    def module(self, name: str) -> nn.Module:
        return self._unprepared.modules[name]

    def in_eval_mode(self) -> Scope:
        return NOTHING

    def random_numbers(self) -> Scope:
        """The process's own, unless several ranks compute on the same rows and so must draw alike."""
        mesh = self._layout.mesh
        if mesh.ranks > mesh.data_ranks:
            return rng.borrowed(self._layout.device)
        return contextlib.nullcontext(lambda key: None)

    def buffers(self) -> dict[str, Any]:
        return {slot.name: own_buffers(slot.module).get(slot.key) for slot in self._buffer_slots}

    def edits(self, old: Edits, layout: Layout, is_weight: Callable[[Tensor], bool]) -> Edits:
        if self._replaced is not None:
            raise changed_in_place(self._names[self._replaced])
        return old

    def restore(self) -> bool:
        return True

    @contextlib.contextmanager
    def _as_prepared(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for owner, changes in self._prepared:
                stack.enter_context(shadowed(owner, changes))
            yield


def _recorded(index: ModelIndex, change: Callable[[], object]) -> list[tuple[dict, dict]]:
    """What `change` does to the modules' attributes and children, which is undone."""
    owners = [owner for module in set(index.modules.values()) for owner in (vars(module), own_children(module))]
    copies = list(map(dict, owners))
    found: list[tuple[dict, dict]] = []
    try:
        change()
    finally:
        for owner, before in zip(owners, copies, strict=True):
            if changes := {key: value for key, value in owner.items() if key not in before or before[key] is not value}:
                found.append((owner, changes))
                owner.clear()
                owner.update(before)
    return found
