"""Finds the modules, tensors and containers that a function can use besides its arguments."""

import functools
import inspect
import itertools
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import Any

from torch import Tensor, nn

_DEPTH = 4  # of functions and containers between a loss and a module that it uses
_LIBRARIES = {"torch", "transformers", "peft", "numpy", *sys.stdlib_module_names}  # whose tables are their own affair
_WIDTH = 64  # members of a container that are looked at. A longer one is data.


def modules_and_tensors(roots: Iterable[Any], depth: int = _DEPTH) -> Iterator[nn.Module | Tensor]:
    """Yield each module and tensor that `roots` are or lead to, perhaps several times."""
    for root in roots:
        if isinstance(root, nn.Module | Tensor):
            yield root
        elif depth:
            yield from modules_and_tensors(used_by(root), depth - 1)


def changeable(roots: Iterable[Any], depth: int = _DEPTH) -> Iterator[Any]:
    """Yield the containers and plain objects that functions can reach, and so change. Libraries' code is not read."""
    for root in roots:
        if isinstance(root, list | dict | set | deque):
            yield root
        elif not depth or isinstance(root, nn.Module | Tensor):
            continue
        elif inspect.ismethod(root) or isinstance(root, functools.partial):
            yield from changeable(used_by(root), depth)
        elif str(getattr(root, "__module__", "builtins")).partition(".")[0] in _LIBRARIES:
            continue
        elif inspect.isfunction(root):
            yield from changeable([*used_by(root), *_taken_from_modules(root)], depth - 1)
        elif inspect.isclass(root):
            yield from changeable([*vars(root).values(), *root.__bases__], depth - 1)
        elif hasattr(root, "__dict__"):
            yield root
            yield from changeable(vars(root).values(), min(depth - 1, 1))


def _taken_from_modules(function: Any) -> list[Any]:
    """List what a function may read as an attribute of a Python module, as in `tracker.losses`."""
    names = names_in(function.__code__)
    found = []
    for module in filter(inspect.ismodule, _used_by_function(function)):
        if module.__name__.partition(".")[0] not in _LIBRARIES:
            found += [vars(module)[name] for name in names if name in vars(module)]
    return found


def used_by(value: Any) -> Iterable[Any]:
    """List what a function, a method or another object holds that a call of it may use."""
    if inspect.isfunction(value):
        return _used_by_function(value)
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if type(value) in (list, tuple, dict):
        members = value.values() if type(value) is dict else value
        return list(filter(_is_followed, itertools.islice(members, _WIDTH)))
    if inspect.ismodule(value) or inspect.isclass(value):
        return ()
    return list(filter(_is_followed, getattr(value, "__dict__", {}).values()))


def _is_followed(member: Any) -> bool:
    return callable(member) or isinstance(member, Tensor)


def _used_by_function(function: Any) -> list[Any]:
    used = []
    for cell in function.__closure__ or ():
        if cell != type(cell)():  # an empty cell cannot be read
            used.append(cell.cell_contents)
    for name in names_in(function.__code__):
        if name in function.__globals__:
            used.append(function.__globals__[name])
    used += function.__defaults__ or ()
    used += (function.__kwdefaults__ or {}).values()
    return used


def names_in(code: CodeType) -> list[str]:
    """List the globals and attributes that some code names."""
    names = list(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):  # a comprehension, a lambda or an inner function
            names += names_in(constant)
    return names
