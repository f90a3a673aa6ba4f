"""A call that runs out of memory is taken again in another way, and `budget` makes memory run out sooner.

`search.py` has the loop, and `ways.py` the choice. `batches.py` puts them around a step's passes, and `outputs.py`
around a function that predicts. `limit.py` holds a GPU to a budget, and `resident.py` a process on the CPU.
"""

import functools
from typing import Any

from fmpt.errors import require_size
from fmpt.state import State, layout_of
from fmpt.step.call import current
from fmpt.step.grads import Grads
from fmpt.step.passes import Job, Passes
from fmpt.step.transform import Context, NextState, RunInContext, RunPasses, Transform
from fmpt.transforms import Depth
from fmpt.transforms.budget import resident
from fmpt.transforms.budget.limit import Bytes, capped


def budget(limit: str | float) -> Transform:
    """Let a rank hold at most `limit`, which is a number of bytes or text such as "20GB".

    On a GPU that is what torch reserves there, and on the CPU the process's resident memory. The step keeps within it
    by finer microbatches, recomputation, tiles and offloaded activations, whichever is the fastest.
    """
    size = Bytes(require_size("budget (or limit)", limit))
    hooks: dict[str, Any] = {"schedule": _schedule, "context": _context, "update": _update}
    bound: dict[str, Any] = {name: functools.partial(hook, size) for name, hook in hooks.items()}
    return Transform("budget", settings={"limit": size}, depth=Depth.BUDGET, **bound)


def _schedule(limit: Bytes, inner: RunPasses, job: Job) -> Passes:
    with capped(layout_of(job.plan.states[0]).device, limit):
        return inner(job)


def _context(limit: Bytes, inner: RunInContext, context: Context) -> None:
    """This also runs in trial runs and in `fmpt.apply`, which have no schedule."""
    call = current.get()
    device = call.layout.device
    with resident.Guard(limit, call.pool) if device.type == "cpu" else capped(device, limit):
        inner(context)


def _update(limit: Bytes, inner: NextState, state: State, grads: Grads) -> State:
    with capped(layout_of(state).device, limit):
        return inner(state, grads)
