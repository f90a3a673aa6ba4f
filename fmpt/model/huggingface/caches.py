"""transformers' key-value caches, and the other things that its layers do beside computing."""

import contextlib
import inspect
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fmpt.runtime.scopes import patched


def is_a_cache(value: Any) -> bool:
    """Tell whether a value is any of transformers' caches."""
    return hasattr(value, "get_seq_length")


def only_appends(value: Any) -> bool:
    """Tell whether a value is the cache whose first `update` of a layer gives back what it was given."""
    kind = type(value)
    return kind.__name__ == "DynamicCache" and kind.__module__.startswith("transformers.")


def takes_first_states(value: Any) -> bool:
    """Tell whether a value is a cache that only appends, or stands for one."""
    return only_appends(value) or isinstance(value, Postponed)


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

    def layers(self) -> list[int]:
        """List the numbers of the layers that were updated."""
        return [args[0] if args else kwargs["layer_idx"] for _, _, args, kwargs in self._updates]

    def carry_out(self, cache: Any, convert: Callable[[Tensor], Tensor]) -> None:
        """Make the updates on a real cache, with converted keys and values."""
        for keys, values, args, kwargs in self._updates:
            cache.update(convert(keys), convert(values), *args, **kwargs)
        self._updates = []

    def converted(self, convert: Callable[[Tensor], Tensor]) -> "Postponed":
        """Give the same updates, with converted keys and values."""
        other = Postponed()
        for keys, values, args, kwargs in self._updates:
            other.update(convert(keys), convert(values), *args, **kwargs)
        return other


class _Unfilled:
    """A cache's layers, whose updates are made when anything first looks at them."""

    def __init__(self, cache: Any) -> None:
        self.layers = cache.layers
        self.updates: list[tuple[Postponed, Callable[[Tensor], Tensor]]] = []
        self._cache = weakref.ref(cache)  # a cycle would keep the states alive

    def filled(self) -> list[Any]:
        """Make the updates, and give the cache its own list back."""
        cache = self._cache()
        if cache is not None and cache.layers is self:
            converted = [postponed.converted(convert) for postponed, convert in self.updates]
            cache.layers = self.layers
            for postponed in converted:
                postponed.carry_out(cache, lambda states: states)
        return self.layers

    def __getattr__(self, name: str) -> Any:
        if name not in vars(list):
            raise AttributeError(name)
        return getattr(self.filled(), name)

    def __len__(self) -> int:
        return len(self.filled())

    def __iter__(self) -> Iterator[Any]:
        return iter(self.filled())

    def __getitem__(self, at: Any) -> Any:
        return self.filled()[at]

    def __reduce_ex__(self, protocol: Any) -> tuple:
        return list, (self.filled(),)


def update_when_read(cache: Any, postponed: Postponed, convert: Callable[[Tensor], Tensor]) -> None:
    """Have a cache make these updates only if it is ever read, as it rarely is in training."""
    if not isinstance(cache.layers, _Unfilled):
        cache.layers = _Unfilled(cache)
    cache.layers.updates.append((postponed, convert))


def has_states(cache: Any, layer: int) -> bool:
    """Tell whether one layer of a cache that `takes_first_states` has had some."""
    if isinstance(cache, Postponed):
        return layer in cache.layers()
    layers = cache.layers
    if isinstance(layers, _Unfilled):
        if any(has_states(postponed, layer) for postponed, _ in layers.updates):
            return True
        layers = layers.layers
    return layer < len(layers) and layers[layer].get_seq_length() > 0


def forget_other_layers(before: Any, after: Any, block: nn.Module) -> None:
    """In a copy of a cache from `before` a block ran, keep only the shapes of the states that the block has left alone.

    The copy would hold them until the block's backward. transformers marks the few blocks that read them.
    """
    pairs = list(zip(before.layers, after.layers, strict=False))
    has_written = any(getattr(then, "keys", None) is not getattr(now, "keys", None) for then, now in pairs)
    if not has_written or getattr(block, "_can_checkpoint_with_cache", True):
        return
    for then, now in pairs:
        for name in ("keys", "values"):
            states = getattr(then, name, None)
            if isinstance(states, Tensor) and states is getattr(now, name):
                setattr(then, name, torch.empty_like(states, device="meta"))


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


def is_an_idle_hook(hook: Any) -> bool:
    """Tell whether a hook is the one that records outputs, in a call that does not ask for those of its module."""
    if getattr(hook, "__name__", "") != "output_capturing_hook" or not is_their_hook(hook):
        return False
    seen = inspect.getclosurevars(hook)
    if "key" not in seen.nonlocals or "_active_collector" not in seen.globals:
        return False
    return seen.nonlocals["key"] not in (seen.globals["_active_collector"].get() or ())
