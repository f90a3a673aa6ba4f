"""transformers' key-value caches, and the other things that its layers do beside computing."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from fmpt.runtime.scopes import patched


def is_a_cache(value: Any) -> bool:
    """Tell whether a value is any of transformers' caches."""
    return hasattr(value, "get_seq_length")


def only_appends(value: Any) -> bool:
    """Tell whether a value is the cache whose first `update` of a layer gives back what it was given."""
    kind = type(value)
    return kind.__name__ == "DynamicCache" and kind.__module__.startswith("transformers.")


def has_a_past(value: Any) -> bool:
    """Tell whether a value is a cache that holds earlier positions, or has room for later ones."""
    if not is_a_cache(value):
        return False
    if not only_appends(value):
        return True
    return value.get_seq_length() > 0 or any(getattr(layer, "has_previous_state", 0) is True for layer in value.layers)


class Postponed:
    """Stands for an empty cache, and keeps its updates for later."""

    def __init__(self) -> None:
        self._updates: list[tuple[Tensor, Tensor, tuple, dict]] = []

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """Note an update."""
        self._updates.append((key_states, value_states, args, kwargs))
        return key_states, value_states

    def states(self) -> list[Tensor]:
        """List the keys and the values of all updates."""
        return [states for update in self._updates for states in update[:2]]

    def carry_out(self, cache: Any, convert: Callable[[Tensor], Tensor]) -> None:
        """Make the updates on a real cache, with converted keys and values."""
        for keys, values, args, kwargs in self._updates:
            cache.update(convert(keys), convert(values), *args, **kwargs)
        self._updates = []


@contextlib.contextmanager
def without_checkpointing(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Turn off the activation checkpointing that `gradient_checkpointing_enable` has turned on."""
    with contextlib.ExitStack() as stack:
        for module in modules:
            if vars(module).get("gradient_checkpointing"):
                stack.enter_context(patched(vars(module), {"gradient_checkpointing": False}))
        yield


def is_their_hook(hook: Any) -> bool:
    """Tell whether a module's hook is transformers' own, which records outputs for the model to return."""
    return getattr(hook, "__module__", "").startswith("transformers.")
