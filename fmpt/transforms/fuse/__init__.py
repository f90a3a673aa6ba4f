"""`fuse`: the output layer and what is taken from its logits run in chunks, on the positions that count.

The output layer gives a `Deferred` tensor, which records what is done to it in one of these forms:

- a `Formula`, while it is a scaled, capped or normalised product. A kernel takes `scores` from that.
- an `Expression`, after any other operator that works row by row, over one head or several.
- a result with a few numbers for each of its `positions`, until it is known which of them the loss masks.

`sweeps` then make the logits a chunk at a time. Whatever has no form is replayed from its `Origin` on whole logits.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import optree

from fmpt._compat import before_compiled_calls, compiler_is_loaded
from fmpt.model.blocks import Block
from fmpt.model.index import ModelIndex
from fmpt.model.runnable import Runnable
from fmpt.reductions.trace import Trace
from fmpt.runtime.functions import around_functions, function_behind
from fmpt.runtime.scopes import NOTHING, ProcessWide, both
from fmpt.step.call import Call, current
from fmpt.step.transform import Context, Forward, RunBlock, RunInContext, Transform, remark, tell
from fmpt.transforms import Depth
from fmpt.transforms.fuse import deferred, heads, trl
from fmpt.transforms.fuse.deferred import Deferred
from fmpt.transforms.fuse.heads import Deferring, Heads, mode_in_use
from fmpt.transforms.fuse.origin import deferring

_found: dict[bool, "weakref.WeakKeyDictionary[Runnable, Heads]"] = {  # by whether any width will do
    False: weakref.WeakKeyDictionary(),
    True: weakref.WeakKeyDictionary(),
}
_plain_for_the_compiler = ProcessWide(lambda: before_compiled_calls(deferred.made_plain))
_NO_WIDE_HEAD = f"fuse is not in use: the model has no output layer of {heads.FEWEST_CLASSES:,} classes or more."


def fuse() -> Transform:
    """Never make the whole logits, if the loss takes only a few numbers a position from them.

    This is on by default where the logits are large. Given by name it is on at any size, and warns if a loss reads the
    logits in another way, which gets the real ones.
    """
    return _InAStep(always=True).transform


def fuse_where_it_pays() -> Transform:
    """Give the transform for `fuse=None`, which leaves small logits alone and never warns."""
    return _InAStep(always=False).transform


class _InAStep:
    """The `forward` hook, and the transform that it reports to."""

    def __init__(self, always: bool) -> None:
        self.always = always
        hooks: dict[str, Any] = {"context": _in_apply_if_it_pays, "settings": {"where": "it pays"}}
        if always:
            hooks = {"context": _in_apply_always, "block": _block}
        self.transform = Transform("fuse", depth=Depth.FUSE, forward=self.forward, **hooks)

    def forward(self, inner: Forward, model: Any, *args: Any) -> Any:
        """Run the loss with deferred logits, and say what became of them."""
        call = current.get(None)
        found = _heads_in(call, model, self.always)
        if not found and not self.always:
            remark(self.transform, "logits", _NO_WIDE_HEAD)
            return inner(model, *args)
        with _deferring(call, found, self.always, searches=self.always, logits_first=False) as forward:
            result = inner(model, *args)
            _make_returned_logits(result)
        if deferring.get() and not _is_a_trial(call):
            self._report(forward)
        return result

    def _report(self, forward: deferred.Forward) -> None:
        if forward.reader is not None:
            text = (
                f"fuse: {forward.reader} reads the logits, so they were made whole. The result is the same. To save "
                "the memory, take from them only what works row by row and gives a few numbers a position."
            )
        elif forward.was_fused:
            remark(self.transform, "logits", "fuse: the logits are made in chunks, and never whole.")
            return
        elif forward.was_too_small and not self.always:
            text = "fuse is not in use: the last microbatch had too few logits for chunks to pay."
        else:
            text = "fuse found no output layer whose logits the loss reduces, so it saves nothing."
        if self.always:
            tell(self.transform, text)
        else:
            remark(self.transform, "logits", text)


def _is_a_trial(call: Call | None) -> bool:
    """Tell whether this pass only finds something out, and so may make logits needlessly."""
    if call is None:
        return False
    return isinstance(call.piece, Trace) or (call.training and call.seed is None)


def _make_returned_logits(result: Any) -> None:
    """Make them before the loss is computed, which can then be taken from them."""
    for leaf in optree.tree_leaves(result):
        if isinstance(leaf, Deferred) and not leaf.is_by_position:
            leaf.real_values("the caller")


def _in_apply(always: bool, inner: RunInContext, context: Context) -> None:
    """Defer in `fmpt.apply` too, which has no `forward` hooks. The state that is applied decides, and no other."""
    call = current.get()
    if call.name == "fmpt.apply" and _CONTEXT_HOOKS[always] in call.layout.policy.model_hooks.context:
        found = _heads_in(call, None, always)
        if found:
            outer = context.forward_scope
            own = functools.partial(_deferring, call, found, always, searches=False, logits_first=True)
            context = context._replace(forward_scope=lambda: both(outer(), own()))
    inner(context)


def _in_apply_always(inner: RunInContext, context: Context) -> None:
    _in_apply(True, inner, context)


def _in_apply_if_it_pays(inner: RunInContext, context: Context) -> None:
    _in_apply(False, inner, context)


_CONTEXT_HOOKS = {True: _in_apply_always, False: _in_apply_if_it_pays}


def _block(inner: RunBlock, block: Block, args: tuple, kwargs: dict) -> Any:
    """An output layer that is the last of a row of layers is neither recomputed nor compiled."""
    mode = mode_in_use.get()
    if mode is not None and getattr(block.module, "out_features", None) in mode.widths:
        return block.forward(*args, **kwargs)
    return inner(block, args, kwargs)


def _heads_in(call: Call | None, model: Any, always: bool) -> list[Heads]:
    """List the heads of each of a call's models that has any. `fmpt.plan` has a model and no call."""
    if call is None:
        return [each for each in [heads.heads_of(ModelIndex(model), always)] if each.widths]
    known = _found[always]
    found = []
    for _, runnable, _ in call.bound:
        each = known.get(runnable)
        if each is None:
            each = known[runnable] = heads.heads_of(runnable.index, always)
        if each.widths:
            found.append(each)
    return found


@contextlib.contextmanager
def _deferring(
    call: Call | None, found: list[Heads], always: bool, searches: bool, logits_first: bool
) -> Iterator[deferred.Forward]:
    """Give a scope in which output layers defer, and which leaves no deferred tensor behind.

    If it `searches`, or a head is no layer, it looks at every operator outside the blocks.
    """
    is_traced = call is not None and isinstance(call.piece, Trace)  # which compares the values of each result
    forward = deferred.Forward(always, puts_off_results=not is_traced)
    mode = Deferring(frozenset().union(*(each.widths for each in found)), forward)
    searches = searches or not all(each.layers for each in found)
    with contextlib.ExitStack() as stack:
        stack.callback(mode_in_use.reset, mode_in_use.set(mode))
        if call is not None:
            call.late_readers.append(forward.before_the_weights_change)
            stack.callback(call.late_readers.pop)
        if compiler_is_loaded():
            stack.enter_context(_plain_for_the_compiler)
        for each in found:
            if searches:
                stack.enter_context(each.wrapped(each.blocks, heads.in_a_block))
            else:
                stack.enter_context(each.wrapped(each.layers, heads.in_a_head))
        with around_functions(_before_a_function, _before_a_function), mode if searches else NOTHING:
            yield forward
        forward.end(logits_first)


def _before_a_function(apply: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Give an autograd Function real tensors, since torch does not ask a subclass before it applies one."""
    function = function_behind(apply)
    mode = mode_in_use.get()
    if mode is None or function.__module__.startswith(__name__):
        return apply(*args, **kwargs)
    if not kwargs and (outputs := trl.in_its_place(mode, function, args)) is not None:
        return outputs
    if any(isinstance(arg, Deferred) for arg in args):
        return deferred.on_real_values(function.__name__, apply, args, kwargs)
    return apply(*args, **kwargs)
