"""Has the stages work at the same time, each on another piece of a call's rows, as GPipe does.

A model calls its blocks one at a time. So each call is put off and gives a `Pending` tensor, for as long as that goes
only to the next block. When anything else reads one, the *chain* of calls runs, and its results become real.
"""

import contextlib
import functools
import itertools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fmpt._compat import (
    as_plain_tensors,
    copy_on_write,
    forbid_address,
    never_compiled,
    pytree,
    saved_tensors_hooks_in_force,
    version,
)
from fmpt.errors import ModelError
from fmpt.model.binding import Binding
from fmpt.model.blocks import Block, run_block
from fmpt.model.recompute import recomputed
from fmpt.runtime.metadata import METADATA, name_of
from fmpt.sharding.collectives.lockstep import Message
from fmpt.transforms.pipeline.lockstep.calls import KeptCall
from fmpt.transforms.pipeline.lockstep.trial import Form
from fmpt.transforms.pipeline.lockstep.turns import Task, take_turn

_KNOWN = METADATA - {"requires_grad"}
_PIECES_FOR_EACH_STAGE = 4  # which leaves a stage idle for under a fifth of the time
SMALLEST_TURN = {"cpu": 2e8, "cuda": 2e12}  # multiply-adds of a stage in one turn. Fewer cost more than they gain.

Inside = Callable[[Callable[[], Any]], Any]  # calls a function, in which blocks run as they are


class Pending(Tensor):
    """The output of a call that has been put off. To read it runs its `chain`."""

    chain: "Chain"

    @classmethod
    @never_compiled
    def __torch_function__(cls, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if name_of(function) not in _KNOWN:
            resolve(pytree.tree_leaves((args, kwargs)))
            return function(*args, **kwargs)
        with as_plain_tensors():
            return function(*args, **kwargs)


def resolve(leaves: Sequence[Any]) -> None:
    """Make each `Pending` among `leaves` an ordinary tensor."""
    for leaf in leaves:
        if type(leaf) is Pending:
            leaf.chain.run()


class _Link(NamedTuple):
    call: KeptCall
    stage: int
    form: Form
    is_checkpointed: bool  # by the model, whose checkpoint has ended before the call runs
    output: "weakref.ref[Tensor]"

    def run(self, leaves: Sequence[Any], hidden: Tensor) -> Tensor:
        through: Callable[[Block, tuple, dict], Any] = run_block
        if self.is_checkpointed:
            through = functools.partial(recomputed, run_block)
        return self.form.within(self.call.as_then(self.call.run, leaves, hidden, through))


class Chain:
    """Calls that have been put off. Each takes the output of the one before."""

    def __init__(self, binding: Binding, inside: Inside, saving_hooks: tuple | None) -> None:
        self._binding = binding
        self._inside = inside
        self._saving_hooks = saving_hooks  # that were in force around the calls, but for their own checkpoints
        self._links: list[_Link] = []
        self._copies: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}  # each argument with its copy
        self._hidden: Tensor | None = None

    def goes_on_with(self, call: KeptCall, stage: int) -> bool:
        """Tell whether a call can be the next in this chain."""
        if not self._links:
            return False
        last = self._links[-1]
        pending = [leaf for leaf in call.leaves if type(leaf) is Pending]
        if len(pending) != 1 or pending[0] is not last.output() or pending[0] is not call.leaves[call.hidden]:
            return False
        return stage >= last.stage and call.takes_gradients == last.call.takes_gradients

    def add(self, call: KeptCall, stage: int, form: Form, is_checkpointed: bool) -> Any:
        """Put off a call, and give its output."""
        hidden = call.leaves[call.hidden]
        if not self._links:
            self._hidden = copy_on_write(hidden)
        call.leaves[call.hidden] = None  # or every output would seem to be in use
        call.leaves = list(map(self._as_it_is_now, call.leaves))
        pending: Any = torch.full((), math.nan, dtype=form.dtype, device=hidden.device).expand(hidden.shape).detach()
        forbid_address(pending)
        pending.__class__ = Pending
        pending.chain = self
        self._links.append(_Link(call, stage, form, is_checkpointed, weakref.ref(pending)))
        return form.around(pending)

    @property
    def is_pending(self) -> bool:
        """Whether it has calls that are yet to run."""
        return bool(self._links)

    def abandon(self) -> None:
        """Forget the calls. Their outputs can no longer be read."""
        self._links = []
        self._copies = {}
        self._hidden = None

    def run(self) -> None:
        """Make the calls. Every stage does so at the same place in the script."""
        links = self._links
        hidden = self._hidden
        self.abandon()
        if hidden is None:
            raise ModelError("A block's output was read after an error had kept the block from running.")
        for link in links:
            if link.call.present_settings() != link.call.settings:
                raise ModelError(
                    f"The model has begun to change {link.call.block.name} between calling it and reading its output, "
                    "and under pp it runs only then. Do that from the first call on, or use zero=3 in the place of pp."
                )
        with self._without_a_readers_checkpoint():
            links[0].call.as_then(self._run_links, links, hidden)

    def _as_it_is_now(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor) or isinstance(leaf, nn.Parameter):
            return leaf
        key = id(leaf), version(leaf)
        if key not in self._copies:
            self._copies[key] = leaf, copy_on_write(leaf)
        return self._copies[key][1]

    def _without_a_readers_checkpoint(self) -> contextlib.AbstractContextManager:
        if saved_tensors_hooks_in_force() == self._saving_hooks:
            return contextlib.nullcontext()
        return torch.autograd.graph.saved_tensors_hooks(*self._saving_hooks or (Tensor.detach, lambda saved: saved))

    def _run_links(self, links: list[_Link], hidden: Tensor) -> None:
        """An output that the script still has must lie on the gradient's path, so the pieces are joined there."""
        lockstep = self._binding.collectives.lockstep
        assert lockstep is not None
        outputs = [link.output() for link in links]
        own = [at for at, output in enumerate(outputs) if output is not None]
        # Each rank's garbage collector has its own timing.
        messages = lockstep.exchange(f"the blocks up to {links[-1].call.block.name}", Message(own))
        start = 0
        for last in sorted({at for message in messages for at in message.note} | {len(links) - 1}):
            hidden = self._in_pieces(links[start : last + 1], hidden)
            if (output := outputs[last]) is not None:
                hidden = _become(output, hidden)
            start = last + 1

    def _in_pieces(self, links: list[_Link], hidden: Tensor) -> Tensor:
        """In each turn, a stage takes the piece that the stage before has just finished."""
        by_stage = [(stage, list(own)) for stage, own in itertools.groupby(links, lambda link: link.stage)]
        count = 1
        if len(by_stage) > 1:
            count = count_pieces(hidden, [link.call.block.module for link in links], len(by_stage))
        edges = [len(hidden) * piece // count for piece in range(count + 1)]
        rows = list(itertools.starmap(slice, itertools.pairwise(edges)))
        pieces = [hidden[each] for each in rows]
        for turn in range(count + len(by_stage) - 1):
            piece_of = {stage: turn - at for at, (stage, _) in enumerate(by_stage) if 0 <= turn - at < count}
            tasks = {}
            for stage, own in by_stage:
                if stage in piece_of:
                    tasks[stage] = self._task(own, rows[piece_of[stage]], pieces[piece_of[stage]])
            for stage, output in take_turn(self._binding, tasks).items():
                pieces[piece_of[stage]] = output
        return torch.cat(pieces)

    def _task(self, links: list[_Link], rows: slice, hidden: Tensor) -> Task:
        leaves = [link.call.on_rows(rows) for link in links]

        def run() -> Tensor:
            states = hidden
            for link, own in zip(links, leaves, strict=True):
                states = link.run(own, states)
            return states

        name = f"{links[0].call.block.name} to {links[-1].call.block.name}"
        modules = nn.ModuleList(link.call.block.module for link in links)
        return Task(name, modules, (hidden, leaves), functools.partial(self._inside, run))


def count_pieces(hidden: Tensor, blocks: Sequence[nn.Module], stages: int) -> int:
    """Choose into how many pieces to cut the rows for these blocks, which so many stages share."""
    weights = sum(weight.numel() for block in blocks for weight in block.parameters())
    work = weights / stages * hidden.numel() / hidden.shape[-1]
    worthwhile = int(work / SMALLEST_TURN[hidden.device.type])
    return max(1, min(len(hidden), _PIECES_FOR_EACH_STAGE * stages, worthwhile))


def _become(pending: Any, values: Tensor) -> Tensor:
    """Make this very object an ordinary copy of `values`, for all code that holds it."""
    del pending.chain
    pending.__class__ = Tensor
    pending.data = torch.empty_like(values)
    return pending.copy_(values)
