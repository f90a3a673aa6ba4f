"""Packed rows never leak: the documents of a row give what each would give alone, or the call is refused.

`guard.py` wraps the modules that `backbones.py` finds. `documents.py` reads a call's positions, `probe.py` tries the
architecture on the copy that `twin.py` makes, and `routes.py` runs the call.
"""

import contextlib
import functools
import weakref
from collections.abc import Iterator

from fmpt.model.runnable import Runnable
from fmpt.state import State, template_of
from fmpt.step.call import current
from fmpt.step.transform import Context, QuietTransform, RunInContext, Transform, remark
from fmpt.transforms import Depth
from fmpt.transforms.packing.backbones import Backbones, find_backbones
from fmpt.transforms.packing.guard import Guard

_backbones: dict[int, Backbones] = {}  # by the id of a template, since two architectures may have equal ones


def packing() -> Transform:
    """Keep apart the documents of rows whose `position_ids` restart. Every step has this transform."""
    hook = _Hook()
    hook.transform = QuietTransform("packing", depth=Depth.PACKING, context=hook)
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
                guard = _guard_of(state, bound.runnable)
                stack.enter_context(guard.wrapping(state, functools.partial(remark, self.transform)))
            yield


def _backbones_of(state: State) -> Backbones:
    template = template_of(state)
    found = _backbones.get(id(template))
    if found is None:
        found = _backbones[id(template)] = find_backbones(template.index)
        weakref.finalize(template, _backbones.pop, id(template))
    return found


def _guard_of(state: State, runnable: Runnable) -> Guard:
    if Guard not in runnable.kept:
        runnable.kept[Guard] = Guard(runnable, _backbones_of(state))
    return runnable.kept[Guard]
