"""A model's plain attributes as part of the state.

A state holds *edits*: how the attributes differ from the template's. They name objects by the template's own, so they
fit any working copy. A call applies them, finds what the model has changed, and puts the working copy back as it was.
"""

import io
import weakref
from collections.abc import Callable, Collection, Generator, Iterator, Mapping
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from fmpt._compat import copy_on_write, has_storage, is_inside_a_transform, own_buffers, own_parameters
from fmpt.errors import ModelError
from fmpt.model.copying import Memo, is_not_function, reachable, translated
from fmpt.model.snapshots import Snapshot, Watch
from fmpt.model.template import Template
from fmpt.runtime.lazy.tensor import LazyTensor

Bound = Mapping[int, Tensor]  # by the id of a placeholder, the weight or buffer that stands for it in this call


class Edit(NamedTuple):
    """One change that steps have made to an object of the model."""

    owner: Any  # an object of the template
    kind: str  # of the snapshot that made it
    values: dict[Any, Any]


Edits = tuple[Edit, ...]


class Attributes:
    """The plain attributes of one working copy, which `memo` has made from the model `template`."""

    def __init__(self, template: Any, memo: Memo, placeholders: Collection[int]) -> None:
        self._inward: dict[int, Any] = {}  # from the template's objects to the copy's
        self._outward: dict[int, Any] = {}
        for _, original in reachable(template, lambda value: id(value) in memo or isinstance(value, tuple)):
            twin = memo.get(id(original), original)
            if twin is not original:
                self._inward[id(original)] = twin
                self._outward[id(twin)] = original
        own = [twin for twin in self._inward.values() if id(twin) not in placeholders]
        self._watch = Watch(own)
        self._types = [(twin, type(twin)) for twin in own]
        self._snapshots: dict[tuple[int, str], Snapshot] = {}
        self._mutable: dict[int, Any] = {}
        for snapshot in self._watch.snapshots:
            self._snapshots[id(snapshot.owner), snapshot.kind] = snapshot
            self._mutable[id(snapshot.owner)] = snapshot.owner
        self._aliases = self._find_aliases(own, placeholders)
        # An iterator cannot be inspected or put back, so each call gets a copy, and is taken to have moved it.
        self._holds_an_iterator = any(map(_is_iterator, own))
        self._volatile = self._holds_an_iterator
        self._applied: Watch | None = None  # what `begin` has changed, as it left it
        self._untouched = False  # `edits` has found nothing to undo

    def begin(self, edits: Edits, bound: Callable[[], Bound]) -> None:
        """Bind the weights and buffers that are also kept in lists and the like, and apply a state's edits."""
        if not edits and not self._aliases:
            return
        tensors = bound()
        known = {**self._mutable, **tensors}
        aliased = translated([each.before for each in self._aliases], known, _for_a_call)
        for snapshot, contents in zip(self._aliases, aliased, strict=True):
            snapshot.write(contents)
        touched = [each.owner for each in self._aliases]

        known = {original: tensors.get(id(twin), twin) for original, twin in self._inward.items()}
        copies = translated([edit.values for edit in edits], known, _for_a_call)
        for edit, values in zip(edits, copies, strict=True):
            owner = self._inward[id(edit.owner)]
            self._snapshots[id(owner), edit.kind].apply(values)
            touched.append(owner)
        old = set(map(id, known.values()))
        new = reachable(copies, lambda value: id(value) not in old and is_not_function(value))
        for _, value in new:
            if id(value) not in old:
                touched.append(value)
        self._applied = Watch(touched)
        self._volatile = self._holds_an_iterator or any(map(_is_iterator, touched))

    def edits(self, old: Edits, bound: Callable[[], Bound], is_weight: Callable[[Tensor], bool]) -> Edits:
        """Give the edits that lead to the attributes as they are now.

        They are `old` itself if the call changed nothing.
        """
        changed = self._watch.changed()
        self._untouched = not changed
        if self._applied is not None and not self._volatile:
            applied = _keys(self._applied.snapshots)
            as_applied = applied - _keys(self._applied.changed())
            if as_applied == applied and _keys(changed) <= as_applied:
                return old
            edited = {(id(self._inward[id(edit.owner)]), edit.kind) for edit in old}
            only_bound = as_applied - edited  # `begin` put weights in these, and the model left them so
            changed = [each for each in changed if (id(each.owner), each.kind) not in only_bound]
        if not changed:
            return ()
        known = dict(self._outward)
        for placeholder, tensor in bound().items():
            known[id(tensor)] = self._outward[placeholder]
        changes = [snapshot.edit() for snapshot in changed]
        copies = translated(changes, known, lambda tensor: _kept(tensor, is_weight))
        edits = []
        for snapshot, values in zip(changed, copies, strict=True):
            edits.append(Edit(self._outward[id(snapshot.owner)], snapshot.kind, values))
        return tuple(edits)

    def restore(self) -> bool:
        """Undo the call. Gives whether that has worked: a module whose class was swapped stays so."""
        untouched = self._untouched
        self._untouched = False
        self._applied = None
        if untouched:
            return True
        changed = self._watch.changed()
        for snapshot in changed:
            snapshot.restore()
        return not changed or all(type(twin) is kind for twin, kind in self._types)

    def _find_aliases(self, own: list[Any], placeholders: Collection[int]) -> list[Snapshot]:
        """List the snapshots that each call must refill, other than of the dicts that `functional_call` binds."""
        registries = set()
        for twin in own:
            if isinstance(twin, nn.Module):
                registries.add(id(own_parameters(twin)))
                registries.add(id(own_buffers(twin)))
        aliases = []
        for snapshot in self._watch.snapshots:
            if id(snapshot.owner) not in registries and self._needs_new_contents(snapshot.before, placeholders):
                aliases.append(snapshot)
        return aliases

    def _needs_new_contents(self, contents: Any, placeholders: Collection[int]) -> bool:
        """Tell whether they hold a weight, a buffer or an iterator, directly or inside what cannot be changed."""
        for _, value in reachable(contents, lambda value: id(value) not in self._mutable and is_not_function(value)):
            target = value() if isinstance(value, weakref.ref) else value
            if id(target) in placeholders or _is_iterator(target):
                return True
        return False


def moved(edits: Edits, template: Template, old: torch.device, new: torch.device) -> Edits:
    """Copy `edits` for a state that goes from one device to another."""
    if not edits or old == new:
        return edits

    def move(tensor: Tensor) -> Tensor:
        if tensor.device == old:
            return tensor.to(new)
        return tensor

    known = {id(value): value for _, value in reachable(template.index.model, is_not_function)}
    return translated(edits, known, move)


def _is_iterator(value: Any) -> bool:
    return isinstance(value, Iterator) and not isinstance(value, io.IOBase | Generator)


def _keys(snapshots: list[Snapshot]) -> set[tuple[int, str]]:
    return {(id(each.owner), each.kind) for each in snapshots}


def _kept(tensor: Tensor, is_weight: Callable[[Tensor], bool]) -> Any:
    """A tensor that a step has left in an attribute, as the new state holds it."""
    if isinstance(tensor, LazyTensor) or is_inside_a_transform(tensor) or (tensor.requires_grad and is_weight(tensor)):
        return Expired()
    if isinstance(tensor, nn.Parameter):
        if tensor.grad is not None:
            raise ModelError(
                "The model made a new parameter during the step, which nothing would train. Run the model on one "
                "batch before step.init, so that it has them all."
            )
        return nn.Parameter(tensor.detach().clone(), tensor.requires_grad)
    if type(tensor) is Tensor and has_storage(tensor) and tensor.untyped_storage().nbytes() == tensor.nbytes:
        return copy_on_write(tensor.detach())
    return tensor.detach().clone()


def _for_a_call(tensor: Tensor) -> Tensor:
    """A tensor that a state holds in an attribute, as one call gets it."""
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(copy_on_write(tensor.detach()), tensor.requires_grad)
    if type(tensor) is Tensor and has_storage(tensor):
        return copy_on_write(tensor)
    return tensor.clone()


class Expired:
    """Takes the place of a view of a weight, which would show the old values and take no gradient."""

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        self.__torch_function__()

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise ModelError(
            "The model kept a view of a weight in an attribute, and used it in a later step. Each step has new "
            "weights, so take the view in every forward."
        )
