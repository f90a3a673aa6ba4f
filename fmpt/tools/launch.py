"""`fmpt.launch`: runs a function on several local ranks, from a script or from a notebook cell."""

import codecs
import contextlib
import json
import os
import selectors
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from fmpt.errors import ConfigError, Error, RankError, require_count, require_function, require_kind
from fmpt.sharding.comm.connections import running_ranks
from fmpt.tools.worker import Pickler, Unpickler

_MOST_WORKERS = 256  # each takes a few hundred megabytes
_GRACE = 2.0  # seconds for the other ranks to report, after the first has failed


def launch(fn: Callable[..., Any], nprocs: int, args: Iterable[Any] = ()) -> Any:
    """Run `fn(*args)` on `nprocs` new processes that have joined a process group. Gives rank 0's result.

    The workers are fresh interpreters, so this process may have used CUDA or threads. Rank 0's output shows as it
    comes. If a rank fails, or this call is interrupted, all are stopped. A `State` that is returned arrives whole.
    All ranks seed torch alike, with a number that is drawn here.
    """
    require_count("nprocs", nprocs, most=_MOST_WORKERS)
    require_function("fn", fn, "args")
    require_kind("args", args, tuple | list, "a tuple of the function's arguments, such as (state,)")
    if running_ranks() > 1:
        raise ConfigError(
            "fmpt.launch was called on a rank that torchrun or launch has started. Call the function itself."
        )
    with tempfile.TemporaryDirectory(prefix="fmpt-") as name, contextlib.ExitStack() as stack:
        folder = Path(name)
        classes = _write_job(folder / "job", fn, tuple(args))
        lifeline, ours = os.pipe()
        stack.callback(os.close, lifeline)
        stack.callback(os.close, ours)
        workers = [stack.enter_context(_worker(folder, rank, nprocs, lifeline)) for rank in range(nprocs)]
        _watch(workers)
        if any(worker.poll() != 0 for worker in workers):
            raise _first_failure(folder, workers)
        with open(folder / "result", "rb") as file:
            return Unpickler(file, classes).load()


def _write_job(path: Path, fn: Callable[..., Any], args: tuple) -> tuple[type, ...]:
    with open(path, "wb") as file:
        pickler = Pickler(file)
        try:
            pickler.dump((fn, args, int(torch.randint(1 << 62, (), device="cpu"))))
        except Error:
            raise
        except Exception as error:
            raise ConfigError(
                f"The function, its arguments or a global that it uses cannot be sent to the workers: {error}. "
                "Create that object inside the function."
            ) from error
        classes = tuple(pickler.classes)
        pickler.dump(classes)
    return classes


@contextlib.contextmanager
def _worker(folder: Path, rank: int, ranks: int, lifeline: int) -> Any:
    env = {
        "OMP_NUM_THREADS": str(max(torch.get_num_threads() // ranks, 1)),
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
        **os.environ,
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(ranks),
        "LOCAL_WORLD_SIZE": str(ranks),
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "PYTHONIOENCODING": "utf-8",
    }
    command = [
        sys.executable,
        "-u",
        "-P",
        "-c",
        "from fmpt.tools.worker import main; main()",
        str(folder),
        str(lifeline),
    ]
    with open(folder / f"output{rank}", "wb") as log:
        out = subprocess.PIPE if rank == 0 else log
        options: dict[str, Any] = {"stdin": subprocess.DEVNULL, "pass_fds": [lifeline], "start_new_session": True}
        with subprocess.Popen(command, env=env, stdout=out, stderr=out, **options) as process:
            try:
                yield process
            finally:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)  # its data loader's processes too


def _watch(workers: list[subprocess.Popen]) -> None:
    """Pass on rank 0's output until all have ended, or shortly after one has failed."""
    deadline = float("inf")
    with selectors.DefaultSelector() as pipes:
        for pipe, stream in ((workers[0].stdout, sys.stdout), (workers[0].stderr, sys.stderr)):
            assert pipe is not None
            pipes.register(pipe, selectors.EVENT_READ, (stream, codecs.getincrementaldecoder("utf-8")("replace")))
        while time.monotonic() < deadline:
            codes = [worker.poll() for worker in workers]
            ready = pipes.select(0.05)
            for key, _ in ready:
                if data := os.read(key.fd, 1 << 16):
                    stream, decoder = key.data
                    print(decoder.decode(data), end="", file=stream, flush=True)
                else:
                    pipes.unregister(key.fileobj)
            if None not in codes and not ready:
                return
            if any(codes) or None not in codes:
                deadline = min(deadline, time.monotonic() + _GRACE)


def _first_failure(folder: Path, workers: list[subprocess.Popen]) -> RankError:
    """A rank that died, or else the first whose error was not an echo of another rank's."""
    failures = []
    for rank, worker in enumerate(workers):
        code = worker.poll()
        report = folder / f"error{rank}"
        if code == 1 and report.exists():
            echo, when, trace = json.loads(report.read_text())
            failures.append((echo, when, f"Rank {rank} failed, so all were stopped.\n\n{trace}"))
        elif code:
            if code < 0:
                how = f"was killed by signal {-code} ({signal.strsignal(-code)})"
            else:
                how = f"exited with status {code}"
            hint = " The system sends that signal when memory runs out." if code == -signal.SIGKILL else ""
            output = (folder / f"output{rank}").read_text(errors="replace")[-2000:]
            failures.append((False, 0, f"Rank {rank} {how}, so all were stopped.{hint}\n{output}".rstrip()))
    _, _, message = min(failures)
    return RankError(message)
