"""A working copy of the model, to which a state's weights and buffers are bound for one call.

Buffers are bound by `torch.func.functional_call`. Weights are parameters that live as long as the shell and are
pointed at a state's buckets. That also reaches weights kept in plain lists, and a donating step repoints nothing.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fmpt.errors import LossError, ModelError
from fmpt.model.template import Parts, Template
from fmpt.ops.precision import NOTHING, Scope, autocast
from fmpt.shadow import shadowed
from fmpt.sharding.layout import Bucket, Layout, Weight
from fmpt.sharding.tensor.grid import Grid
from fmpt.sharding.tensor.layers import SplitWeight
from fmpt.sharding.zero.lazy import Lazy, changed_in_place


class Block(NamedTuple):
    """One repeated block, as the `block` stage sees it."""

    name: str
    module: nn.Module
    forward: Callable[..., Any]


@dataclass
class Link:
    """How a shell's weights reach the call in progress."""

    fetch: Callable[[Weight], Tensor] | None = None
    take: Callable[[Weight, Tensor], None] | None = None

    def weight(self, weight: Weight) -> Tensor:
        if self.fetch is None:
            raise ModelError(f"The sharded weight {weight.name} was used after its call had ended. Keep a clone of it.")
        return self.fetch(weight)

    def arrive(self, weight: Weight, leaf: Tensor) -> None:
        grad = _taken(leaf)
        if self.take is None:
            raise _called_backward()
        if grad is not None:
            self.take(weight, leaf.part(grad) if isinstance(leaf, SplitWeight) else grad)


def _taken(leaf: Tensor) -> Tensor | None:
    grad, leaf.grad = leaf.grad, None
    return None if grad is None else (grad.to_dense() if grad.is_sparse else grad).contiguous()


def _called_backward() -> LossError:
    return LossError("loss_fn called backward(). Return the loss instead: the step differentiates it.")


class _Scope(nn.Module):
    """Lets `functional_call` run any function, backward included, while the buffers are bound."""

    def forward(self, function: Callable[[], Any]) -> Any:
        return function()


class Shell:
    def __init__(self, template: Template, layout: Layout) -> None:
        self.layout, self.link, self.grid = layout, Link(), Grid(layout.place)
        self.checked: weakref.WeakSet[Any] = weakref.WeakSet()  # the losses that were seen to use this shell
        lazy = "params" in layout.sharded
        self._resident = [bucket for bucket in layout.buckets if not (lazy and bucket.unit)]
        self._bound: dict[int, int] = {}
        self._leaves = [self._leaf(w, lazy and layout.buckets[w.bucket].unit > 0) for w in layout.weights]
        self._flags: list[tuple[Tensor, bool]] = []
        self._marked: list[tuple[int, int, bool]] = []
        # A hook costs more than a small weight's whole update, so these keep their gradients until backward has ended.
        self._quiet = [bucket for bucket in layout.trainable if not bucket.unit and not bucket.axes]
        hooked = {bucket.index for bucket in layout.trainable} - {bucket.index for bucket in self._quiet}
        replacements = {}
        for weight, leaf in zip(layout.weights, self._leaves, strict=True):
            blank = template.parts.weights[weight.name]
            shown = SplitWeight.over(leaf, weight, self.grid) if weight.split else leaf
            vars(shown).update(vars(blank))
            replacements[id(blank)] = shown
            for tensor in [leaf] if shown is leaf else [leaf, shown]:
                self._flags.append((tensor, layout.buckets[weight.bucket].trainable))
                if weight.bucket in hooked:
                    tensor.requires_grad_().register_post_accumulate_grad_hook(
                        functools.partial(self.link.arrive, weight)
                    )
        self.parts = template.parts.copy(replacements, layout.device)
        fuse_gelu(self.parts, layout)
        for module in self.parts.modules.values():
            if isinstance(module, nn.RNNBase):  # on a GPU it would move the weights out of their buckets
                vars(module)["flatten_parameters"] = lambda: None
        for pair in layout.policy.pairs:
            pair.install(self.parts.modules, self.grid)
        self._modes = [(vars(module), module.training) for module in self.parts.modules.values()]
        self._scope = _Scope()
        self._scope.add_module("_", nn.ModuleList(self.parts.roots.values()))
        paths = {id(module): path for path, module in self._scope.named_modules()}
        first = {name: key for key, names in template.buffer_names.items() for name in names}
        self._slots = {
            f"{paths[id(module)]}.{key}": (first[name], module, key)
            for name, module, key, _ in self.parts.members("_buffers")
        }

    def _leaf(self, weight: Weight, lazy: bool) -> Tensor:
        dtype, device = self.layout.buckets[weight.bucket].dtype, self.layout.device
        if not lazy:
            return nn.Parameter(torch.empty(0, dtype=dtype, device=device), False)
        like = torch.empty(weight.local_shape, dtype=dtype, device="meta")
        return nn.Parameter(Lazy(like, device, functools.partial(self.link.weight, weight), weight.name), False)

    def bind(self, buckets: Mapping[int, Tensor] | Sequence[Tensor], frozen: bool, training: bool) -> None:
        """Point the resident weights at `buckets`, and undo what earlier calls did to modes and `requires_grad`."""
        for bucket in self._resident:
            values = buckets[bucket.index]
            if self._bound.get(bucket.index) != values.data_ptr():
                self._bound[bucket.index] = values.data_ptr()
                for weight in bucket.weights:
                    self._leaves[weight.index].data = weight.within(values)
                self._marked = []
        self._marked = self._marked or self._marks()
        for tensor, trainable in self._flags:
            tensor.requires_grad = trainable and not frozen
        for attributes, mode in self._modes:
            attributes["training"] = mode and training

    def call(self, function: Callable[[], Any], buffers: Mapping[str, Tensor]) -> tuple[Any, dict[str, Tensor]]:
        """Run `function` with copies of `buffers` bound. Gives its result, and the buffers as it left them."""
        if not self._slots:
            result = function()
            self.check()
            return result, {}
        copies = {name: buffer.clone() for name, buffer in buffers.items()}

        def run() -> Any:
            result = function()
            copies.update(self.buffers())
            return result

        bound = {path: copies[name] for path, (name, _, _) in self._slots.items()}
        result = torch.func.functional_call(self._scope, bound, (run,), tie_weights=False)
        self.check()
        return result, {name: copy if copy is None else copy.to(buffers[name]) for name, copy in copies.items()}

    def buffers(self) -> dict[str, Any]:
        """During a call: the buffers as they are now. The model may have replaced some."""
        return {name: module._buffers[key] for name, module, key in self._slots.values()}

    def check(self) -> None:
        """Refuse what the model or the loss has done to the weights."""
        if self._marks() != self._marked:
            for weight, old, new in zip(self.layout.weights, self._marked, self._marks(), strict=True):
                if old != new:
                    raise changed_in_place(weight.name) if new[2] else _called_backward()

    def _marks(self) -> list[tuple[int, int, bool]]:
        return [
            (0, 0, True) if type(leaf) is Lazy else (leaf._version, leaf.data_ptr(), leaf.grad is None)
            for leaf in self._leaves
        ]

    def hand_over(self, take: Callable[[Bucket, list[Weight], list[Tensor]], None]) -> None:
        """After a backward: give `take` the gradients that no hook has taken, a bucket at a time."""
        for bucket in self._quiet:
            weights, grads = [], []
            for weight in bucket.weights:
                grad = _taken(self._leaves[weight.index])
                if grad is not None:
                    weights.append(weight)
                    grads.append(grad)
            if grads:
                take(bucket, weights, grads)

    def release(self, template: Template, sound: bool) -> None:
        """End the call. A shell whose call raised is not used again, since the model may be in any condition."""
        self.link.fetch = self.link.take = self.grid.sequencer = None
        if sound:
            template.shells.setdefault(self.layout, []).append(self)

    def in_own_precision(self, block: Block, args: tuple, kwargs: dict) -> Any:
        """A `block` stage for a model that is called under another model's autocast."""
        with autocast(self.layout.device, self.layout.policy.dtype):
            return block.forward(*args, **kwargs)


def blocks_through(parts: Parts, names: Sequence[str], stage: Callable[..., Any]) -> Scope:
    """Within this, the forward of each named module goes through `stage(block, args, kwargs)`."""
    return _diverted(parts, names, stage) if names else NOTHING


@contextlib.contextmanager
def _diverted(parts: Parts, names: Sequence[str], stage: Callable[..., Any]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for module, name in {parts.modules[name]: name for name in names}.items():
            through = functools.partial(_through, stage, Block(name, module, module.forward))
            stack.enter_context(shadowed(vars(module), {"forward": through}))
        yield


def fuse_gelu(parts: Parts, layout: Layout) -> None:
    """GPT-2 spells its tanh GELU with `pow`, which autocast widens, so seven passes would run and be saved in fp32.

    torch's own operator is the same function in one pass, computed in fp32 and rounded once.
    """
    for module in parts.modules.values() if layout.policy.dtype != torch.float32 else ():
        if (type(module).__module__, type(module).__name__) == ("transformers.activations", "NewGELUActivation"):
            vars(module).setdefault("forward", functools.partial(nn.functional.gelu, approximate="tanh"))


def _through(stage: Callable[..., Any], block: Block, /, *args: Any, **kwargs: Any) -> Any:
    return stage(block, args, kwargs)


def borrow(template: Template, layout: Layout) -> Shell:
    """An idle shell, to be given back with `release`."""
    idle = template.shells.get(layout)
    return idle.pop() if idle else Shell(template, layout)


def check_source(loss: Tensor, template: Template) -> None:
    """Refuse a loss that was computed from the caller's own model, before backward can touch that model."""
    originals = {id(weight): name for name, ref in template.originals.items() if (weight := ref()) is not None}
    for node in nodes_behind(loss):
        if name := originals.get(id(getattr(node, "variable", None))):
            raise LossError(
                f"The loss depends on {name} of the model that was given to step.init, which is not trained. Use "
                "the model that loss_fn receives as its first argument, not a global one or one held by a closure."
            )


def nodes_behind(loss: Tensor) -> Iterator[Any]:
    """Each node of the loss's autograd graph."""
    seen, nodes = set(), [loss.grad_fn]
    while nodes:
        node = nodes.pop()
        if node is not None and node not in seen:
            seen.add(node)
            nodes += [before for before, _ in node.next_functions]
            yield node
