"""Keeps the ranks of an attached model together, whatever the script does on each.

They meet in a vote before every collective, the script's own too. So a rank that waits for the others is always in a
vote, where it can serve their all-gathers and hear of their errors.
"""

import contextlib
import os
import sys
import sysconfig
import traceback
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import torch

from fmpt import errors
from fmpt.runtime import interrupts
from fmpt.sharding.comm.group import Group
from fmpt.sharding.comm.mesh import Mesh
from fmpt.sharding.comm.sequencer import Sequencer
from fmpt.sharding.comm.vote import PeerFailed, Position, Standing, Vote, described
from fmpt.state import layout_of
from fmpt.step.call import current

if TYPE_CHECKING:
    from fmpt.attached.holder import Holder

_OURS = os.path.dirname(errors.__file__), os.path.dirname(torch.__file__), contextlib.__file__
_INSTALLED = *_OURS, sysconfig.get_path("purelib"), sysconfig.get_path("stdlib")


class Meeting(Vote):
    """A vote that knows the script's line, and the error that is being handled there."""

    def __init__(self, world: Group, what: str, needs: Sequence[int] = ()) -> None:
        super().__init__(world, what)
        self.needs = needs
        self.handled = sys.exception()
        if needs:
            self.standing = Standing.PASSING
        elif self.handled is not None:
            self.standing = Standing.HANDLING

    def position(self) -> Position:
        """Say where this rank is, for the error if the ranks differ."""
        return Position(self.call, _line(), described(self.handled), self.needs)

    def wait_in(self, sequencer: Sequencer) -> None:
        """Serve the other ranks' all-gathers and reductions until all have come here."""
        try:
            sequencer.meet(self.call)
        except PeerFailed as parted:
            parted.position = self.position()
            raise


@contextlib.contextmanager
def meeting(holder: "Holder", what: str) -> Iterator[Vote]:
    """Open a vote of all ranks, also inside a call. After it, plain collectives are safe.

    `what` must be the same on all ranks, and reads well after "Rank 0 is in". A function that goes on to collectives
    should be `uninterrupted`, or Ctrl-C could break into them.
    """
    vote = Meeting(mesh_of(holder).world, what)
    if vote.group.size == 1:
        with vote:
            yield vote
        return
    with interrupts.held():
        if sequencer := running_sequencer():
            vote.wait_in(sequencer)
        with vote:
            yield vote


def mesh_of(holder: "Holder") -> Mesh:
    """Give the mesh of an attached model."""
    return layout_of(holder.stored).mesh


def running_sequencer() -> Sequencer | None:
    """Give the sequencer of the running call, if the other ranks are in that call too."""
    call = current.get(None)
    if call is None or call.collectives.world.size == 1:
        return None
    return call.collectives.sequencer


def _line() -> str:
    """Name the script's line that has led here, and the library's function through which it has."""
    frames = [frame for frame in traceback.extract_stack() if not frame.filename.startswith(_OURS)]
    if not frames:
        return "an unknown line"
    innermost = frames[-1]
    for frame in reversed(frames):
        if not frame.filename.startswith(_INSTALLED):
            line = f"{os.path.basename(frame.filename)}, line {frame.lineno}"
            if frame is innermost:
                return line
            return f"{line}, through {innermost.name}"
    return innermost.name
