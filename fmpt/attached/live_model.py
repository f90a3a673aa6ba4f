"""The user's own model in the place of a working copy, for front ends whose hooks and logging need that very object.

Only its weights are the state's. Its attributes, buffers, modes and random numbers are its own, as in plain PyTorch.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from fmpt._compat import own_buffers, own_children, own_parameters
from fmpt.model.attributes import Edits
from fmpt.model.bitsandbytes import ordinary_for_now
from fmpt.model.index import ModelIndex
from fmpt.model.runnable import Prepare, Runnable
from fmpt.runtime import rng
from fmpt.runtime.lazy.source import changed_in_place
from fmpt.runtime.scopes import NOTHING, Scope, patched
from fmpt.sharding.layout.layout import Layout


class LiveModel:
    """Where the calls on an attached state run. During one, `bound` has its weights by name."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.as_ordinary = ordinary_for_now(model)
        self.bound: Mapping[str, Tensor] = {}

    @property
    def is_in_a_call(self) -> bool:
        """Whether a call has bound the state's weights."""
        return bool(self.bound)

    def runnable(self, layout: Layout, prepare: Prepare) -> Runnable:
        """Prepare the model for the calls of one layout."""
        with self.as_ordinary():
            return _PreparedLiveModel(self, layout, prepare)


class _PreparedLiveModel(Runnable):
    """The user's model, for the calls of one layout. What `prepare` does to it is in force only during a call."""

    def __init__(self, live: LiveModel, layout: Layout, prepare: Prepare) -> None:
        super().__init__()
        self._live = live
        self._layout = layout
        self._unprepared = ModelIndex(live.model)
        self._prepared = _recorded(self._unprepared, lambda: prepare(live.model, layout))
        with self._as_prepared():
            self.index = ModelIndex(live.model)
        self._refs: list[tuple[dict, str, int]] = []  # a module's parameters, a key, and which weight
        for ref in self._unprepared.weight_refs():
            if ref.name in layout.named:
                self._refs.append((own_parameters(ref.module), ref.key, layout.named[ref.name].index))
        self._names = [weight.name for weight in layout.weights]
        self._buffer_refs = list(self._unprepared.buffer_refs())
        self._replaced: int | None = None
        self._weights: Sequence[Tensor] = ()

    def bind(self, weights: Sequence[Tensor], buffers: Mapping[str, Tensor], edits: Edits) -> Any:
        """Take the weights alone. Gives the user's model."""
        self._weights = weights
        return self._live.model

    def call(self, function: Callable[[], None]) -> None:
        """Run `function` while the model is prepared, and holds the call's weights in the place of its own."""
        weights = self._weights
        self._weights = ()
        with self._live.as_ordinary(), self._as_prepared():
            before = [owner[key] for owner, key, _ in self._refs]
            for owner, key, at in self._refs:
                owner[key] = weights[at]
            self._live.bound = dict(zip(self._names, weights, strict=True))
            self._replaced = None
            try:
                function()
            finally:
                self._live.bound = {}
                for (owner, key, at), original in zip(self._refs, before, strict=True):
                    if owner.get(key) is not weights[at] and owner.get(key) is not original:
                        self._replaced = at
                    owner[key] = original

    def module(self, name: str) -> nn.Module:
        """Find a module by its name in the user's model."""
        return self._unprepared.modules[name]

    def in_eval_mode(self) -> Scope:
        """Leave the modes alone: the front end sets them."""
        return NOTHING

    def random_numbers(self) -> Scope:
        """Leave the process's generators alone, unless several ranks compute on the same rows and must draw alike."""
        mesh = self._layout.mesh
        if mesh.ranks > mesh.data_ranks:
            return rng.borrowed(self._layout.device)
        return contextlib.nullcontext(lambda key: None)

    def buffers(self) -> dict[str, Any]:
        """Give the model's own buffers."""
        return {ref.name: own_buffers(ref.module).get(ref.key) for ref in self._buffer_refs}

    def edits(self, old: Edits, is_weight: Callable[[Tensor], bool]) -> Edits:
        """Refuse a weight that the call replaced. The model keeps its own attributes, so there are no new edits."""
        if self._replaced is not None:
            raise changed_in_place(self._names[self._replaced])
        return old

    def restore(self) -> bool:
        """Do nothing, since `call` has already put the model back."""
        return True

    @contextlib.contextmanager
    def _as_prepared(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for owner, changes in self._prepared:
                stack.enter_context(patched(owner, changes))
            yield


def _recorded(index: ModelIndex, change: Callable[[], object]) -> list[tuple[dict, dict]]:
    """Record what `change` does to the modules' attributes and children, and undo it."""
    owners: list[dict] = []
    for module in set(index.modules.values()):
        owners += [vars(module), own_children(module)]
    copies = list(map(dict, owners))
    found: list[tuple[dict, dict]] = []
    try:
        change()
    finally:
        for owner, before in zip(owners, copies, strict=True):
            changes = {}
            for key, value in owner.items():
                if key not in before or before[key] is not value:
                    changes[key] = value
            if changes:
                found.append((owner, changes))
                owner.clear()
                owner.update(before)
    return found
