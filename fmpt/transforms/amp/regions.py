"""Where a model turns autocast off it expects fp32 weights, as it has under plain autocast. This casts ours there.

They look like fp32 weights to operators, to autograd Functions, and at their addresses. torch has no hook for the start
of such a region, so `torch.autocast` is wrapped while any thread is in a call. For other threads the wrapper only
passes on.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from fmpt._compat import is_the_compilers_autocast, outside_function_modes, view_base
from fmpt.runtime.functions import around_functions
from fmpt.runtime.lazy.seals import sealed
from fmpt.runtime.metadata import GRADIENT_HOOKS, ITEM_SIZE, METADATA, STRIDES, name_of
from fmpt.runtime.scopes import ProcessWide, WithoutAutocast

_HALF = (torch.float16, torch.bfloat16)
# A view of a weight stays one, so that a write to it shows. It is cast to fp32 where it is read.
_VIEWS = {"view", "reshape", "flatten", "t", "transpose", "permute", "detach", "narrow", "select", "diagonal"}
_VIEWS |= {"squeeze", "unsqueeze", "expand", "chunk", "split", "unbind"}
_ABOUT_THE_TENSOR_ITSELF = (METADATA - ITEM_SIZE) | STRIDES | GRADIENT_HOOKS | {"__set__", "grad", "backward"}
# A kernel reads from the address what the dtype promises, so these must all be of one tensor.
_ABOUT_ITS_MEMORY = ITEM_SIZE | {"data_ptr", "const_data_ptr", "untyped_storage", "nbytes", "storage_offset"}
_CASTS = {"to", "type_as"}
_NO_COPY_IN_FP32 = {"contiguous", "float", *_CASTS}

_detached = WeakIdKeyDictionary()  # the weight of each tensor that was detached from one in a region
_casts = WeakIdKeyDictionary()  # copies that would have been the weight itself, so that their address may be kept
_call: "contextvars.ContextVar[_Call | None]" = contextvars.ContextVar("fmpt_regions", default=None)


@contextlib.contextmanager
def fp32_where_autocast_is_off(device: torch.device) -> Iterator[None]:
    """Watch for regions that turn autocast off, for the length of one call."""
    with _wrapped_autocast, AddressedCopies() as copies:
        token = _call.set(_Call(device.type, [], copies))
        copies.callback(_call.reset, token)
        yield


def in_fp32(device_type: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run a module whose weights are fp32."""
    with torch.autocast(device_type, enabled=False):
        return forward(*map(_as_fp32, args), **{name: _as_fp32(value) for name, value in kwargs.items()})


class _Call(NamedTuple):
    device_type: str
    entered: list[contextlib.AbstractContextManager]  # one for each `torch.autocast` that is open
    copies: "AddressedCopies"


@contextlib.contextmanager
def _wrapping_autocast() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name, wrapper in (("__enter__", _enter), ("__exit__", _exit)):
            plain = getattr(torch.autocast, name)
            setattr(torch.autocast, name, functools.partialmethod(functools.partial(wrapper, plain)))
            stack.callback(setattr, torch.autocast, name, plain)
        yield


_wrapped_autocast = ProcessWide(_wrapping_autocast)


def _enter(plain: Callable[..., Any], autocast: Any) -> Any:
    result = plain(autocast)
    call = _call.get()
    if call is not None and not is_the_compilers_autocast(autocast):
        scope: contextlib.AbstractContextManager = contextlib.nullcontext()
        is_off = autocast.device == call.device_type and not torch.is_autocast_enabled(call.device_type)
        if is_off and not isinstance(autocast, WithoutAutocast):
            scope = weights_as_fp32(call.device_type, call.copies)
        call.entered.append(scope)
        scope.__enter__()
    return result


def _exit(plain: Callable[..., Any], autocast: Any, *error: Any) -> Any:
    call = _call.get()
    if call is not None and call.entered and not is_the_compilers_autocast(autocast):
        call.entered.pop().__exit__(None, None, None)
    return plain(autocast, *error)


@contextlib.contextmanager
def weights_as_fp32(device_type: str, copies: "AddressedCopies") -> Iterator[None]:
    """Have operators and autograd Functions see 16-bit parameters as fp32, for the length of one region."""
    with _Fp32Weights(device_type, copies) as mode, around_functions(mode.around_function):
        yield


class AddressedCopies(contextlib.ExitStack):
    """The fp32 copies whose addresses were asked for. They last as the weights would, until the call ends."""

    def __init__(self) -> None:
        super().__init__()
        self._copies: dict[Tensor, Tensor] = {}  # by weight

    def of(self, view: Tensor) -> Tensor:
        """Give the same view, with the same strides, of the copy of its weight."""
        weight = _weight_of(view)
        if weight not in self._copies:
            self._copies[weight] = self.keep(weight.detach().float())
        offset = view.storage_offset() - weight.storage_offset()
        return self._copies[weight].as_strided(view.shape, view.stride(), offset)

    def keep(self, copy: Tensor) -> Tensor:
        """Keep a copy until the call ends, and then check that no kernel has written to it."""
        self.enter_context(sealed(_described(copy), copy))
        return copy


class _Fp32Weights(TorchFunctionMode):
    """An operator runs in fp32 if it reads a weight, or has fp32 and 16-bit operands.

    The second covers an activation that is 16-bit only because a weight was.
    """

    def __init__(self, device_type: str, copies: AddressedCopies) -> None:
        super().__init__()
        self.device_type = device_type
        self._copies = copies

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "")
        if torch.is_autocast_enabled(self.device_type) or name in _ABOUT_THE_TENSOR_ITSELF:
            return function(*args, **kwargs)
        asked = name_of(function)
        result = self._result(function, name, asked, args, kwargs)
        if asked in ("detach", "data") and args and _is_half_weight(args[0]):
            _detached[result] = _weight_of(args[0])
        elif name in _NO_COPY_IN_FP32 and args and _is_half_weight(args[0]):
            _casts[result] = True
        elif name == "data_ptr" and _casts.pop(args[0], False):
            self._copies.keep(args[0])
        return result

    def _result(self, function: Any, name: str, asked: str, args: tuple, kwargs: dict) -> Any:
        if _is_a_view(name, args):
            return function(*args, **kwargs)
        if asked in _ABOUT_ITS_MEMORY and _is_half_weight(args[0]):
            return function(self._copies.of(args[0]))
        if asked == "dtype" and _is_half_weight(args[0]):
            return torch.float32
        if name == "__get__" or name in _ABOUT_ITS_MEMORY:
            return function(*args)
        if name in _CASTS:
            return function(*map(_as_fp32_if_weight, args), **kwargs)
        if _runs_in_fp32(name, args, kwargs):
            args = _as_fp32(tuple(args))
            kwargs = {key: _as_fp32(value) for key, value in kwargs.items()}
            for key in kwargs.keys() & {"sparse", "sparse_grad"}:
                kwargs[key] = False  # a cast needs dense gradients
            return function(*args, **kwargs)
        return function(*args, **kwargs)

    def around_function(self, apply: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Give a Function true fp32 copies, since its backward runs outside the region and C++ asks no Python."""
        if torch.is_autocast_enabled(self.device_type):
            return apply(*args, **kwargs)
        with contextlib.ExitStack() as stack:
            given = list(args)
            with outside_function_modes():
                for at, arg in enumerate(args):
                    if _is_half_weight(arg):
                        given[at] = arg.float()
                        stack.enter_context(sealed(_described(arg), given[at]))
            return apply(*given, **kwargs)


def _described(weight: Tensor) -> str:
    return f"of shape {list(weight.shape)}"


def _is_a_view(name: str, args: tuple) -> bool:
    if name == "__getitem__":
        key = args[1]
        parts = key if isinstance(key, tuple) else (key,)
        return not any(isinstance(part, Tensor | list) for part in parts)
    return name in _VIEWS


def _runs_in_fp32(name: str, args: tuple, kwargs: dict) -> bool:
    written = kwargs.get("out")
    if args and (name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))):
        written = args[0]
    if written is not None:
        return getattr(written, "dtype", None) == torch.float32
    operands = list(_tensors([*args, *kwargs.values()]))
    return any(operand.dtype == torch.float32 or _is_half_weight(operand) for operand in operands)


def _tensors(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif type(value) in (list, tuple):
            yield from _tensors(value)


def _is_half_weight(value: Any) -> bool:
    if not isinstance(value, Tensor) or value.dtype not in _HALF:
        return False
    return isinstance(_weight_of(value), nn.Parameter)


def _weight_of(view: Tensor) -> Tensor:
    base = view_base(view)
    if base is None or isinstance(view, nn.Parameter):
        base = view
    return _detached.get(base, base)


def _as_fp32_if_weight(value: Any) -> Any:
    return value.float() if _is_half_weight(value) else value


def _as_fp32(value: Any) -> Any:
    if isinstance(value, Tensor) and value.dtype in _HALF:
        return value.float()
    if type(value) in (list, tuple):
        return type(value)(map(_as_fp32, value))
    return value
