"""The values that a Python config file assigns, read from its syntax tree without running any of it."""

import ast
import operator
import warnings
from dataclasses import dataclass
from typing import Any

from fmpt.errors import ConfigError

_ARITHMETIC: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: lambda a, b: float(a) ** b,
}


@dataclass(frozen=True)
class Opaque:
    """A value that only running the file would give. It is an error only if a setting needs it."""

    text: str
    line: int

    def __repr__(self) -> str:
        return f"`{self.text[:40]}` (line {self.line}), which is not a constant"


class Symbol(str):
    """A name that the file imports or never defines, such as SGD or AMP_TYPE.TORCH: its last part."""


def assignments(text: str) -> dict[str, Any]:
    """Give the value of each name that the top level of a Python file assigns."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text)
    except (SyntaxError, ValueError, MemoryError) as error:
        raise ConfigError(f"It is not valid Python: {error}.") from None
    names: dict[str, Any] = {}
    for statement in tree.body:
        targets = statement.targets if isinstance(statement, ast.Assign) else [getattr(statement, "target", None)]
        if isinstance(statement, ast.Assign | ast.AnnAssign) and all(isinstance(t, ast.Name) for t in targets):
            if statement.value:
                names |= dict.fromkeys([target.id for target in targets], _value(statement.value, names))  # type: ignore[union-attr]
        elif not isinstance(statement, ast.FunctionDef | ast.ClassDef):
            _forget_what_it_may_change(statement, names)
    return names


def _forget_what_it_may_change(statement: ast.stmt, names: dict[str, Any]) -> None:
    """A branch, a loop or a call such as zero.update(...) may change any name that it binds or reaches into."""
    for node in ast.walk(statement):
        inner = node.value if isinstance(node, ast.Attribute | ast.Subscript) else node
        if not isinstance(inner, ast.Name):
            continue
        is_bound = isinstance(inner.ctx, ast.Store | ast.Del)
        is_reached_into = inner is not node and inner.id in names
        if not (is_bound or is_reached_into):
            continue
        changed = [inner.id]
        if isinstance(names.get(inner.id), dict | list):
            changed += [name for name, value in names.items() if _holds(value, names[inner.id])]
        for name in changed:
            names[name] = Opaque(ast.unparse(statement), statement.lineno)


def _holds(value: Any, part: Any, depth: int = 3) -> bool:
    if value is part:
        return True
    if depth == 0 or not isinstance(value, dict):
        return False
    return any(_holds(member, part, depth - 1) for member in value.values())


def _value(node: ast.expr, names: dict[str, Any]) -> Any:
    match node:
        case ast.Constant(value):
            return value
        case ast.Name(name):
            return names.get(name, Symbol(name))
        case ast.Attribute(owner, name) if isinstance(_value(owner, names), Symbol):
            return Symbol(name)
        case ast.List(items) | ast.Tuple(items):
            values = [_value(item, names) for item in items]
            # Lists of lists could double in size with every line.
            return [Opaque("[...]", node.lineno) if isinstance(value, list | dict) else value for value in values]
        case ast.Dict(keys, items):
            if (found := _mapping([key and _value(key, names) for key in keys], items, names)) is not None:
                return found
        case ast.Call(ast.Name("dict"), [], keywords):
            if (found := _mapping([k.arg for k in keywords], [k.value for k in keywords], names)) is not None:
                return found
        case ast.UnaryOp(ast.USub(), operand) if type(value := _value(operand, names)) in (int, float):
            return -value
        case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC:
            first = _value(left, names)
            second = _value(right, names)
            try:
                if all(type(side) in (int, float) and abs(side) < 1e100 for side in (first, second)):
                    return _ARITHMETIC[type(op)](first, second)
            except ArithmeticError:
                pass
    return Opaque(ast.unparse(node), node.lineno)


def _mapping(keys: list[Any], items: list[ast.expr], names: dict[str, Any]) -> dict[str, Any] | None:
    """None unless all keys are known. A key of None stands for `**item`."""
    found: dict[str, Any] = {}
    for key, value in zip(keys, [_value(item, names) for item in items], strict=True):
        if key is None and isinstance(value, dict):
            found.update(value)
        elif type(key) is str:
            found[key] = value
        else:
            return None
    return found
