"""Makes deep copies of a model, in which every reference to one of its parts leads to the copy's."""

import copy
import enum
import functools
import logging
import types
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fmpt._compat import own_buffers, own_children, own_parameters
from fmpt.errors import ModelError
from fmpt.model.index import ModelIndex
from fmpt.sharding.layout.layout import HOST

Memo = dict[int, Any]  # as `copy.deepcopy` keeps it: by the id of an object, its copy

VALUES = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device)
_CALLABLES = (types.FunctionType, types.MethodType, functools.partial)
_NEVER_COPIED = (type, types.ModuleType, enum.Enum, logging.Logger)


def copy_model(index: ModelIndex, replacements: Mapping[int, Any], device: torch.device) -> tuple[ModelIndex, Memo]:
    """Make a deep copy, with `replacements` by id. A tensor that is a plain attribute of a module goes to `device`."""
    memo = dict(replacements)
    for module in index.modules.values():
        for value in vars(module).values():
            if isinstance(value, Tensor) and not value.is_meta and id(value) not in memo:
                memo[id(value)] = value.detach().to(device, copy=True)
    inside = {id(value): value for _, value in reachable(index.model, is_not_function)}
    for value in inside.values():
        if isinstance(value, Tensor) and id(value) not in memo:  # deepcopy refuses one that autograd has made
            memo[id(value)] = value.detach().clone()
    closures = _Closures(inside.values(), inside, memo)
    try:
        copied = copy.deepcopy(index.model, memo)
        closures.fill()
    except Exception as error:
        raise ModelError(
            f"fmpt works on a copy of the model, and copy.deepcopy failed: {error}. "
            "Remove the attribute that cannot be copied, or give its owner a __deepcopy__ method."
        ) from error
    return ModelIndex(copied), memo


def filled(module: nn.Module, values: Mapping[str, Tensor], without: Iterable[nn.Module] = ()) -> ModelIndex:
    """Copy a module, with `values` by name and `nn.Identity` for the modules `without`.

    Names with one value stay tied.
    """
    replacements = {id(left_out): nn.Identity() for left_out in without}
    index, _ = copy_model(ModelIndex(module), replacements, HOST)
    fill_in(index, values)
    return ModelIndex(index.model)


def fill_in(index: ModelIndex, values: Mapping[str, Tensor]) -> None:
    """Put `values` into a copy of a model, by name."""
    parameters: dict[int, Tensor] = {}
    for ref in list(index.weight_refs()):
        if ref.name in values:
            weight = nn.Parameter(values[ref.name], ref.tensor.requires_grad)
            own_parameters(ref.module)[ref.key] = parameters.setdefault(id(values[ref.name]), weight)
    for ref in list(index.buffer_refs()):
        if ref.name in values:
            own_buffers(ref.module)[ref.key] = values[ref.name]


def skeleton(module: Any, memo: Memo) -> Any:
    """Copy the tree of modules alone, with the weights and buffers that `memo` has for theirs."""
    if module is None or id(module) in memo:
        return memo.get(id(module))
    copied = object.__new__(type(module))
    memo[id(module)] = copied
    registries = {id(own_parameters(module)), id(own_buffers(module)), id(own_children(module))}
    for key, value in vars(module).items():
        if id(value) in registries:
            value = {name: skeleton(member, memo) for name, member in value.items()}
        if key != "forward":  # it would be bound to the original
            vars(copied)[key] = value
    return copied


def translated(value: Any, known: Mapping[int, Any], carry: Callable[[Tensor], Any]) -> Any:
    """Make a deep copy of `value`, with the `known` objects replaced and each other tensor passed through `carry`."""
    memo = dict(known)
    new = []

    def enters(member: Any) -> bool:
        return id(member) not in memo and is_not_function(member)

    for _, member in reachable(value, enters):
        if id(member) in known:
            continue
        new.append(member)
        if isinstance(member, Tensor):
            memo[id(member)] = carry(member)
        elif isinstance(member, weakref.ref) and id(member()) in known:
            memo[id(member)] = weakref.ref(known[id(member())])
        elif not _can_be_copied(member):  # an open file or a lock is the same one for every state
            memo[id(member)] = member
    closures = _Closures(new, known, memo)
    copied = copy.deepcopy(value, memo)
    closures.fill()
    return copied


def _can_be_copied(value: Any) -> bool:
    try:
        copy.copy(value)
    except (TypeError, RuntimeError):
        return False
    return True


def reachable(root: Any, enters: Callable[[Any], bool]) -> Iterator[tuple[str, Any]]:
    """Yield each object that `root` leads to, once, with a shortest path to it.

    It looks only into those that it `enters`.
    """
    seen = {id(root)}
    waiting = deque([("", root)])
    while waiting:
        path, value = waiting.popleft()
        yield path, value
        if not enters(value):
            continue
        for label, member in members(value):
            if not isinstance(member, VALUES) and id(member) not in seen:
                seen.add(id(member))
                waiting.append((f"{path}/{label}", member))


def is_not_function(value: Any) -> bool:
    """Tell whether `value` is anything but a function, for a walk that stays out of closures."""
    return not isinstance(value, types.FunctionType)


def members(value: Any) -> Iterator[tuple[object, Any]]:
    """Yield what `value` holds directly, each under a label."""
    if isinstance(value, dict):
        for at, (key, member) in enumerate(value.items()):
            yield f"key {at}", key
            label = key if isinstance(key, str | int) else at
            yield label, member
    elif isinstance(value, list | tuple | deque | set | frozenset):
        yield from enumerate(value)
    elif isinstance(value, functools.partial):
        yield from enumerate([value.func, *value.args, *value.keywords.values()])
    elif isinstance(value, types.MethodType):
        yield "self", value.__self__
    elif isinstance(value, types.FunctionType):
        yield from enumerate(value.__closure__ or ())
    elif isinstance(value, types.CellType) and value != types.CellType():  # an empty one cannot be read
        yield "contents", value.cell_contents
    yield from (attributes_of(value) or {}).items()
    yield from slots_of(value).items()


def attributes_of(value: Any) -> dict[str, Any] | None:
    """Give the `__dict__` of an ordinary object, and None for any other."""
    if type(value) is OrderedDict or isinstance(value, (Tensor, *_CALLABLES, *_NEVER_COPIED)):
        return None
    return getattr(value, "__dict__", None)


def slots_of(value: Any) -> dict[str, Any]:
    """Give the filled `__slots__` of an object."""
    return {name: getattr(value, name) for name in _slot_names(value.__class__) if hasattr(value, name)}


def has_slots(value: Any) -> bool:
    """Tell whether an object's class, or one of its bases, has `__slots__`."""
    return bool(_slot_names(value.__class__))


@functools.lru_cache(1024)
def _slot_names(kind: type) -> list[str]:
    names = []
    for base in kind.__mro__:
        if "__slots__" not in vars(base):
            continue
        for name, member in vars(base).items():
            if type(member) is types.MemberDescriptorType:
                names.append(name)
    return names


class _Closures:
    """`deepcopy` shares functions, so a hook that closes over its module would go on using the original.

    Each such function gets a twin, whose cells are filled once the model has been copied.
    """

    def __init__(self, values: Iterable[Any], inside: Mapping[int, Any], memo: Memo) -> None:
        self.inside = inside
        self.memo = memo
        self._functions: list[Any] = []
        self._cells: list[types.CellType] = []
        for value in values:
            if isinstance(value, types.FunctionType):
                self._twin(value)

    def fill(self) -> None:
        """Fill the twins' cells, defaults and attributes, now that the model has been copied."""
        for cell in self._cells:
            self.memo[id(cell)].cell_contents = self._copied(cell.cell_contents)
        for function in self._functions:
            twin: Any = self.memo[id(function)]
            twin.__defaults__ = tuple(map(self._copied, function.__defaults__ or ()))
            twin.__kwdefaults__ = self._copied_values(function.__kwdefaults__ or {})
            twin.__dict__.update(self._copied_values(vars(function)))

    def _copied(self, value: Any) -> Any:
        if self._leads_inside(value):
            return copy.deepcopy(value, self.memo)
        return value

    def _copied_values(self, named: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self._copied(value) for name, value in named.items()}

    def _twin(self, function: Any) -> None:
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        cells = function.__closure__ or ()
        if id(function) in self.memo or not any(map(self._leads_inside, [*cells, *defaults])):
            return
        moved = []
        for cell in cells:
            if id(cell) not in self.memo and self._leads_inside(cell):
                self.memo[id(cell)] = types.CellType()
                moved.append(cell)
        closure = tuple(self.memo.get(id(cell), cell) for cell in cells)
        self.memo[id(function)] = types.FunctionType(function.__code__, function.__globals__, closure=closure)
        self._functions.append(function)
        self._cells += moved
        for cell in moved:
            for _, value in reachable(cell, _is_wrapper):
                if isinstance(value, types.FunctionType):
                    self._twin(value)

    def _leads_inside(self, root: Any) -> bool:
        for _, value in reachable(root, _is_wrapper):
            if id(value) in self.inside and not _is_wrapper(value) and not isinstance(value, _NEVER_COPIED):
                return True
        return False


def _is_wrapper(value: Any) -> bool:
    return isinstance(value, (*_CALLABLES, types.CellType, tuple))
