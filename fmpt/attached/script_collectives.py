"""Puts a meeting before each collective of the script's own, while a model is attached."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from fmpt._compat import default_store
from fmpt.attached.meetings import Meeting, mesh_of, running_sequencer
from fmpt.attached.retries import note_a_collective
from fmpt.runtime import interrupts
from fmpt.sharding.comm import foreign
from fmpt.sharding.comm.mesh import DATA, GRID, Mesh

if TYPE_CHECKING:
    from fmpt.attached.holder import Holder

UNMET = "fmpt/unmet"  # a key in the ranks' store: some rank has sent a message that no meeting preceded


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
        self._meshes[self._tickets.setdefault(holder, object())] = mesh_of(holder)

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
        note_a_collective()
        vote = self._meeting_for(collective, group)
        if vote is None:
            yield
            return
        with interrupts.held():
            if sequencer := running_sequencer():
                vote.wait_in(sequencer)
            else:
                with vote:
                    pass
            yield

    def _meeting_for(self, collective: str | None, group: Any) -> Meeting | None:
        """Make the meeting that precedes a message, if all ranks can be expected to come to it."""
        if not self._meshes or not dist.is_initialized() or self._default_group() is not dist.group.WORLD:
            return None
        if collective and (threading.current_thread() is self._thread or running_sequencer()):
            what = f"torch.distributed's {collective}"
            members = foreign.members(group)
            for mesh in list(self._meshes.values()):
                if len(members) == mesh.ranks:
                    return Meeting(mesh.world, what)
                if vote := _meeting_of_a_group(mesh, what, members):
                    return vote
        if group.size() > 1 and not self._has_told_of_unmet:
            self._has_told_of_unmet = True
            default_store().add(UNMET, 1)
        return None


def _meeting_of_a_group(mesh: Mesh, what: str, members: list[int]) -> Meeting | None:
    """Make the meeting for a data-parallel group, or outside a call for a tensor-parallel one.

    Inside a call the ranks of a grid take one path, but each grid may take its own.
    """
    if mesh.ranks == mesh.data_ranks or len(members) < 2:
        return None
    kinds: dict[str, tuple[str, ...]] = {"data-parallel": DATA}
    if not running_sequencer():
        kinds["tensor-parallel"] = GRID
    for kind, axes in kinds.items():
        if members in mesh.members(*axes):
            return Meeting(mesh.world, f"{what} among {len(members)} {kind} ranks", needs=members)
    return None


watch = _Watch()


def begin(holder: "Holder") -> None:
    """Have the ranks meet before the script's collectives, from the end of `attach` until `leaving`."""
    if mesh_of(holder).ranks > 1:
        watch.add(holder)
        interrupts.raise_promptly()  # while `attach` can still give the weights back
