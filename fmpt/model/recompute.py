"""Runs a block again in backward, with the random numbers, arguments, buffers and attributes that it first saw."""

import contextlib
import copy
import functools
import operator
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fmpt._compat import any_transform_is_on, own_children, version
from fmpt.errors import ModelError
from fmpt.model.blocks import Block
from fmpt.model.copying import VALUES, attributes_of, slots_of
from fmpt.model.huggingface import caches
from fmpt.model.snapshots import Snapshot, snapshots_of
from fmpt.runtime.scopes import NOTHING, Scope
from fmpt.runtime.twisters import replayed_by_checkpoints

_CONTAINERS = {dict, OrderedDict, list, set, deque}
_PLAIN = frozenset(VALUES)
_LONGEST = 4096  # members of a container. A longer one is taken for constant data.

Fetch = Callable[[], Tensor]  # gives back the values of a tensor that was saved


def may_recompute() -> bool:
    """Tell whether a backward may follow. It could not enter a transform of torch.func again."""
    return torch.is_grad_enabled() and not any_transform_is_on()


def recomputed(
    inner: Callable[[Block, tuple, dict], Any],
    block: Block,
    args: tuple,
    kwargs: dict,
    save: Callable[[Tensor], Fetch | None] = lambda tensor: None,
    snapshot: "BlockSnapshot | None" = None,
) -> Any:
    """Run `inner(block, args, kwargs)`, keep only its inputs, and run it again in backward.

    `save` sees each tensor among the arguments. Where it gives a function, only that is kept. Runs of a block that
    does not change may share a `snapshot` of it.
    """
    if not may_recompute():
        return inner(block, args, kwargs)
    taken, fetches = _offered_to(save, (args, kwargs))
    places = [object() for _ in taken]
    unused = [(args, kwargs)]  # the first run takes these out, so that autograd does not keep what it adds to them
    copies = dict(zip(map(id, taken), places, strict=True))
    saved_arguments = _snapshot((args, kwargs), copies)
    saved_block = snapshot or BlockSnapshot(block.module)

    def run(*tensors: Tensor) -> Any:
        if unused:
            own_args, own_kwargs = unused.pop()
            return inner(block, own_args, own_kwargs)
        with saved_block.revisited():
            own_args, own_kwargs = _snapshot(saved_arguments, dict(zip(map(id, places), tensors, strict=False)))
            return inner(block, own_args, own_kwargs)

    # Passing the tensors tells checkpoint which device's random numbers to replay, and shows it a write to one.
    others = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor) and id(value) not in fetches]
    with replayed_by_checkpoints, _saving_as(fetches):  # a front end's call has not asked for the first
        output = checkpoint(run, *taken, *others, use_reentrant=False)
    for cache in filter(caches.only_appends, (*args, *kwargs.values())):
        caches.forget_other_layers(copies[id(cache)], cache, block.module)
    return output


def changed_since_it_was_saved() -> ModelError:
    """Make the error for an input that can no longer give a block's first run again."""
    return ModelError(
        "The input of a block was changed in place, so the block cannot be run again in backward. Write x = x + y for "
        "x += y, and pass inplace=False to an activation that begins a block."
    )


def tensors_in(value: Any) -> Iterator[Tensor]:
    """Yield the tensors in plain tuples, lists and dicts, which are those that a recomputation can exchange."""
    if isinstance(value, Tensor):
        yield value
    elif type(value) in (tuple, list):
        for item in value:
            yield from tensors_in(item)
    elif type(value) is dict:
        yield from tensors_in(list(value.values()))


def _offered_to(save: Callable[[Tensor], Fetch | None], arguments: Any) -> tuple[list[Tensor], dict[int, Fetch]]:
    """Give the tensors that `save` takes, and by their ids its functions."""
    taken = []
    fetches = {}
    for key, tensor in {id(tensor): tensor for tensor in tensors_in(arguments)}.items():
        fetch = save(tensor)
        if fetch is not None:
            taken.append(tensor)
            fetches[key] = fetch
    return taken, fetches


def _saving_as(fetches: dict[int, Fetch]) -> Scope:
    """Give the scope in which a checkpoint saves its inputs. Inside the block, its own hooks hide these."""
    if not fetches:
        return NOTHING

    def pack(tensor: Tensor) -> Fetch:
        return fetches.get(id(tensor)) or functools.partial(_unchanged, tensor.detach(), version(tensor))

    return torch.autograd.graph.saved_tensors_hooks(pack, operator.call)


def _unchanged(tensor: Tensor, saved_version: int) -> Tensor:
    if version(tensor) != saved_version:
        raise changed_since_it_was_saved()
    return tensor


def _snapshot(value: Any, memo: dict[int, Any]) -> Any:
    """Copy containers and plain objects, and share their tensors. A block may append to a key-value cache."""
    if id(value) in memo:
        return memo[id(value)]
    if type(value) in (tuple, list):
        return type(value)(_snapshot(item, memo) for item in value)
    if type(value) is dict:
        return {key: _snapshot(item, memo) for key, item in value.items()}
    if isinstance(value, Tensor | nn.Module) or callable(value) or not getattr(value, "__dict__", None):
        return value
    try:
        changed = memo[id(value)] = copy.copy(value)
    except TypeError:  # a module, a file or a lock
        return value
    if changed is not value:
        vars(changed).update(_snapshot(dict(vars(value)), memo))
    return changed


class BlockSnapshot:
    """The attributes, hooks, weights and buffers of a module and its descendants, and what those lead to.

    It also covers what `others` lead to.
    """

    def __init__(self, block: nn.Module, others: Iterable[Any] = ()) -> None:
        self._empty: list[Any] = []  # most of a module's containers, which need no snapshot
        self._snapshots: list[Snapshot] = []
        self._trainable: list[tuple[Tensor, bool]] = []
        inside = set(block.modules())
        seen: set[int] = set()
        waiting: list[Any] = [block, *others]
        while waiting:
            value = waiting.pop()
            if type(value) in _CONTAINERS and not value:
                self._empty.append(value)
            elif type(value) not in _PLAIN and id(value) not in seen:
                seen.add(id(value))
                if isinstance(value, nn.Module) and value not in inside:
                    seen.add(id(own_children(value)))  # a reference to the parent would bring in the whole model
                waiting += self._note(value)

    def _note(self, value: Any) -> Iterable[Any]:
        """Take a snapshot of `value`, and give what it holds."""
        if isinstance(value, nn.Parameter):
            self._trainable.append((value, value.requires_grad))
            return ()
        if isinstance(value, Tensor) and value.requires_grad:
            return ()
        members: list[Any] = []
        if isinstance(value, dict | list | tuple | set | deque):
            if len(value) > _LONGEST:
                return ()
            if isinstance(value, dict):
                members += value.values()
            else:
                members += value
        self._snapshots += snapshots_of(value)
        return [*members, *(attributes_of(value) or {}).values(), *slots_of(value).values()]

    def has_changed(self) -> bool:
        """Tell whether anything differs from the snapshot."""
        return any(self._empty) or any(snapshot.changed() for snapshot in self._snapshots)

    @contextlib.contextmanager
    def revisited(self) -> Iterator[None]:
        """Put the block back as it was at the snapshot. Afterwards it is as it is now, whatever was done in between."""
        filled: list[Snapshot] = []
        for container in self._empty:
            if container:
                filled += snapshots_of(container)
        later = [snapshot.again() for snapshot in self._snapshots if snapshot.changed()]
        switched = [(weight, then) for weight, then in self._trainable if weight.requires_grad != then]
        self._go_back()
        for weight, then in switched:
            weight.requires_grad_(then)
        try:
            yield
        finally:
            self._go_back()
            for snapshot in [*filled, *later]:
                snapshot.restore()
            for weight, then in switched:
                weight.requires_grad_(not then)

    def _go_back(self) -> None:
        for container in filter(None, self._empty):
            container.clear()
        for snapshot in self._snapshots:
            if snapshot.changed():
                snapshot.restore()
