"""Runs a block again in backward, with the random numbers, arguments, buffers and attributes that it first saw."""

import contextlib
import copy
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fmpt._compat import any_transform_is_on, own_children
from fmpt.model.blocks import Block
from fmpt.model.copying import VALUES, attributes_of, slots_of
from fmpt.model.snapshots import Snapshot, snapshots_of
from fmpt.runtime.twisters import replayed_by_checkpoints

_CONTAINERS = {dict, OrderedDict, list, set, deque}
_PLAIN = frozenset(VALUES)
_LONGEST = 4096  # members of a container. A longer one is taken for constant data.


def recomputed(inner: Callable[[Block, tuple, dict], Any], block: Block, args: tuple, kwargs: dict) -> Any:
    """Run `inner(block, args, kwargs)`, keep only its inputs, and run it again in backward.

    Under a transform of torch.func, which backward could not enter again, the block keeps its activations.
    """
    if not torch.is_grad_enabled() or any_transform_is_on():
        return inner(block, args, kwargs)
    unused = [(args, kwargs)]  # the first run takes these out, so that autograd does not keep what it adds to them
    saved_arguments = _snapshot((args, kwargs), {})
    saved_block = BlockSnapshot(block.module)

    def run(*tensors: Tensor) -> Any:
        if unused:
            own_args, own_kwargs = unused.pop()
            return inner(block, own_args, own_kwargs)
        with saved_block.revisited():
            own_args, own_kwargs = _snapshot(saved_arguments, {})
            return inner(block, own_args, own_kwargs)

    # Passing the tensors tells checkpoint which device's random numbers to replay.
    tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
    with replayed_by_checkpoints:  # a front end's call has not asked for that
        return checkpoint(run, *tensors, use_reentrant=False)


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
