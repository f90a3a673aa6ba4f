"""Counts the collectives that a step makes, and other calls."""

import contextlib
from unittest import mock

from fmpt.sharding.comm.group import Group


def calls_of(kind, name):
    return mock.patch.object(kind, name, autospec=True, side_effect=getattr(kind, name))


@contextlib.contextmanager
def counted():
    """Gives a list that gains (collective, bytes of its tensor) for each outermost call. Votes count no bytes."""
    calls, depth = [], [0]

    def counting(name):
        original = getattr(Group, name)

        def method(group, *args, **kwargs):
            if group.size > 1 and not depth[0]:
                calls.append((name, getattr(args[0], "nbytes", 0) if args else 0))
            depth[0] += 1
            try:
                return original(group, *args, **kwargs)
            finally:
                depth[0] -= 1

        return method

    names = [
        "all_reduce_host",
        "announce",
        "all_gather_into",
        "scatter",
        "exchange",
        "reduce_scatter",
        "all_reduce",
        "all_gather",
        "sum",
        "broadcast",
    ]
    with mock.patch.multiple(Group, **{name: counting(name) for name in names}):
        yield calls
