"""One rank of `fmpt.launch`: `python -m fmpt.tools.worker FOLDER`."""

import json
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

from fmpt.checkpoint.background import finish
from fmpt.sharding.comm.agree import Agreement, is_echo
from fmpt.sharding.comm.startup import start_group
from fmpt.sharding.mesh import join
from fmpt.tools.transfer import Pickler


def _end_with_parent(lifeline: int) -> None:
    os.read(lifeline, 1)  # returns only when the parent has closed its end, or has died
    os.killpg(0, signal.SIGKILL)


def _run(folder: Path, rank: int, ranks: int) -> None:
    start_group(dist.FileStore(str(folder / "store"), ranks), rank, ranks, rank)
    world = join().world
    with open(folder / "job", "rb") as file:
        job = pickle.Unpickler(file)
        (function, args, seed), classes = job.load(), job.load()
    torch.manual_seed(seed)
    result = function(*args)
    finish()
    # Every rank pickles its result, because gathering a sharded state takes them all.
    with open(folder / "result" if rank == 0 else os.devnull, "wb") as file:
        Pickler(file, classes).dump(result)
    with Agreement(world, "nothing more, since its function has returned"):
        pass


def main() -> None:
    folder, rank = Path(sys.argv[1]), int(os.environ["RANK"])
    threading.Thread(target=_end_with_parent, args=(int(sys.argv[2]),), daemon=True).start()
    status = 0
    try:
        _run(folder, rank, int(os.environ["WORLD_SIZE"]))
    except BaseException as error:
        status = 1
        (folder / f"error{rank}").write_text(json.dumps([is_echo(error), time.time(), traceback.format_exc()]))
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)  # without waiting for a process group whose other ranks may be gone


if __name__ == "__main__":
    main()
