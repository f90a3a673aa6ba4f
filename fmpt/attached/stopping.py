"""Brings all ranks of an attached model to a stop together, after an error on any.

A rank that has failed stays in its vote until that has brought all the others to it.
"""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Self

from fmpt._compat import default_store
from fmpt.attached.meetings import Meeting, mesh_of
from fmpt.attached.script_collectives import UNMET, watch
from fmpt.errors import RankError
from fmpt.runtime import interrupts
from fmpt.sharding.comm.connections import Disconnected
from fmpt.sharding.comm.group import Group
from fmpt.sharding.comm.vote import Standing, news_of
from fmpt.state import layout_of

if TYPE_CHECKING:
    from fmpt.attached.holder import Holder

PATIENCE = 20.0  # seconds after which a rank that has failed says that it is waiting


def share_error(holder: "Holder") -> None:
    """Raise the error that is being handled on the other ranks too, and wait until they have all come here."""
    if not holder.is_attached or mesh_of(holder).ranks == 1:
        return
    with interrupts.held(), contextlib.suppress(RankError):
        _stop(Meeting(mesh_of(holder).world, "the end of the run"), Standing.STOPPING)


@contextlib.contextmanager
def leaving(holder: "Holder", has_failed: bool = False) -> Iterator[None]:
    """Open the scope in which all ranks give the model its weights back.

    A rank that `has_failed`, or is handling an error, first raises that error on the ranks that are elsewhere. Those
    that come here without an error raise it when the scope has ended.
    """
    world = mesh_of(holder).world
    if world.size == 1:
        yield
        return
    vote = Meeting(world, "attached.detach")
    vote.submit(has_failed=has_failed)
    news = None
    with interrupts.held():
        try:
            if has_failed or vote.handled is not None:
                _stop(vote, Standing.LEAVING)
            else:
                with vote:
                    pass
            if not vote.result.agreed("has_failed"):
                news = news_of(world, vote.position())
        except Disconnected:
            if layout_of(holder.stored).is_spread:
                watch.remove(holder)
                raise
        yield
        watch.remove(holder)
        if news is not None and not has_failed and vote.handled is None:
            raise news


def _stop(vote: Meeting, standing: Standing) -> None:
    vote.standing = standing
    if isinstance(vote.handled, interrupts.Forced):  # it may have broken into a collective
        vote.group.connections.hang_up()
    if isinstance(vote.handled, KeyboardInterrupt):
        interrupts.note_stopping()
    with _Waiting(vote.group) as waiting, vote:
        waiting.begin(vote.handled)


@contextlib.contextmanager
def watched(holder: "Holder", function: Callable[..., Any]) -> Iterator[Callable[..., Any]]:
    """Open the scope of a call. Gives the script's `function` in the form in which the call should run it."""
    world = mesh_of(holder).world
    if world.size == 1:
        yield function
        return

    def run(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            waiting.begin(error)
            raise

    with interrupts.held(), _Waiting(world) as waiting:
        interrupts.raise_promptly()
        yield run


class _Waiting:
    """The scope in which a rank that has failed waits for the others, however slow they are.

    They may be waiting for it where no vote reaches them, in a receive or in a collective of a few ranks. If the script
    has ever sent such a message, this rank gives up after `PATIENCE`.
    """

    def __init__(self, world: Group) -> None:
        self._world = world
        self._has_ended = threading.Event()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._has_ended.set()

    def begin(self, error: BaseException | None) -> None:
        threading.Thread(target=self._wait, args=(repr(error),), daemon=True).start()

    def _wait(self, error: str) -> None:
        if self._has_ended.wait(PATIENCE):
            return
        print(f"Rank {self._world.rank} has raised {error}, and waits for the other ranks.", file=sys.stderr)
        with contextlib.suppress(RuntimeError):  # the store has gone with its rank
            while not default_store().add(UNMET, 0):
                if self._has_ended.wait(PATIENCE):
                    return
        if not self._has_ended.is_set():
            self._world.connections.hang_up()
