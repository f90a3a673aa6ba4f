"""Where a model turns autocast off it expects fp32 weights, as it has under plain autocast. This widens ours there.

torch has no hook for that moment, so `torch.autocast` is wrapped while any thread is in a call. For other threads the
wrapper only passes on.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from fmpt._compat import is_the_compilers_autocast
from fmpt.precision.as_fp32 import AddressedCopies, weights_as_fp32, widened
from fmpt.runtime.process_wide import ProcessWide


class _Call(NamedTuple):
    device_type: str
    entered: list[contextlib.AbstractContextManager]  # one for each `torch.autocast` that is open
    copies: AddressedCopies


_call: contextvars.ContextVar[_Call | None] = contextvars.ContextVar("fmpt_regions", default=None)


@contextlib.contextmanager
def fp32_where_autocast_is_off(device: torch.device) -> Iterator[None]:
    with _wrapped_autocast, AddressedCopies() as copies:
        copies.callback(_call.reset, _call.set(_Call(device.type, [], copies)))
        yield


class WithoutAutocast(torch.autocast):
    """For fmpt's own code, which chooses its dtypes: nothing is widened."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device.type, enabled=False)


def in_fp32(device_type: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run a module whose weights are fp32."""
    with torch.autocast(device_type, enabled=False):
        return forward(*map(widened, args), **{name: widened(value) for name, value in kwargs.items()})


def _enter(plain: Callable[..., Any], autocast: Any) -> Any:
    result, call = plain(autocast), _call.get()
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
def _wrapping_autocast() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name, wrapper in (("__enter__", _enter), ("__exit__", _exit)):
            plain = getattr(torch.autocast, name)
            setattr(torch.autocast, name, functools.partialmethod(functools.partial(wrapper, plain)))
            stack.callback(setattr, torch.autocast, name, plain)
        yield


_wrapped_autocast = ProcessWide(_wrapping_autocast)
