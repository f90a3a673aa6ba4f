"""What a traced pass allocated and when, and what follows from that on one of several ranks or with offloaded inputs.

Time is counted in ticks, one for each thing that happens in the trace.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import numpy as np

NEVER = 1 << 62  # a tick


@dataclass(eq=False)
class Allocation:
    """One storage."""

    nbytes: int
    shape: tuple[int, ...]  # of the tensor that it was made for
    made: int
    freed: int = NEVER
    parts: int = 1  # the most `cp` ranks that can share it out
    maker: Literal["norm", "attention"] | None = None  # a norm beside the blocks, or a fused kernel

    def is_alive(self, tick: int) -> bool:
        """Tell whether it takes memory at `tick`."""
        return self.made <= tick < self.freed


class Attention(NamedTuple):
    """One call of a fused attention kernel."""

    rows: int
    positions: int
    heads: int
    key_heads: int
    head_bytes: int  # of one head's queries, at all positions

    def exchanged(self, cp: int) -> float:
        """Give the bytes that a rank sends to trade positions for heads and back, in one direction of the pass."""
        heads = 2 * self.heads + 2 * max(self.key_heads, cp)
        return heads * self.head_bytes / cp * (cp - 1) / cp


@dataclass(eq=False)
class Work:
    """The arithmetic and the messages of a block, or of all that is outside the blocks."""

    forward_flops: float = 0
    flops: float = 0  # of both directions
    sent: float = 0  # bytes to the other ranks of a tensor-parallel grid
    routed: float = 0  # bytes that go to experts and back, in both directions
    attention: list[Attention] = field(default_factory=list)  # in forward


@dataclass(eq=False)
class BlockCall:
    """One call of a block. One that is like the call before is not traced, and shares the `work` of its `original`."""

    name: str
    entered: int
    flops_before: float
    carried: int  # bytes that go in, and have a gradient
    work: Work = field(default_factory=Work)
    original: "BlockCall | None" = None
    left: int = NEVER
    backward: int = NEVER  # when that reached it
    inputs: list[Allocation] = field(default_factory=list)  # those that have a gradient
    outputs: list[Allocation] = field(default_factory=list)


class Mark(NamedTuple):
    """How far forward has come."""

    kept: int = 0  # bytes, for backward
    flops: float = 0
    carried: int = 0  # bytes that go into a block, and have a gradient


class Part(NamedTuple):
    """One stage's share of a pass."""

    share: float  # of the arithmetic
    kept: int
    passed_on: int  # bytes to its neighbours


class Pass(NamedTuple):
    """The memory, arithmetic and messages of one microbatch's forward and backward, on one rank."""

    peak: int = 0  # bytes of activations, and of gradients that autograd has not yet handed over
    flops: float = 0
    blocks: Mapping[str, Mark] = {}  # as each is entered
    end: Mark = Mark()  # of forward
    host: int = 0  # bytes that wait there for backward
    to_the_grid: float = 0  # bytes that `tp` sends
    to_the_context: float = 0  # and `cp`
    to_the_experts: float = 0  # of which `ep` sends those that are for other ranks

    def in_stages(self, staged: Mapping[str, int]) -> list[Part]:
        """Divide the pass among the stages. Backward is taken to divide as forward does."""
        marks = [Mark()]
        for name, mark in self.blocks.items():
            marks += [mark] * (staged.get(name, 0) + 1 - len(marks))
        stages = max(staged.values(), default=0) + 1
        marks += [self.end] * (stages + 1 - len(marks))
        parts = []
        for first, last in itertools.pairwise(marks):
            share = (last.flops - first.flops) / self.end.flops if self.end.flops else 1 / stages
            parts.append(Part(share, last.kept - first.kept, first.carried + last.carried))
        return parts


class _Held(NamedTuple):
    """An allocation, as it counts in a pass."""

    nbytes: int
    parts: int
    made: int
    freed: int


@dataclass(eq=False)
class Timeline:
    """A trace of one microbatch's forward and backward."""

    allocations: list[Allocation] = field(default_factory=list)
    calls: list[BlockCall] = field(default_factory=list)
    norms: list[BlockCall] = field(default_factory=list)  # beside the blocks, which `cp` shares out too
    outside: Work = field(default_factory=Work)
    end: int = NEVER  # of forward
    last: int = 0  # the tick that it has come to

    def tick(self) -> int:
        """Go on to the next tick, and give it."""
        self.last += 1
        return self.last

    @property
    def attention(self) -> list[Attention]:
        """The blocks' calls of fused attention kernels."""
        return list(itertools.chain.from_iterable(call.work.attention for call in self.calls))

    @property
    def works(self) -> list[Work]:
        """All work, with that of a block once for each call that it stands for."""
        return [self.outside, *(call.work for call in [*self.calls, *self.norms])]

    def as_pass(
        self, cp: int = 1, is_recomputed: bool = False, is_offloaded: bool = False, is_staged: bool = False
    ) -> Pass:
        """Give the pass on one of `cp` ranks.

        If it `is_offloaded`, what the blocks save waits on the host. If it `is_staged`, the norms beside them get whole
        rows, as they do in a pipeline.
        """
        held = {}
        for each in self.allocations:
            parts = 1 if is_staged and each.maker == "norm" else each.parts
            held[each] = _Held(each.nbytes, parts, each.made, each.freed)
        saved = self._saved_by_each_call(held)
        on_host: list[_Held] = []
        returned: list[_Held] = []
        if is_offloaded:
            for following, own in zip(self.calls[1:], saved, strict=False):
                back = (following.original or following).backward
                for key in own:
                    on_host.append(held[key])
                    returned.append(held[key]._replace(made=min(back, held[key].freed)))
                    held[key] = held[key]._replace(freed=following.entered)
            on_host += [held[key] for own in saved[-1:] for key in own]
        in_use = self._in_use([*held.values(), *returned], cp)

        blocks: dict[str, Mark] = {}
        for call in self.calls:
            blocks.setdefault(call.name, Mark(int(in_use[call.entered]), call.flops_before, call.carried))
        return Pass(
            peak=int((in_use + self._in_use(self._whole_rows(cp), cp)).max()),
            flops=sum(work.flops for work in self.works) / cp,
            blocks=blocks,
            end=Mark(int(in_use[self.end]), sum(work.forward_flops for work in self.works)),
            host=sum(each.nbytes // min(each.parts, cp) for each in on_host),
            to_the_grid=sum(work.sent for work in self.works) / cp,
            to_the_context=self._sent_to_the_context(cp, is_recomputed),
            to_the_experts=sum(work.routed for work in self.works) / cp,
        )

    @property
    def cut(self) -> list[BlockCall]:
        """The calls that have only a rank's own positions under `cp`, in their order."""
        return sorted([*self.calls, *self.norms], key=lambda call: call.entered)

    def _whole_rows(self, cp: int) -> Iterator[_Held]:
        """Under `cp` the model's own code holds the first block's input, and the input and output of the current one.

        An output is all-gathered, and then put in order.
        """
        cut = [call for call in self.cut if call.original is None]
        if cp == 1 or not cut:
            return
        first = cut[0]
        yield _Held(first.carried, 1, first.entered, cut[-1].left + 1)
        for call in cut:
            if call is not first:
                yield _Held(call.carried, 1, call.entered, call.left + 1)
            copies = 1 if call is cut[-1] else 2  # the last output is an allocation of the trace
            yield _Held(copies * call.carried, 1, call.left, call.left + 1)

    def _sent_to_the_context(self, cp: int, is_recomputed: bool) -> float:
        """Forward all-gathers each block's output, and backward the gradient of its input."""
        runs = 3 if is_recomputed else 2
        around_attention = runs * sum(attention.exchanged(cp) for attention in self.attention)
        return around_attention + 2 * sum(call.carried for call in self.cut) * (cp - 1) / cp

    def _saved_by_each_call(self, held: dict[Allocation, _Held]) -> list[list[Allocation]]:
        """Give each call's inputs and results of attention, where those are kept for backward.

        All that a call which was not traced would leave behind is added to `held`.
        """
        claimed: set[Allocation] = set()
        saved = []
        left_behind: list[Allocation] = []
        for call in self.calls:
            original = call.original or call
            if call is original:
                left_behind = self._left_behind_by(call)
            own = [each for each in left_behind if each.maker == "attention" and each.is_alive(self.end)]
            if call is original:
                own += [each for each in call.inputs if each.is_alive(self.end) and each not in claimed]
                claimed.update(own)
                saved.append(own)
                continue
            inputs = [each for each in original.outputs if each.is_alive(self.end)]  # which are like this call's
            copies = {each: replace(each) for each in [*left_behind, *inputs] if each.made > original.entered}
            for each in copies.values():
                held[each] = _Held(each.nbytes, each.parts, call.entered + 1, min(each.freed, original.backward))
            saved.append([copies[each] for each in [*own, *inputs] if each in copies])
        return saved

    def _left_behind_by(self, call: BlockCall) -> list[Allocation]:
        """List what a call has made and not freed, but for its outputs."""
        made = [each for each in self.allocations if call.entered < each.made and each.is_alive(call.left)]
        return [each for each in made if each not in call.outputs]

    def _in_use(self, held: Iterable[_Held], cp: int) -> np.ndarray:
        """Give the bytes on the device at each tick."""
        changes = np.zeros(self.last + 2, dtype=np.int64)
        for each in held:
            nbytes = each.nbytes // min(each.parts, cp)
            changes[min(each.made, self.last + 1)] += nbytes
            changes[min(each.freed, self.last + 1)] -= nbytes
        return changes.cumsum()
