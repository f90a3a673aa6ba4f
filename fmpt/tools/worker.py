"""One rank of `fmpt.launch`, and the pickles that pass to and from it: code from notebook cells, and whole states."""

import dataclasses
import importlib
import json
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from pathlib import Path
from types import ModuleType
from typing import IO, Any

import cloudpickle
import optree
import torch
import torch.distributed as dist
from torch import Tensor

from fmpt.checkpoint.background import finish
from fmpt.optim.slots import slots_in
from fmpt.sharding.comm.connections import start_group
from fmpt.sharding.comm.devices import compute_device
from fmpt.sharding.comm.mesh import Mesh, join
from fmpt.sharding.comm.vote import Vote, is_echo
from fmpt.sharding.layout import flat
from fmpt.sharding.layout.bucketing import pack
from fmpt.sharding.layout.flat import Flat, is_flat
from fmpt.sharding.layout.layout import HOST
from fmpt.state import State, edits_of, fields_of, layout_of, ready, static_of, template_of, with_fields
from fmpt.step import contents


def main() -> None:
    """Run the job in the folder that the command line names, and leave its result or its error there."""
    folder = Path(sys.argv[1])
    rank = int(os.environ["RANK"])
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


def _run(folder: Path, rank: int, ranks: int) -> None:
    start_group(dist.FileStore(str(folder / "store"), ranks), rank, ranks, rank)
    world = join().world
    with open(folder / "job", "rb") as file:
        job = pickle.Unpickler(file)
        function, args, seed = job.load()
        classes = job.load()
    torch.manual_seed(seed)
    result = function(*args)
    finish()
    # Every rank pickles its result, because gathering a sharded state takes them all.
    target = folder / "result" if rank == 0 else os.devnull
    with open(target, "wb") as file:
        Pickler(file, classes).dump(result)
    with Vote(world, "nothing more, since its function has returned"):
        pass


def _end_with_parent(lifeline: int) -> None:
    os.read(lifeline, 1)  # returns only when the parent has closed its end, or has died
    os.killpg(0, signal.SIGKILL)


class Pickler(cloudpickle.Pickler):
    """Pickles a job or its result for another process.

    `known` classes are sent by number. Sent back by value, they would overwrite the notebook's own methods.
    """

    def __init__(self, file: IO[bytes], known: tuple[type, ...] = ()) -> None:
        super().__init__(file)
        self.known = {id(kind): at for at, kind in enumerate(known)}
        self.classes: list[type] = []  # those that have been pickled

    def persistent_id(self, thing: Any) -> int | None:
        """Give the number of a known class."""
        return self.known.get(id(thing))

    def reducer_override(self, thing: Any) -> Any:
        """Send a state whole, and what is on a GPU to the receiver's own device."""
        if isinstance(thing, State):
            state = _whole(ready(thing))
            static = dataclasses.replace(static_of(state), edits=edits_of(state), bookmark=None)
            return State, (static, fields_of(state))
        if isinstance(thing, Flat):
            return Flat, (thing.layout, thing.kind, thing.stored)
        if type(thing) is Tensor and thing.is_cuda:  # torch would put it back on the GPU that it came from
            return _on_own_gpu, (thing.detach().cpu(), thing.requires_grad)
        if isinstance(thing, torch.device) and thing.type == "cuda" and thing.index is not None:
            return compute_device, ()
        if _is_a_module_of_its_own_class(thing):
            return importlib.import_module, (thing.__name__,)
        if isinstance(thing, type):
            self.classes.append(thing)
        return super().reducer_override(thing)


class Unpickler(pickle.Unpickler):
    """Reads what `Pickler` wrote with the same `known` classes."""

    def __init__(self, file: IO[bytes], known: tuple[type, ...]) -> None:
        super().__init__(file)
        self.known = known

    def persistent_load(self, at: int) -> type:
        """Give the known class of this number."""
        return self.known[at]


def _is_a_module_of_its_own_class(thing: Any) -> bool:
    """Such as `torch.backends.cudnn`. cloudpickle takes along each module that a function names, and fails on these."""
    if not isinstance(thing, ModuleType) or type(thing) is ModuleType:
        return False
    return sys.modules.get(thing.__name__) is thing


def _on_own_gpu(values: Tensor, requires_grad: bool) -> Tensor:
    return values.to(compute_device()).requires_grad_(requires_grad)


def _whole(state: State) -> State:
    """The state as one process on the CPU would hold it. Collective if it is sharded or split."""
    old = layout_of(state)
    if old.mesh.ranks == 1 and old.device == HOST:
        return state
    if old.is_spread:
        with Vote(old.mesh.world, "fmpt.launch to return a sharded state"):
            pass
    alone = dataclasses.replace(old.policy, mesh=Mesh(), device=HOST, splits={}, pairs=(), stages={}, staged={})
    layout = pack(template_of(state).specs, dataclasses.replace(alone, spread={}, homes={}))

    def blank(item: Any) -> Any:
        if isinstance(item, Flat):
            return flat.plain_zeros(layout, item.kind)
        return item.to(HOST)

    extras = optree.tree_map(blank, state.extras, is_leaf=is_flat, namespace="fmpt")
    slots = slots_in(old, state.opt_state)
    return contents.carry(state, template_of(state), layout, slots, lambda fresh: with_fields(fresh, extras=extras))
