"""Forward hooks inside a block. Its stage notes what each was given, and the other stages call their own with that."""

import contextlib
import functools
from collections.abc import Callable, Container, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fmpt._compat import as_plain_tensors, forward_hook_tables, has_backward_hooks, has_gradient_hooks, pytree
from fmpt.errors import ModelError
from fmpt.model.huggingface import caches
from fmpt.model.index import dotted
from fmpt.transforms.pipeline.lockstep.gradients import is_watched, sees_a_gradient

Place = tuple[str, int, int]  # a module's name in the block, the table of pre-hooks or of hooks, and the number there


class HookCall(NamedTuple):
    """One call of a hook."""

    place: Place
    arguments: tuple  # after the module


class Hooks:
    """The hooks of the modules below a block. Those of the block itself run on every stage anyway."""

    def __init__(self, name: str, block: nn.Module) -> None:
        self._name = name
        self._found: dict[Place, tuple[nn.Module, dict[int, Any], int]] = {}  # each with its table, and its key there
        for inner, module in block.named_modules():
            if module is block:
                continue
            if has_backward_hooks(module):
                raise sees_a_gradient(f"{dotted(name, inner)} has a backward hook")
            for kind, table in enumerate(forward_hook_tables(module)):
                for number, key in enumerate(table):
                    self._found[inner, kind, number] = module, table, key
        with as_plain_tensors():
            self._of_weights = [(key, -1, 0) for key, weight in block.named_parameters() if has_gradient_hooks(weight)]

    @property
    def places(self) -> list[Place]:
        """Where the hooks are, with those of the block's weights."""
        return [*self._found, *self._of_weights]

    @contextlib.contextmanager
    def recorded(self, known: Container[int]) -> Iterator[list[HookCall]]:
        """Collect the hooks' calls. `known` has the ids of what the other stages have too."""
        calls: list[HookCall] = []
        with contextlib.ExitStack() as stack:
            for place, (_, table, key) in self._found.items():
                stack.callback(_put_back, table, key, table[key])
                recording = functools.partial(_record, calls, known, place, table[key])
                table[key] = functools.update_wrapper(recording, table[key], ["__module__"], [])
            yield calls

    def repeat(self, calls: list[HookCall], places: list[Place]) -> None:
        """Call this stage's hooks as the block's stage has called its own, which are at `places`."""
        for inner, _, _ in sorted(set(self.places) - set(places)):
            raise ModelError(
                f"{dotted(self._name, inner)} has a hook on this rank that it lacks on the stage that runs it, so the "
                "hook would never be called. Under pp, register hooks on all ranks."
            )
        # A checkpoint around the block must not take what a hook saves for a reason to recompute the block here.
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
            for place, arguments in calls:
                if place in self._found:
                    self._call(place, arguments)

    def _call(self, place: Place, arguments: tuple) -> None:
        module, table, key = self._found[place]
        if key not in table:  # it has removed itself
            return
        tensors = [leaf for leaf in pytree.tree_leaves(arguments) if isinstance(leaf, Tensor)]
        unwatched = [tensor for tensor in tensors if not is_watched(tensor)]
        table[key](module, *arguments)
        if any(map(is_watched, unwatched)):
            raise sees_a_gradient(f"A hook of {dotted(self._name, place[0])} asks for the gradient of its tensor")


def _record(
    calls: list[HookCall], known: Container[int], place: Place, hook: Callable[..., Any], module: nn.Module, *given: Any
) -> Any:
    def as_it_is_now(value: Any) -> Any:
        """The rest of the block may change a tensor in place, and so may the hook."""
        if isinstance(value, Tensor) and id(value) not in known:
            return value.clone()
        return value

    if caches.is_their_hook(hook) and len(given) == 2:  # which keeps the output, and reads nothing else
        arguments = (), given[1]
    else:
        arguments = pytree.tree_map(as_it_is_now, given, is_leaf=lambda value: id(value) in known)
    calls.append(HookCall(place, arguments))
    return hook(module, *given)


def _put_back(table: dict[int, Any], key: int, hook: Any) -> None:
    if key in table:
        table[key] = hook
