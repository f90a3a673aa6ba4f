"""The containers in `optimizer.state`, and the values that stand in it when whole moments would not fit in memory."""

import collections
import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from fmpt.attached.optimizers.routes import STEP
from fmpt.errors import StateError
from fmpt.runtime.lazy.source import Source
from fmpt.runtime.lazy.tensor import LazyTensor
from fmpt.sharding.layout.flat import Flat
from fmpt.sharding.layout.layout import HOST


class Entry(dict[str, Any]):
    """One weight's state. Unlike a `dict`, it can be referred to weakly, which shows whether a script still has it."""

    def __reduce__(self) -> tuple:
        return dict, (), None, None, iter(self.items())


class Entries(collections.defaultdict):
    """An `optimizer.state` that calls `before_access` first, which fills it. Its copies are ordinary ones."""

    before_access: Callable[[], None] | None = None

    def copy(self) -> Any:
        """Make a shallow copy."""
        return collections.defaultdict(dict, self.items())

    __copy__ = copy

    def __reduce__(self) -> tuple:
        return collections.defaultdict, (dict,), None, None, iter(self.items())

    def __or__(self, other: Any) -> Any:
        return self.copy() | other

    def __ror__(self, other: Any) -> Any:
        return other | self.copy()


def _after_filling(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def access(self: Entries, /, *args: Any, **kwargs: Any) -> Any:
        if self.before_access is not None:
            self.before_access()
        return method(self, *args, **kwargs)

    return access


_OF_ANY_OBJECT = {"__new__", "__init__", "__getattribute__", "__sizeof__", "__class_getitem__", "fromkeys"}
for _name, _method in vars(dict).items():
    if callable(_method) and _name not in _OF_ANY_OBJECT and _name not in vars(Entries):
        setattr(Entries, _name, _after_filling(_method))


class Sharded(LazyTensor):
    """A moment of a weight that is no longer attached, of which each rank still has only its part, in `flat`."""

    flat: Flat
    weight: str

    def __deepcopy__(self, memo: dict) -> Any:
        return self.values()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.values()


def sharded(flat: Flat, name: str, key: str) -> Sharded:
    """Make a tensor that refuses to be read, and whose values come back when its optimizer is attached again."""

    def refuse() -> NoReturn:
        raise StateError(
            f"The optimizer's {key} for {name} was left sharded, since all of its state would not fit in each rank's "
            "memory. Read it while the optimizer is attached, as it is again after attached.reattach()."
        )

    like = torch.empty(flat.layout.named[name].shape, dtype=torch.float32, device="meta")
    tensor: Any = Sharded(like, HOST, Source(refuse, name))
    tensor.flat = flat
    tensor.weight = name
    return tensor


def place(entry: Any, parameter: Tensor, device: torch.device, with_step: bool = True) -> None:
    """Move one weight's state to `device`, in place. What has a 16-bit parameter's dtype gets that of its master."""

    def placed(value: Any) -> Any:
        if type(value) is Tensor:
            if value.dtype == parameter.dtype and value.is_floating_point():
                return value.to(device, torch.float32)
            return value.to(device)
        if type(value) in (tuple, list):
            return type(value)(map(placed, value))
        place(value, parameter, device)
        return value

    if isinstance(entry, dict):
        for key, value in entry.items():
            if with_step or key != STEP:
                entry[key] = placed(value)
