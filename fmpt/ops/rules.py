"""Adds rules to torch's autocast for the length of a call.

The rules are kernels on a device's autocast key, so they follow autocast into recomputation and out of regions that
turn it off, and cost other operators nothing. Outside `applied` they pass straight through.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

Rule = Callable[..., Any]  # takes the operator, then its arguments
Rules = Callable[[str], Mapping[str, Rule]]  # gives a kind of device's rules, by the name of the operator

_KEYS = {"cpu": torch._C.DispatchKey.AutocastCPU, "cuda": torch._C.DispatchKey.AutocastCUDA}
_active: contextvars.ContextVar[tuple[Rules, ...]] = contextvars.ContextVar("fmpt_rules", default=())


@contextlib.contextmanager
def applied(rules: Rules, device: torch.device) -> Iterator[None]:
    _register(rules, device.type)
    token = _active.set((*_active.get(), rules))
    try:
        yield
    finally:
        _active.reset(token)


@functools.cache
def _register(rules: Rules, kind: str) -> torch.library.Library:
    library, key = torch.library.Library("aten", "IMPL"), _KEYS[kind]
    for name, rule in rules(kind).items():
        if not torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", key):
            packet, _, overload = name.partition(".")
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            library.impl(name, functools.partial(_run, rules, key, rule, op), key.name, with_keyset=True)
    return library


def _run(rules: Rules, key: Any, rule: Rule, op: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    if rules not in _active.get():
        return op.redispatch(keys.remove(key), *args, **kwargs)
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(key)):
        return rule(op, *args, **kwargs)
