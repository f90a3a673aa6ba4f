"""The error for a call that fits in no way."""

from collections.abc import Callable
from typing import Any

import torch

from fmpt.errors import Error, RankError
from fmpt.sharding.comm.vote import is_echo
from fmpt.state import State
from fmpt.step.recipe import Recipe

# Says which layout would fit, from a state, its step, a microbatch or None, and a budget or 0.
Adviser = Callable[[State, Recipe | None, Any, int], str]
advisers: list[Adviser] = []  # the tools lie above, and add theirs when they are imported


class OutOfMemory(Error, torch.OutOfMemoryError):
    """A call ran out of memory in every way that was tried. Its state is as it was."""


class AnotherRankIsOutOfMemory(OutOfMemory, RankError):
    """The same, on the ranks that had room."""


def out_of_memory(cause: Exception, *sentences: str) -> OutOfMemory:
    """Make the error from the last `cause`. All ranks raise it."""
    kind = AnotherRankIsOutOfMemory if is_echo(cause) else OutOfMemory
    quoted = " ".join(str(cause).split()) or type(cause).__name__
    error = kind(" ".join(["This call runs out of memory.", *sentences, f"The last try ended with: {quoted}"]))
    vars(error).update({name: value for name, value in vars(cause).items() if name == "echo_of"})
    return error
