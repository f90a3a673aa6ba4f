"""Numbers that `item` has read from totals. What Python does with them is done to their tensors too, and so is seen."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_ARITHMETIC = "add", "sub", "mul", "truediv", "pow"
_COMPARISONS = "lt", "le", "gt", "ge", "eq", "ne"
_TAKE_A_READ = {"add", "sub", "mul", "div", "true_divide", "pow", "add_", "sub_", "mul_", "div_", "clamp", "where"}
_TAKE_A_READ |= {"lt", "le", "gt", "ge", "__rsub__", "__rdiv__", "__rtruediv__", "__idiv__"}


class Read:
    """An int or a float with the `tensor` of the same value. `is_followed` tells whether its forward still runs."""

    tensor: Tensor
    is_followed: Callable[[], bool]
    real: Any  # the plain number

    def __bool__(self) -> bool:
        return self != 0

    def __hash__(self) -> int:
        return hash(self.real)

    def __reduce__(self) -> tuple:
        return type(self.real), (self.real,)


def _method(function: Any, is_reflected: bool, compares: bool) -> Callable[[Read, Any], Any]:
    def method(self: Read, other: Any) -> Any:
        numbers = [self.real, other.real if isinstance(other, Read) else other]
        tensors = [self.tensor, tensor_of(other)]
        if is_reflected:
            numbers.reverse()
            tensors.reverse()
        if not self.is_followed() or not isinstance(other, int | float | Tensor):
            return function(*numbers)
        if isinstance(other, Tensor):
            return function(*tensors)
        if compares:
            return bool(function(*tensors))
        try:
            number = function(*numbers)
        except ZeroDivisionError:  # on a path that other pieces' rows have chosen
            number = math.nan
        return with_tensor(number, function(*tensors), self.is_followed)

    return method


for _name in _ARITHMETIC:
    setattr(Read, f"__{_name}__", _method(getattr(operator, _name), is_reflected=False, compares=False))
    setattr(Read, f"__r{_name}__", _method(getattr(operator, _name), is_reflected=True, compares=False))
for _name in _COMPARISONS:
    setattr(Read, f"__{_name}__", _method(getattr(operator, _name), is_reflected=False, compares=True))


class _Int(Read, int):
    pass


class _Float(Read, float):
    pass


def read_from(tensor: Tensor, number: Any, is_followed: Callable[[], bool]) -> Any:
    """Give the `number` that `item` has read from a tensor, so that it is still followed."""
    if isinstance(number, bool):
        return bool(tensor)
    return with_tensor(number, tensor.detach().to(torch.float64).reshape(()), is_followed)


def with_tensor(number: Any, tensor: Tensor, is_followed: Callable[[], bool]) -> Any:
    """Make a `Read`."""
    if not isinstance(number, int | float):
        return number
    read: Read = _Int(number) if isinstance(number, int) else _Float(number)
    read.tensor = tensor
    read.is_followed = is_followed
    return read


def as_operands(name: str, args: tuple) -> tuple:
    """Give the arguments of a function of torch with a tensor for each `Read`, unless that may be a size."""
    if name == "__setitem__":
        return *args[:-1], tensor_of(args[-1])
    if name not in _TAKE_A_READ or not isinstance(args[0], Tensor):
        return args
    dtype = torch.promote_types(args[0].dtype, torch.float32)
    operands = list(args)
    for at, arg in enumerate(args):
        if isinstance(arg, Read):
            operands[at] = arg.tensor.to(torch.int64 if isinstance(arg, int) else dtype)
    return tuple(operands)


def tensor_of(value: Any) -> Any:
    """Give the tensor of a `Read`, and any other value as it is."""
    if isinstance(value, Read):
        return value.tensor
    return value
