"""Watches a pass on fake tensors, and writes down its timeline."""

import bisect
import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import optree
import torch
from torch import Tensor, nn
from torch.utils.flop_counter import flop_registry

from fmpt._compat import (
    FUSED_ATTENTION,
    TorchDispatchMode,
    argument_of,
    aten_operator,
    is_fake,
    next_node_number,
    running_node_number,
    without_fake_tensors,
    written_arguments,
)
from fmpt.errors import MOST_RANKS
from fmpt.model.blocks import Block
from fmpt.runtime import repeats
from fmpt.tools.timeline import NEVER, Allocation, Attention, BlockCall, Timeline, Work

_ATTENTION = frozenset(map(aten_operator, FUSED_ATTENTION))
_ATTENTION_BACKWARD = frozenset(aten_operator(f"{name}_backward") for name in FUSED_ATTENTION)


class Meter(TorchDispatchMode):
    """Notes each operator's memory and arithmetic, and the block that it belongs to.

    `known` tensors are not counted. `twins` names the blocks that need not run, if they follow one that is like them.
    Integers that follow from no batch and no weight, such as positions, keep their values up to `most_values`.
    """

    def __init__(self, known: list[Tensor], twins: Mapping[str, str], most_values: int) -> None:
        super().__init__()
        self.timeline = Timeline()
        self._twins = twins
        self._most_values = most_values
        self._known = {id(tensor.untyped_storage()) for tensor in known}
        self._alive: dict[int, Allocation] = {}
        self._in_blocks: list[Allocation] = []
        self._call: BlockCall | None = None  # that is running, in either direction
        self._numbers: list[int] = []  # of autograd's nodes, from which on they belong to each of `_owners`
        self._owners: list[BlockCall | None] = []
        self._repeats: dict[int | None, float] = {}  # by the number of a node that stands for several
        self._next_number = 0  # when the last operator ran
        self._forward_flops = 0.0
        self._last_form: Any = None  # of the arguments of the last block that ran
        self._last_output: Any = None

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if self.timeline.end == NEVER:
            self._note_repeats()
        else:
            self._follow_backward()
        result = self._run(op, args, kwargs)
        for tensor in _tensors(result):
            self._note(tensor)
        flops = _flops(op, args, kwargs, result) * self.times
        self.work.flops += flops
        if self.timeline.end == NEVER:
            self.work.forward_flops += flops
            self._forward_flops += flops
        if op in _ATTENTION and self._call is not None:
            self._note_attention(args, kwargs, result)
        elif op in _ATTENTION_BACKWARD:  # a recomputation may have made the keys again, and not run the kernel
            self._limit_parts([*args[2:4], *result[1:3]], args[2].shape[1])
            self._limit_parts([kwargs], 1)
        return result

    @property
    def times(self) -> float:
        """How many times the running operator counts, within its block."""
        return repeats.times.get() * self._repeats.get(running_node_number(), 1)

    @property
    def work(self) -> Work:
        """The work of the block that is running."""
        if self._call is None:
            return self.timeline.outside
        return self._call.work

    def block(self, block: Block, args: tuple, kwargs: dict) -> Any:
        """Run a block, unless the one before stands for it. Then that one's output is this one's too."""
        if self._call is not None or self.timeline.end != NEVER:  # the model's own checkpointing runs it again
            return block.forward(*args, **kwargs)
        tensors = _tensors((args, kwargs))
        call = self._new_call(block, tensors)
        form = torch.is_grad_enabled(), [(tensor.shape, tensor.dtype, tensor.requires_grad) for tensor in tensors]
        if self._is_a_repeat(block, form, tensors):
            before = self.timeline.calls[-1]
            call.original = before.original or before
            call.work = before.work
            self._forward_flops += call.work.forward_flops
            self.timeline.calls.append(call)
            return self._last_output
        self._last_form = form
        self._last_output = None
        self.timeline.calls.append(call)
        output = self._run_call(call, block, args, kwargs)
        if block.name in self._twins.values():
            self._last_output = output
        return output

    def norm(self, norm: Block, args: tuple, kwargs: dict) -> Any:
        """Run a module that stands beside the blocks, and has a rank's own positions under `cp` as they do."""
        if self._call is not None or self.timeline.end != NEVER:
            return norm.forward(*args, **kwargs)
        self.timeline.norms.append(self._new_call(norm, _tensors((args, kwargs))))
        return self._run_call(self.timeline.norms[-1], norm, args, kwargs)

    def experts(self, block: Block, args: tuple, kwargs: dict) -> Any:
        """Run fused experts. A row for each choice goes to them and back, and in backward also its gradient does."""
        output = block.forward(*args, **kwargs)
        if self.timeline.end == NEVER:
            choices = min(_tensors((args, kwargs)), key=Tensor.is_floating_point)
            self.work.routed += 5 * choices.shape[-1] * output.nbytes * self.times
        return output

    def end_forward(self) -> None:
        """Note that backward follows."""
        self._last_output = None
        self.timeline.end = self.timeline.tick()
        self._numbers.append(next_node_number())

    def finished(self) -> Timeline:
        """Give the timeline, in which all that blocks make for each position can be shared out by `cp`."""
        lengths = {attention.positions for attention in self.timeline.attention}
        for allocation in self._in_blocks:
            if not any(_has_positions(allocation.shape, length) for length in lengths):
                allocation.parts = 1
        if cut := self.timeline.cut:
            for allocation in cut[0].inputs:  # of which it saves a rank's own positions
                allocation.parts = MOST_RANKS
            for allocation in cut[-1].outputs:
                allocation.parts = 1
        self._alive.clear()
        return self.timeline

    def _new_call(self, block: Block, tensors: list[Tensor]) -> BlockCall:
        learning = [tensor for tensor in tensors if tensor.requires_grad]
        carried = sum(tensor.nbytes for tensor in learning or tensors[:1])
        inputs = self._allocations_of(learning)
        return BlockCall(block.name, self.timeline.tick(), self._forward_flops, carried, inputs=inputs)

    def _run_call(self, call: BlockCall, block: Block, args: tuple, kwargs: dict) -> Any:
        self._belongs_to(call)
        output = block.forward(*args, **kwargs)
        self._belongs_to(None)
        call.left = self.timeline.tick()
        call.outputs = self._allocations_of(_tensors(output))
        return output

    def _is_a_repeat(self, block: Block, form: Any, tensors: list[Tensor]) -> bool:
        if self._last_output is None or form != self._last_form:
            return False
        if self._twins.get(block.name) != self.timeline.calls[-1].name:
            return False
        return not set(map(id, tensors)).isdisjoint(map(id, _tensors(self._last_output)))

    def _belongs_to(self, call: BlockCall | None) -> None:
        self._call = call
        self._numbers.append(next_node_number())
        self._owners.append(call)

    def _note_repeats(self) -> None:
        """Backward's work counts as often as the forward that it follows from."""
        if repeats.times.get() != 1:
            self._repeats |= dict.fromkeys(range(self._next_number, next_node_number()), repeats.times.get())
        self._next_number = next_node_number()

    def _follow_backward(self) -> None:
        """Find the block whose node is running. A node that backward has made belongs to the one that made it."""
        number = running_node_number()
        if number is None or number >= self._numbers[-1]:
            return
        at = bisect.bisect_right(self._numbers, number) - 1
        self._call = self._owners[at] if at >= 0 else None
        if self._call is not None and self._call.backward == NEVER:
            self._call.backward = self.timeline.tick()

    def _run(self, op: Any, args: tuple, kwargs: dict) -> Any:
        """A model that cannot read its positions must take them for those of packed rows, and makes a square mask."""
        if self.timeline.calls or any(map(is_fake, _tensors((args, kwargs)))):
            return op(*args, **kwargs)
        run = functools.partial(op, *args, **kwargs)
        if torch.Tag.data_dependent_output not in op.tags:
            result = run()
            is_derived = op.overloadpacket is torch.ops.aten.arange or _tensors((args, kwargs))
            if not is_derived or written_arguments(op) or not self._are_few_integers(result):
                return result
        with without_fake_tensors():
            return run()

    def _are_few_integers(self, result: Any) -> bool:
        return isinstance(result, Tensor) and not result.is_floating_point() and result.numel() <= self._most_values

    def _note(self, tensor: Tensor) -> None:
        if tensor.is_sparse:
            return
        storage = tensor.untyped_storage()
        if id(storage) in self._alive or id(storage) in self._known:
            return
        allocation = Allocation(storage.nbytes(), tuple(tensor.shape), self.timeline.tick())
        if self._call is not None:
            allocation.parts = MOST_RANKS
            self._in_blocks.append(allocation)
        if self._call in self.timeline.norms:
            allocation.maker = "norm"
        self._alive[id(storage)] = allocation
        self.timeline.allocations.append(allocation)
        weakref.finalize(storage, self._free, id(storage))

    def _free(self, key: int) -> None:
        if key in self._alive:
            self._alive.pop(key).freed = self.timeline.tick()

    def _note_attention(self, args: tuple, kwargs: dict, result: Any) -> None:
        """Under `cp` a rank has all positions of at least one head, and all of a mask."""
        query, key, value, *others = args
        rows, heads, positions, _ = query.shape
        self._limit_parts([key, value], key.shape[1])
        self._limit_parts([others, kwargs], 1)
        for allocation in self._allocations_of(_tensors(result)):
            allocation.maker = "attention"
        if self.timeline.end == NEVER:
            self.work.attention.append(Attention(rows, positions, heads, key.shape[1], query.nbytes // heads))

    def _limit_parts(self, tensors: list[Any], parts: int) -> None:
        for allocation in self._allocations_of(_tensors(tensors)):
            allocation.parts = min(allocation.parts, parts)

    def _allocations_of(self, tensors: list[Tensor]) -> list[Allocation]:
        keys = {id(tensor.untyped_storage()) for tensor in tensors if not tensor.is_sparse}
        return [self._alive[key] for key in keys & self._alive.keys()]


def twins_among(blocks: Mapping[str, nn.Module]) -> dict[str, str]:
    """Give, for each block that lies between two which are like it, the name of the one before."""
    names = list(blocks)
    forms = list(map(_form_of, blocks.values()))
    twins = {}
    for at in range(1, len(names) - 1):
        if forms[at - 1] == forms[at] == forms[at + 1]:
            twins[names[at]] = names[at - 1]
    return twins


def _form_of(block: nn.Module) -> list[Any]:
    """All that may decide what a block costs. Its place among the layers does not."""
    form: list[Any] = [(weight.shape, weight.dtype, weight.requires_grad) for weight in block.parameters()]
    for module in block.modules():
        form.append(type(module))
        for key, value in vars(module).items():
            is_a_place = type(value) is int and key.endswith(("idx", "index", "layer_id", "layer_number"))
            if isinstance(value, int | float | str | None) and not is_a_place:
                form.append((key, value))
    return form


def _has_positions(shape: tuple[int, ...], length: int) -> bool:
    """Tell whether a tensor seems to have rows of this length, or all but their first and last tile."""
    return any(size % length == 0 or length / 2 < size < length for size in shape)


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in optree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def _flops(op: Any, args: tuple, kwargs: dict, result: Any) -> float:
    """torch's own count knows neither the CPU's attention, nor that a causal kernel does half the work."""
    if op in _ATTENTION:
        return _attention_flops(op, args, *args[:3])
    if op in _ATTENTION_BACKWARD:
        return 2.5 * _attention_flops(op, args, *args[1:4])  # which makes the scores again
    count: Callable[..., float] | None = flop_registry.get(getattr(op, "overloadpacket", op))
    if count is None:
        return 0
    return count(*args, **kwargs, out_val=result)


def _attention_flops(op: Any, args: tuple, query: Tensor, key: Tensor, value: Tensor) -> float:
    scores = query.shape[:-1].numel() * key.shape[-2]
    if argument_of(op, args, "is_causal"):
        scores //= 2
    return 2 * scores * (query.shape[-1] + value.shape[-1])
