"""Sees each message that a program sends through `torch.distributed`, on any process group that is not fmpt's."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from fmpt._compat import COLLECTIVES, POINT_TO_POINT, compiler_is_loaded
from fmpt.sharding.comm.connections import OWN

# Takes the name of a collective, or None for a send or a receive, and its group. Gives the scope in which it starts.
Around = Callable[[str | None, Any], contextlib.AbstractContextManager]


@contextlib.contextmanager
def intercepted(around: Around) -> Iterator[None]:
    """Open a scope in which every foreign message starts inside `around`, whichever thread sends it.

    It wraps the methods of `ProcessGroup`, so it also sees functions that were imported by name. It does not see those
    that C++ starts, as `DTensor` and DDP do.
    """
    with contextlib.ExitStack() as stack:
        for name in COLLECTIVES:
            _wrap(stack, name, functools.partial(around, name.strip("_")))
        for name in POINT_TO_POINT:
            _wrap(stack, name, functools.partial(around, None))
        yield


def members(group: Any) -> list[int]:
    """List a group's ranks in order. One that joins other programs, past `new_group`, has none."""
    try:
        return sorted(dist.get_process_group_ranks(group))
    except KeyError:
        return []


def _wrap(stack: contextlib.ExitStack, name: str, around: Callable[[Any], contextlib.AbstractContextManager]) -> None:
    start = getattr(dist.ProcessGroup, name)

    def method(group: Any, *args: Any, **kwargs: Any) -> Any:
        if group.group_desc == OWN:
            return start(group, *args, **kwargs)
        with around(group):
            return start(group, *args, **kwargs)

    stack.callback(setattr, dist.ProcessGroup, name, vars(dist.ProcessGroup)[name])
    setattr(dist.ProcessGroup, name, torch.compiler.disable(method) if compiler_is_loaded() else method)
