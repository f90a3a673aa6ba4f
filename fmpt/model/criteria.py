"""Brings to the GPU the modules that a loss uses besides its model. fmpt chose the device, so the user need not."""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fmpt._compat import own_buffers, version
from fmpt.ops.copies import to_device
from fmpt.runtime.scopes import NOTHING, Scope

_DEPTH = 4  # of functions and containers between a loss and a module that it uses
_WIDTH = 64  # members of a container that are looked at. A longer one is data.


def criteria_on(device: torch.device, roots: Iterable[Any]) -> Scope:
    """Give a scope in which each module without weights that `roots` lead to has its buffers on `device`.

    Those are criteria such as `nn.CrossEntropyLoss(weight=...)`. Afterwards their buffers are where they were.
    """
    if device.type == "cpu":
        return NOTHING
    modules: list[nn.Module] = []
    for root in roots:
        modules += _criteria(root, _DEPTH)
    return _with_buffers_on(device, dict.fromkeys(modules))


def _criteria(value: Any, depth: int) -> Iterator[nn.Module]:
    if isinstance(value, nn.Module):
        if next(value.parameters(), None) is None:
            yield from value.modules()
    elif depth:
        for used in _used_by(value):
            yield from _criteria(used, depth - 1)


def _used_by(value: Any) -> Iterable[Any]:
    if inspect.isfunction(value):
        return _used_by_function(value)
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if type(value) in (list, tuple, dict):
        members = value.values() if type(value) is dict else value
        return [member for member in itertools.islice(members, _WIDTH) if callable(member)]
    if inspect.ismodule(value) or inspect.isclass(value):
        return ()
    return [member for member in getattr(value, "__dict__", {}).values() if callable(member)]


def _used_by_function(function: Any) -> list[Any]:
    used = []
    for cell in function.__closure__ or ():
        if cell != type(cell)():  # an empty cell cannot be read
            used.append(cell.cell_contents)
    for name in function.__code__.co_names:
        if name in function.__globals__:
            used.append(function.__globals__[name])
    used += function.__defaults__ or ()
    used += (function.__kwdefaults__ or {}).values()
    return used


@contextlib.contextmanager
def _with_buffers_on(device: torch.device, modules: Iterable[nn.Module]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for module in modules:
            for key, original in list(own_buffers(module).items()):
                if original is not None and original.is_cpu:
                    moved = to_device(original, device)
                    own_buffers(module)[key] = moved
                    stack.callback(_restore, module, key, original, moved, version(moved))
        yield


def _restore(module: nn.Module, key: str, original: Tensor, moved: Tensor, before: int) -> None:
    now = own_buffers(module)[key]
    if now is moved and version(now) == before:
        own_buffers(module)[key] = original
    elif now is not None:  # the criterion keeps statistics
        own_buffers(module)[key] = now.to(original.device)
