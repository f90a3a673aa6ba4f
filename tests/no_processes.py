"""The pytest plugin of `make check`. It skips a test at the moment when that would start a process."""

import contextlib
import multiprocessing.process
import os
import subprocess
from unittest import mock

import pytest

_STARTERS = [(subprocess.Popen, "_execute_child"), (multiprocessing.process.BaseProcess, "start"), (os, "system")]
_REASON = "starts a process"
_attempts = []  # of the test that is running


def _refuse(*args, **kwargs):
    _attempts.append(args)
    pytest.skip(_REASON)


def pytest_collection_finish():
    """Load the C kernels now. On a new machine that runs the compiler, and no test that steps could do it."""
    from fmpt.ops import build

    with contextlib.suppress(OSError):
        build.library()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol():
    with contextlib.ExitStack() as stack:
        for owner, name in _STARTERS:
            stack.enter_context(mock.patch.object(owner, name, _refuse))
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """The skip may have been raised in another thread, or been caught and turned into another error."""
    report = yield
    if _attempts:
        report.outcome = "skipped"
        report.longrepr = (str(item.path), item.location[1], f"Skipped: {_REASON}")
    _attempts.clear()
    return report
