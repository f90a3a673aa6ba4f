"""Keeps the ranks of an attached model together, whatever the script does on each.

They meet in a vote before every collective, the script's own too. So a rank that waits for the others is always in a
vote, where it can serve their all-gathers and hear of their errors. A rank that has failed stays in its vote until
that has brought all of them to it.
"""

import contextlib
import os
import sys
import sysconfig
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self

import torch
import torch.distributed as dist

from fmpt import errors
from fmpt._compat import default_store
from fmpt.errors import RankError
from fmpt.runtime import interrupts
from fmpt.sharding.comm import foreign
from fmpt.sharding.comm.connections import Disconnected
from fmpt.sharding.comm.group import Group
from fmpt.sharding.comm.mesh import DATA, GRID, Mesh
from fmpt.sharding.comm.sequencer import Sequencer
from fmpt.sharding.comm.vote import PeerFailed, Position, Standing, Vote, described, news_of
from fmpt.state import layout_of
from fmpt.step.call import current

if TYPE_CHECKING:
    from fmpt.attached.holder import Holder

PATIENCE = 20.0  # seconds after which a rank that has failed says that it is waiting
_UNMET = "fmpt/unmet"  # a key in the ranks' store: some rank has sent a message that no meeting preceded
_OURS = os.path.dirname(errors.__file__), os.path.dirname(torch.__file__), contextlib.__file__
_INSTALLED = *_OURS, sysconfig.get_path("purelib"), sysconfig.get_path("stdlib")


class _Meeting(Vote):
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
    vote = _Meeting(_mesh(holder).world, what)
    if vote.group.size == 1:
        with vote:
            yield vote
        return
    with interrupts.held():
        if sequencer := _sequencer():
            vote.wait_in(sequencer)
        with vote:
            yield vote


def _mesh(holder: "Holder") -> Mesh:
    return layout_of(holder.stored).mesh


def _sequencer() -> Sequencer | None:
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


# The script's own collectives


class _Watch:
    """Has the ranks meet before each collective of the script's, while any model is attached.

    A model counts until it is detached, even if it is freed first. Each rank's garbage collector has its own timing.
    """

    def __init__(self) -> None:
        self._tickets: weakref.WeakKeyDictionary[Holder, object] = weakref.WeakKeyDictionary()
        self._meshes: dict[object, Mesh] = {}  # by ticket
        self._default_group: Callable[[], Any] = lambda: None
        self._thread: threading.Thread | None = None
        self._has_told_of_unmet = False
        self._scope = contextlib.ExitStack()

    def add(self, holder: "Holder") -> None:
        if self._default_group() is not dist.group.WORLD:
            self._end()
            self._default_group = weakref.ref(dist.group.WORLD)
            self._has_told_of_unmet = False
        if not self._meshes:
            self._scope.enter_context(foreign.intercepted(self._around))
            interrupts.deferring.add(self)
        self._thread = threading.current_thread()
        self._meshes[self._tickets.setdefault(holder, object())] = _mesh(holder)

    def remove(self, holder: "Holder") -> None:
        self._meshes.pop(self._tickets.pop(holder, None), None)
        if not self._meshes:
            self._end()

    def _end(self) -> None:
        self._meshes.clear()
        self._scope.close()
        interrupts.deferring.discard(self)

    @contextlib.contextmanager
    def _around(self, collective: str | None, group: Any) -> Iterator[None]:
        """Ctrl-C waits until the collective has started, since the other ranks go on to it after the vote."""
        vote = self._meeting_for(collective, group)
        if vote is None:
            yield
            return
        with interrupts.held():
            if sequencer := _sequencer():
                vote.wait_in(sequencer)
            else:
                with vote:
                    pass
            yield

    def _meeting_for(self, collective: str | None, group: Any) -> _Meeting | None:
        """Make the meeting that precedes a message, if all ranks can be expected to come to it."""
        if not self._meshes or not dist.is_initialized() or self._default_group() is not dist.group.WORLD:
            return None
        if collective and (threading.current_thread() is self._thread or _sequencer()):
            what = f"torch.distributed's {collective}"
            members = foreign.members(group)
            for mesh in list(self._meshes.values()):
                if len(members) == mesh.ranks:
                    return _Meeting(mesh.world, what)
                if vote := _meeting_under_tp(mesh, what, members):
                    return vote
        if group.size() > 1 and not self._has_told_of_unmet:
            self._has_told_of_unmet = True
            default_store().add(_UNMET, 1)
        return None


def _meeting_under_tp(mesh: Mesh, what: str, members: list[int]) -> _Meeting | None:
    """Make the meeting for a data-parallel group, or outside a call for a tensor-parallel one.

    Inside a call the ranks of a grid take one path, but each grid may take its own.
    """
    if mesh.tp == 1 or len(members) < 2:
        return None
    kinds: dict[str, tuple[str, ...]] = {"data-parallel": DATA}
    if not _sequencer():
        kinds["tensor-parallel"] = GRID
    for kind, axes in kinds.items():
        if members in mesh.members(*axes):
            return _Meeting(mesh.world, f"{what} among {len(members)} {kind} ranks", needs=members)
    return None


_watch = _Watch()


def begin(holder: "Holder") -> None:
    """Have the ranks meet before the script's collectives, from the end of `attach` until `leaving`."""
    if _mesh(holder).ranks > 1:
        _watch.add(holder)
        interrupts.raise_promptly()  # while `attach` can still give the weights back


# Stopping


def share_error(holder: "Holder") -> None:
    """Raise the error that is being handled on the other ranks too, and wait until they have all come here."""
    if not holder.is_attached or _mesh(holder).ranks == 1:
        return
    with interrupts.held(), contextlib.suppress(RankError):
        _stop(_Meeting(_mesh(holder).world, "the end of the run"), Standing.STOPPING)


@contextlib.contextmanager
def leaving(holder: "Holder", has_failed: bool = False) -> Iterator[None]:
    """Open the scope in which all ranks give the model its weights back.

    A rank that `has_failed`, or is handling an error, first raises that error on the ranks that are elsewhere. Those
    that come here without an error raise it when the scope has ended.
    """
    world = _mesh(holder).world
    if world.size == 1:
        yield
        return
    vote = _Meeting(world, "attached.detach")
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
                _watch.remove(holder)
                raise
        yield
        _watch.remove(holder)
        if news is not None and not has_failed and vote.handled is None:
            raise news


def _stop(vote: _Meeting, standing: Standing) -> None:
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
    world = _mesh(holder).world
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
            while not default_store().add(_UNMET, 0):
                if self._has_ended.wait(PATIENCE):
                    return
        if not self._has_ended.is_set():
            self._world.connections.hang_up()
