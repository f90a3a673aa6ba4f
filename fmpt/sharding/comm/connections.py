"""The process groups that fmpt uses: joining the job, reporting a broken connection, and leaving without a wait."""

import atexit
import contextlib
import glob
import os
import re
import secrets
import sys
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from fmpt._compat import abort_process_groups, abort_together
from fmpt.errors import RankError
from fmpt.sharding.comm.devices import keep_current_gpu, take_gpu
from fmpt.sharding.comm.network import choose_interface

_TIMED_OUT = re.compile(r"timed out|timeout", re.IGNORECASE)
_CLOSED = re.compile(r"closed|closure|reset by peer|broken pipe|remote process exited", re.IGNORECASE)
_UNUSED_TAG = 1 << 20
TIMEOUT = timedelta(minutes=30)  # torch's default for gloo. NCCL's 10 minutes are soon spent on one rank's export.
_SECONDS_TO_LEAVE = 10
OWN = "fmpt"  # the description of fmpt's process groups


class Disconnected(RankError):
    """The ranks have lost touch, so nothing more can be agreed between them."""


class Connections:
    """Process groups that share the user's timeout, and that are closed together."""

    def __init__(self, timeout: timedelta) -> None:
        self.timeout = timeout
        self.votes = 0  # held so far
        self._gloo: list[Any] = []
        self._nccl: list[Any] = []

    @property
    def vote_count(self) -> tuple[int, int]:
        """A value that changes with each vote, and that no other `Connections` has."""
        return id(self), self.votes

    def gloo(self, members: list[list[int]]) -> Any:
        """Make the groups that `members` lists, and give this rank's, or None if it is in none. Collective."""
        before = set(glob.glob("/proc/self/task/*"))
        try:
            group = self._new_group(members, "gloo")
        except RuntimeError as error:
            raise Disconnected(
                "The ranks could not connect over gloo, which carries fmpt's votes beside NCCL too. This one used "
                f"{os.environ.get('GLOO_SOCKET_IFNAME', 'the address of its host name')}. If another network interface "
                "joins the machines, name it in GLOO_SOCKET_IFNAME. Every rank must reach this call within the process "
                f"group's timeout. ({_quoted(error)})"
            ) from error
        _never_preempt(set(glob.glob("/proc/self/task/*")) - before)
        if group:
            self._gloo.append(group)
        return group

    def nccl(self, members: list[list[int]]) -> Any:
        """Make groups as `gloo` does, for tensors on a GPU."""
        group = self._new_group(members, "nccl")
        if group:
            self._nccl.append(group)
        return group

    def start(self, post: Callable[[], list[Any]]) -> list[Any]:
        """Post messages. An error that is not the network's is raised as it is, and means that nothing was sent."""
        if not self._gloo:
            raise Disconnected("The ranks lost touch in an earlier call, whose error has the cause. Restart the job.")
        try:
            return post()
        except RuntimeError as error:
            if isinstance(error, dist.DistError) or "gloo/transport" in str(error) or _CLOSED.search(str(error)):
                raise self._lost(error) from error
            raise

    def wait(self, work: Any) -> None:
        """Wait for a posted message. If it fails, hang up and raise `Disconnected`."""
        try:
            work.wait()
        except RuntimeError as error:
            raise self._lost(error) from error

    def hang_up(self) -> None:
        """Close every connection, so that ranks which wait for this one fail now, and tell those who wait for them."""
        while self._gloo:
            group = self._gloo.pop()
            for peer in set(range(group.size())) - {group.rank()}:
                # gloo cannot be asked to close, but it closes all of a group's connections when a wait times out.
                with contextlib.suppress(RuntimeError):
                    group.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
        groups = self._nccl
        self._nccl = []
        if groups:
            with contextlib.suppress(RuntimeError):
                abort_together(groups)

    def _new_group(self, members: list[list[int]], backend: str) -> Any:
        """Make groups with the default group's `device_id` cleared meanwhile.

        While it has one, a rank outside a new group waits in a split of NCCL's, which the members of a gloo group never
        join.
        """
        world: Any = dist.group.WORLD
        bound = world.bound_device_id
        world.bound_device_id = None
        try:
            return dist.new_subgroups_by_enumeration(members, self.timeout, backend=backend, group_desc=OWN)[0]
        finally:
            world.bound_device_id = bound

    def _lost(self, error: RuntimeError) -> Disconnected:
        self.hang_up()
        if _TIMED_OUT.search(str(error)):
            cause = (
                f"Another rank did not answer within the process group's timeout of {self.timeout.total_seconds():g} "
                "s. If it is only slow, pass a longer timeout= to torch.distributed.init_process_group."
            )
        elif _CLOSED.search(str(error)):
            cause = (
                "Another rank exited, was killed or gave up waiting; its own output has the cause. If its loader "
                "ended early, give all ranks the same number of batches or use fmpt.fit."
            )
        else:
            cause = "A collective failed on this rank, so the job must restart. NCCL_DEBUG=INFO makes NCCL say more."
        return Disconnected(f"{cause} ({_quoted(error)})")


def _quoted(error: Exception) -> str:
    return str(error)[:400]


def _never_preempt(tasks: set[str]) -> None:
    """Put gloo's threads under the batch policy, where they keep their share of the CPU but do not preempt.

    gloo's event thread spins while another thread holds a connection's lock. If it wakes by preempting that very
    thread, a whole time slice is lost.
    """
    for task in tasks:
        with contextlib.suppress(OSError):
            os.sched_setscheduler(int(os.path.basename(task)), os.SCHED_BATCH, os.sched_param(0))


def running_ranks() -> int:
    """Count the ranks, without joining them."""
    if dist.is_initialized():
        return dist.get_world_size()
    return int(os.environ.get("WORLD_SIZE", 1))


def join_torchrun() -> None:
    """Set up the default process group, if torchrun started us and the user has not."""
    if dist.is_initialized() or running_ranks() == 1 or "RANK" not in os.environ:
        return
    store, rank, ranks = next(dist.rendezvous("env://", timeout=TIMEOUT))
    start_group(_unused_part(store, rank, ranks), rank, ranks, int(os.environ.get("LOCAL_RANK", rank)))
    atexit.register(_leave)


def start_group(store: Any, rank: int, ranks: int, local_rank: int) -> None:
    """Join a new default process group: NCCL with one GPU a rank, or gloo where there are none."""
    choose_interface(store, rank, ranks)
    backend = "gloo"
    if torch.cuda.is_available():
        take_gpu(local_rank)
        backend = "nccl"
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=TIMEOUT)
    if backend == "nccl":
        keep_current_gpu()


def _unused_part(store: Any, rank: int, ranks: int) -> Any:
    """Give the store under a prefix that no earlier attempt has used.

    torchrun keeps its store across restarts, and with it the addresses of ranks that have died. Its count of restarts
    differs between machines, so it cannot be the prefix. Instead rank 0 invents one. The others each draw a new
    ticket, which only a living rank 0 can answer.
    """
    if rank == 0:
        prefix = f"fmpt-{secrets.token_hex(8)}"
        _answer_tickets(store, prefix, ranks - 1)
    else:
        prefix = store.get(f"fmpt/answer/{store.add('fmpt/tickets', 1)}").decode()
        store.add(f"{prefix}/arrived", 1)
    return dist.PrefixStore(prefix, store)


def _answer_tickets(store: Any, prefix: str, others: int) -> None:
    answered = 0
    deadline = time.monotonic() + TIMEOUT.total_seconds()
    while (arrived := store.add(f"{prefix}/arrived", 0)) < others:
        if time.monotonic() > deadline:
            raise RankError(f"After {TIMEOUT}, {others - arrived} rank(s) had not joined. Their output has the cause.")
        for ticket in range(answered + 1, store.add("fmpt/tickets", 0) + 1):
            store.set(f"fmpt/answer/{ticket}", prefix)
            answered = ticket
        time.sleep(0.01)


def _leave() -> None:
    """End the default process group at exit, without waiting long.

    NCCL's orderly end waits for the other ranks, which may be waiting for this one. torchrun would never restart. After
    a traceback there is nothing to finish. `sys.exit(1)` leaves no trace here, so the wait is bounded too.
    """
    if not dist.is_initialized():
        return
    crashed = hasattr(sys, "last_value")
    end = abort_process_groups if crashed else dist.destroy_process_group
    ending = threading.Thread(target=end, daemon=True)
    try:
        ending.start()
    except RuntimeError:  # Python 3.12 before 3.12.3 starts no thread at exit
        abort_process_groups()
    else:
        ending.join(_SECONDS_TO_LEAVE)
