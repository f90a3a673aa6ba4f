"""The values that a Python config file assigns, read from its syntax tree without running any of it."""

import ast
import functools
import operator
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, cast

from fmpt.errors import ConfigError
from fmpt.integrations.configs import limits

_ARITHMETIC: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: lambda a, b: float(a) ** b,
}
_MERGE = object()  # in the place of a key, for `**`
_DEEPEST = 100  # levels of one expression that are evaluated
_MOST_BITS = 1000  # of a whole number, so that it has a float
_QUOTED = 40  # bytes of the source, in a message


@dataclass(frozen=True)
class Opaque:
    """A value that only running the file would give. It is an error only if a setting needs it."""

    text: str
    line: int
    why: str = "is not a constant"

    def __repr__(self) -> str:
        return f"`{self.text}` (line {self.line}), which {self.why}"


class Symbol(str):
    """A name that the file imports or never defines, such as SGD or AMP_TYPE.TORCH: its last part."""


def assignments(text: str) -> dict[str, Any]:
    """Give the value of each name that the top level of a Python file assigns."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text)
    except SyntaxError as error:
        place = f" (line {error.lineno})" if error.lineno else ""
        raise ConfigError(f"It is not valid Python: {error.msg[:200]}{place}.") from None
    except (ValueError, MemoryError) as error:
        raise ConfigError(f"It is not valid Python: {str(error) or 'it is nested too deeply'}.") from None
    names = _Names(text)
    for statement in tree.body:
        names.follow(statement)
    return {name: names.value_of(name) for name in names.bound}


class _Names:
    """A file's names so far. Containers are shared among them as in Python, and are never copied but by `**`."""

    def __init__(self, text: str) -> None:
        self.bound: dict[str, Any] = {}
        self._lines = text.encode().split(b"\n")  # the tree counts columns in bytes
        self._merged = 0
        # By the id of a container: those that hold it, and the statement that may have changed it.
        self._holders: dict[int, list[Any]] = {}
        self._changed: dict[int, Opaque] = {}
        self._containers: list[Any] = []  # kept alive, so that no id is used again

    def value_of(self, name: str) -> Any:
        """Give what a name stands for now."""
        if name not in self.bound:
            return Symbol(name)
        value = self.bound[name]
        return self._changed.get(id(value), value)

    def follow(self, statement: ast.stmt) -> None:
        """Do to the names what a statement at the top level would."""
        match statement:
            case ast.Assign(targets, value) if all(isinstance(target, ast.Name) for target in targets):
                self.bound |= dict.fromkeys([cast(ast.Name, target).id for target in targets], self._value(value))
            case ast.AnnAssign(ast.Name(name), _, given):
                if given is not None:
                    self.bound[name] = self._value(given)
            case ast.FunctionDef() | ast.ClassDef():
                pass
            case _:
                self._forget_what_it_may_change(statement)

    def _forget_what_it_may_change(self, statement: ast.stmt) -> None:
        """A branch, a loop or a call such as zero.update(...) may change any name that it binds or reaches into."""
        unknown = self._opaque(statement)
        for node in ast.walk(statement):
            match node:
                case ast.Name(name, ast.Store() | ast.Del()):
                    self._forget(name, unknown)
                case ast.Attribute(ast.Name(name)) | ast.Subscript(ast.Name(name)) if name in self.bound:
                    self._forget(name, unknown)

    def _forget(self, name: str, unknown: Opaque) -> None:
        """Forget a name, and its container wherever that is held. Each container is visited once in a file."""
        waiting = [self.bound.get(name)]
        self.bound[name] = unknown
        while waiting:
            container = waiting.pop()
            if id(container) in self._holders:
                self._changed[id(container)] = unknown
                waiting += self._holders.pop(id(container))

    def _value(self, node: ast.expr, depth: int = 0) -> Any:
        if depth > _DEEPEST:
            return self._opaque(node)
        inner = functools.partial(self._value, depth=depth + 1)
        found: Any = None
        match node:
            case ast.Constant(int(number)) if number.bit_length() > _MOST_BITS:
                return self._opaque(node, "is too large")
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return self.value_of(name)
            case ast.Attribute(owner, name) if isinstance(inner(owner), Symbol):
                return Symbol(name)
            case ast.List(items) | ast.Tuple(items):
                return self._kept(list(map(inner, items)))
            case ast.Dict(keys, items):
                found = self._mapping([_MERGE if key is None else inner(key) for key in keys], map(inner, items))
            case ast.Call(ast.Name("dict"), [], keywords):
                values = [inner(keyword.value) for keyword in keywords]
                found = self._mapping([keyword.arg or _MERGE for keyword in keywords], values)
            case ast.UnaryOp(ast.USub(), operand):
                found = _computed(operator.neg, inner(operand))
            case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC:
                found = _computed(_ARITHMETIC[type(op)], inner(left), inner(right))
        return self._opaque(node) if found is None else found

    def _mapping(self, keys: list[Any], values: Iterable[Any]) -> dict[str, Any] | None:
        """Give None unless all keys are known."""
        found: dict[str, Any] = {}
        for key, value in zip(keys, values, strict=True):
            if key is _MERGE and isinstance(value, dict):
                self._count_merged(len(value))
                found.update(value)
            elif type(key) is str and len(key) <= limits.LONGEST_KEY:
                found[key] = value
            else:
                return None
        return self._kept(found)

    def _count_merged(self, entries: int) -> None:
        self._merged += entries
        if self._merged > limits.MOST_MERGED:
            raise ConfigError(f"Its uses of ** copy over {limits.MOST_MERGED:,} entries. Merge fewer or smaller dicts.")

    def _kept(self, container: Any) -> Any:
        """Note a new container, and that it holds others."""
        self._containers.append(container)
        self._holders[id(container)] = []
        for member in container.values() if isinstance(container, dict) else container:
            if id(member) in self._holders:
                self._holders[id(member)].append(container)
        return container

    def _opaque(self, node: ast.expr | ast.stmt, why: str = Opaque.why) -> Opaque:
        end = node.col_offset + _QUOTED
        if node.end_lineno == node.lineno and node.end_col_offset is not None:
            end = min(end, node.end_col_offset)
        return Opaque(self._lines[node.lineno - 1][node.col_offset : end].decode(errors="ignore"), node.lineno, why)


def _computed(function: Callable[..., Any], *operands: Any) -> Any:
    """Give the result of arithmetic on numbers of a usual size, or else None."""
    if not all(type(operand) in (int, float) and abs(operand) < 1e100 for operand in operands):
        return None
    try:
        return function(*operands)
    except ArithmeticError:
        return None
