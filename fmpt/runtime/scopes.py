"""Scopes that a call runs in: autocast, grad mode, profiling, and temporary patches.

Each is free where there is nothing to change, which a small model notices.
"""

import contextlib
import contextvars
import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.profiler import record_function

from fmpt._compat import any_autocast_is_on, any_transform_is_on, compiler_is_loaded, forward_mode_is_on, profiler_is_on
from fmpt.errors import ConfigError

Scope = contextlib.AbstractContextManager
NOTHING = contextlib.nullcontext()


def both(outer: Scope, inner: Scope) -> Scope:
    """Give one scope that enters two."""
    if isinstance(inner, contextlib.nullcontext):
        return outer
    return _both(outer, inner)


@contextlib.contextmanager
def _both(outer: Scope, inner: Scope) -> Iterator[None]:
    with outer, inner:
        yield


def autocast(device: torch.device, dtype: torch.dtype) -> Scope:
    """Give the scope of a forward pass. In fp32 it turns off any autocast that the caller has on."""
    if dtype is not torch.float32:
        # A cast that is cached during a no_grad call would carry no gradient in the real one.
        return torch.autocast(device.type, dtype, cache_enabled=False)
    return without_autocast(device)


def without_autocast(device: torch.device) -> Scope:
    """Turn off any autocast that the caller has on."""
    if any_autocast_is_on():
        return WithoutAutocast(device)
    return NOTHING


class WithoutAutocast(torch.autocast):
    """Turns autocast off for fmpt's own code, which chooses its dtypes: nothing is cast up to fp32."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device.type, enabled=False)


def backward_in_this_thread(device: torch.device) -> Scope:
    """Keep backward and recomputation in the calling thread. On a GPU they would run in one that knows of no call."""
    if device.type == "cpu":
        return NOTHING
    return torch.autograd.set_multithreading_enabled(False)


def grad_mode(enabled: bool) -> Scope:
    """Turn gradients on or off, and leave inference mode.

    A working copy that was made in that mode could never train.
    """
    if torch.is_grad_enabled() == enabled and not torch.is_inference_mode_enabled():
        return NOTHING
    return _grad_mode(enabled)


@contextlib.contextmanager
def _grad_mode(enabled: bool) -> Iterator[None]:
    with torch.inference_mode(False), torch.set_grad_enabled(enabled):
        yield


def refuse_function_transforms(call: str) -> None:
    """Refuse a call under `vmap`, `grad`, `jvp` and the like. They cannot follow it, and a derivative would be zero."""
    if any_transform_is_on() or forward_mode_is_on():
        raise ConfigError(
            f"{call} cannot run under torch.func.vmap, grad, jvp or the like, which cannot follow its kernels and "
            "collectives. Loop in the place of vmap, take gradients with step.gradients, or use torch.func inside "
            "your own function."
        )


@contextlib.contextmanager
def compiler_stance(stance: str) -> Iterator[None]:
    """Open a scope of `torch.compiler.set_stance`, unless nothing can have been compiled."""
    if not compiler_is_loaded():
        yield
        return
    with _stances[stance]:
        yield


def without_compiler() -> Scope:
    """Run everything eagerly, even what is first given to `torch.compile` inside the scope. This loads the compiler."""
    return _stances["force_eager"]


@contextlib.contextmanager
def _in_stance(stance: str) -> Iterator[None]:
    with torch.compiler.set_stance(stance):
        yield


def profiled(name: str) -> Scope:
    """Label a scope for torch's profiler. It costs nothing when no profiler runs."""
    if profiler_is_on():
        return record_function(f"fmpt.{name}")
    return NOTHING


@contextlib.contextmanager
def holding(variable: contextvars.ContextVar[Any], value: Any) -> Iterator[None]:
    """Give a context variable a value for the length of the scope."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextlib.contextmanager
def patched(owner: dict[str, Any], changes: Mapping[str, Any]) -> Iterator[None]:
    """Apply `changes` to a dict, such as a module's attributes, for the length of the scope."""
    before = {key: owner[key] for key in changes if key in owner}
    owner.update(changes)
    try:
        yield
    finally:
        for key in changes.keys() - before.keys():
            owner.pop(key, None)
        owner.update(before)


def wrap_forward(module: nn.Module, wrapper: Callable[..., Any]) -> Callable[[], None]:
    """Send a module's forward through `wrapper(forward, *args, **kwargs)`. Gives a function that undoes that."""
    attributes = vars(module)
    earlier = attributes.get("forward")
    wrapped = functools.partial(wrapper, module.forward)
    vars(wrapped)["__wrapped__"] = module.forward  # `generate` reads from the signature what to pass
    attributes["forward"] = wrapped

    def undo() -> None:
        attributes.pop("forward", None)
        if earlier is not None:
            attributes["forward"] = earlier

    return undo


class ProcessWide:
    """A scope that threads share. The first to come enters `make()`, and the last to go leaves it."""

    def __init__(self, make: Callable[[], contextlib.AbstractContextManager]) -> None:
        self._make = make
        self._lock = threading.Lock()
        self._users = 0
        self._entered = contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._entered.enter_context(self._make())
            self._users += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._entered.close()


# The stance is the process's. Threads that each put back what they had found could leave the compiler off for good.
_stances = {name: ProcessWide(functools.partial(_in_stance, name)) for name in ("force_eager", "default")}
