"""Packed rows never leak: the documents of a row give what each would give alone, or the call is refused.

`guard.py` wraps the modules that `backbones.py` finds. `documents.py` reads a call's positions, `probe.py` tries the
architecture on the copy that `twin.py` makes, and `routes.py` runs the call.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator

from fmpt.model.runnable import Runnable
from fmpt.runtime.scopes import Scope
from fmpt.state import State, template_of
from fmpt.step.call import current
from fmpt.step.transform import Context, RunInContext, Transform, remark
from fmpt.transforms import Depth
from fmpt.transforms.packing.backbones import Backbones, find_backbones
from fmpt.transforms.packing.guard import Guard

_backbones: dict[int, Backbones] = {}  # by the id of a template, since two architectures may have equal ones
_guards: dict[Runnable, Guard] = {}  # of the calls that are running. Each state of a call may bring this transform.


def packing() -> Transform:
    """Keep apart the documents of rows whose `position_ids` restart. Every step has this transform."""
    hook = _Hook()
    hook.transform = Transform("packing", depth=Depth.PACKING, context=hook, quiet=True)
    return hook.transform


class _Hook:
    """The `context` hook. It is no closure, so that a step can be pickled."""

    transform: Transform

    def __call__(self, inner: RunInContext, context: Context) -> None:
        for state in current.get().states:
            if _backbones_of(state).backbones:
                context = context._replace(block_scope=functools.partial(self._guarded, context))
                break
        inner(context)

    @contextlib.contextmanager
    def _guarded(self, context: Context) -> Iterator[None]:
        """Wrap the models last, so that other transforms' wrappers see the rows that really run."""
        with context.block_scope(), contextlib.ExitStack() as stack:
            for state, bound in zip(current.get().states, context.bound, strict=True):
                guard = stack.enter_context(_guard_of(state, bound.runnable))
                guard.listeners.append(functools.partial(remark, self.transform))
                stack.enter_context(guard.wrapping())
            yield


def _backbones_of(state: State) -> Backbones:
    template = template_of(state)
    found = _backbones.get(id(template))
    if found is None:
        found = _backbones[id(template)] = find_backbones(template.index)
        weakref.finalize(template, _backbones.pop, id(template))
    return found


@contextlib.contextmanager
def _guard_of(state: State, runnable: Runnable) -> Iterator[Guard]:
    if runnable in _guards:
        yield _guards[runnable]
        return
    _guards[runnable] = Guard(state, runnable, _backbones_of(state))
    try:
        yield _guards[runnable]
    finally:
        del _guards[runnable]
