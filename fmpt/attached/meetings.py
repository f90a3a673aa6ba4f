"""Keeps the ranks of an attached model together, whatever the script does on each."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from fmpt.sharding.comm.vote import Vote
from fmpt.state import layout_of
from fmpt.step.call import current

if TYPE_CHECKING:
    from fmpt.attached.holder import Holder


@contextlib.contextmanager
def meeting(holder: "Holder", what: str) -> Iterator[Vote]:
    """Open a vote of all ranks, also inside a call. After it, plain collectives are safe."""
    world = layout_of(holder.stored).mesh.world
    if holder.is_in_a_call and current.get().collectives.world.size > 1:
        current.get().collectives.sequencer.meet(what)
    with Vote(world, what) as vote:
        yield vote
