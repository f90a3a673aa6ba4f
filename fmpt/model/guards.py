"""Guards a call against parameters that are not its own, which would give a wrong result in silence.

The weights of the caller's model are never trained, so reading one is an error. A parameter that has outlived its
call, as in a loss that caches `list(model.parameters())`, stands for the weight of its name.
"""

import contextvars
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import optree
from torch import Tensor, nn

from fmpt._compat import as_plain_tensors
from fmpt.errors import LossError
from fmpt.runtime.metadata import METADATA, name_of

Originals = Mapping[str, "weakref.ref[Tensor]"]


_forbidden: contextvars.ContextVar[Sequence[Originals]] = contextvars.ContextVar("fmpt_originals", default=())
# During a call: gives the weight that a key stands for, if the call has it.
current_weight: contextvars.ContextVar[Callable[[Any], Tensor | None]] = contextvars.ContextVar("fmpt_weights")


class OutOfReach:
    """A scope in which using any weight of the caller's `models` is an error. It costs nothing for any other tensor."""

    _lock = threading.Lock()
    _scopes = 0  # of all threads
    _guarded: list[tuple[Tensor, type]] = []  # noqa: RUF012

    def __init__(self, models: Sequence[Originals]) -> None:
        self.models = models

    def __enter__(self) -> None:
        with self._lock:
            OutOfReach._scopes += 1
            for originals in self.models:
                for reference in originals.values():
                    weight = reference()
                    if weight is not None and type(weight) is not CallersParameter:
                        self._guarded.append((weight, type(weight)))
                        weight.__class__ = CallersParameter
        self._token = _forbidden.set(self.models)

    def __exit__(self, *error: object) -> None:
        _forbidden.reset(self._token)
        with self._lock:
            OutOfReach._scopes -= 1
            while self._guarded and not OutOfReach._scopes:
                weight, kind = self._guarded.pop()
                weight.__class__ = kind


def unless_passed(originals: Originals, args: Sequence[Any]) -> Originals:
    """Leave out the weights of any model among `args`. It is meant to be used, as a reference that stays as it was."""
    passed: set[int] = set()
    for arg in args:
        if isinstance(arg, nn.Module):
            passed.update(map(id, arg.parameters()))
    if not passed:
        return originals
    return {name: reference for name, reference in originals.items() if id(reference()) not in passed}


def refuse_in_graph(loss: Tensor, originals: Originals) -> None:
    """Refuse the caller's weights in the loss's graph.

    This finds them behind tensors made before the call, such as a transpose, which no guard sees.
    """
    names = {}
    for name, reference in originals.items():
        weight = reference()
        if weight is not None:
            names[id(weight)] = name
    for node in nodes_behind(loss):
        variable = getattr(node, "variable", None)
        if names.get(id(variable)):
            raise _used(names[id(variable)])


def nodes_behind(loss: Tensor, up_to: Iterable[Any] = ()) -> Iterator[Any]:
    """Yield each node of the loss's autograd graph. The walk neither gives nor passes the nodes in `up_to`."""
    seen = set(up_to)
    nodes = [loss.grad_fn]
    while nodes:
        node = nodes.pop()
        if node is not None and node not in seen:
            seen.add(node)
            nodes += [before for before, _ in node.next_functions]
            yield node


def _used(name: str) -> LossError:
    return LossError(
        f"The call used {name} of the model that was given to step.init, which is not trained. Use the model that "
        "your function receives as its first argument, not a global one or one held by a closure. To use the first "
        "weights as a reference, pass the first state as a further argument."
    )


class ParameterProxy(nn.Parameter):
    """A parameter that is resolved by its name whenever an operator reads it. A subclass says to what."""

    answers: ClassVar[frozenset[str]] = frozenset()  # what may be asked of it without resolving it

    def resolved(self) -> Tensor:
        """Give the tensor that this stands for now, which may be itself."""
        raise NotImplementedError

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if name_of(function) not in cls.answers:
            args, kwargs = optree.tree_map(_resolved, (args, kwargs))
            if cls not in map(type, optree.tree_leaves((args, kwargs))):
                return function(*args, **kwargs)
        with as_plain_tensors():
            return function(*args, **kwargs)


def _resolved(value: Any) -> Any:
    if issubclass(type(value), ParameterProxy):
        return value.resolved()
    return value


class CallersParameter(ParameterProxy):
    """The class that the caller's own weights have while any call runs. Outside a call they behave as ever."""

    answers = METADATA | {"is_leaf"}  # as `model.device` and `model.dtype` ask

    def resolved(self) -> Tensor:
        """Raise inside a call, in which this weight is out of date."""
        for originals in _forbidden.get():
            for name, reference in originals.items():
                if reference() is self:
                    raise _used(name)
        return self


class StaleParameter(ParameterProxy):
    """A parameter that has outlived its call."""

    key: Hashable

    def resolved(self) -> Tensor:
        """Give the weight of its name in the call that is running, if there is one. Elsewhere it keeps its values."""
        find = current_weight.get(None)
        if find is None:
            return self
        found = find(self.key)
        if found is None:
            return self
        return found


def mark_stale(parameter: Any, key: Hashable) -> None:
    """Have later calls resolve `parameter` by `key`."""
    parameter.__class__ = StaleParameter
    parameter.key = key
