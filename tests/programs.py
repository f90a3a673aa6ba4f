"""Runs programs in processes of their own, with a time limit."""

import os
import signal
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
LONG = bool(os.environ.get("FMPT_LONG"))  # the long profile, which has the sweeps
LIMIT = int(os.environ.get("FMPT_HANG_SECONDS", 600))  # only a hang comes near it, however busy the machine is


def thinned(sweep, every, offset=0):
    """Give all of a sweep in the long profile, and else one case in `every`. Prefer the mark, which drops no value."""
    if LONG:
        return list(sweep)
    return list(sweep)[offset % every :: every]


def python(*args, ranks=1, env=(), cwd=ROOT, check=True, options=(), executable=sys.executable):
    """The output of `python *args`, under torchrun if there are several ranks."""
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={ranks}",
        *options,
    ]
    command = [executable, *(torchrun if ranks > 1 else []), *map(str, args)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=cwd, env={**os.environ, **dict(env)}, **pipes) as process:
        try:
            output = process.communicate(timeout=LIMIT)[0]
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGTERM)  # torchrun passes it on to its ranks
            raise
    assert (process.returncode == 0) == check, output[-4000:]
    return output
