"""Guards a call against parameters that are not its own, which would give a wrong result in silence.

The weights of the caller's model are never trained, so reading one is an error. A parameter that has outlived its
call, as in a loss that caches `list(model.parameters())`, stands for the weight of its name.
"""

import contextvars
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import optree
from torch import Tensor, nn

from fmpt._compat import as_plain_tensors
from fmpt.errors import LossError

Originals = Mapping[str, "weakref.ref[Tensor]"]

# What may be asked of such a weight, as `model.device` and `model.dtype` do.
HARMLESS = {"device", "dtype", "layout", "shape", "ndim", "requires_grad", "is_cuda", "is_cpu", "is_meta", "is_leaf"}
HARMLESS |= {"size", "dim", "numel", "element_size", "is_floating_point", "is_complex", "__len__"}

_forbidden: contextvars.ContextVar[Sequence[Originals]] = contextvars.ContextVar("fmpt_originals", default=())
# During a call: gives the weight that a key stands for, if the call has it.
current_weight: contextvars.ContextVar[Callable[[Any], Tensor | None]] = contextvars.ContextVar("fmpt_weights")


class Guarded(nn.Parameter):
    """The class that the caller's weights have while any call runs. Outside a call they behave as ever."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        asked = function.__self__ if function.__name__ == "__get__" else function
        if _forbidden.get() and getattr(asked, "__name__", "") not in HARMLESS:
            for value in optree.tree_leaves((args, kwargs)):
                _refuse(value)
        with as_plain_tensors():
            return function(*args, **(kwargs or {}))


class OutOfReach:
    """A scope in which using any of these weights is an error. It costs nothing for any other tensor."""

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
                    if weight is not None and type(weight) is not Guarded:
                        self._guarded.append((weight, type(weight)))
                        weight.__class__ = Guarded
        self._token = _forbidden.set(self.models)

    def __exit__(self, *error: object) -> None:
        _forbidden.reset(self._token)
        with self._lock:
            OutOfReach._scopes -= 1
            while self._guarded and not OutOfReach._scopes:
                weight, kind = self._guarded.pop()
                weight.__class__ = kind


def unless_passed(originals: Originals, args: Sequence[Any]) -> Originals:
    """A model that is passed as an argument is meant to be used, as a reference that stays as it was."""
    passed = {id(weight) for arg in args if isinstance(arg, nn.Module) for weight in arg.parameters()}
    if not passed:
        return originals
    return {name: reference for name, reference in originals.items() if id(reference()) not in passed}


def refuse_in_graph(loss: Tensor, originals: Originals) -> None:
    """Finds the caller's weights behind tensors made before the call, such as a transpose, which no guard sees."""
    names = {id(reference()): name for name, reference in originals.items() if reference() is not None}
    for node in nodes_behind(loss):
        if name := names.get(id(getattr(node, "variable", None))):
            raise _used(name)


def _refuse(value: Any) -> None:
    if type(value) is Guarded:
        for originals in _forbidden.get():
            for name, reference in originals.items():
                if reference() is value:
                    raise _used(name)


def _used(name: str) -> LossError:
    return LossError(
        f"The call used {name} of the model that was given to step.init, which is not trained. Use the model that "
        "your function receives as its first argument, not a global one or one held by a closure. To use the first "
        "weights as a reference, pass the first state as a further argument."
    )


class Stale(nn.Parameter):
    key: Hashable

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        args, kwargs = optree.tree_map(_current, (args, kwargs or {}))
        if not any(type(leaf) is Stale for leaf in optree.tree_leaves((args, kwargs))):
            return function(*args, **kwargs)
        with as_plain_tensors():
            return function(*args, **kwargs)


def mark_stale(parameter: Any, key: Hashable) -> None:
    parameter.__class__, parameter.key = Stale, key


def _current(value: Any) -> Any:
    find = current_weight.get(None)
    if type(value) is not Stale or find is None:
        return value
    found = find(value.key)
    return value if found is None else found


def nodes_behind(loss: Tensor) -> Iterator[Any]:
    """Each node of the loss's autograd graph."""
    seen, nodes = set(), [loss.grad_fn]
    while nodes:
        node = nodes.pop()
        if node is not None and node not in seen:
            seen.add(node)
            nodes += [before for before, _ in node.next_functions]
            yield node
