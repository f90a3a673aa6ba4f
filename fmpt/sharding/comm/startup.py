"""Joins the job that torchrun started, and leaves at exit without waiting for anyone."""

import atexit
import os
import secrets
import sys
import threading
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from fmpt._compat import abort_process_groups
from fmpt.errors import RankError
from fmpt.sharding.comm.devices import keep_current_gpu, take_gpu
from fmpt.sharding.comm.network import choose_interface

TIMEOUT = timedelta(minutes=30)  # torch's default for gloo. NCCL's 10 minutes are soon spent on one rank's export.
_SECONDS_TO_LEAVE = 10


def running_ranks() -> int:
    """How many ranks there are, without joining them."""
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
    """The store under a prefix that no earlier attempt has used.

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
    answered, deadline = 0, time.monotonic() + TIMEOUT.total_seconds()
    while (arrived := store.add(f"{prefix}/arrived", 0)) < others:
        if time.monotonic() > deadline:
            raise RankError(f"After {TIMEOUT}, {others - arrived} rank(s) had not joined. Their output has the cause.")
        for ticket in range(answered + 1, store.add("fmpt/tickets", 0) + 1):
            store.set(f"fmpt/answer/{ticket}", prefix)
            answered = ticket
        time.sleep(0.01)


def _leave() -> None:
    """NCCL's orderly end waits for the other ranks, which may be waiting for this one. torchrun would never restart.

    After a traceback there is nothing to finish. `sys.exit(1)` leaves no trace here, so the wait is bounded too.
    """
    if not dist.is_initialized():
        return
    crashed = hasattr(sys, "last_value")
    ending = threading.Thread(target=abort_process_groups if crashed else dist.destroy_process_group, daemon=True)
    try:
        ending.start()
    except RuntimeError:  # Python 3.12 before 3.12.3 starts no thread at exit
        abort_process_groups()
    else:
        ending.join(_SECONDS_TO_LEAVE)
