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
    """Within this, each module without weights that `roots` lead to has its buffers on `device`.

    Those are criteria such as `nn.CrossEntropyLoss(weight=...)`. Afterwards their buffers are where they were.
    """
    if device.type == "cpu":
        return NOTHING
    return _lent(device, dict.fromkeys(module for root in roots for module in _criteria(root, _DEPTH)))


def _criteria(value: Any, depth: int) -> Iterator[nn.Module]:
    if isinstance(value, nn.Module):
        if next(value.parameters(), None) is None:
            yield from value.modules()
    elif depth:
        for used in _used_by(value):
            yield from _criteria(used, depth - 1)


def _used_by(value: Any) -> Iterable[Any]:
    if inspect.isfunction(value):
        names = value.__code__.co_names
        cells = [cell for cell in value.__closure__ or () if cell != type(cell)()]  # an empty cell cannot be read
        named = [value.__globals__[name] for name in names if name in value.__globals__]
        defaults = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        return [*(cell.cell_contents for cell in cells), *named, *defaults]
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


@contextlib.contextmanager
def _lent(device: torch.device, modules: Iterable[nn.Module]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for module in modules:
            for key, home in list(own_buffers(module).items()):
                if home is not None and home.is_cpu:
                    own_buffers(module)[key] = lent = to_device(home, device)
                    stack.callback(_give_back, module, key, home, lent, version(lent))
        yield


def _give_back(module: nn.Module, key: str, home: Tensor, lent: Tensor, before: int) -> None:
    now = own_buffers(module)[key]
    if now is lent and version(now) == before:
        own_buffers(module)[key] = home
    elif now is not None:  # the criterion keeps statistics
        own_buffers(module)[key] = now.to(home.device)
