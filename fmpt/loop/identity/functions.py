"""Tells a user's function, such as a loss, from another one, without calling it.

Only a replacement counts: of one operation by another, or of one value of a setting by another. So a function stays
the same when it is renamed or moved, or gains a line that prints or measures. What it assigns to is no setting.
"""

import contextlib
import dataclasses
import dis
import functools
import inspect
import math
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from fmpt.errors import listing

_DEEPEST = 4  # levels of helpers and of objects with settings
_OPERATIONS = {*vars(torch), *vars(nn), *vars(nn.functional), *dir(Tensor)}


@dataclasses.dataclass
class Outline:
    """What shows of a function in its code, and in the variables that it refers to. It is JSON."""

    terms: list[str]  # torch's operations, and the numbers in the code
    settings: dict[str, float]  # by the name of a variable or an attribute


def outline_of(function: Any) -> Outline:
    """Describe any callable."""
    reader = _Reader()
    reader.visit("", function, set(), _DEEPEST)
    settings = {name: value for name, value in reader.settings.items() if name not in reader.assigned}
    return Outline(sorted(reader.terms), settings)


def difference(stored: Outline, present: Outline) -> str | None:
    """Say what has been replaced, if anything has. A whole number may be a batch size, or a number of ranks."""
    for name in sorted(stored.settings.keys() & present.settings.keys()):
        before = stored.settings[name]
        now = present.settings[name]
        if before != now and float in (type(before), type(now)):
            return f"{name} was {before}, and is now {now}"
    gone = sorted({*stored.terms} - {*present.terms})
    new = sorted({*present.terms} - {*stored.terms})
    if gone and new:
        return f"it had {listing(gone, 3)}, and now has {listing(new, 3)}"
    return None


class _Reader:
    """Follows a function's references. It reads no property, and so runs none of the user's code."""

    def __init__(self) -> None:
        self.terms: set[str] = set()
        self.settings: dict[str, float] = {}
        self.assigned: set[str] = set()
        self._seen: set[int] = set()

    def visit(self, name: str, value: Any, used: set[Any], depth: int) -> None:
        """Note a value that code refers to. `used` has the names and the constants in that code."""
        if type(value) is int:
            self.settings.setdefault(name, value)
        elif isinstance(value, float):
            if math.isfinite(value):
                self.settings.setdefault(name, float(value))
        elif depth and id(value) not in self._seen and not isinstance(value, ModuleType | Tensor):
            self._seen.add(id(value))
            self._visit_object(name, value, used, depth)

    def _visit_object(self, name: str, value: Any, used: set[Any], depth: int) -> None:
        if isinstance(value, functools.partial):
            self._visit_all(value.keywords, used, depth)
            self.visit(name, value.func, used, depth)
        elif isinstance(value, MethodType):
            self._visit_function(value.__func__, depth)
            self.visit(name, value.__self__, used, depth)
        elif isinstance(value, FunctionType) or type(value) is type(len):
            self._visit_function(value, depth)
        elif isinstance(value, dict):
            self._visit_all({key: value[key] for key in used if isinstance(key, str) and key in value}, used, depth)
        else:
            attributes = {}
            with contextlib.suppress(AttributeError):
                attributes = object.__getattribute__(value, "__dict__")
            if callable(value):  # a criterion or a collator, of which all attributes are settings
                self.terms |= {type(value).__name__} & _OPERATIONS
                for method in ("__call__", "forward"):
                    self._visit_function(inspect.getattr_static(value, method, None), depth)
                used = {key for key in attributes if not key.startswith("_")}
            self._visit_all({key: attributes[key] for key in used if key in attributes}, used, depth)

    def _visit_function(self, function: Any, depth: int) -> None:
        """The code of torch's own functions changes with its version."""
        if not isinstance(function, FunctionType) or str(function.__module__).partition(".")[0] == "torch":
            self.terms |= {getattr(function, "__name__", "")} & _OPERATIONS
            return
        code = function.__code__
        names = set()
        constants = set()
        for part in _nested(code):
            names |= set(part.co_names)
            self.assigned |= _assigned_in(part)
            constants |= {constant for constant in part.co_consts if type(constant) in (int, float, str)}
        self.terms |= names & _OPERATIONS
        self.terms |= {f"{constant:g}" for constant in constants if type(constant) is float or constant == 2}
        variables = {name: function.__globals__[name] for name in names if name in function.__globals__}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # it has no value yet
                variables[name] = cell.cell_contents
        parameters = code.co_varnames[: code.co_argcount]
        variables.update(zip(reversed(parameters), reversed(function.__defaults__ or ()), strict=False))
        self._visit_all(variables | (function.__kwdefaults__ or {}), names | constants, depth)

    def _visit_all(self, values: dict[str, Any], used: set[Any], depth: int) -> None:
        for name in sorted(values):
            self.visit(name, values[name], used, depth - 1)


def _assigned_in(code: CodeType) -> set[str]:
    """Name the variables and attributes that code assigns to. If it assigns to an item, any string may be the key."""
    names = set()
    for instruction in dis.get_instructions(code):
        is_nonlocal = instruction.opname == "STORE_DEREF" and instruction.argval in code.co_freevars
        if is_nonlocal or instruction.opname in ("STORE_GLOBAL", "STORE_ATTR"):
            names.add(instruction.argval)
        elif instruction.opname == "STORE_SUBSCR":
            names |= {constant for constant in code.co_consts if isinstance(constant, str)}
    return names


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)
