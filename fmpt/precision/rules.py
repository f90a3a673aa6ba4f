"""Adds rules to torch's autocast for the length of a call.

The rules are kernels on a device's autocast key, so they follow autocast into recomputation and out of regions that
turn it off, and cost other operators nothing. For a thread that is in no call they pass straight through. Once no
thread is in a call they are removed.
"""

import contextlib
import contextvars
import functools
from collections.abc import Iterator
from typing import Any

import torch

from fmpt._compat import AUTOCAST_KEYS, TemporaryKernels, aten_operator, has_kernel, pass_through, without_key
from fmpt.precision.lookups import wide_sums
from fmpt.precision.policy import Rule, one_policy

_active = contextvars.ContextVar("fmpt_rules", default=False)


@contextlib.contextmanager
def autocast_rules(device: torch.device) -> Iterator[None]:
    token = _active.set(True)
    try:
        with _kernels(device.type):
            yield
    finally:
        _active.reset(token)


@functools.cache
def _kernels(kind: str) -> TemporaryKernels:
    """Where torch has a rule of its own, that one stays."""
    key, kernels = AUTOCAST_KEYS[kind], {}
    for name, rule in (one_policy(kind) | wide_sums()).items():
        if not has_kernel(name, key):
            kernels[name] = functools.partial(_run, kind, rule, aten_operator(name))
    return TemporaryKernels(key, kernels)


def _run(kind: str, rule: Rule, op: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    key = AUTOCAST_KEYS[kind]
    if not _active.get():
        _kernels(kind).note_outsider()
        return pass_through(op, key, keys, args, kwargs)
    with without_key(key):
        return rule(op, *args, **kwargs)
